"""The `layerprof` command. Each command's file has its `HELP`, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import traceback
from collections.abc import Sequence

from .. import __version__
from . import check, compare, estimate, export, plan, run, show
from .streams import BAD_INPUT, complain, held_back

_COMMANDS = {
    "run": run,
    "show": show,
    "plan": plan,
    "estimate": estimate,
    "export": export,
    "compare": compare,
    "check": check,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="layerprof", description="Record, show, export and compare layer profiles.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        arguments = commands.add_parser(name, help=command.HELP)
        command.add_arguments(arguments)
        arguments.set_defaults(run=command.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that the arguments name, and returns its exit code."""
    try:
        with held_back("stderr"), held_back("stdout"):
            options = _parser().parse_args(arguments)
            # A script needs the real streams, and a check's lines must survive a crash in a later one.
            if options.command not in ("run", "check"):
                return int(options.run(options))
        return int(options.run(options))
    except (ImportError, OSError, ValueError) as error:
        complain(str(error))
        return BAD_INPUT
    except Exception:  # Python's own code for a crash is 1, which CI would take for a regression.
        complain(*traceback.format_exc().splitlines())
        return BAD_INPUT
