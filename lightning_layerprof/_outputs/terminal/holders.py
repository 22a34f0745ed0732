"""The summary's table of the holders of memory."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import ConsoleOptions
from rich.segment import Segment

from ..._analysis.analysis import Analysis
from ..._data.units import label, percent, size
from .table import Column, aligned

_ROWS = 6


def holders_table(analysis: Analysis, options: ConsoleOptions) -> Iterator[Segment]:
    """Yields the largest holders of the latest census, one row for the rest, and their total."""
    if (census := analysis.whole.run.census) is None or not census.nbytes:
        return
    leak = analysis.whole.run.leak
    shown = [
        each
        for at, each in enumerate(census.holders)
        if at < _ROWS or (leak and leak.holder and leak.holder.key == each.key)
    ]
    rows = [(label(each.title), each.nbytes, each.growth) for each in shown]
    if rest := len(census.holders) - len(shown):
        rows.append((f"{rest} more", census.nbytes - sum(each.nbytes for each in shown), None))
    names, sizes, growths = zip(*rows, ("total", census.nbytes, None), strict=True)
    when = "" if census.step is None else f" at step {census.step}"
    columns = [
        Column(f"Holders of memory on {census.device}{when}", names, False, "cyan"),
        Column("size", [*map(size, sizes)]),
        Column("share", [percent(nbytes / census.nbytes) for nbytes in sizes]),
    ]
    if any(growths):
        columns.append(Column("growth a step", [f"{'+' * (each > 0)}{size(each)}" if each else "" for each in growths]))
    yield from aligned(columns, options)
