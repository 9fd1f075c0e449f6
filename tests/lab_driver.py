"""Drives the real `autograd-clinic lab` in Chromium, for the browser tests and for looking at a lesson.

    python tests/lab_driver.py 01_checkpoint_basics OUTDIR [--dark] [--no-run]

saves the rendered notebook as a series of pictures. A path to any .ipynb file may stand for the name.
"""

import argparse
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psutil
from playwright.sync_api import TimeoutError as PageTimeout
from playwright.sync_api import sync_playwright

WIDTH, HEIGHT = 1100, 1400
OVERLAP = 80  # pixels that one screenshot shares with the next
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none", "scrollPastEnd": False},
    "docmanager-extension/plugin": {"autosave": False},
}
PANEL = "window.jupyterapp.shell.currentWidget"
SCROLLER = ".jp-NotebookPanel:not(.lm-mod-hidden) .jp-WindowedPanel-outer"


class NoBrowser(Exception):
    """There is no Chromium to drive."""


class Lab:
    """JupyterLab in a browser. `page` is Playwright's page, and `folder` holds the learner's copies."""

    def __init__(self, page, folder, address, token):
        self.page, self.folder = page, folder
        self._address, self._token = address, token

    def open(self, notebook):
        """Open a notebook of `folder` by its name, or a copy of any .ipynb file, and wait for its kernel."""
        if Path(notebook).suffix == ".ipynb" and Path(notebook).is_file():
            with suppress(shutil.SameFileError):
                shutil.copy(notebook, self.folder)
        name = Path(notebook).name.removesuffix(".ipynb") + ".ipynb"
        if not (self.folder / name).is_file():
            known = sorted(path.stem for path in self.folder.glob("*.ipynb"))
            raise FileNotFoundError(f"There is no notebook {name}. Choose from {known}.")
        self.page.goto(f"{self._address}/lab/tree/{quote(name)}?reset&token={self._token}")
        self.page.wait_for_function(
            "name => window.jupyterapp?.shell.currentWidget?.context?.path === name", arg=name
        )
        self.page.evaluate(f"async () => {{ await jupyterapp.restored; await {PANEL}.revealed; }}")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        self.wait_until_idle()

    def wait_until_idle(self, timeout=120):
        """Wait until the kernel has dealt with all that was sent to it, such as a click on a widget."""
        connected = f"{PANEL}.sessionContext.session?.kernel?.connectionStatus === 'connected'"
        self.page.wait_for_function(connected)
        # The kernel takes requests in turn, so an empty one ends after everything before it.
        request = "requestExecute({code: '', silent: true}).done"
        self._await(f"{PANEL}.sessionContext.session.kernel.{request}", timeout, "The kernel")

    def run_all(self, timeout=600):
        """Run every cell, wait for the last one, and assert that none shows an error."""
        self._await("jupyterapp.commands.execute('notebook:run-all-cells')", timeout, "Run All")
        self.wait_until_idle()
        errors = self.errors()
        assert not errors, "The notebook shows errors:\n" + "\n".join(errors)
        skipped = [
            c["source"] for c in self._code_cells() if c["source"].strip() and not c["execution_count"]
        ]
        assert not skipped, f"Run All stopped before this cell:\n{skipped[0]}"

    def errors(self):
        """The errors on show: those of cells, and those that an Output widget caught."""
        of_cells = [
            f"cell [{cell['execution_count']}]: {output['ename']}: {output['evalue']}"
            for cell in self._code_cells()
            for output in cell["outputs"]
            if output["output_type"] == "error"
        ]
        # JupyterLab renders a traceback as it does any text on stderr.
        stderr = self.page.locator(".jupyter-widgets [data-mime-type='application/vnd.jupyter.stderr']")
        return of_cells + [text for text in stderr.all_inner_texts() if "Traceback" in text]

    def theme(self, name):
        """Switch to the "dark" or the "light" theme."""
        theme = {"dark": "JupyterLab Dark", "light": "JupyterLab Light"}[name]
        self.page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", theme)
        self.page.wait_for_function("theme => document.body.dataset.jpThemeName === theme", arg=theme)
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def screenshots(self, folder):
        """Save the whole notebook as page-01.png and so on, in place of earlier ones. Returns their paths."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("page-[0-9][0-9].png"):
            old.unlink()
        scroller = self.page.locator(SCROLLER)
        paths, top = [], 0
        while True:
            scroller.evaluate("(node, top) => node.scrollTo({top, behavior: 'instant'})", top)
            self.page.wait_for_timeout(400)  # mathematics and code editors are drawn as they come into view
            paths.append(folder / f"page-{len(paths) + 1:02}.png")
            scroller.screenshot(path=paths[-1])
            shown, whole = scroller.evaluate("node => [node.clientHeight, node.scrollHeight]")
            if top + shown >= whole - 1:
                return paths
            top += shown - OVERLAP

    def _code_cells(self):
        cells = self.page.evaluate(f"{PANEL}.content.model.toJSON().cells")
        return [cell for cell in cells if cell["cell_type"] == "code"]

    def _await(self, promise, timeout, what):
        """Playwright's own `evaluate` would wait for a promise for ever."""
        self.page.evaluate(
            f"() => {{ const job = window.clinicJob = {{}}; {promise}.finally(() => job.done = true); }}"
        )
        try:
            self.page.wait_for_function("window.clinicJob.done", timeout=timeout * 1000, polling=50)
        except PageTimeout:
            raise TimeoutError(f"{what} did not finish in {timeout} s.") from None


