"""Watches the training steps for what no single step shows: new phases, other levels, and memory that grows."""

from __future__ import annotations

from .._data.records import EPOCHS_FIRST, EXPECTED_SLOW, PROFILER, SAMPLED, RunPhase
from .._storage.collection import Collection
from .memory_monitor import MemoryMonitor
from .phases import LevelWatch, ParameterWatch
from .timer import Step, StepTimer
from .training import Training

_MOST_PHASES = 16
_SAME_CHANGE = 48  # Steps. Unfreezing a backbone also changes the time and the memory, which is no further phase.


class RunWatch:
    """Notes the run's phases in the collection, and has the monitor look at the memory now and then."""

    def __init__(self, training: Training, collection: Collection, timer: StepTimer, memory: MemoryMonitor) -> None:
        self._collection, self._timer, self._memory = collection, timer, memory
        self._parameters = ParameterWatch(training)
        self._time = LevelWatch(1.5, 5 * 10**6, ("steps are slower", "steps are faster"))
        self._size = LevelWatch(1.25, 2**27, ("more memory is in use", "less memory is in use"))

    @property
    def has_level_moved(self) -> bool:
        """Whether the steps' time or memory is unlike that around the last sample."""
        return self._time.has_moved or self._size.has_moved

    def step_begins(self, number: int, is_epochs_first: bool) -> bool:
        """Returns whether other parameters are trained from this step on, or by another optimizer."""
        phase = self._parameters.new_phase(number, is_epochs_first)
        self._note(phase, apart=1)
        return phase is not None

    def step_ended(self, step: Step, was_extra: bool) -> None:
        """Takes in a training step. `was_extra` says that its sample, if it had one, is kept out of the means."""
        if step.flags & SAMPLED and not was_extra:
            self._time.sample_taken()
            self._size.sample_taken()
        elif not step.flags & (SAMPLED | EXPECTED_SLOW):
            self._note(self._time.record(step.number, step.ns))
            self._note(self._size.record(step.number, self._memory.level))
        if self._memory.step_ended(step.number, bool(step.flags & EPOCHS_FIRST)):
            self._timer.charge(PROFILER)  # Like a sample, a census does not count as the timing of a step.

    def _note(self, phase: RunPhase | None, apart: int = _SAME_CHANGE) -> None:
        known = self._collection.run.phases
        if phase and len(known) < _MOST_PHASES and all(abs(phase.step - other.step) >= apart for other in known):
            self._collection.describe(phases=tuple(sorted((*known, phase))))
