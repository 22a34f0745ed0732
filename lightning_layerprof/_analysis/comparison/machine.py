"""Estimates how much of a difference between two runs the machine may have caused."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..analysis import Analysis
from ..tables.cube import Array, known

_TIME_SLICES_MS = 20  # A few of the scheduler's turns. Work that is shorter than this can slip between them.
_MAX_PROCESSES_PER_CORE = 4  # Assumed when nothing shows how many there were.
_SLOWEST_CORE = 1.7  # As when its other hardware thread is in use.
_MIN_COMMON_LAYERS = 5  # Fewer layers cannot show that the whole machine was slower.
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
    """Estimates how much the machine may have slowed `run` against `other`. Nothing else reads the machine's state."""
    share, usual = (side.total("cpu_percent", "median") for side in (run, other))
    if not share or not usual:
        return MachineSlowdown()
    # Squared, as some layers suffer twice as much as the typical one.
    speed = min(_common_slowdown(run, other) ** 2, _SLOWEST_CORE)
    # Cubed, as a neighbour also empties the caches and makes threads wait for each other, which counts as CPU use.
    sharing = (usual / share) ** 3 if usual - share > _JITTER_PERCENT else 1
    return MachineSlowdown(speed, sharing, 1 + (_MAX_PROCESSES_PER_CORE - 1) * min(1, usual / 100))


def _common_slowdown(run: Analysis, other: Analysis) -> float:
    """Returns the slowdown that most layers, and most of the time, have in common although the work is the same."""
    flops, usual_flops = (known(side.step.reduced("_model_flops", "median")[0]) for side in (run, other))
    if run.data.run.device != "cpu" or flops != usual_flops:
        return 1
    cubes = run.cube("layer"), other.cube("layer")
    times, usual = (dict(zip(cube.keys, cube.reduced("total_ms", "median"), strict=True)) for cube in cubes)
    found = sorted((times[name] / ms, ms) for name, ms in usual.items() if ms > 0 and times.get(name, 0) > 0)
    if len(found) < _MIN_COMMON_LAYERS:
        return 1
    ratios, weights = np.array(found).T
    middle = min(len(found) // 2, int(np.searchsorted(weights.cumsum(), weights.sum() / 2)))
    return max(1, float(ratios[middle]))
