"""What a tracker gets as a run ends."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..._analysis.analysis import Analysis
from ..._data.records import TRAIN, ProfileData
from ..web import report


class PlainTable(NamedTuple):
    """Holds a table in the plain form that trackers accept."""

    columns: list[str]
    rows: list[list[Any]]  # Numbers, text, and None for what is unknown.


@dataclass
class Results:
    """Builds the tables and the report of a finished run, once for all trackers."""

    data: ProfileData

    @cached_property
    def tables(self) -> dict[str, PlainTable]:
        """Returns the layer table of each stage, by its title."""
        return {
            "layers" if stage == TRAIN else f"layers_{stage}": _layers(Analysis(self.data, stage))
            for stage in self.data.stages
        }

    @cached_property
    def report(self) -> str:
        """Returns the offline report as HTML."""
        return report.page(Analysis(self.data), None)


def _layers(analysis: Analysis) -> PlainTable:
    grid = analysis.table("layer", True, "mean")
    return PlainTable(list(grid.visible), [[_cell(value) for value in row.values()] for row in grid.plain_rows()])


def _cell(value: object) -> object:
    """Turns a list into text. A tracker wants one type in a column, which lists of different depths are not."""
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
