"""`autograd-clinic data`, against a server on 127.0.0.1."""

import threading

import pytest
from data.cifar_files import LAYOUTS, assert_is_the_sample, write
from data.loopback import Server

from autograd_clinic import cli
from autograd_clinic.data import download
from helpers import load_cifar10
from helpers.course import fetch


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINIC_DATA", str(tmp_path / "mes données"))
    return tmp_path / "mes données"


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(download, "SOURCES", server.sources())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("CLINIC_OFFLINE")
        yield server
        server.shutdown()


def test_it_downloads_once_and_says_where(server, folder, capsys, monkeypatch):
    for _ in range(2):
        assert cli.main(["data"]) == 0
        assert f"ready in {folder / 'cifar-10-first'}" in capsys.readouterr().out
        assert len(server.requests) == 2
    monkeypatch.setenv("CLINIC_OFFLINE", "1")
    assert_is_the_sample(load_cifar10())


def test_a_failed_download_is_an_error_and_not_the_stand_in(server, folder, capsys):
    server.faults = {"first": "missing", "second": "corrupt"}
    assert cli.main(["data"]) == 1
    said = capsys.readouterr()
    assert "ready" not in said.out and "The download failed" in said.err and "root=" not in said.err


def test_offline_it_asks_for_nothing(server, folder, capsys, monkeypatch):
    monkeypatch.setenv("CLINIC_OFFLINE", "1")
    assert cli.main(["data"]) == 1
    assert "CLINIC_OFFLINE" in capsys.readouterr().err and not server.requests


def test_a_damaged_copy_is_named_and_kept(server, folder, capsys):
    write(folder, {"cifar-10-python.tar.gz": b"half a download"})
    assert cli.main(["data"]) == 1
    assert "cifar-10-python.tar.gz" in capsys.readouterr().err and not server.requests
    assert (folder / "cifar-10-python.tar.gz").read_bytes() == b"half a download"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_can_be_packed(server, folder, tmp_path, layout):
    write(folder, LAYOUTS[layout])
    for _ in range(2):
        fetch.copy_to(tmp_path / "stick")
    assert_is_the_sample(load_cifar10(tmp_path / "stick"))
    assert not server.requests
