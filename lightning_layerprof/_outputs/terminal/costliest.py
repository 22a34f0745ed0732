"""The summary's table of the rows with the largest own costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.cells import cell_len
from rich.console import ConsoleOptions
from rich.segment import Segment
from rich.style import Style

from ..._analysis.analysis import Analysis
from ..._analysis.names import adds_to_name, readable_name
from ..._analysis.tables.grid import Row
from ..._data.records import BRACKETS
from ..._data.units import label, readable
from .console import bar
from .shortening import shortened, shortened_path
from .table import GAP, Column, aligned, width_of

_ROWS = 10
_LEAST_BRACKET = 0.01  # Of the step. A smaller row in brackets, such as (data), goes into the rest.
_LARGE_SHARE = 0.1  # Of the step's work: a row with as much has its main operator named.
_LARGE_PART = 0.05  # Of the step: a phase that takes as much gets a column.
_NAME_WIDTH = 34  # Figures give way until the names have this much, or all that they need.
_LEAST_PATH_WIDTH = 14
_COSTS = ("total_ms", "total_flops", "activation_bytes", "allocated_bytes", "held_at_peak_bytes")
# What rows can be ranked by, with the heading of its share.
_RANKINGS = {"total_ms_share": "share", "held_at_peak_bytes_share": "of peak", "total_flops_share": "of FLOPs"}
_DROP_ORDER = ("bar", "recompute_ms", "optimizer_ms", "total_flops", "memory", "backward_ms", "forward_ms")


def summed(name: str, rows: Sequence[Row], columns: Sequence[str]) -> Row:
    """Returns a row with the sums of these columns. A sum that lacks an unknown part is marked as incomplete."""
    found: Row = {"name": name, "estimated": [], "incomplete": []}
    for column in columns:
        values = [row[column] for row in rows if row.get(column) is not None]
        found[column] = sum(values) if values else None
        found["estimated"] += [column] * any(column in row["estimated"] for row in rows)
        is_partial = len(values) < len(rows) or any(column in row["incomplete"] for row in rows)
        found["incomplete"] += [column] * is_partial
    return found


class Costliest:
    """Lays out the ten costliest groups of layers, or operators if there are no layers, with the rest and the total."""

    def __init__(self, analysis: Analysis, operators: Mapping[str, str]) -> None:
        """Ranks the rows. `operators` has the main operator of each group that has one."""
        self._analysis = analysis
        step = analysis.mean_step
        self._has_layers = len(analysis.latest.model.layers) > 1 or bool(step["calls"])
        if step["total_ms"] is not None:
            share = "total_ms_share"
        elif analysis.data.run.is_estimate and self._has_layers:
            share = "held_at_peak_bytes_share"
        else:
            share = "total_flops_share"
        self._share = share
        grid = analysis.table("group" if self._has_layers else "op").having(share)
        ranked = sorted(grid.rows, key=lambda row: -(row[share] or 0))
        layers = [row["name"] for row in ranked if row[share] and row["name"] not in BRACKETS][:_ROWS]
        brackets = [row["name"] for row in ranked if row["name"] in BRACKETS and (row[share] or 0) >= _LEAST_BRACKET]
        self._rows = [row for row in ranked if row["name"] in (*layers, *brackets)]
        columns = [name for name in grid.columns if name == share or name in grid.totals]
        rest = [
            row
            for row in ranked
            if row["name"] not in (*layers, *brackets) and any(row[name] for name in _COSTS if name in row)
        ]
        self._footer = [summed(f"{len(rest)} more", rest, columns)] * bool(rest)
        total = summed("total", [*self._rows, *rest], columns)
        self._footer.append(
            total
            | {name: step[name] for name in ("estimated", "incomplete")}
            | {share: total[share] and round(total[share], 9)}
        )
        work = sum(row[share] or 0 for row in ranked if row["name"] != "(idle)")
        large = [row["name"] for row in self._rows if row[share] >= _LARGE_SHARE * work and self._has_layers]
        self._operators = {name: operators[name] for name in large if name in operators}

    def table(self, options: ConsoleOptions) -> tuple[list[Segment], list[str]]:
        """Returns the table, and its cells, whose marks need a legend."""
        rows, figures = self._rows, self._figures(options)
        heading = "Costliest layers (own cost)" if self._has_layers else "Costliest operators"
        paths = [readable_name(self._analysis, row["name"]) for row in rows]
        needed = max(map(cell_len, (heading, *self._names(rows, paths, options.max_width, options))))

        def room() -> int:
            return options.max_width - width_of([*figures.values()]) - GAP

        for key in _DROP_ORDER:
            if room() < (needed if key == "bar" else min(needed, _NAME_WIDTH, options.max_width * 2 // 5 - 4)):
                figures.pop(key, None)
        names = [*self._names(rows, paths, room(), options), *(row["name"] for row in self._footer)]
        table = list(Segment.split_lines(aligned([Column(heading, names, False, "cyan"), *figures.values()], options)))
        table[-1] = list(Segment.apply_style(table[-1], Style(bold=True)))
        for index, row in reversed(list(enumerate(rows))):
            if operator := self._operators.get(row["name"]):
                table.insert(index + 2, [Segment(shortened(f"  mainly {operator}", options.max_width, options))])
        segments = [segment for line in table for segment in (*line, Segment.line())]
        return segments, [cell for column in figures.values() for cell in column.cells]

    def _figures(self, options: ConsoleOptions) -> dict[str, Column]:
        rows, total = [*self._rows, *self._footer], self._footer[-1]

        def column(heading: str, name: str) -> Column:
            # A row in brackets, such as (idle), has no forward pass to speak of.
            return Column(
                heading, ["" if row["name"] in BRACKETS and not row[name] else readable(row, name) for row in rows]
            )

        figures = {
            f"{phase}_ms": column(phase, f"{phase}_ms") for phase in ("forward", "backward") if total[f"{phase}_ms"]
        }
        for name, heading in (("recompute_ms", "recompute"), ("optimizer_ms", "optimizer")):
            if (total[name] or 0) > _LARGE_PART * (total["total_ms"] or 0):
                figures[name] = column(heading, name)
        if total["total_ms"]:
            figures["total_ms"] = column("all", "total_ms")
        if self._share == "held_at_peak_bytes_share":
            figures["held_at_peak_bytes"] = column("at peak", "held_at_peak_bytes")
        figures["share"] = column(_RANKINGS[self._share], self._share)
        bars = [bar(row[self._share], 10, options.ascii_only) for row in rows[:-1]]
        figures["bar"] = Column("", [*bars, ""], False, "green")
        kept = self._analysis.mean_step["activation_bytes"] is not None
        heading, name = ("activations", "activation_bytes") if kept else ("allocated", "allocated_bytes")
        if self._has_layers and total.get(name):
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
