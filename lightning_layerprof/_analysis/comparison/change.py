"""Judges one row: how far its time has moved, and how sure that is."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

import numpy as np

from ..tables.cube import Array, known
from ..tables.grid import Row, plain_number
from .machine import MachineSlowdown
from .sides import COUNTS, Side
from .two_samples import least_lead, least_shift, rates_differ

MIN_SAMPLES = 3
_LEAST_TOLERANCE_MS = 0.25


class MachineSlowdowns(NamedTuple):
    """Holds how much the machine may have slowed the new run, and how much the baseline."""

    new: MachineSlowdown
    old: MachineSlowdown


def change_of(new: Side, old: Side, machine: MachineSlowdowns, step_ms: float | None) -> Row:
    """Returns one row of a comparison: the change in time and counts, its noise, and a status such as `slower`.

    `step_ms` is the time of the baseline's step, or None if the row is the step itself.
    """
    # What only one side could not count would pass for a change.
    one_sided = new.incomplete ^ old.incomplete if new.ran.any() and old.ran.any() else ()
    counts = {c: math.nan if COUNTS[c] in one_sided else new.counts[c] - old.counts[c] for c in COUNTS}
    later, earlier, rate = _comparable_times(new, old)
    after, before = _median(later, new), _median(earlier, old)
    change = math.nan if "total_ms" in new.incomplete | old.incomplete else after - before
    tolerance = _tolerance(after, before, abs(counts["change_flops"]) > 0, step_ms, rate)
    certain = 0.0  # The part of the change that is beyond doubt.
    if math.isnan(change) or min(len(new.times), len(old.times)) < MIN_SAMPLES:
        low = high = math.nan
    elif min(len(later), len(earlier)) < MIN_SAMPLES:
        low, high = -float(earlier.max(initial=0)), float(later.max(initial=0))
    else:
        # Each run's times as they would be if the machine had held it back as much as it can have.
        best_later = later / (machine.new.of_step if step_ms is None else machine.new.of_layer(new.rest, old.rest))
        best_earlier = earlier / (machine.old.of_step if step_ms is None else machine.old.of_layer(old.rest, new.rest))
        low, high = least_shift(best_later, earlier), -least_shift(best_earlier, later)
        if change > 0:
            certain = max(0, low, least_lead(best_later, earlier))
        else:
            certain = min(0, high, -least_lead(best_earlier, later))
    direction = "slower" if change > 0 else "faster"
    if abs(change) > tolerance and abs(certain) > tolerance / 4:
        status = direction
    else:
        status = "same" if -tolerance <= low and high <= tolerance else "unclear"
    return {
        "status": status,
        "baseline_ms": known(before),
        "total_ms": known(after),
        "change_ms": known(change),
        "change": known(change / before) if before else None,
        "noise_ms": known((high - low) / 2),
        "tolerance_ms": known(tolerance),
        **{column: plain_number(value, column) for column, value in counts.items()},
        "_direction": direction if certain and abs(change) > 0.1 * before else None,
        "_rate": rate,
        "_certain_ms": certain,
        "_worst_ms": known(high),
    }


def _comparable_times(new: Side, old: Side) -> tuple[Array, Array, float]:
    """Returns both sides' times of the steps in which the row ran, and the share of all steps that they stand for."""
    if not len(new.ran) or not len(old.ran) or (new.ran.all() and old.ran.all()):
        return new.times, old.times, 1
    if not (new.ran.any() or old.ran.any()) or rates_differ(new.ran, old.ran):
        # How often it runs is then part of the change, so the times are spread over all steps.
        later, earlier = (s.times[s.ran] * s.ran.mean() if s.ran.sum() >= MIN_SAMPLES else s.times for s in (new, old))
        return later, earlier, 1
    return new.times[new.ran], old.times[old.ran], float(np.concatenate((new.ran, old.ran)).mean())


def _median(times: Array, side: Side) -> float:
    return float(statistics.median(times.tolist())) if len(times) else 0 if len(side.times) else math.nan


def _tolerance(after: float, before: float, does_other_work: bool, step_ms: float | None, rate: float) -> float:
    """Returns the largest change, in milliseconds, that still counts as no change.

    The machine's own speed differs from run to run, which no single run's spread shows.
    """
    if does_other_work:
        least = 0.1 * before
    elif step_ms is None:
        least = 0.15 * before
    else:
        step_ms /= rate
        least = min(max(0.3 * before, 0.02 * step_ms), max(min(before, after), 0.005 * step_ms), 0.15 * step_ms)
    return max(least, _LEAST_TOLERANCE_MS)
