"""What the outputs that are meant for reading have in common."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

from .._analysis.analysis import Analysis
from .._analysis.names import readable_name
from .._analysis.ranks import rank_spread
from .._analysis.tables.grid import Grid
from .._analysis.tables.operators import LayerOp
from .._data import units

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z0-9])")
_OF_LAYERS = ("forward_ms", "backward_ms", "activation_bytes", "total_flops")
_MAIN_COLUMNS = {
    "layer": _OF_LAYERS,
    "group": _OF_LAYERS,
    "type": _OF_LAYERS,
    "op": ("calls", "forward_ms", "backward_ms", "total_ms", "total_flops"),
    "call": ("call", "device", "forward_ms", "backward_ms", "forward_macs"),
    "parameter": ("shape", "dtype", "params", "params_share", "param_bytes"),
    "phase": ("total_ms", "total_flops", "peak_bytes"),
    "step": ("step_ms", "data_ms", "peak_bytes", "sampled", "slow"),
    "stage": ("count", "total_ms", "total_ms_share"),
    "holder": ("bytes", "bytes_share", "tensors", "growth_bytes"),
    "line": ("function", "layer", "total_ms"),
    "label": ("calls", "forward_ms", "backward_ms", "total_ms", "total_flops"),
}


def main_columns(grid: Grid) -> tuple[str, ...]:
    """Returns the selected columns, or else as many as can be read at a glance."""
    if grid.chosen is not None:
        return grid.chosen
    main = ["name", *_MAIN_COLUMNS[grid.by]]
    if any(row.get("device_ms") is not None for row in grid.rows):
        main = [column for column in main if column not in ("forward_ms", "backward_ms") or grid.by != "op"]
        main.append("host_ms")
    return tuple(column for column in dict.fromkeys((*main, *grid.highlighted)) if column in grid.columns)


def text_rows(grid: Grid, columns: Sequence[str]) -> list[list[str]]:
    """Returns these columns of each row as formatted text."""
    return [[units.readable(row, column) for column in columns] for row in grid.rows]


def marks_legend(cells: Sequence[str]) -> str:
    """Returns a sentence that explains the marks (~, > and ?) that occur in these cells."""
    meanings = {"~": "~ is approximate", ">": "> lacks some parts", units.UNKNOWN: "? is unknown"}
    used = [meaning for mark, meaning in meanings.items() if any(cell.startswith(mark) for cell in cells)]
    return f"{', '.join(used)}." if used else ""


def legend(grid: Grid, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns the text below a table: its caption, how FLOPs are counted, and what its marks mean."""
    counts_arithmetic = rows and any(column.endswith(("macs", "flops")) for column in columns)
    marks = marks_legend([cell for row in rows for cell in row[1:]])
    return " ".join(filter(None, (grid.caption, units.CONVENTION if counts_arithmetic else "", marks)))


def first_sentence(message: str) -> tuple[str, str]:
    """Splits a finding's message into its first sentence, which is the evidence, and the rest."""
    end = _SENTENCE_END.search(message)
    return (message[: end.start()], message[end.start() :]) if end else (message, "")


def without_findings(analysis: Analysis) -> str:
    """Returns the line that is shown when there are no findings. It names the largest own cost."""
    rows = analysis.table("group").ranked("total_ms_share", 1, largest=True).rows
    if not rows:
        return "No findings."
    name, share = readable_name(analysis, rows[0]["name"]), units.readable(rows[0], "total_ms_share")
    return f"The largest own cost is {name}, with {share} of the step. No findings."


def about_ranks(analysis: Analysis) -> str:
    """Returns a line on how long the ranks work and whether one straggles, or "" for a single rank."""
    spread = rank_spread(analysis.data)
    if spread is None:
        return ""
    busy = spread.busy_ms
    order = sorted(busy, key=busy.__getitem__)
    low, high = (f"{units.duration(busy[rank])} (rank {rank})" for rank in (order[0], order[-1]))
    median = f", median {units.duration(statistics.median(busy.values()))}" if len(busy) > 2 else ""
    text = f"{len(busy)} ranks work {low} to {high} a step{median}."
    if (slow := spread.straggler) is not None:
        return f"{text} Rank {slow.rank} straggles, in {readable_name(analysis, slow.layer)}."
    return f"{text} None straggles." if spread.has_enough_samples else text


def operator_cells(op: LayerOp) -> tuple[str, ...]:
    """Returns an operator's name, phase, calls, time and FLOPs as text."""
    time = units.UNKNOWN if op.ms is None else "~" * op.shared + units.duration(op.ms)
    is_counted = op.op and op.phase in ("forward", "backward", "recompute")
    flops = "" if not is_counted else units.UNKNOWN if op.flops is None else units.amount(op.flops)
    return units.label(op.op or "(between operators)"), op.phase, f"{op.calls:g}" if op.calls else "", time, flops
