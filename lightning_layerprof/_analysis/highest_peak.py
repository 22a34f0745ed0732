"""The highest memory peak of any sample. That one, not the mean, decides whether a run fits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._data.records import PHASES, ProfileData
from .analysis import Analysis
from .overview import Peak, memory_peak


class HighestPeak(NamedTuple):
    """Describes the sample with the highest memory peak."""

    peak: Peak
    where: str  # Its step, and its rank if there are several.
    usual_bytes: float  # The peak of the middle sample.
    step_ms: float | None  # Of its own step.
    timeline: list[tuple[float, int, str]]  # Milliseconds into that step, bytes and phase.


def highest_peak(analysis: Analysis) -> HighestPeak | None:
    """Returns the highest peak, or None if memory is unknown. Extra samples count too, as a larger batch gets one."""
    peaks = analysis.step.values["peak_bytes"][:, 0]
    if np.isnan(peaks).all():
        return None
    sample = max([*analysis.step.samples, *analysis.extra_samples], key=lambda each: each.facts.peak_bytes or 0)
    alone = Analysis(ProfileData(analysis.data.run, (sample,)))
    peak, step_ms = memory_peak(alone), alone.total("total_ms")
    if peak is None:
        return None
    ns, nbytes, phases = (sample.timeline.get(name, ()) for name in ("ns", "bytes", "phase"))
    # The timeline's clock includes the profiler's own time, which the step's does not.
    scale = min(1e-6, step_ms / ns[-1]) if step_ms and ns and ns[-1] else 1e-6
    timeline = [(at * scale, held, PHASES[phase]) for at, held, phase in zip(ns, nbytes, phases, strict=True)]
    where = f"step {sample.step}" + (f" of rank {sample.rank}" if len(analysis.data.ranks) > 1 else "")
    return HighestPeak(peak, where, float(np.nanpercentile(peaks, 50, method="lower")), step_ms, timeline)
