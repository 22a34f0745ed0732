"""Compares two runs by the times of all their steps, with the machine's part taken out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._data.records import EXPECTED_SLOW, SAMPLED
from ..analysis import Analysis
from ..tables.cube import Array
from ..tables.whole_run import typical_steps
from .machine import speed_ratio

LEAST_STEPS = 24
ERROR = 0.08  # How far two runs of the same code may differ, once the machine is allowed for.
_CYCLE = 12  # Most work that recurs every few steps comes round in 12.
_FASTEST_SHARE = 0.1
# A run has more slow steps if `mean_ms` or `fast_ms` has risen by these factors against its fastest steps.
_ERROR_OF_MEAN, _ERROR_OF_FAST = 1.25, 1.12


class StepChange(NamedTuple):
    """How the step's time has changed from a baseline."""

    baseline_ms: float
    total_ms: float  # As it would have been on the baseline's machine.
    machine: float  # The factor that was taken out of it.
    by_clock: float  # The factor between the two runs' medians, with nothing taken out.
    sizes: float  # The factor between their average batches, if batches vary in size. Otherwise 1.
    has_more_slow_steps: bool

    @property
    def change(self) -> float:
        """The change, as a share of the baseline."""
        return self.total_ms / self.baseline_ms - 1

    @property
    def least_change(self) -> float:
        """The part of it that neither noise, nor larger batches, nor the allowance for the machine can explain."""
        return (1 + self.change) * min(1, self.machine * (1 + ERROR)) / max(1, self.sizes) ** 2 - 1 - ERROR


class _Times(NamedTuple):
    undisturbed_ms: float
    fast_ms: float  # A tenth of the steps are faster.
    median_ms: float
    mean_ms: float
    elements: float
    sizes_vary: bool


def step_change(current: Analysis, baseline: Analysis) -> StepChange | None:
    """Returns the change, or None if a run has too few ordinary steps or no measure of its machine."""
    later, earlier, machine = _ordinary_steps(current), _ordinary_steps(baseline), speed_ratio(current, baseline)
    if later is None or earlier is None or machine is None:
        return None
    # The longer the runs, the likelier it is that the machine left some steps alone. Both get the same share.
    fastest_share = min(_FASTEST_SHARE, _CYCLE / min(len(later["ns"]), len(earlier["ns"])))
    new, old = (_times(*side, fastest_share) for side in ((later, current), (earlier, baseline)))
    return StepChange(
        old.undisturbed_ms,
        new.undisturbed_ms / machine,
        machine,
        new.median_ms / old.median_ms,
        new.elements / old.elements if new.sizes_vary and old.sizes_vary else 1,
        new.mean_ms / new.undisturbed_ms > _ERROR_OF_MEAN * old.mean_ms / old.undisturbed_ms
        or new.fast_ms / new.undisturbed_ms > _ERROR_OF_FAST * old.fast_ms / old.undisturbed_ms,
    )


def _ordinary_steps(analysis: Analysis) -> dict[str, Array] | None:
    steps = typical_steps(analysis.whole.timing, analysis.stage)
    if "queued_ns" not in steps or (ordinary := steps["flags"] & (SAMPLED | EXPECTED_SLOW) == 0).sum() < LEAST_STEPS:
        return None
    return {name: steps[name][ordinary] for name in ("step", "ns", "queued_ns", "elements")}


def _times(steps: dict[str, Array], analysis: Analysis, fastest_share: float) -> _Times:
    ns, elements, is_on_cpu = steps["ns"], steps["elements"], analysis.data.run.device == "cpu"
    # A wait for a core costs a step on a GPU nothing while kernels are queued.
    ms = np.maximum(ns - np.maximum(steps["queued_ns"], 0) * is_on_cpu, ns / 10 + 1) / 1e6
    # A busy machine only ever adds time, so the fastest steps are the true ones. They are found among steps of one
    # position in the cycle and of about one size, so that neither rare work nor long batches drop out.
    usual_size, large_size = np.percentile(elements, (10, 90))
    sizes_vary = bool(usual_size < large_size)
    kinds = np.argsort(np.argsort(elements)) * _CYCLE // len(ms) if sizes_vary else steps["step"] % _CYCLE
    # The very fastest mean little if they have smaller batches, or if the host can run ahead of a GPU.
    share = fastest_share if is_on_cpu and not sizes_vary else _FASTEST_SHARE
    is_included = sizes_vary | (elements >= usual_size)  # An epoch's last batch may be short.
    by_kind = (ms[is_included & (kinds == kind)] for kind in np.unique(kinds[is_included]))
    fastest, fast = np.mean([np.quantile(times, (share, _FASTEST_SHARE), method="lower") for times in by_kind], axis=0)
    return _Times(
        float(fastest), float(fast), float(np.median(ns)), float(ms.mean()), float(elements.mean()), sizes_vary
    )