def find_chromium(playwright):
    for name in ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path):
        if path := shutil.which(name):
            return path
    raise NoBrowser("needs Chromium: put it on PATH, or run `python -m playwright install chromium`")


@contextmanager
def serve(base, program=None):
    """Run the command, with all of Jupyter's files under `base`. Yields its folder, address and token."""
    for name, values in SETTINGS.items():
        path = base / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    env = {name: value for name, value in os.environ.items() if not name.startswith("JUPYTER")}
    env |= {
        "IPYTHONDIR": str(base / "ipython"),
        "JUPYTER_CONFIG_DIR": str(base / "config"),
        "JUPYTER_DATA_DIR": str(base / "data"),
        "JUPYTERLAB_SETTINGS_DIR": str(base / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(base / "workspaces"),
    }
    here = Path(sys.executable).parent
    program = program or shutil.which("autograd-clinic", path=f"{here}{os.pathsep}{here / 'Scripts'}")
    assert program, f"The course is not installed for {sys.executable}. Run `python start.py test`."
    folder, log = base / "notebooks", base / "lab.log"
    options = ["--no-browser", "--allow-root", "--port=0", "--LabApp.expose_app_in_browser=True"]
    options += ["--LabApp.extension_manager=readonly"]  # the default one asks PyPI for its catalogue
    with log.open("wb") as output:
        process = psutil.Popen(
            [program, "lab", str(folder), *options],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        info = wait_for_server(process, base, log)
        yield folder, f"http://127.0.0.1:{info['port']}", info["token"]
    finally:
        _stop(process)


def wait_for_server(process, base, log):
    """Jupyter's record of its port, token and pid, once it listens. It logs its address before either."""
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        for record in base.glob("data/runtime/jpserver-*.json"):
            with suppress(json.JSONDecodeError, OSError):  # half written, or not listening yet
                info = json.loads(record.read_text())
                socket.create_connection(("127.0.0.1", info["port"]), timeout=5).close()
                return info
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text(errors='replace')}")


def _stop(process):
    """End the server and its kernels, which live in process groups of their own."""
    family = []
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=5)


@contextmanager
def running_lab(program=None):
    """A `Lab` on a temporary folder. Raises NoBrowser before any server is started."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(playwright), args=CHROMIUM_FLAGS) as browser,
        tempfile.TemporaryDirectory(prefix="clinic-lab-", ignore_cleanup_errors=True) as base,
        serve(Path(base), program) as server,
    ):
        # The margins are for JupyterLab's bars, which the screenshots leave out.
        page = browser.new_page(viewport={"width": WIDTH + 78, "height": HEIGHT + 122})
        page.set_default_timeout(120_000)
        yield Lab(page, *server)


def _interrupt(number, frame):
    """Tidy up after Ctrl-C or `timeout`. The latter signals twice, which must not cut that short."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main():
    parser = argparse.ArgumentParser(description="Save a notebook, as JupyterLab renders it, as pictures.")
    parser.add_argument("notebook", help="a lesson's name without .ipynb, or the path of a notebook")
    parser.add_argument("outdir", type=Path)
    parser.add_argument("--dark", action="store_true", help="use the dark theme")
    parser.add_argument("--no-run", action="store_true", help="show the stored outputs")
    parser.add_argument("--program", help="the autograd-clinic of another environment, such as conda's")
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        with running_lab(arguments.program) as lab:
            lab.open(arguments.notebook)
            if arguments.dark:
                lab.theme("dark")
            try:
                if not arguments.no_run:
                    lab.run_all()
            except (AssertionError, TimeoutError) as error:
                failure = str(error)  # the pictures of a failed run are worth having too
            else:
                failure = None
            print(*lab.screenshots(arguments.outdir), sep="\n")
            return failure
    except (NoBrowser, FileNotFoundError) as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
