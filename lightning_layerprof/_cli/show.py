"""`layerprof show`."""

from __future__ import annotations

import argparse

from .._outputs.terminal.views import VIEWS
from .opening import open_profile
from .queries import SOURCE, add_table_options, chosen_table, wants_table

HELP = "print a profile"


def add_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the arguments of `layerprof show`."""
    command.add_argument("path", metavar="PATH", help=SOURCE)
    command.add_argument("--view", choices=VIEWS, help="default: summary, or table if a table option is given")
    add_table_options(command)


def run(options: argparse.Namespace) -> int:
    """Prints the view or table that the options ask for, and returns the exit code."""
    if wants_table(options) and options.view not in (None, "table"):
        raise ValueError(f"the table options do not apply to --view {options.view}")
    profile = open_profile(options.path)
    if wants_table(options):
        chosen_table(profile, options).show()
    else:
        profile.show(options.view or "summary", rank=options.rank, stage=options.stage)
    return 0
