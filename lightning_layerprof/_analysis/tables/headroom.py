"""How fast each piece of work could be on this device, and what holds it back."""

from __future__ import annotations

from functools import lru_cache
from typing import Protocol

import numpy as np

from ..._data import records
from ..._data.records import PRODUCT_DTYPES, Ceilings, Run
from .cube import Array, Cube

BOUNDS = ("compute", "memory", "overhead")
_STARTING_MS = 0.01  # An operator with less to do than this takes longer to start than to run.
_UNCOUNTED = records.NO_FORMULA | records.UNKNOWN_READ | records.UNKNOWN_WRITTEN


class Rows(Protocol):
    """Gives the columns of rows of work by name, as `work.Work` does."""

    def __contains__(self, column: str) -> bool: ...
    def __getitem__(self, column: str) -> Array: ...


def peak_rate(run: Run) -> float | None:
    """Returns the device's peak FLOP/s: the maker's or the user's figure, or else the best that was measured."""
    return run.peak_flops or (max(run.ceilings.flops_per_s.values(), default=None) if run.ceilings else None)


def is_peak_measured(run: Run) -> bool:
    """Returns whether the peak rate was measured, and not given by the maker or the user."""
    return run.peak_flops is None and run.ceilings is not None


def by_row(work: Rows, ceilings: Ceilings | None) -> dict[str, Array]:
    """Returns summable figures for each row of work: MACs by dtype, the ideal time, and the time by what bounds it."""
    if "dtype" not in work:
        return {}
    dtype = work["dtype"]
    figures = {f"_macs {PRODUCT_DTYPES[n]}": work["macs"] * (dtype == n) for n in np.unique(dtype[dtype > 0]).tolist()}
    if ceilings is None or "ns" not in work:
        return figures
    # Work without products is measured against the rate of float32.
    rates = np.array([ceilings.flops_per_s.get(name or "float32", np.inf) for name in PRODUCT_DTYPES])[dtype]
    compute = 1000 * work["flops"] / rates
    memory = 1000 * (work["read"] + work["written"]) / ceilings.bytes_per_s
    ideal, ms = np.maximum(compute, memory), work["ns"] / 1e6
    is_unknown = (work["flags"] & _UNCOUNTED != 0) & np.isin(work["phase"], records.COUNTED_PHASES) | np.isinf(rates)
    is_small = (ideal < _STARTING_MS * np.maximum(work["calls"], 1)) & ~is_unknown
    is_large = ~is_small & ~is_unknown
    bounds = (is_large & (compute >= memory), is_large & (compute < memory), is_small)
    figures |= {f"_bound {name}": ms * where for name, where in zip(BOUNDS, bounds, strict=True)}
    return figures | {"ideal_ms": ideal, "_incomplete ideal_ms": is_unknown, "_bound unknown": ms * is_unknown}


def add_derived_columns(cube: Cube) -> None:
    """Adds `headroom_ms`, `bound` and `compute_dtype`, which follow from the sums of `by_row`."""
    values = cube.values
    values["headroom_ms"] = np.maximum(values["total_ms"] - values["ideal_ms"], 0)
    for column, prefix in (("bound", "_bound "), ("compute_dtype", "_macs ")):
        sums = {name.removeprefix(prefix): np.nansum(values[name], 0) for name in values if name.startswith(prefix)}
        names = tuple(sorted(sums, reverse=True))
        amounts = np.array([sums[name] for name in names]).reshape(len(names), len(cube.labels))
        order = np.argsort(-amounts, axis=0, kind="stable")
        ranked = np.where(np.take_along_axis(amounts, order, axis=0) > 0, order, -1)
        for label, its in zip(cube.labels, ranked.T.tolist(), strict=True):
            label[column] = _named(names, *(its if column == "compute_dtype" else its[:1]))


@lru_cache(maxsize=256)
def _named(names: tuple[str, ...], *positions: int) -> str | None:
    text = ", ".join(names[position] for position in positions if position >= 0)
    return None if text in ("", "unknown") else text
