"""The tables and figures that come from the clock on every step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._data.records import CHECKPOINT, KEPT_EXTRA, PROFILER, REST, SAMPLED, SLOW, STAGES, TRAIN, ProfileData, Timing
from .cube import Array
from .grid import Grid, Row

_STEP_COLUMNS = ("name", "step_ms", "data_ms", "peak_bytes", "reserved_bytes", "rss_bytes", "sampled", "slow")


class StepTimes(NamedTuple):
    """Summarizes the times of all steps of one stage."""

    steps: int
    median_ms: float
    p95_ms: float
    slowest_ms: float
    slowest_step: int


def steps_of(timing: Timing, stage: str) -> dict[str, Array]:
    """Returns the step timer's columns for one stage, or an empty dict if it timed no step of it."""
    chosen = np.asarray(timing.steps.get("stage", ())) == STAGES.index(stage)
    return {name: np.asarray(column)[chosen] for name, column in timing.steps.items()} if chosen.any() else {}


def typical_steps(timing: Timing, stage: str) -> dict[str, Array]:
    """Like `steps_of`, but without the steps that thinning has kept only for being unusual."""
    steps = steps_of(timing, stage)
    is_typical = steps["flags"] & KEPT_EXTRA == 0 if steps else np.zeros(0, bool)
    return {name: column[is_typical] for name, column in steps.items()} if is_typical.any() else {}


def per_second(timing: Timing, stage: str, column: str) -> float | None:
    """Returns the `items` or `tokens` that one rank takes in for each second of its unsampled steps but the first."""
    steps = typical_steps(timing, stage)
    steps = {name: values[1:][steps["flags"][1:] & SAMPLED == 0] for name, values in steps.items()}
    if column not in steps or not (steps[column] > 0).all() or not steps["ns"].sum():
        return None
    return float(1e9 * steps[column].sum() / steps["ns"].sum())


def step_times(timing: Timing, stage: str) -> StepTimes | None:
    """Returns the summary of a stage's step times, or None if no step was timed."""
    if not (steps := steps_of(timing, stage)):
        return None
    ms = steps["ns"] / 1e6
    unbiased = ms[steps["flags"] & KEPT_EXTRA == 0]
    median, p95 = np.percentile(unbiased if len(unbiased) else ms, (50, 95)).tolist()
    count = timing.stage_steps.get(stage, len(ms))
    return StepTimes(count, median, p95, float(ms.max()), int(steps["step"][ms.argmax()]))


def overhead(timing: Timing) -> float | None:
    """Returns the profiler's share of the run's wall time, or None if the run was not timed."""
    wall = sum(timing.stage_ns.values())
    return timing.stage_ns.get(PROFILER, 0) / wall if wall else None


def step_grid(data: ProfileData, stage: str, step: int | None) -> Grid:
    """Returns the table with a row for each logged step of a stage, or for just `step`."""
    own = [sample for sample in data.samples if sample.stage == stage and sample.rank == data.samples[0].rank]
    blank: Row = {**dict.fromkeys(_STEP_COLUMNS), "estimated": [], "incomplete": []}
    # A profile from a trace, or of format version 1, knows only which steps were sampled.
    rows = {sample.step: {**blank, "name": str(sample.step), "sampled": True} for sample in own}
    steps = steps_of(data.timing, stage)
    names = ("step", "ns", "data_ns", "peak", "reserved", "rss", "flags")
    columns = [steps.get(name, np.full(len(steps["step"]), -1)).tolist() for name in names if steps]
    for number, ns, data_ns, peak, reserved, rss, flags in zip(*columns, strict=True):
        known = (ns / 1e6, data_ns / 1e6, peak, reserved, rss)
        figures = (str(number), *(None if x < 0 else x for x in known), bool(flags & SAMPLED), bool(flags & SLOW))
        rows[number] = {**blank, **dict(zip(_STEP_COLUMNS, figures, strict=True))}
        rows[number]["estimated"] = ["step_ms"] * (flags & SAMPLED)
    for sample in own:
        rows[sample.step]["peak_bytes"] = rows[sample.step]["peak_bytes"] or sample.facts.peak_bytes
    stride = data.timing.stride
    caption = "Every step." if stride == 1 else f"One step in {stride}, and the slowest and the sampled ones."
    chosen = tuple(rows[number] for number in sorted(rows) if step in (None, number))
    return Grid(
        "step",
        (*_STEP_COLUMNS, "estimated", "incomplete"),
        chosen,
        caption=caption if steps else "The steps were not timed.",
    )


def stage_grid(data: ProfileData) -> Grid:
    """Returns the table that divides the run's wall time among the stages, checkpoints, the profiler and the rest."""
    stage_ns, counts = data.timing.stage_ns, data.timing.stage_steps
    names = [name for name in (*STAGES, CHECKPOINT, PROFILER, REST) if name in (stage_ns or data.stages or [TRAIN])]
    rows: tuple[Row, ...] = tuple(
        {
            "name": name,
            "count": counts.get(name),
            "total_ms": stage_ns[name] / 1e6 if stage_ns else None,
            "estimated": [],
            "incomplete": [],
        }
        for name in names
    )
    totals = {"total_ms": sum(stage_ns.values()) / 1e6 or None}
    grid = Grid("stage", tuple(rows[0]) if rows else ("name",), rows, totals, caption="The run's wall time.")
    return grid.having("total_ms_share") if rows else grid
