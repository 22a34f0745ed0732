"""Rules about what grows over a run."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._data.records import BRACKETS, KEPT_EXTRA, SAMPLED, TRAIN, UNATTRIBUTED
from ..._data.units import duration, percent, size
from ..analysis import Analysis
from ..tables.cube import Array, reduce
from ..tables.whole_run import steps_of
from .rules import NOTICEABLE_BYTES, NOTICEABLE_MS, Evidence, Hit, rule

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
        evidence = f"The step grew from {duration(early)} to {duration(early + rise)}{where}."
        advice = "Look for hooks, a list, a cache or a shape that keeps growing."
        share = rise / (early + rise)
        yield Hit(layer, f"{evidence} {advice} Saves at most {duration(rise)} ({percent(share)}) so far.", share)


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


@rule("memory-drift")
def _memory_drift(run: Evidence) -> Iterator[Hit]:
    # On a CPU, tensors that are left from earlier steps show only in the size of the process.
    measures = (("peak_bytes", "The peak", 0.1, 2**20), ("rss_bytes", "The process", 0.1, 8 * NOTICEABLE_BYTES))
    for column, what, share, least in measures if len(run.analysis.data.steps) >= 9 else ():
        (early,), (rise,) = _drift(run.analysis.step.by_step(column))
        if rise >= max(share * early, least):
            layer = _growing(run, "held_at_peak_bytes")
            evidence = f"{what} grew from {size(early)} to {size(early + rise)}, most of all in {run.named(layer)}."
            advice = "Look for tensors that are kept from step to step, such as a loss without .detach()."
            yield Hit(layer, f"{evidence} {advice} Saves at most {size(rise)} so far.", rise / (early + rise))
            return
