"""What the terminal and a pull request show of a comparison."""

from __future__ import annotations

from typing import NamedTuple

from .._analysis.comparison import changed_rows
from .._analysis.tables.grid import Grid, Row
from .._data import units

_LISTED = 12
_COUNTS = {"change_activation_bytes": "activations", "change_flops": "FLOPs"}


class Digest(NamedTuple):
    """Holds a comparison as a short table of text, with a note to go below it."""

    headings: list[str]  # The first two columns are text, and the others figures.
    rows: list[list[str]]
    note: str


def digest(comparison: Grid) -> Digest:
    """Returns the digest of a comparison: the step, and the layers in which something changed."""
    step, *listed = changed_rows(comparison)
    rows = [step, *listed[:_LISTED]]
    headings = {"name": "name", "status": "", "baseline_ms": "before", "total_ms": "after", "change": "change"}
    if any(row["status"] == "unclear" and row["noise_ms"] is not None for row in rows):
        headings["noise_ms"] = "noise"
    headings |= {column: heading for column, heading in _COUNTS.items() if any(row[column] for row in rows)}
    cells = [[units.readable(row, column) for column in headings] for row in rows]
    return Digest([*headings.values()], cells, " ".join([*_remarks(step, len(listed)), comparison.caption]))


def _remarks(step: Row, changed: int) -> list[str]:
    remarks = []
    if peak := step["change_held_at_peak_bytes"]:
        remarks.append(f"The memory peak is {units.size(abs(peak))} {'higher' if peak > 0 else 'lower'}.")
    if step["status"] == "same":
        remarks.append(f"A change of over {units.duration(step['tolerance_ms'])} in the step is ruled out.")
    if changed > _LISTED:
        remarks.append(f"{changed - _LISTED} more layers changed, or may have. --format json lists them all.")
    return remarks if changed or step["noise_ms"] is None else [*remarks, "No layer changed."]
