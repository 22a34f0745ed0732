"""One profile's figures, in the form in which they are compared."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ..tables.cube import Array, Cube, reduce
from ..tables.layers import RowSources

COUNTS = {
    "change_activation_bytes": "activation_bytes",
    "change_held_at_peak_bytes": "held_at_peak_bytes",
    "change_flops": "_model_flops",  # A baseline of format version 1 lacks the optimizer's.
}


class Side(NamedTuple):
    """Holds one row of one profile. The arrays have a value for each step in which its time is known."""

    times: Array
    rest: Array  # The time of everything else.
    ran: Array
    counts: dict[str, float]
    incomplete: frozenset[str] = frozenset()


UNKNOWN = Side(np.empty(0), np.empty(0), np.empty(0, bool), dict.fromkeys(COUNTS, math.nan))


def absent(step: Side) -> Side:
    """Returns the side of a layer that a profile lacks, given the side of that profile's whole step."""
    return Side(np.zeros_like(step.times), step.times, np.zeros_like(step.ran), dict.fromkeys(COUNTS, 0.0))


def sides(cube: Cube, merged: Mapping[str, str], at_peak: Mapping[Hashable, float]) -> dict[str, Side]:
    """Returns the side of each row by its name.

    Args:
        cube: The figures.
        merged: Maps a layer to the row that it is added to.
        at_peak: What each of the cube's rows holds at the peak that is compared. It is empty if there is none.
    """
    members = defaultdict(list)
    for index, row in enumerate(cube.labels):
        members[merged.get(row["name"], row["name"])].append(index)
    sources = RowSources(members.values())

    def combined(values: Array) -> Array:
        return np.where(
            sources.combine(~np.isnan(values), np.logical_or), sources.combine(np.nan_to_num(values)), np.nan
        )

    times, called = combined(cube.by_step("total_ms")), combined(cube.by_step("calls")) > 0
    rest = np.nansum(times, axis=1, keepdims=True) - times
    # Rows in brackets, and layers inside compiled code, have time without calls.
    ran = np.where(called.any(axis=0), called, times > 0)
    counted = ran | ~ran.any(axis=0)
    counts = {
        column: reduce(np.where(counted, combined(cube.by_step(COUNTS[column])), np.nan), "median")
        for column in ("change_activation_bytes", "change_flops")
    }
    counts["change_held_at_peak_bytes"] = combined(
        np.array([[at_peak.get(key, 0) if at_peak else np.nan for key in cube.keys]])
    )[0]
    marks = {column: sources.combine(marked, np.logical_or) for column, marked in cube.incomplete.items()}
    timed = ~np.isnan(times)
    return {
        name: Side(
            times[timed[:, index], index],
            rest[timed[:, index], index],
            ran[timed[:, index], index],
            {column: float(values[index]) for column, values in counts.items()},
            frozenset(column for column, marked in marks.items() if marked[index]),
        )
        for index, name in enumerate(members)
    }
