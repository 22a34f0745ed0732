"""`layerprof export`."""

from __future__ import annotations

import argparse

from .._storage.files import same_file
from .._storage.run_file import find_profiles
from .opening import open_profile
from .queries import SOURCE, add_table_options, chosen_table, wants_table

HELP = "write a table, a report or a profile"


def add_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the arguments of `layerprof export`."""
    command.add_argument("path", metavar="PATH", help=SOURCE)
    command.add_argument(
        "out",
        metavar="OUT",
        help="a table as .csv, .md, .tex or .tree.json; the report as .html or the profile as .json, "
        "which are tables too if --rank or a table option is given",
    )
    add_table_options(command)


def run(options: argparse.Namespace) -> int:
    """Writes the table, report or profile that the options ask for, and returns the exit code."""
    if same_file(find_profiles(options.path)[0], options.out):
        raise ValueError(f"{options.out} is the file that is being read; name another")
    profile, out = open_profile(options.path), options.out.lower()
    whole = out.endswith((".html", ".json")) and not out.endswith(".tree.json")
    (profile if whole and not wants_table(options) and options.rank is None else chosen_table(profile, options)).save(
        options.out
    )
    return 0
