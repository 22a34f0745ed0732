"""The sampling policy: whether the next step is sampled, and why."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from .._data.records import TRAIN, Shapes, batch_elements, batch_length
from .options import AUTO, Options

_AUTO_EVERY = 100
_AUTO_BUDGET = 0.009  # A little under 1%, as a sample also slows the step after it.
_UNTIMED_PART = 0.5  # The timer cannot count the adapter's work, which takes about half as long again.
_LEAST_FOR_SAMPLES = 0.1  # Of the budget. In very short steps the timer alone takes all of it.
_LARGER = 1.05  # Times the largest batch that was sampled.
_EXTRA_PER_SCHEDULED = 4
_RETRY_AFTER = (1, 2, 3, 5, 8, 13)  # Steps. Uneven, so as not to stay out of step with gradient accumulation.


class Reason(enum.Enum):
    """Why a step is sampled."""

    DUE = enum.auto()
    RETRY = enum.auto()  # No sample so far has had an update of the weights, which a plan needs.
    PHASE = enum.auto()  # Other parameters are being trained, or by another optimizer.
    LEVEL = enum.auto()  # The steps' time or memory is no longer what it was at the last sample.
    SLOW = enum.auto()  # The steps just before it were slow.
    LARGER = enum.auto()  # Its batch is larger than any that was sampled.

    @property
    def is_extra(self) -> bool:
        """Whether such a step is unlike the others, so that its sample is kept out of the means."""
        return self in (Reason.SLOW, Reason.LARGER)


class Accounts(NamedTuple):
    """The run's time so far."""

    total_ns: int
    profiler_ns: int
    timer_ns: int = 0  # The part of the profiler's time that every step has, whether it is sampled or not.


