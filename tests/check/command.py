"""Runs `autograd-clinic check` as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
ENV = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

SET_UP = """
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def update(x=None):
    optimizer.zero_grad()
    model(torch.randn(8, 4) if x is None else x).square().mean().backward()
    optimizer.step()
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str
    report: dict | None

    @property
    def codes(self):
        return [finding["code"] for finding in self.report["findings"]]

    def __repr__(self):
        return f"exit status {self.status}\n{self.out}\n{self.err[-3000:]}"


def write(folder, body, name="train.py"):
    (folder / name).write_text(SET_UP + dedent(body), encoding="utf-8")
    return name


def command(*arguments, ranks=1):
    launcher = TORCHRUN if ranks > 1 else []
    return [sys.executable, *launcher, "-m", "autograd_clinic", "check", "--json", "report.json", *arguments]


def check(folder, *arguments, ranks=1):
    (path := folder / "report.json").unlink(missing_ok=True)
    words = command(*map(str, arguments), ranks=ranks)
    run = subprocess.run(words, cwd=folder, env=ENV, capture_output=True, text=True, timeout=200)
    return Result(
        run.returncode, run.stdout, run.stderr, json.loads(path.read_text()) if path.exists() else None
    )
