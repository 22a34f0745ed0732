"""Plots, with matplotlib."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._analysis.analysis import Analysis
from ..._analysis.tables.grid import Grid
from ..._data import units
from ..._data.records import PHASES
from .extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _figure(size: tuple[float, float], cmap: str) -> tuple[Figure, Any, Callable[[float], Any]]:
    pyplot = require("matplotlib.pyplot", "plot")
    colours = pyplot.get_cmap(cmap)
    figure, axes = pyplot.subplots(figsize=size, layout="constrained")
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes, colours


def bars(grid: Grid, column: str, count: int, size: tuple[float, float] | None, cmap: str) -> Figure:
    """Returns a horizontal bar chart of the `count` rows that are largest in `column`."""
    rows = grid.ranked(column, count, largest=True).rows
    if not rows:
        raise ValueError(f"There is nothing to plot: no row has a known {column}")
    figure, axes, colours = _figure(size or (8, 1.2 + 0.28 * len(rows)), cmap)
    values = [row[column] for row in rows]
    largest = max(map(abs, values)) or 1
    drawn = axes.barh(range(len(rows)), values, color=[colours(0.85 - 0.7 * abs(value) / largest) for value in values])
    axes.bar_label(drawn, [units.readable(row, column) for row in rows], padding=3)
    axes.set_yticks(range(len(rows)), [units.label(row["name"]) for row in rows], parse_math=False)
    axes.set_xticks([])
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.01)
    axes.set_title(f"{column} by {grid.by}", loc="left")
    axes.set_xlabel(grid.caption, loc="left", fontsize="small")
    return figure


def memory_over_step(analysis: Analysis, size: tuple[float, float], cmap: str) -> Figure:
    """Returns a chart of the memory in use over the latest sample, coloured by phase."""
    if not analysis.samples or not analysis.latest.timeline:
        raise ValueError("There is nothing to plot: this profile has no record of memory")
    sample = analysis.latest
    figure, axes, colours = _figure(size, cmap)
    ms, mebibytes = [ns / 1e6 for ns in sample.timeline["ns"]], [b / 2**20 for b in sample.timeline["bytes"]]
    named = set()
    for index, phase in enumerate(sample.timeline["phase"]):
        name = None if phase in named else PHASES[phase]
        named.add(phase)
        until = ms[index + 1] if index + 1 < len(ms) else ms[-1] * 1.01
        axes.fill_between(
            [ms[index], until], mebibytes[index], color=colours(phase / len(PHASES)), label=name, linewidth=0.3
        )
    axes.set(xlabel="ms into the step", ylabel="MiB in use", ylim=(0, None))
    axes.set_title(f"Memory in step {sample.step}: peak {units.size(sample.facts.peak_bytes or 0)}", loc="left")
    figure.legend(loc="outside right upper", frameon=False)
    return figure
