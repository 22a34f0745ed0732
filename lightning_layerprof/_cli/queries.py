"""The options that pick a table, which `show` and `export` share."""

from __future__ import annotations

import argparse

from .._analysis.analysis import KINDS
from .._analysis.tables.cube import STATS
from .._data.records import STAGES
from .._profile import Profile
from .._table import Table

SOURCE = "a saved profile, a log folder or a torch.profiler trace"
_TABLE_OPTIONS = ("by", "step", "stat", "own", "columns", "top", "sort", "name", "type", "depth")


def add_table_options(command: argparse.ArgumentParser) -> None:
    """Adds `--rank`, `--stage` and the options that choose a table's rows and columns."""
    command.add_argument("--rank", type=int, help="one rank; default: the mean of all")
    command.add_argument("--stage", choices=STAGES, help="default: train, or else the first that has samples")
    table = command.add_argument_group("table options")
    table.add_argument("--by", choices=KINDS, help="what a row is; default: layer")
    table.add_argument("--step", type=int, help="show the sample of this step alone")
    table.add_argument("--stat", choices=STATS, help="how the samples are combined; default: mean")
    table.add_argument(
        "--own", action="store_true", default=None, help="give each layer's own cost, without its submodules"
    )
    table.add_argument("--columns", metavar="A,B", help="the columns to keep")
    table.add_argument("--top", type=int, metavar="N", help="keep the N rows that are largest in the --sort column")
    table.add_argument("--sort", metavar="COLUMN", help="the column for --top; default: total_ms")
    table.add_argument("--name", metavar="GLOB", help="keep the rows whose name matches")
    table.add_argument("--type", metavar="GLOB", help="keep the layers whose type matches")
    table.add_argument("--depth", type=int, metavar="N", help="keep the layers down to this depth")


def wants_table(options: argparse.Namespace) -> bool:
    """Returns whether any table option was given. `--rank` and `--stage` do not count."""
    return any(getattr(options, name) is not None for name in _TABLE_OPTIONS)


def chosen_table(profile: Profile, options: argparse.Namespace) -> Table:
    """Returns the table that the options describe."""
    by = options.by or "layer"
    which = {name: getattr(options, name) for name in ("rank", "step", "stage")}
    table = profile.table(by, inclusive=not options.own, stat=options.stat or "mean", **which)
    table = table.where(type=options.type, name=options.name, depth=options.depth)
    if options.top is not None or options.sort:
        column = options.sort or {"parameter": "params", "step": "step_ms", "holder": "bytes"}.get(by, "total_ms")
        table = table.top(column, len(table) if options.top is None else options.top)
    return table.select(*(name.strip() for name in options.columns.split(","))) if options.columns else table
