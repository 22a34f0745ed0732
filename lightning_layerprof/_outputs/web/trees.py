"""The module tree for the web view, folded and not, with the figures of the public tables."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._analysis.analysis import Analysis
from ..._analysis.names import adds_to_name, display_name
from ..._analysis.tables.cube import Array
from ..._analysis.tables.grid import Row
from ..._analysis.tables.operators import operators_by_layer, with_rest_summed
from ..._data import units
from ..readable import operator_cells

_COLUMNS = (
    *("calls", "forward_ms", "backward_ms", "recompute_ms", "optimizer_ms", "total_ms", "host_ms", "headroom_ms"),
    *("forward_flops", "backward_flops", "total_flops", "activation_bytes", "held_at_peak_bytes", "params"),
)
_HISTORY_POINTS = 60
_OPERATORS = 12
_MEANINGS = {
    "(outside layers)": "Work in no layer's call, such as a loss function or the loop itself.",
    "(data)": "Fetching the batch and moving it to the device.",
    "(communication)": "Collectives, and waiting for them.",
    "(callbacks)": "Other callbacks, and the module's own hooks.",
    "(idle)": "Time in which the GPU ran no kernel, as it waited for the host.",
    "(unattributed)": "Work or memory whose origin was not recorded.",
}


def trees(analysis: Analysis) -> dict[str, Any]:
    """Returns the nodes of the tree of layers and of the tree of groups.

    Parents come before their children. A group that is just one layer is given as that layer's name.
    """
    steps = analysis.data.steps
    picks = np.unique(np.linspace(0, len(steps) - 1, _HISTORY_POINTS).round().astype(int))
    layers, groups = (_nodes(analysis, by, picks) for by in ("layer", "group"))
    main = "total_flops" if analysis.total("total_ms") is None else "total_ms"
    costliest = analysis.costliest("group", main, 1)
    return {
        "steps": [steps[index] for index in picks],
        "columns": _COLUMNS,
        "main": main,
        "whole": _figures(analysis.mean_step, analysis.mean_step),
        "layers": [node | {"group": analysis.groups.get(name, name)} for name, node in layers.items()],
        "groups": [name if node == layers.get(name) else node for name, node in groups.items()],
        "costliest": costliest[0]["name"] if costliest else "",
    }


def _nodes(analysis: Analysis, by: str, picks: Array) -> dict[str, dict[str, Any]]:
    def costs(inclusive: bool) -> list[tuple[Row, dict[str, Any]]]:
        histories = analysis.cube(by, inclusive).by_step("total_ms")[picks].T.tolist()
        return [
            (row, {"figures": _figures(row, analysis.mean_step), "history": [_three_digits(ms) for ms in history]})
            for row, history in zip(analysis.table(by, inclusive).rows, histories, strict=True)
        ]

    operators = operators_by_layer(analysis.with_operators, analysis.groups if by == "group" else None)
    nodes = {}
    for (row, own), (_, inclusive) in zip(costs(False), costs(True), strict=True):
        name, kind = row["name"], row["type"]
        if kind is None and not any(row[column] for column in _COLUMNS):
            continue
        path, short, parent = display_name(analysis, name)
        count = f" ×{row['count']}" if row.get("count", 1) > 1 else ""  # noqa: RUF001
        nodes[name] = {
            "name": name,
            "parent": parent,
            "path": path,
            "short": short,
            "type": kind and units.label(kind),
            "typeAdds": adds_to_name(kind, short),
            "count": count,
            "about": f"{units.label(kind)}{count}{_shapes(row)}" if kind else _MEANINGS.get(name, ""),
            "own": own,
            "all": None if inclusive == own else inclusive,
            "ops": [operator_cells(op) for op in with_rest_summed(operators.get(name, []), _OPERATORS)],
        }
    return nodes


def _figures(row: Row, step: Row) -> list[tuple[float | None, str, str]]:
    """Returns, for each column, the value to sort and draw by, its text, and its share of the step as text."""

    def figure(column: str) -> tuple[float | None, str, str]:
        value, whole = row[column], step[column]
        share = units.percent(value / whole) if value is not None and whole else units.UNKNOWN
        return value and float(f"{value:.6g}"), units.readable(row, column), share

    return [figure(column) for column in _COLUMNS]


def _three_digits(ms: float) -> float | None:
    return None if ms != ms else float(f"{ms:.3g}")


def _shapes(row: Row) -> str:
    if row["input_shapes"] is None:
        return ""
    inputs, outputs = (
        units.UNKNOWN if row[side] is None else units.shapes(row[side]) or "nothing"
        for side in ("input_shapes", "output_shapes")
    )
    return f": {inputs} → {outputs}"
