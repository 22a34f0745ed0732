"""`layerprof check`."""

from __future__ import annotations

import argparse

from .streams import held_back

HELP = "compare the profiler's figures on this machine with independent measures"
_FAILED = 1


def add_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the options of `layerprof check`."""
    command.add_argument("--device", metavar="D", help="such as cuda:1 or cpu; default: the best one present")


def run(options: argparse.Namespace) -> int:
    """Runs the checks, and returns 1 if any failed."""
    from .._check.report import run_checks  # It imports torch, which the other commands do without.

    say = held_back("stdout")(print)  # One line at a time.
    with held_back("stderr"):
        return 0 if run_checks(options.device, say) else _FAILED
