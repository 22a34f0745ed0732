"""Rules about what grows over a run."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._data.records import BRACKETS, KEPT_EXTRA, LINE, SAMPLED, TRAIN, UNATTRIBUTED, Leak
from ..._data.units import duration, label, size
from ..analysis import Analysis
from ..tables import places
from ..tables.cube import Array, reduce
from ..tables.whole_run import steps_of
from .rules import NOTICEABLE_MS, Evidence, Hit, rule, run_rule, saves

_LEAST_STEPS = 120


def _drift(values: Array) -> tuple[Array, Array]:
    """By row: the level in the first third of the steps, and the rise to the last third if it is a steady one."""
    first, middle, last = np.array_split(values, 3)
    early, between, late = (reduce(part, "median") for part in (first, middle, last))
    steady = (early < between) & (between < late) & (reduce(last, "min") > reduce(first, "max"))
    return early, np.where(steady, late - early, 0)


def _growing(run: Evidence, column: str) -> str:
    """The owner of the largest steady rise."""
    rises = _drift(run.analysis.cube("layer").by_step(column))[1]
    return run.names()[int(rises.argmax())] if rises.max() > 0 else "(unattributed)"


@rule("time-drift")
def _time_drift(run: Evidence) -> Iterator[Hit]:
    """It goes by the timer, or for a trace by the samples. The samples say where the time went."""
    early, rise = _drift_of_all_steps(run.analysis)
    if not rise and len(run.analysis.data.steps) >= 9:
        (early,), (rise,) = _drift(run.analysis.step.by_step("total_ms"))
    if rise >= max(0.5 * early, 2 * NOTICEABLE_MS):
        layer = _grown_most(run, rise)
        where = f", most of all in {run.named(layer)}" * (layer != BRACKETS[UNATTRIBUTED])
        evidence = f"The step grew from {duration(early)} to {duration(early + rise)}{where}{_grown_line(run, rise)}."
        advice = "Look for hooks that are added again and again, or a list, a cache or a shape that keeps growing."
        share = rise / (early + rise)
        yield Hit(layer, f"{evidence} {advice} {saves(duration(rise), share, 'the latest steps')}", share)


def _drift_of_all_steps(analysis: Analysis) -> tuple[float, float]:
    """Returns the median of the first third of the steps, and the rise to the last third if it is a steady one."""
    steps = steps_of(analysis.whole.timing, TRAIN) if analysis.stage == TRAIN else {}
    ms = steps["ns"][steps["flags"] & (SAMPLED | KEPT_EXTRA) == 0] / 1e6 if steps else np.empty(0)
    if len(ms) < _LEAST_STEPS:
        return 0, 0
    early, _, late = (float(np.median(part)) for part in np.array_split(ms, 3))
    # A change of level, as a new phase or a busy machine makes, is no drift: every sixth must be slower than the last.
    rises = np.diff([np.median(part) for part in np.array_split(ms, 6)])
    return early, late - early if (rises > (late - early) / 20).all() else 0


def _grown_most(run: Evidence, rise: float) -> str:
    """Returns the owner that grew most from the first sample to the last, if that explains a part of the rise."""
    ms = np.nan_to_num(run.analysis.cube("layer").by_step("total_ms"))
    first, *_, last = np.array_split(ms, min(3, len(ms))) * 2
    grown = np.median(last, axis=0) - np.median(first, axis=0)
    return run.names()[int(grown.argmax())] if grown.max() >= rise / 10 else BRACKETS[UNATTRIBUTED]


def _grown_line(run: Evidence, rise: float) -> str:
    """Returns such as ", at train.py:41 in hook", if that line has grown by a part of the rise."""
    cube = places.place_cube(LINE, list(run.analysis.samples))
    if not cube.keys:
        return ""
    grown = np.diff(cube.by_step("total_ms")[[0, -1]], axis=0)[0]
    line = cube.labels[int(grown.argmax())]
    return f", at {label(line['name'])} in {label(line['function'])}" * bool(grown.max() >= rise / 10)


def about_leak(leak: Leak) -> str:
    """Returns the message on a leak, for the finding and for the warning during the run."""
    holder, where = leak.holder, "The process" if leak.device == "cpu" else f"The memory in use on {leak.device}"
    growth = f"{where} has grown by {size(leak.bytes_per_step)} a step since step {leak.first_step}"
    if holder is None:
        cause, advice = (
            "but not in tensors",
            "Look for Python objects or NumPy arrays that are kept, as with tracemalloc.",
        )
    elif holder.graph_nodes:
        cause = f"as {label(holder.title)} keeps the graphs of earlier steps alive"
        advice = "Use .detach() or .item() on what goes into it."
    else:
        cause, advice = (
            f"in tensors that {label(holder.title)} holds",
            "Clear that variable regularly, or keep less in it.",
        )
    end = (
        ""
        if leak.full_at is None
        else f" At this rate memory runs out at about step {float(f'{leak.full_at:.2g}'):,.0f}."
    )
    return f"{growth}, {cause}.{end} {advice}"


@run_rule("memory-drift")
def _leak(analysis: Analysis) -> Iterator[Hit]:
    if (leak := analysis.whole.run.leak) is not None and analysis.stage == TRAIN:
        yield Hit(BRACKETS[UNATTRIBUTED], about_leak(leak), 1)


@rule("memory-drift")
def _growing_peak(run: Evidence) -> Iterator[Hit]:
    """The steps themselves need more and more, whether or not anything is left between them."""
    if len(run.analysis.data.steps) < 9 or run.analysis.whole.run.leak is not None:
        return
    (early,), (rise,) = _drift(run.analysis.step.by_step("peak_bytes"))
    if rise >= max(0.1 * early, 2**20):
        layer = _growing(run, "held_at_peak_bytes")
        where = f", most of all in {run.named(layer)}" * (layer != BRACKETS[UNATTRIBUTED])
        evidence = f"The peak grew from {size(early)} to {size(early + rise)}{where}."
        yield Hit(layer, f"{evidence} Look for a cache or a shape that keeps growing.", rise / (early + rise))
