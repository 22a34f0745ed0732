"""Sets two profiles side by side, and tells a change from noise."""

from __future__ import annotations

import math
from typing import NamedTuple

from .analysis import Analysis
from .cube import Array, Cube, known, reduce
from .grid import Grid, Row, plain_number

STEP = "(step)"
_MIN_SAMPLES = 3
_SPREADS = 3
_LEAST_CHANGE_MS = 0.25
_COUNTS = {
    "change_activation_bytes": "activation_bytes",
    "change_held_at_peak_bytes": "held_at_peak_bytes",
    "change_flops": "total_flops",
}
COLUMNS = ("name", "type", "status", "baseline_ms", "total_ms", "change_ms", "change", "noise_ms", *_COUNTS)


class _Side(NamedTuple):
    """One row of one profile."""

    type: str | None
    ms: float
    spread: float
    fastest: float
    counts: dict[str, float]


def _sides(cube: Cube) -> dict[str, _Side]:
    times = cube.by_step("total_ms")
    median = reduce(times, "median")
    spread: Array = 1.4826 * reduce(abs(times - median), "median")  # A standard deviation that ignores outliers.
    counts = {column: cube.reduced(source, "median").tolist() for column, source in _COUNTS.items()}
    figures = zip(cube.labels, median.tolist(), spread.tolist(), reduce(times, "min").tolist(), strict=True)
    return {
        row["name"]: _Side(row.get("type"), ms, deviation, fastest, {c: values[index] for c, values in counts.items()})
        for index, (row, ms, deviation, fastest) in enumerate(figures)
    }


def compare(current: Analysis, baseline: Analysis) -> Grid:
    for what, analysis in (("The profile", current), ("The baseline", baseline)):
        if not analysis.samples:
            raise ValueError(f"{what} has no samples to compare")
    new, old = (_sides(analysis.cube("layer")) | _sides(analysis.step) for analysis in (current, baseline))
    samples = min(len(current.data.steps), len(baseline.data.steps))
    rows = [_row(name, new.get(name), old.get(name), old[STEP].ms, samples >= _MIN_SAMPLES) for name in new | old]
    rows.sort(key=lambda row: (row["name"] == STEP, row["status"] in ("same", "unclear"), -abs(row["change_ms"] or 0)))
    caption = f"Medians of each layer's own cost: {len(current.data.steps)} steps against {len(baseline.data.steps)}."
    if samples < _MIN_SAMPLES:
        caption += f" Telling a change from noise takes {_MIN_SAMPLES} on each side."
    return Grid("layer", COLUMNS, tuple(rows), caption=caption, chosen=COLUMNS)


def _row(name: str, new: _Side | None, old: _Side | None, step_ms: float, enough: bool) -> Row:
    absent = _Side(None, 0, 0, 0, dict.fromkeys(_COUNTS, 0.0))
    after, before = new or absent, old or absent
    change = after.ms - before.ms
    noise = _SPREADS * math.hypot(after.spread, before.spread) if enough else math.nan
    floor = max(_least_change(name, after, before, step_ms), _LEAST_CHANGE_MS)
    # A busy machine only ever adds time, so a true change moves the fastest sample too.
    apart = math.copysign(1, change) * (after.fastest - before.fastest) > floor / 2
    if new is None or old is None:
        status = "removed" if new is None else "added"
    elif math.isnan(noise + change):
        status = "unclear"
    elif abs(change) > max(noise, floor) and apart:
        status = "slower" if change > 0 else "faster"
    else:
        status = "same"
    return {
        "name": name,
        "type": after.type or before.type,
        "status": status,
        "baseline_ms": known(before.ms),
        "total_ms": known(after.ms),
        "change_ms": known(change),
        "change": known(change / before.ms) if before.ms else None,
        "noise_ms": known(noise),
        **{column: plain_number(after.counts[column] - before.counts[column], column) for column in _COUNTS},
    }


def _least_change(name: str, after: _Side, before: _Side, step_ms: float) -> float:
    """The machine's own speed differs from run to run, which no single run's spread shows."""
    if abs(after.counts["change_flops"] - before.counts["change_flops"]) > 0:
        return 0.1 * before.ms  # It does other work now, so a change is to be expected.
    if name == STEP:
        return 0.15 * step_ms
    return min(max(0.3 * before.ms, 0.02 * step_ms), max(min(before.ms, after.ms), 0.005 * step_ms))


def regressions(grid: Grid, threshold: float) -> list[Row]:
    """The rows that are slower, beyond noise, by more than `threshold` of the baseline's step."""
    step_ms = next(row["baseline_ms"] for row in grid.rows if row["name"] == STEP) or 0
    return [
        row
        for row in grid.rows
        if row["status"] in ("slower", "added") and (row["change_ms"] or 0) > threshold * step_ms
    ]


def changed_rows(grid: Grid) -> list[Row]:
    """The step, then the layers in which something changed, or may have."""
    *layers, step = grid.rows

    def changed(row: Row) -> bool:
        in_time = row["change_ms"] if row["status"] == "unclear" else row["status"] != "same"
        return bool(in_time or row["change_flops"] or row["change_activation_bytes"])

    return [step, *filter(changed, layers)]
