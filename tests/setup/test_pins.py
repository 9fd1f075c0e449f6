"""pyproject.toml, constraints.txt and environment.yml tell the same story."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CORE = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = [Requirement(line) for extra in PROJECT["optional-dependencies"].values() for line in extra]


def test_every_direct_dependency_is_pinned_within_its_bounds():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    needs = [need for need in CORE + EXTRAS if need.name != PROJECT["name"]]
    assert set(pins) == {need.name for need in needs}
    assert [need.name for need in needs if pins[need.name] not in need.specifier] == []


def test_conda_supplies_every_core_dependency():
    listed = set(re.findall(r"- ([\w-]+)", (ROOT / "environment.yml").read_text()))
    conda_names = {"torch": "pytorch-cpu", "matplotlib": "matplotlib-base"}
    assert {conda_names.get(need.name, need.name) for need in CORE} <= listed
