"""Estimates how much of a difference between two runs the machine may have caused."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..analysis import Analysis
from ..tables.cube import Array

_TIME_SLICES_MS = 20  # A few of the scheduler's turns. Work that is shorter than this can slip between them.
_MAX_PROCESSES_PER_CORE = 4  # Assumed when nothing shows how many there were.
_SPEED_ERROR = 1.1  # A model does not follow the fixed workload exactly.
_UNMEASURED_SPEED = 1.3  # For profiles of format versions 1 and 2.
_JITTER_PERCENT = 3  # Of a CPU. In a step that mostly waits, so little would make a large ratio.


class MachineSlowdown(NamedTuple):
    """Holds the factors by which the machine may have slowed one run's work, compared with another run's."""

    speed: float = 1  # By running it more slowly.
    sharing: float = 1  # By running something else in between.
    max_unconfirmed_sharing: float = 1  # The limit on `sharing` if no other work shows a slowdown.

    @property
    def of_step(self) -> float:
        """Returns the factor for the whole step."""
        return self.speed * self.sharing

    def of_layer(self, rest: Array, usual_rest: Array) -> float:
        """Returns the factor for one layer, given the times of the rest of the step in this run and in the other.

        A layer that waits lowers the CPU share just as a neighbour does, but only a neighbour slows the rest too.
        """
        if self.sharing == 1:
            return self.speed
        spent, expected = float(rest.sum()), max(float(usual_rest.mean()) * len(rest), 1e-6)
        seen = spent / expected if spent > _TIME_SLICES_MS else 1
        possible = min((spent + _TIME_SLICES_MS) / expected, self.max_unconfirmed_sharing)
        return min(self.of_step, max(self.speed, seen, possible))


def machine_slowdown(run: Analysis, other: Analysis) -> MachineSlowdown:
    """Estimates how much the machine may have slowed the samples of `run` against those of `other`."""
    share, usual = (side.total("cpu_percent", "median") for side in (run, other))
    if not share or not usual:
        return MachineSlowdown()
    measured = speed_ratio(run, other)
    speed = _UNMEASURED_SPEED if measured is None else max(1, measured * _SPEED_ERROR)
    # Cubed, as a neighbour also empties the caches and makes threads wait for each other, which counts as CPU use.
    sharing = (usual / share) ** 3 if usual - share > _JITTER_PERCENT else 1
    return MachineSlowdown(speed, sharing, 1 + (_MAX_PROCESSES_PER_CORE - 1) * min(1, usual / 100))


def speed_ratio(run: Analysis, other: Analysis) -> float | None:
    """Returns how many times longer the machine took for the work of `run`, or None if that was not measured.

    It comes from the fixed workload beside each sample, and applies only to the part of a step that the CPU works.
    """
    times = [side.fact("machine_ns") for side in (run, other)]
    if any(np.isnan(each).any() for each in times):
        return None
    mine, theirs = (float(np.percentile(each, 25)) for each in times)
    if run.data.run.device == "cpu":
        on_cpu = min(1, max(side.total("cpu_percent", "max") or 0 for side in (run, other)) / 100)
    else:
        on_cpu = min(1, (run.total("idle_ms") or 0) / (run.total("total_ms") or 1))
    return 1 + on_cpu * (mine / theirs - 1)
