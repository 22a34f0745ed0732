"""The figures of the step as a whole, as every summary shows them."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._data import units
from .._data.records import MEMORY_KINDS, PHASES, TRAIN
from .analysis import Analysis
from .tables.cube import Cube, known, ratio, reduce, stacked
from .tables.whole_run import typical_steps
from .tables.work import phase_ms
from .weights import phases_of

_LISTED = 3


class Peak(NamedTuple):
    nbytes: float
    phase: str
    by_kind: dict[str, float]  # Largest first.
    holders: dict[str, float]  # The groups of layers that hold most.


def phase_times(analysis: Analysis) -> dict[str, float]:
    """Without the cube by phase, which is too costly to build for each sample's log."""
    by_phase = Cube(analysis.samples, [*PHASES], [], {"ms": np.array([phase_ms(s) for s in analysis.samples])})
    return {name: ms for name, ms in zip(PHASES, by_phase.reduced("ms").tolist(), strict=True) if ms > 0}


def step_parts(analysis: Analysis) -> dict[str, float]:
    """The phases, with the kernels that could belong to any of them set apart from `other`."""
    times = phase_times(analysis)
    if unknown := known(analysis.step.reduced("_unknown_phase_ms")[0]):
        times |= {"other": times["other"] - unknown, "unknown": unknown}
    return {name: ms for name, ms in times.items() if ms > 1e-9}


def memory_peak(analysis: Analysis) -> Peak | None:
    samples = [sample for sample in analysis.samples if sample.peak_by_kind and sample.facts.peak_phase is not None]
    nbytes = analysis.total("peak_bytes")
    if not samples or not nbytes:
        return None
    phase = Counter(sample.facts.peak_phase or 0 for sample in samples).most_common(1)[0][0]
    by_kind = Cube(samples, [*MEMORY_KINDS], [], {"bytes": stacked(samples, "peak_by_kind", "bytes")})
    kinds = zip(MEMORY_KINDS, by_kind.reduced("bytes").tolist(), strict=True)
    groups = analysis.cube("group")
    holders = zip(map(str, groups.keys), groups.reduced("held_at_peak_bytes").tolist(), strict=True)
    return Peak(nbytes, PHASES[phase], _largest(kinds, len(MEMORY_KINDS)), _largest(holders, 8))


def _largest(figures: Iterable[tuple[str, float]], count: int) -> dict[str, float]:
    return dict(sorted((item for item in figures if item[1] > 0), key=lambda item: -item[1])[:count])


def notes(analysis: Analysis) -> list[str]:
    """What a reader must know to trust the figures."""
    run = analysis.data.run
    found = [*run.notes, *(note for sample in analysis.samples for note in sample.notes)]
    for reason, count in Counter(reason for _, reason in run.skipped).items():
        steps = [str(step) for step, why in run.skipped if why == reason]
        listed = ", ".join(steps[:_LISTED]) + (f" and {count - _LISTED} more" if count > _LISTED else "")
        found.append(f"Step{'s' * (count > 1)} {listed} left out: {reason}.")
    if not analysis.samples:
        return found
    found += _about_weights(analysis)
    coverage = known(reduce(analysis.step.values["kernel_coverage"], "min")[0])  # Of any rank.
    if coverage is not None and coverage < 1:
        found.append(
            f"Kernels were found for only {units.percent(coverage)} of the launches in a sample, so times are too low."
        )
    missing = run.world_size - len(analysis.data.ranks)
    if missing > 0 and len(analysis.data.ranks) > 1:
        found.append(f"{missing} of {run.world_size} ranks sent no sample.")
    return list(dict.fromkeys([*found, *_without_formula(analysis)]))


class Stretch(NamedTuple):
    """One phase of a run, in words."""

    steps: str
    cause: str
    step_time: str  # The median of all its steps.
    peak: str  # The highest of its samples.


def run_phases(analysis: Analysis) -> list[Stretch]:
    """Returns the phases of the training, or nothing if it had only one."""
    phases = phases_of(analysis.whole) if analysis.stage == TRAIN else []
    steps, found = typical_steps(analysis.whole.timing, TRAIN), []
    for (first, cause), (end, _) in pairwise([(0, ""), *phases, (sys.maxsize, "")]) if phases else ():
        ns = steps["ns"][(first <= steps["step"]) & (steps["step"] < end)] if steps else ()
        peaks = [
            each.facts.peak_bytes or 0
            for each in (*analysis.samples, *analysis.extra_samples)
            if first <= each.step < end
        ]
        found.append(
            Stretch(
                f"steps {first} to {end - 1}" if end < sys.maxsize else f"from step {first}",
                cause,
                units.duration(np.median(ns) / 1e6) if len(ns) else units.UNKNOWN,
                units.size(max(peaks)) if any(peaks) else units.UNKNOWN,
            )
        )
    return found


def _about_weights(analysis: Analysis) -> list[str]:
    found = []
    if phases := run_phases(analysis):
        found.append(f"The run had {len(phases)} phases. The means are across them, weighted by their steps.")
    sizes, weights = np.array([(each.facts.batch_elements or 0, each.weight) for each in analysis.samples]).T
    elements = typical_steps(analysis.whole.timing, analysis.stage).get("elements", np.zeros(1))
    if (
        sizes.all()
        and (elements > 0).all()
        and abs(gap := np.average(sizes, weights=weights) / elements.mean() - 1) > 0.1
    ):
        how = f"{units.percent(abs(gap))} {'larger' if gap > 0 else 'smaller'}"
        found.append(f"The sampled batches are {how} than the run's average one, and the means are of those.")
    return found


def _without_formula(analysis: Analysis) -> list[str]:
    cube = analysis.cube("op")
    shares = ratio(cube.reduced("total_ms"), np.full(len(cube.keys), analysis.total("total_ms") or 0)).tolist()
    uncounted = [
        (label["name"], s) for label, s in zip(cube.labels, shares, strict=True) if label["has_formula"] is False
    ]
    uncounted.sort(key=lambda item: -(known(item[1]) or 0))
    listed = [
        name if known(share) is None else f"{name} ({units.percent(share)})" for name, share in uncounted[:_LISTED]
    ]
    more = f" and {len(uncounted) - _LISTED} more" if len(uncounted) > _LISTED else ""
    return [f"No FLOP formula for {', '.join(listed)}{more}."] if listed else []
