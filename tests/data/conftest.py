from types import SimpleNamespace

import pytest

from autograd_clinic.data import download, folders, stand_in


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    """Hide this machine's copies and the real sources. Returns the folders that replace the usual ones."""
    top = tmp_path / "mes données (é ü 数据)"
    checkout, cwd, cache = top / "checkout", top / "cwd", top / "cache"
    checkout.mkdir(parents=True)
    cwd.mkdir()
    (checkout / "pyproject.toml").write_text('[project]\nname = "autograd-clinic"\n')
    monkeypatch.setattr(folders, "__file__", str(checkout / "autograd_clinic/data/folders.py"))
    monkeypatch.setattr(folders, "_user_cache", lambda: cache)
    monkeypatch.setattr(download, "SOURCES", ())
    monkeypatch.chdir(cwd)
    monkeypatch.delenv("CLINIC_DATA", raising=False)
    monkeypatch.setenv("CLINIC_OFFLINE", "1")
    return SimpleNamespace(checkout=checkout, cwd=cwd, cache=cache, root=top / "root")


@pytest.fixture
def root(places):
    """A folder that does not exist yet, with spaces and accents in its path."""
    return places.root


@pytest.fixture
def small_stand_in(monkeypatch):
    """The stand-in with a hundred images a split, for tests of when it is used."""
    compose = stand_in._compose
    monkeypatch.setattr(stand_in, "_compose", lambda count, *rest: compose(stand_in.CHUNK, *rest))
    monkeypatch.setattr(stand_in, "BACKGROUNDS", 10)
    monkeypatch.setattr(stand_in, "VARIANTS", 10)
