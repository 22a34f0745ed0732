"""Notices when a training enters a new phase, as when a backbone is unfrozen or the steps become slower for good."""

from __future__ import annotations

import statistics
from collections import deque
from itertools import islice
from operator import attrgetter

from .._data.records import OTHER_PARAMETERS, RunPhase
from .training import Training

_LOOK_EVERY = 12  # Steps. Each look goes through all parameters, and most alternating schemes come round in 12.
_WINDOW, _WINDOWS = 24, 4
_requires_grad = attrgetter("requires_grad")


class ParameterWatch:
    """Compares which parameters are trained, and by which optimizers, with what it has seen before."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._seen: set[int] = set()  # A GAN may freeze and unfreeze its halves all the time.
        self._optimizers: list[int] = []

    def new_phase(self, step: int, is_epochs_first: bool) -> RunPhase | None:
        """Returns the phase that has begun, if any. It looks only on some steps."""
        if step % _LOOK_EVERY and not is_epochs_first and self._seen:
            return None
        optimizers = self._training.optimizers()
        groups = [(id(optimizer), group["params"]) for optimizer in optimizers for group in optimizer.param_groups]
        trained = hash(frozenset((whose, *map(_requires_grad, parameters)) for whose, parameters in groups))
        is_new = bool(self._seen) and trained not in self._seen
        self._seen.add(trained)
        before, self._optimizers = self._optimizers, sorted(map(id, optimizers))
        cause = OTHER_PARAMETERS if before == self._optimizers else "another optimizer is used"
        return RunPhase(step, cause) if is_new else None


class LevelWatch:
    """Follows the level of one figure of the steps, such as their time.

    Args:
        factor: How many times higher or lower a level must be to count as another.
        least: The least difference that counts.
        causes: What to call a rise, and a fall.
    """

    def __init__(self, factor: float, least: int, causes: tuple[str, str]) -> None:
        self._factor, self._least, self._causes = factor, least, causes
        self._values: deque[tuple[int, int]] = deque(maxlen=_WINDOW * _WINDOWS)  # Each with its step.
        self._levels: deque[float] = deque(maxlen=_WINDOWS)  # The median of each window.
        self._count = 0
        self._sampled_level: float | None = None
        self.has_moved = False  # Whether the level is unlike that of the last sample, by a jump or by a drift.

    def record(self, step: int, value: int) -> RunPhase | None:
        """Takes in an ordinary step. Returns the phase that began a little earlier, if the level has jumped."""
        self._values.append((value, step))
        self._count += 1
        if self._count % _WINDOW:
            return None
        self._levels.append(statistics.median(value for value, _ in islice(reversed(self._values), _WINDOW)))
        self._sampled_level = self._sampled_level or self._levels[-1]
        self.has_moved = self._differs(self._sampled_level, self._levels[-1])
        if len(self._levels) < _WINDOWS:
            return None
        # The jump lies in the second window. A drift is no jump, as it goes on in the fourth.
        before, _, after, last = self._levels
        if not self._differs(before, after) or abs(last - after) > abs(after - before) / 4:
            return None
        values = [value for value, _ in self._values]
        first = self._values[sum(abs(value - before) < abs(value - after) for value in values[: 3 * _WINDOW])][1]
        self._levels = deque([after, last], _WINDOWS)
        return RunPhase(first, self._causes[after < before])

    def sample_taken(self) -> None:
        """Takes in that the current level has a sample."""
        self._sampled_level, self.has_moved = self._levels[-1] if self._levels else None, False

    def _differs(self, one: float, other: float) -> bool:
        low, high = sorted((one, other))
        return high >= self._factor * low and high - low >= self._least
