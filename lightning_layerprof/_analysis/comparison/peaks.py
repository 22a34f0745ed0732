"""Chooses the two samples whose memory peaks are compared."""

from __future__ import annotations

from bisect import bisect_right

from ..._data.records import Sample, Shapes
from ..analysis import Analysis
from ..weights import phases_of


def comparable_peaks(current: Analysis, baseline: Analysis) -> tuple[Sample, Sample, bool] | None:
    """Returns the new run's sample, the baseline's, and whether they stand for all phases of the new run.

    Those are the highest peaks, if each run keeps to one shape. If shapes vary, they are of the shape whose peak rose
    most, and the result is None if no shape was sampled in both runs.
    """
    new, old = _highest_by_shape(current), _highest_by_shape(baseline)
    if not new or not old:
        return None
    if not _varies(current) and not _varies(baseline):
        return max(new.values(), key=_peak), max(old.values(), key=_peak), True
    if not (shared := [shape for shape in new if shape in old]):
        return None
    shape = max(shared, key=lambda shape: (_peak(new[shape]) / _peak(old[shape]), _peak(old[shape])))
    starts = [phase.step for phase in phases_of(current.whole)]
    phases = [(bisect_right(starts, each.step), each.batch in shared) for each in _measured(current)]
    return new[shape], old[shape], all((phase, True) in phases for phase, _ in phases)


def _peak(sample: Sample) -> int:
    return sample.facts.peak_bytes or 0


def _measured(analysis: Analysis) -> list[Sample]:
    return [sample for sample in (*analysis.samples, *analysis.extra_samples) if _peak(sample)]


def _highest_by_shape(analysis: Analysis) -> dict[Shapes, Sample]:
    return {sample.batch: sample for sample in sorted(_measured(analysis), key=_peak)}


def _varies(analysis: Analysis) -> bool:
    """A last short batch does not count, so that a run with a larger batch size is still compared."""
    longest = analysis.whole.timing.longest_batch.get(analysis.stage)
    batches = [*(sample.batch for sample in _measured(analysis)), *([longest.shapes] if longest else [])]
    return len({tuple(shape[1:] for shape in batch) for batch in batches if batch}) > 1
