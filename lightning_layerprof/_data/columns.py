"""The column catalogue: each public column's unit, and how it combines over layers."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from .records import TENSOR_KINDS

Unit = Literal["text", "ms", "bytes", "count", "flops", "flops/s", "share", "number", "shapes"]
Reduction = Literal["sum", "own", "max", "none"]
SHARE_SUFFIX = "_share"


class Column(NamedTuple):
    """Describes a public column: its unit, and how it combines over layers."""

    unit: Unit
    reduction: Reduction = "none"
    """sum: adds up, over the tree too. own: adds up over a group, but a parent has only its own. max: a peak."""


def _each(column: Column, names: str) -> dict[str, Column]:
    return dict.fromkeys(names.split(), column)


TENSOR_STATISTICS = ("rms", "min", "max", "mean", "nonfinite")

# In the order in which tables list them.
CATALOGUE: dict[str, Column] = {
    **_each(Column("text"), "name type function layer status kind"),
    **_each(Column("count"), "call depth count"),
    "calls": Column("count", "own"),
    "device": Column("text"),
    **_each(Column("ms", "sum"), "forward_ms backward_ms recompute_ms optimizer_ms total_ms host_ms device_ms"),
    **_each(Column("flops", "sum"), "forward_macs backward_macs recompute_macs total_macs"),
    **_each(Column("flops", "sum"), "forward_flops backward_flops recompute_flops optimizer_flops total_flops"),
    "flops_per_s": Column("flops/s"),
    "utilization": Column("share"),
    "intensity": Column("number"),
    **_each(Column("ms", "sum"), "ideal_ms headroom_ms"),
    **_each(Column("text"), "bound compute_dtype"),
    **_each(Column("bytes", "sum"), "read_bytes written_bytes activation_bytes allocated_bytes"),
    "peak_bytes": Column("bytes", "max"),
    "held_at_peak_bytes": Column("bytes", "sum"),
    **_each(Column("count", "sum"), "params trainable_params"),
    **_each(Column("bytes", "sum"), "param_bytes grad_bytes optimizer_bytes"),
    "dtype": Column("text"),
    **_each(Column("shapes"), "shape input_shapes output_shapes"),
    **{
        f"{kind}_{statistic}": Column("count" if statistic == "nonfinite" else "number")
        for kind in TENSOR_KINDS
        for statistic in TENSOR_STATISTICS
    },
    **_each(Column("text"), "trainable has_formula estimated incomplete"),
    # Of a comparison.
    **_each(Column("ms"), "baseline_ms change_ms noise_ms tolerance_ms"),
    "change": Column("share"),
    **_each(Column("bytes"), "change_activation_bytes change_held_at_peak_bytes"),
    "change_flops": Column("flops"),
    # Of the clock on every step.
    "step_ms": Column("ms"),
    "reserved_bytes": Column("bytes"),
    **_each(Column("text"), "sampled slow"),
    **_each(Column("number"), "items_per_s tokens_per_s"),
    # Of a census.
    "bytes": Column("bytes"),
    "tensors": Column("count"),
    **_each(Column("bytes"), "graph_bytes growth_bytes"),
    # Of the whole step alone.
    **_each(Column("ms"), "latency_ms data_ms communication_ms hidden_communication_ms idle_ms overlap_ms"),
    "rss_bytes": Column("bytes"),
    "cpu_percent": Column("number"),
    **_each(Column("share"), "kernel_coverage formula_coverage overhead padding"),
}


def unit_of(column: str) -> Unit:
    """Returns the unit of a column, which may be a `_share` column."""
    return "share" if column.endswith(SHARE_SUFFIX) else CATALOGUE[column].unit


def is_numeric(column: str) -> bool:
    """Returns whether a column holds numbers."""
    return unit_of(column) not in ("text", "shapes")


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    """Raises a ValueError that suggests the closest choice if `value` is not in `choices`. `what` names the value."""
    allowed = list(choices)
    if value in allowed:
        return
    known = [str(choice) for choice in allowed]
    close = difflib.get_close_matches(str(value), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close and close[0] != value else ""
    raise ValueError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(known)}")
