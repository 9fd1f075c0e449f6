"""The tests wait for JupyterLab however slowly it starts, so that a busy machine fails none of them."""

import socket

import pytest
from lab_driver import serve

pytestmark = pytest.mark.slow

# Jupyter logs its address, then writes the file that holds its token, and only then listens.
SLOW_START = """
import time
from jupyter_server.serverapp import ServerApp

write = ServerApp.write_server_info_file

def write_slowly(self):
    time.sleep(0.5)
    open(self.info_file, "w").close()
    time.sleep(0.5)
    write(self)
    time.sleep(0.5)

ServerApp.write_server_info_file = write_slowly
"""


def configure(base, text):
    (base / "config").mkdir()
    (base / "config" / "jupyter_server_config.py").write_text(text)


def test_a_slow_server_is_handed_over_once_it_listens(tmp_path):
    configure(tmp_path, SLOW_START)
    with serve(tmp_path) as (_, address, token):
        socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=60).close()
        assert token


def test_a_server_that_ends_is_reported_with_its_log(tmp_path):
    configure(tmp_path, "import os; print('no room', flush=True); os._exit(1)")
    with pytest.raises(RuntimeError, match=r"(?s)did not start.*no room"), serve(tmp_path):
        pass
