"""A finished table: plain rows, and the queries on them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from ..._data.columns import CATALOGUE, SHARE_SUFFIX, check_choice, is_numeric, unit_of
from .cube import Cube
from .groups import group_aliases

Row: TypeAlias = dict[str, Any]
MARK_COLUMNS = ("estimated", "incomplete")
_WHOLE_UNITS = ("bytes", "count", "flops")


@dataclass(frozen=True)
class Grid:
    """Holds the rows behind a `Table`.

    They keep all columns, so a selection can still be filtered, sorted and marked.
    """

    by: str
    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    totals: Mapping[str, float | None] = field(default_factory=dict)
    inclusive: bool = False
    caption: str = ""
    chosen: tuple[str, ...] | None = None  # By `select`.
    highlighted: tuple[str, ...] = ()  # Sorted by, or added: shown even in a brief view.

    @property
    def visible(self) -> tuple[str, ...]:
        """Returns the selected columns, or all of them if none were selected."""
        return self.columns if self.chosen is None else self.chosen

    def plain_rows(self) -> list[Row]:
        """Returns copies of the rows with only the visible columns. A user may change them."""
        return [{column: copy.copy(row[column]) for column in self.visible} for row in self.rows]

    def select(self, columns: tuple[str, ...]) -> Grid:
        """Returns a grid that shows only `name` and these columns."""
        grid = self
        for column in columns:
            grid = grid.having(column)
        return replace(grid, chosen=tuple(dict.fromkeys(("name", *columns))))

    def having(self, column: str) -> Grid:
        """Returns a grid that has `column`, and computes it if it is a summable column's name followed by `_share`."""
        base = column.removesuffix(SHARE_SUFFIX) if isinstance(column, str) else column
        if column in self.columns or base not in self.columns or base not in self.totals:
            check_choice("column", column, self.columns)
            return self
        total = self.totals[base]
        rows = []
        for row in self.rows:
            marks = {name: [*row[name], column] for name in MARK_COLUMNS if base in row.get(name, ())}
            rows.append({**row, **marks, column: None if row[base] is None or not total else row[base] / total})
        return replace(self, columns=(*self.columns, column), rows=tuple(rows))

    def where(self, kind: str | type | None, name: str | None, depth: int | None) -> Grid:
        """Returns a grid with the rows that pass all the given filters. See `Table.where`."""
        for keyword, value, kinds, wanted in (
            ("type", kind, str | type, "a class or a glob of its name"),
            ("name", name, str, "a glob"),
            ("depth", depth, Real, "a number"),
        ):
            if value is not None and not isinstance(value, kinds):
                raise TypeError(f"{keyword} must be {wanted}, not {value!r}")
        rows = self.rows
        if kind is not None:
            column = "name" if self.by == "type" else "type"
            self._need(column, "type")
            pattern = kind.__name__ if isinstance(kind, type) else kind
            rows = tuple(row for row in rows if _matches(row[column], pattern))
        if name is not None:
            rows = tuple(row for row in rows if any(_matches(n, name) for n in (row["name"], *row.get("_aliases", ()))))
        if depth is not None:
            self._need("depth", "depth")
            rows = tuple(row for row in rows if row["depth"] <= depth)
        return replace(self, rows=rows)

    def ranked(self, column: str, count: int, largest: bool) -> Grid:
        """Returns a grid with the `count` largest or smallest rows by `column`, without those where it is unknown."""
        grid = self.having(column)
        if not is_numeric(column):
            raise ValueError(f"Cannot rank by {column!r}, which is not a number")
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
            raise ValueError(f"n must be a whole number, 0 or more, not {count!r}")
        rows = sorted(
            (row for row in grid.rows if row[column] is not None), key=lambda row: row[column], reverse=largest
        )
        return replace(grid, rows=tuple(rows[:count]), highlighted=(*grid.highlighted, column))

    def _need(self, column: str, keyword: str) -> None:
        if column not in self.columns:
            raise ValueError(f"A table by {self.by} cannot be filtered by {keyword}")


def _matches(text: str | None, pattern: str) -> bool:
    # A name can itself hold brackets, which a glob would read as a set.
    return text is not None and (text == pattern or fnmatchcase(text, pattern))


def plain_number(value: float, column: str) -> float | None:
    """Returns None for NaN, an int for a whole number of bytes, FLOPs or items, and otherwise the float."""
    if value != value:
        return None
    return int(value) if unit_of(column) in _WHOLE_UNITS and value.is_integer() else value


def rows_of(cube: Cube, stat: str) -> tuple[tuple[str, ...], tuple[Row, ...]]:
    """Reduces a cube with `stat`. Returns its public columns in the catalogue's order, and its rows."""
    figures = [column for column in CATALOGUE if column in cube.values]
    present = {*figures, *(cube.labels[0] if cube.labels else CATALOGUE), *MARK_COLUMNS}
    rows: list[Row] = [{**label, "estimated": [], "incomplete": []} for label in cube.labels]
    is_by_group = bool(rows) and {"depth", "count"} <= rows[0].keys()
    for model in {id(sample.model): sample.model for sample in cube.samples}.values() if is_by_group else ():
        aliases = group_aliases(model)
        for row in rows:
            row["_aliases"] = {*row.get("_aliases", ()), *aliases.get(row["name"], ())}
    for column in figures:
        values = cube.reduced(column, stat)
        for row, value in zip(rows, values.tolist(), strict=True):
            row[column] = plain_number(value, column)
        estimated, incomplete = cube.estimated.get(column), cube.incomplete.get(column)
        if stat == "sum":
            incomplete = np.asarray(np.isnan(cube.values[column]).any(axis=0) | cube.incomplete.get(column, False))
        for name, marked in zip(MARK_COLUMNS, (estimated, incomplete), strict=True):
            for index in () if marked is None else np.flatnonzero(marked & ~np.isnan(values)):
                rows[index][name].append(column)
    return tuple(column for column in CATALOGUE if column in present), tuple(rows)
