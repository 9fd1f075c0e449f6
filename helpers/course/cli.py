"""The `autograd-clinic` command. It starts quickly because it does not import torch."""

import argparse
import sys

from . import lab
from .errors import CommandError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autograd-clinic", description="The Autograd Clinic course.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    # FOLDER is not declared to argparse, which would take the 9999 of `--port 9999` for it.
    commands.add_parser(
        "lab",
        usage="%(prog)s [FOLDER] [JupyterLab options]",
        help="copy the notebooks to a folder and open JupyterLab there",
        description=f"Copy the notebooks to FOLDER (default: {lab.DEFAULT_FOLDER}) and open JupyterLab "
        "there. Notebooks that you have changed are never overwritten. "
        "Other options, such as --port 9999 or --no-browser, go to JupyterLab.",
    ).set_defaults(run=lambda arguments, rest: lab.run(rest))
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status."""
    arguments, rest = _parser().parse_known_args(argv)
    try:
        arguments.run(arguments, rest)
    except CommandError as error:
        print(f"autograd-clinic: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
