"""The step timer: the length, wait for data, batch shape and memory of every step, and all of the run's wall time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from .._data.records import (
    EPOCHS_FIRST,
    EXPECTED_SLOW,
    PROFILER,
    REST,
    SLOW,
    TRAIN,
    Shapes,
    batch_elements,
    batch_length,
)
from .._storage.step_log import StepLog
from .policy import Accounts
from .slow_steps import SlowStepDetector, UnsampledSteps

_FIRST_OF_EPOCH = EPOCHS_FIRST | EXPECTED_SLOW


@dataclass(slots=True)
class Step:
    """What is known of the step in progress, or of one batch of another stage."""

    stage: str
    number: int
    flags: int = 0
    ns: int = 0  # Without interruptions, the profiler's own work, and the stretch that is running now.
    data_ns: int | None = None
    ahead_ns: int = 0  # The part of both that was waited before the step began, and so is in no recording.
    gc_ns: int = 0  # In Python's garbage collector.
    is_running: bool = False
    batch: Shapes = ()  # The latest micro-batch.
    longest_batch: Shapes = ()
    # Of all its micro-batches. 0 is unknown.
    items: int = 0
    tokens: int = 0
    elements: int = 0
    queued_before_ns: int = -1  # The reading of the wait for a core as the running stretch began.


class OtherStage(NamedTuple):
    """A validation, test or prediction, or the saving of a checkpoint. It may interrupt a step."""

    name: str
    lengths: Sequence[float]  # Of its loaders, as far as they are known.
    between_batches: str  # The account for the time between its batches.
    interrupted: Step | None


@dataclass(slots=True)
class _Wait:
    """The time spent on fetching for a step that has not begun."""

    loader: object
    ns: int = 0
    flags: int = 0


class StepTimer:
    """Times steps, and charges each moment to exactly one account: a stage, checkpoints, the profiler, or the rest.

    Args:
        log: Gets a row for each step, and the accounts.
        now: The clock, in nanoseconds.
        read_memory: Returns the allocator's peak, its reserved bytes and the size of the process, with -1 for unknown.
        read_queued: Returns how long the loop has waited for a core so far, or -1.
    """

    def __init__(
        self,
        log: StepLog,
        now: Callable[[], int],
        read_memory: Callable[[], tuple[int, int, int]],
        read_queued: Callable[[], int],
    ) -> None:
        self.log = log
        self.step: Step | None = None
        self.stages: list[OtherStage] = []  # Those that are running, innermost last.
        self.slow_steps = SlowStepDetector()
        self.unsampled = UnsampledSteps()
        self._now, self._read_memory, self._read_queued = now, read_memory, read_queued
        self._account, self._since = REST, now()
        self._wait: _Wait | None = None
        self._has_timed_training = False
        self._collecting_since = 0

    def accounts(self) -> Accounts:
        """Returns how the run's time has been spent so far."""
        running, stage_ns = self._now() - self._since, self.log.stage_ns
        profiler_ns = stage_ns[PROFILER] + running * (self._account == PROFILER)
        return Accounts(stage_ns.total() + running, profiler_ns, self.log.timer_ns)

    def count_as_timing(self) -> None:
        """Counts the time since the last charge as the cost of timing a step, if it is on the profiler's account."""
        if self._account == PROFILER:
            self.log.timer_ns += self.charge(PROFILER)

    def charge(self, account: str, at: int | None = None) -> int:
        """Charges the time from now, or from `at`, to `account`. Returns what the previous account has just got."""
        moment = self._now() if at is None else max(at, self._since)
        elapsed = moment - self._since
        self.log.stage_ns[self._account] += elapsed
        self._account, self._since = account, moment
        return elapsed

    def charge_between_steps(self, at: int | None = None) -> int:
        """Like `charge`, to the account for the time between the steps of the stage that is running."""
        return self.charge(self.stages[-1].between_batches if self.stages else REST, at)

    def move(self, ns: int, source: str, target: str) -> None:
        """Corrects the accounts."""
        self.log.stage_ns[source] -= ns
        self.log.stage_ns[target] += ns

    def new_step(self, stage: str, number: int, flags: int) -> Step:
        """Makes a step the current one, with the wait for data that came just before it. `run_step` starts its time."""
        step = self.step = Step(stage, number, flags)
        wait, self._wait = self._wait, None
        if wait is not None:
            step.ns = step.ahead_ns = step.data_ns = wait.ns
            step.flags |= wait.flags
            self.move(wait.ns, self._account, stage)
        self.charge(PROFILER)
        return step

    def run_step(self, step: Step) -> None:
        """Starts the step's time, or goes on with it."""
        step.is_running = True
        self.charge(step.stage)
        step.queued_before_ns = self._read_queued()

    def pause_step(self, step: Step, account: str) -> None:
        """Stops the step's time, and charges what follows to `account`."""
        elapsed = self.charge(account)
        step.ns += elapsed * step.is_running
        step.is_running, step.queued_before_ns = False, -1

    def note_wait(self, ns: int, is_epochs_first: bool, loader: object) -> None:
        """Takes in a wait for data, inside a step or before it. `loader` tells one pass over a loader from another."""
        if (step := self.step) is not None and step.is_running:
            step.data_ns = (step.data_ns or 0) + ns
            step.flags |= _FIRST_OF_EPOCH * is_epochs_first
            return
        if self._wait is None or self._wait.loader != loader:
            self._wait = _Wait(loader)  # Any earlier batches served something that is no step, such as an evaluation.
        self._wait.ns += ns
        self._wait.flags |= _FIRST_OF_EPOCH * is_epochs_first

    def on_collection(self, edge: str, _: object) -> None:
        """A callback for `gc.callbacks`, which adds each collection to the step that it pauses."""
        if edge == "start":
            self._collecting_since = self._now()
        elif (step := self.step) is not None and step.is_running:
            step.gc_ns += self._now() - self._collecting_since

    def note_batch(self, step: Step, shapes: Shapes, has_tokens: bool, counts: bool) -> None:
        """Takes in a micro-batch.

        Args:
            step: The current step.
            shapes: Those of its tensors.
            has_tokens: Whether the first tensor is a matrix of integers.
            counts: Whether its examples are new to the step, as far as is known.
        """
        step.batch = shapes
        items, first_elements, elements = _sizes(shapes)
        step.items += items * counts
        step.tokens += first_elements * (has_tokens and counts)
        step.elements += elements
        if not step.longest_batch or batch_length(shapes) > batch_length(step.longest_batch):
            step.longest_batch = shapes

    def end_step(self, step: Step, at: int | None = None, was_recorded: bool = False) -> None:
        """Logs the step, and marks it if it was slow. What follows is charged to the profiler.

        Args:
            step: The current step.
            at: When it ended, if that was not just now.
            was_recorded: Whether torch's profiler ran during it, which makes its length an estimate.
        """
        # Both readings lie within the step's time, or else a wait just outside it would be taken off it.
        queued_ns = -1 if step.queued_before_ns < 0 else self._read_queued() - step.queued_before_ns
        if queued_ns > 0 and at is not None:
            queued_ns = max(0, queued_ns - (self._now() - at))
        if step.is_running:
            step.ns += self.charge_between_steps(at)
        self.charge(PROFILER)
        self.step, lost = None, 0
        if step.stage == TRAIN:
            if not step.flags & EXPECTED_SLOW:
                lost = self.slow_steps.record(step.ns, was_recorded)
                step.flags |= SLOW * bool(lost)
            # Steps that warm up count too, but for the very first, as early in a run there are no others.
            if not was_recorded and not lost and self._has_timed_training:
                self.unsampled.record(step.ns, step.longest_batch)
            self._has_timed_training = True
        data_ns = -1 if step.data_ns is None else step.data_ns
        sizes = step.items or -1, step.tokens or -1, step.elements or -1
        figures = (data_ns, lost, *self._read_memory(), step.gc_ns, max(-1, queued_ns), *sizes)
        self.log.add(step.stage, step.number, step.ns, figures, step.flags, step.longest_batch)

    def begin_stage(self, name: str, lengths: Sequence[float], is_continuous: bool) -> None:
        """Sets the current step aside. The time between the batches of a continuous stage is that stage's own."""
        self.stages.append(OtherStage(name, lengths, name if is_continuous else REST, self.step))
        self.step = None
        self.charge_between_steps()

    def end_stage(self) -> None:
        """Makes the step that the stage interrupted the current one again. It stays paused."""
        self.step = self.stages.pop().interrupted
        self.charge_between_steps()


@lru_cache(maxsize=1024)
def _sizes(batch: Shapes) -> tuple[int, int, int]:
    """Returns a batch's examples (0 if its tensors disagree), the elements of its first tensor, and those of all."""
    leading = {shape[0] for shape in batch if shape}
    return max(leading.pop(), 0) if len(leading) == 1 else 0, batch_elements(batch[:1]), batch_elements(batch)
