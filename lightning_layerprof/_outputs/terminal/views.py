"""The views of a profile in the terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from ..._analysis.analysis import Analysis
from ..._analysis.tables.grid import Row
from ..._analysis.tables.operators import operators_by_layer
from ..._data import units
from ..._data.records import BRACKETS
from ..._data.units import label
from ..readable import operator_cells
from .summary import Summary
from .table import Column, TerminalTable, aligned


def _is_worth_a_line(row: Row) -> bool:
    return row["name"] not in BRACKETS or bool(row["total_ms"] or row["total_flops"])


def _table(analysis: Analysis) -> RenderableType:
    grid = analysis.table("layer", inclusive=True)
    return TerminalTable(replace(grid, rows=tuple(filter(_is_worth_a_line, grid.rows))))


def _in_tree_order(rows: list[Row]) -> list[Row]:
    """Sorts the rows so that each layer is followed by those below it.

    A trace's layers are listed as they first ran, which can part a child from its siblings.
    """
    position = {row["name"]: index for index, row in enumerate(rows)}

    def path(row: Row) -> list[int]:
        parts = row["name"].split(".")
        return [position.get(".".join(parts[: end + 1]), -1) for end in range(len(parts))]

    return sorted(rows, key=path)


def _tree(analysis: Analysis) -> RenderableType:
    grid = analysis.table("layer", inclusive=True)
    rows = _in_tree_order(list(filter(_is_worth_a_line, grid.rows)))
    names = [
        f"{'  ' * row['depth']}({label(row['name'].rpartition('.')[2])}): {label(row['type'])}"
        if row["depth"]
        else label(row["type"] or row["name"])
        for row in rows
    ]
    columns = ("total_ms", "params", "forward_macs", "activation_bytes")
    known = tuple(column for column in columns if analysis.total(column) is not None)
    return TerminalTable(replace(grid, rows=tuple(rows)).select(known), names)


def _flow(analysis: Analysis) -> RenderableType:
    grid = analysis.table("call", inclusive=True).select(("input_shapes", "output_shapes", "forward_ms"))
    tails = (label(row["name"].rpartition(".")[2] or row["type"]) for row in grid.rows)
    return TerminalTable(grid, ["  " * row["depth"] + tail for row, tail in zip(grid.rows, tails, strict=True)])


@dataclass
class _Operators:
    """Renders the `ops` view: each layer's operators, and then those that layers share."""

    analysis: Analysis

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        by_layer = operators_by_layer(self.analysis.with_operators)
        owners = dict.fromkeys([*self.analysis.latest.model.owner_names, *by_layer])
        rows: list[tuple[str, ...]] = []
        shared: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for owner in (owner for owner in owners if owner in by_layer):
            rows.append((label(owner), "", "", "", ""))
            for op in by_layer[owner]:
                name, *figures = operator_cells(op)
                rows.append((f"  {name}", *figures))
                if op.shared and op.op:
                    shared[op.op, op.phase][owner] = op.ms or 0
        headings = ("layer and operator", "phase", "calls", "time", "FLOPs")
        yield from aligned([Column(h, [row[i] for row in rows], i > 1) for i, h in enumerate(headings)], options)
        if shared:
            yield Text("\nShared among layers, whole", style="bold")
        for (name, phase), parts in sorted(shared.items(), key=lambda item: -sum(item[1].values())):
            layers = sorted(parts, key=lambda layer: -parts[layer])
            listed = ", ".join(map(label, layers[:6])) + (f" and {len(layers) - 6} more" if len(layers) > 6 else "")
            yield Text(f"{label(name)} ({phase}) {units.duration(sum(parts.values()))}: {listed}")
        basis = units.ESTIMATE if self.analysis.data.run.is_estimate else "Means per step."
        yield Text(f"{basis} ~ is a layer's part of a shared operator. {units.CONVENTION}", style="dim")


VIEWS: dict[str, Callable[[Analysis], RenderableType]] = {
    "summary": Summary,
    "tree": _tree,
    "table": _table,
    "flow": _flow,
    "ops": _Operators,
}


def render(view: str, analysis: Analysis) -> RenderableType:
    """Returns the named view, or the reason why there is no sample to show."""
    if not analysis.samples:
        return Summary(analysis)
    return VIEWS[view](analysis)