class SamplingPolicy:
    """Decides from the options and the timer's accounts. It knows nothing of torch."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._at_steps = frozenset(options.at_steps)
        self._is_auto = options.every_n_steps == AUTO
        self._every = options.every_n_steps if isinstance(options.every_n_steps, int | None) else _AUTO_EVERY
        self._budget = options.max_overhead or (_AUTO_BUDGET if self._is_auto else None)
        self.first_step: int | None = None  # Where this process began to train, so a resumed run warms up again.
        self._taken: Counter[tuple[str, Reason]] = Counter()
        self._training_seen: Counter[str] = Counter()  # By stage: the training samples that its last one followed.
        self._may_take_slow = False
        self._cost_ns = 0  # Of the last sample.
        self._retry_at: int | None = None
        self._phase_at: int | None = None  # From which step on a new phase waits for its sample.
        self._largest: dict[str, tuple[int, int]] = {}  # By stage: the length and the elements of sampled batches.

    @property
    def first_due(self) -> int | None:
        """The first training step that is due, if any."""
        first = self.first_step or 0
        regular = [] if self._every is None else [first + self._options.warmup_steps]
        return min([*regular, *(step for step in self._at_steps if step >= first)], default=None)

    def is_warming_up(self, step: int) -> bool:
        """Returns whether a training step is too early in the process to be judged slow."""
        return step - (self.first_step or 0) < max(1, self._options.warmup_steps)

    def is_due(self, step: int) -> bool:
        """Returns whether a training step is on the schedule. The budget may still leave it out."""
        first = (step if self.first_step is None else self.first_step) + self._options.warmup_steps
        return TRAIN in self._options.stages and self._is_on_schedule(step, first)

    def is_due_in(self, stage: str, loader: int, batch: int, lengths: Sequence[float]) -> bool:
        """Returns whether a batch of another stage is on the schedule. `lengths` are those of the stage's loaders."""
        if stage not in self._options.stages:
            return False
        # The first batch warms up, but it must do where no other is sure to come.
        last = int(lengths[loader]) - 1 if loader < len(lengths) and math.isfinite(lengths[loader]) else 0
        if self.first_step is None:
            return self._is_on_schedule(batch, min(self._options.warmup_steps, last))
        taken = self._taken[stage, Reason.DUE]
        follows_training = self._taken[TRAIN, Reason.DUE] > self._training_seen[stage]
        is_first_and_only = TRAIN not in self._options.stages and not taken
        its_turn = loader == taken % max(1, len(lengths)) and batch == min(1, last)
        return its_turn and (follows_training or is_first_and_only)

    def is_optional(self, stage: str, step: int) -> bool:
        """Returns whether the budget may leave out a sample that is due."""
        is_asked_for = stage == TRAIN and step in self._at_steps
        return self._budget is not None and self._taken[stage, Reason.DUE] > 0 and not is_asked_for

    def is_affordable(self, accounts: Accounts) -> bool:
        """Returns whether the run stays within its budget, if the next sample costs what the last one did."""
        if self._budget is None:
            return True
        allowed = self._budget * (accounts.total_ns + self._cost_ns)
        for_samples = max(allowed - (1 + _UNTIMED_PART) * accounts.timer_ns, _LEAST_FOR_SAMPLES * allowed)
        return accounts.profiler_ns - accounts.timer_ns + self._cost_ns <= for_samples

    def reason_off_schedule(self, step: int, is_stalled: bool, has_level_moved: bool = False) -> Reason | None:
        """Returns the reason to sample a training step that is not due, if there is one. `allows` has the last word."""
        if step == self._retry_at:
            return Reason.RETRY
        if self._phase_at is not None and step >= self._phase_at:
            return Reason.PHASE
        if is_stalled:  # Each scheduled sample pays for one of a slow step.
            return Reason.SLOW if self._may_take_slow and self._options.sample_slow_steps else None
        if has_level_moved and self._options.sample_slow_steps and self._has_room(Reason.LEVEL):
            return Reason.LEVEL
        return None

    def phase_began(self, step: int) -> None:
        """Takes in a change in what is trained. That step makes the optimizer's state, so the next is sampled."""
        if self._has_room(Reason.PHASE):
            self._phase_at = self._phase_at or step + 1

    def is_larger(self, stage: str, batch: Shapes) -> bool:
        """Returns whether a batch is clearly longer than any that was sampled, or has clearly more elements."""
        if self._every is None or stage not in self._largest:
            return False
        length, elements = self._largest[stage]
        new_length, new_elements = _size(batch)
        is_larger = new_length > _LARGER * length or new_elements > _LARGER * elements
        # In a sorted dataset every batch is larger.
        return is_larger and self._has_room(Reason.LARGER, stage)

    def allows(self, stage: str, reason: Reason, accounts: Accounts) -> bool:
        """Returns whether the budget allows a sample off the schedule.

        The automatic budget is for the long run, so it always allows a retry or a new phase, and the first for each
        other reason.
        """
        is_free = self._options.max_overhead is None and (
            reason in (Reason.RETRY, Reason.PHASE) or not self._taken[stage, reason]
        )
        return is_free or self.is_affordable(accounts)

    def sample_began(self, stage: str, reason: Reason) -> None:
        """Takes in that a step is being recorded."""
        if stage == TRAIN and reason in (Reason.DUE, Reason.SLOW):
            self._may_take_slow = reason is Reason.DUE
        if stage == TRAIN and not reason.is_extra:
            self._phase_at = None
        self._taken[stage, reason] += 1
        self._training_seen[stage] = self._taken[TRAIN, Reason.DUE]

    def sample_ended(self, stage: str, step: int, batch: Shapes, cost_ns: int, needs_retry: bool) -> None:
        """Takes in a recorded step: its longest batch if it gave a sample, and what it cost."""
        self._cost_ns = cost_ns
        if batch:
            length, elements = map(max, self._largest.get(stage, (0, 0)), _size(batch))
            self._largest[stage] = length, elements
        retries = self._taken[TRAIN, Reason.RETRY]
        if needs_retry and self._every is not None and retries < len(_RETRY_AFTER):
            self._retry_at = step + _RETRY_AFTER[retries]

    def _has_room(self, reason: Reason, stage: str = TRAIN) -> bool:
        most = _EXTRA_PER_SCHEDULED * self._taken[stage, Reason.DUE]
        return self._every is not None and self._taken[stage, reason] < most

    def _is_on_schedule(self, step: int, first: int) -> bool:
        if step in self._at_steps:
            return True
        if self._every is None or step < first:
            return False
        window, position = divmod(step - first, self._every)
        return position == _position_in(window, self._every)


def _position_in(window: int, every: int) -> int:
    """Returns where a window of `every` steps has its sample.

    A fixed position would always meet work that recurs every few steps, or always miss it. This one puts each sample
    one step further on in any cycle of 2 to 6, 10 or 12 steps, as far as the window is long enough for that.
    """
    cycle = 60 if every >= 60 else 12 if every >= 12 else every
    return window * (1 - every) % cycle


@lru_cache(maxsize=1024)
def _size(batch: Shapes) -> tuple[int, int]:
    """Returns a batch's length and its elements."""
    return batch_length(batch), batch_elements(batch)
