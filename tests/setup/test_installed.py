"""The course as a user gets it: built into a wheel, and started from a folder with a helpers.py."""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zipfile
from pathlib import Path
from types import SimpleNamespace

import nbformat
import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
COMMAND = "import sys; from autograd_clinic.course.cli import main; sys.exit(main())"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    base = tmp_path_factory.mktemp("installed")
    checkout, home = base / "checkout", base / "mon projet é"
    for package in ("helpers", "autograd_clinic"):
        shutil.copytree(ROOT / package, checkout / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, checkout)
    (checkout / "notebooks").mkdir()
    table = nbformat.v4.new_output("display_data", {"text/html": "<table></table>"})
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("table", outputs=[table])])
    nbformat.write(notebook, checkout / "notebooks" / "01.ipynb")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=checkout, check=True)
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        wheel.extractall(base / "site")

    home.mkdir()
    (home / "helpers.py").write_text("MINE = True\n")
    rival = base / "data" / "kernels" / "python3"
    rival.mkdir(parents=True)
    (rival / "kernel.json").write_text('{"argv": ["another-python"], "display_name": "Another"}')
    (base / "config").mkdir()
    (base / "config" / "jupyter_server_config.json").write_text('{"ServerApp": {"ip": "127.0.0.2"}}')
    env = {name: value for name, value in os.environ.items() if not name.startswith("JUPYTER")}
    env |= {
        "PYTHONPATH": str(base / "site"),
        "IPYTHONDIR": str(base / "ipython"),
        "JUPYTER_PATH": str(base / "data"),
        "JUPYTER_DATA_DIR": str(base / "data"),
        "JUPYTER_CONFIG_DIR": str(base / "config"),
    }
    return SimpleNamespace(base=base, home=home, env=env)


@pytest.fixture(scope="module")
def server(user):
    log = user.base / "lab.log"
    options = ["--no-browser", "--allow-root", "--port", "0", "--LabApp.extension_manager=readonly"]
    with log.open("wb") as output:
        process = psutil.Popen(
            [sys.executable, "-c", COMMAND, "lab", *options],
            cwd=user.home,
            env=user.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 120
        while b"is running at" not in log.read_bytes():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        info = json.loads(next(user.base.glob("data/runtime/jpserver-*.json")).read_text())
        yield SimpleNamespace(process=psutil.Process(info["pid"]), port=info["port"], token=info["token"])
    finally:
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


def ask(server, path, token=True, data=None):
    headers = {"Authorization": f"token {server.token}"} if token else {}
    request = urllib.request.Request(f"http://127.0.0.1:{server.port}/{path}", data, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


def test_jupyterlab_listens_on_loopback_alone(server):
    listening = [link.laddr.ip for link in server.process.net_connections() if link.status == "LISTEN"]
    assert listening == ["127.0.0.1"]


def test_jupyterlab_wants_its_token(server):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        ask(server, "api/contents", token=False)
    assert [entry["name"] for entry in ask(server, "api/contents")["content"]] == ["01.ipynb"]


def test_stored_html_is_trusted(server):
    assert ask(server, "api/contents/01.ipynb")["content"]["cells"][0]["metadata"]["trusted"]


def test_widget_callbacks_stay_on_the_main_shell(server, user):
    settings = ask(server, "lab/api/settings/@jupyterlab/apputils-extension:kernels-settings")
    assert settings["schema"]["properties"]["commsOverSubshells"]["default"] == "disabled"
    assert [path.name for path in (user.base / "config").rglob("*.json*")] == ["jupyter_server_config.json"]


def test_the_kernel_is_this_python_despite_another_of_its_name(server):
    ask(server, "api/kernels", data=b'{"name": "python3"}')
    commands = [child.cmdline() for child in server.process.children()]
    (kernel,) = [command for command in commands if "ipykernel_launcher" in command]
    assert kernel[0] == server.process.cmdline()[0]


def test_the_second_name_leaves_a_users_helpers_alone_and_the_command_needs_no_torch(user):
    script = """
import sys, autograd_clinic.course.cli as cli
print("helpers" in sys.modules, "torch" in sys.modules)
import helpers
print(helpers.MINE, cli.__file__)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=user.home, env=user.env, text=True)
    assert output.splitlines() == ["False False", f"True {user.base / 'site/helpers/course/cli.py'}"]
