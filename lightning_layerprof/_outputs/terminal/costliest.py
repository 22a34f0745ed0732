"""The summary's table of the rows with the largest own costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.cells import cell_len
from rich.console import ConsoleOptions
from rich.segment import Segment

from ..._analysis.analysis import Analysis
from ..._analysis.names import adds_to_name, readable_name
from ..._analysis.tables.grid import Row
from ..._data.records import BRACKETS
from ..._data.units import label, readable
from .console import bar
from .shortening import shortened, shortened_path
from .table import GAP, Column, aligned, width_of

_LEAST_SHARE = 0.001
_LARGE_SHARE = 0.1  # Of the step's work: a row with as much has its main operator named.
_LARGE_PART = 0.15  # Of the listed rows' time: a phase that takes as much gets a column.
_NAME_WIDTH = 34  # Figures give way until the names have this much, or all that they need.
_LEAST_PATH_WIDTH = 14
_DROP_ORDER = ("total_ms", "bar", "recompute_ms", "optimizer_ms", "total_flops", "memory", "backward_ms", "forward_ms")


class Costliest:
    """Lays out the table of the costliest groups of layers, or of operators if there are no layers."""

    def __init__(self, analysis: Analysis, operators: Mapping[str, str]) -> None:
        """Ranks the rows. `operators` has the main operator of each group that has one."""
        self._analysis = analysis
        step = analysis.mean_step
        self._has_layers = len(analysis.latest.model.layers) > 1 or bool(step["calls"])
        self._share = "total_ms_share" if step["total_ms"] is not None else "total_flops_share"
        grid = analysis.table("group" if self._has_layers else "op")
        ranked = grid.ranked(self._share, len(grid.rows), largest=True).rows
        self._rows = [row for row in ranked if row[self._share] >= _LEAST_SHARE] or list(ranked[:1])
        self._work = sum(row[self._share] for row in ranked if row["name"] != "(idle)")
        self._operators = operators if self._has_layers else {}

    def table(self, options: ConsoleOptions, lines: int) -> tuple[list[Segment], list[str]]:
        """Returns the table, with at most `lines` below its heading, and its cells, whose marks need a legend."""
        rows, operators = self._fitting(lines)
        figures = self._figures(rows, options)
        heading = "Costliest layers (own cost)" if self._has_layers else "Costliest operators"
        paths = [readable_name(self._analysis, row["name"]) for row in rows]
        needed = max(map(cell_len, (heading, *self._names(rows, paths, options.max_width, options))))

        def room() -> int:
            return options.max_width - width_of([*figures.values()]) - GAP

        for key in _DROP_ORDER:
            if room() < (needed if key == "total_ms" else min(needed, _NAME_WIDTH, options.max_width // 2 - 2)):
                figures.pop(key, None)
        columns = [Column(heading, self._names(rows, paths, room(), options), False, "cyan"), *figures.values()]
        table = list(Segment.split_lines(aligned(columns, options)))
        for index, operator in reversed(operators.items()):
            text = shortened(f"  mainly {operator}", options.max_width, options)
            table.insert(index + 2, [Segment(text)])
        segments = [segment for line in table for segment in (*line, Segment.line())]
        return segments, [cell for column in figures.values() for cell in column.cells]

    def _fitting(self, lines: int) -> tuple[list[Row], dict[int, str]]:
        """Returns the rows that fit, and by position their main operators, which take a line each."""
        rows: list[Row] = []
        operators: dict[int, str] = {}
        for row in self._rows:
            if len(rows) + len(operators) >= lines:
                break
            rows.append(row)
            has_room = len(rows) + len(operators) < lines and len(operators) < lines // 3
            if has_room and row[self._share] >= _LARGE_SHARE * self._work and row["name"] in self._operators:
                operators[len(rows) - 1] = self._operators[row["name"]]
        return rows, operators

    def _figures(self, rows: Sequence[Row], options: ConsoleOptions) -> dict[str, Column]:
        def column(heading: str, name: str) -> Column:
            # A row in brackets, such as (idle), has no forward pass to speak of.
            return Column(
                heading, ["" if row["name"] in BRACKETS and not row[name] else readable(row, name) for row in rows]
            )

        def total(name: str) -> float:
            return sum(row[name] or 0 for row in rows)

        figures = {
            f"{phase}_ms": column(phase, f"{phase}_ms") for phase in ("forward", "backward") if total(f"{phase}_ms")
        }
        for name, heading in (("recompute_ms", "recomp."), ("optimizer_ms", "optim.")):
            if total(name) > _LARGE_PART * total("total_ms"):
                figures[name] = column(heading, name)
        if total("total_ms"):
            figures["total_ms"] = column("total", "total_ms")
        figures["share"] = column("share" if total("total_ms") else "of FLOPs", self._share)
        bars = [bar(row[self._share], 10, options.ascii_only) for row in rows]
        figures["bar"] = Column("", bars, False, "green")
        kept = self._analysis.mean_step["activation_bytes"] is not None
        heading, name = ("activ.", "activation_bytes") if kept else ("allocated", "allocated_bytes")
        if self._has_layers and total(name):
            figures["memory"] = column(heading, name)
        figures["total_flops"] = column("FLOPs", "total_flops")
        return figures

    def _names(self, rows: Sequence[Row], paths: Sequence[str], width: int, options: ConsoleOptions) -> list[str]:
        if not self._has_layers:
            return [shortened(path, width, options) for path in paths]
        layers = [path for row, path in zip(rows, paths, strict=True) if row["name"] and row["name"] not in BRACKETS]
        names = []
        for row, path in zip(rows, paths, strict=True):
            count = f" x{row['count']}" if row["count"] > 1 else ""
            kind = f" {label(row['type'])}" if adds_to_name(row["type"], path) else ""
            kind = shortened(kind, max(width - len(count) - min(cell_len(path), _LEAST_PATH_WIDTH), 6), options)
            names.append(shortened_path(path, layers, width - cell_len(kind + count), options) + kind + count)
        return names
