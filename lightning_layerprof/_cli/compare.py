"""`layerprof compare`."""

from __future__ import annotations

import argparse

from rich.text import Text

from .._analysis.comparison import judge
from .._outputs.exports.changes import as_json, as_markdown
from .._outputs.terminal.changes import Changes
from .._outputs.terminal.console import emit
from .opening import open_profile
from .streams import BAD_INPUT, REGRESSION, complain, write_utf8

HELP = "print what changed from one run to another"
_DOCUMENTS = {"markdown": as_markdown, "json": as_json}


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("baseline", metavar="A", help="the baseline")
    command.add_argument("path", metavar="B", help="the run after the change")
    command.add_argument(
        "--threshold",
        type=float,
        metavar="PERCENT",
        help="exit with 1 if B is slower by more than this percentage of A's step, or with 2 if it may be",
    )
    command.add_argument(
        "--memory-threshold",
        type=float,
        metavar="PERCENT",
        help="exit with 1 if the memory peak is higher by more than this percentage",
    )
    command.add_argument("--format", choices=("text", *_DOCUMENTS), default="text", help="default: text")


def run(options: argparse.Namespace) -> int:
    for flag, percent in (("--threshold", options.threshold), ("--memory-threshold", options.memory_threshold)):
        if percent is not None and not 0 <= percent < float("inf"):
            raise ValueError(f"{flag} must be a finite number, 0 or more, not {percent}")
    baseline = open_profile(options.baseline)
    # A pipe can be read only once.
    current = baseline if options.path == options.baseline else open_profile(options.path)
    grid = current.compare(baseline)._grid
    verdicts = judge(grid, options.threshold, options.memory_threshold)
    if options.format == "text":
        emit(Changes(grid))
        for verdict in verdicts:
            if verdict.result == "passed":
                emit(Text(f"passed: {verdict.message}"))
    else:
        write_utf8(_DOCUMENTS[options.format](grid, verdicts))
    for verdict in verdicts:
        if verdict.result != "passed":
            complain("unclear: " * (verdict.result == "unclear") + verdict.message)
    results = {verdict.result for verdict in verdicts}
    return REGRESSION if "failed" in results else BAD_INPUT if "unknown" in results else 0
