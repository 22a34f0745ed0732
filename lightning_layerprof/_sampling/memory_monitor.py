"""Reads a run's memory after its steps, takes a census when that is called for, and warns of a leak."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import psutil

from .._analysis.findings.drift import about_leak
from .._capture import heap, machine
from .._data.records import Census, Leak
from .._storage.collection import Collection
from .errors import ErrorReporter
from .leaks import DEVICE, HEAP, PROCESS, LeakWatch, with_growth
from .sampler import Sampler
from .training import Training

_INTERVALS = (10, 200)  # Steps between readings. The second finds what grows only now and then, as in each epoch.
_PROCESS_EVERY_NS = 10**9  # In cold caches, reading its size takes up to 0.4 ms.
_HEAP_ALLOWANCE_NS, _HEAP_SHARE = 10**8, 0.0003  # Reading the heap may take this long, plus this share of the run.
_STEPS_TO_SEE_CLEARING = 40  # After an epoch's start, the readings take this long to show that memory was freed.


class MemoryMonitor:
    """Keeps the collection's census and leak up to date.

    Args:
        training: What is being trained.
        sampler: Knows the device, and takes a census.
        collection: Gets the results.
        errors: Gets the warning, and what fails.
        now: The clock.
        may_spend: Returns whether the budget allows a census now.
    """

    def __init__(
        self,
        training: Training,
        sampler: Sampler,
        collection: Collection,
        errors: ErrorReporter,
        now: Callable[[], int],
        may_spend: Callable[[], bool],
    ) -> None:
        self._training, self._sampler, self._collection = training, sampler, collection
        self._errors, self._now, self._may_spend = errors, now, may_spend
        self._watches = [LeakWatch(every, self._take_census) for every in _INTERVALS]
        self._process = psutil.Process()
        self._process_bytes, self._read_again_at = -1, 0
        self._began, self._heap_ns = now(), 0
        self.level = 0  # At the last reading: the allocator's peak, or else the size of the process.
        self._steps = 0
        self._last_epoch_start = -1
        self._census: Census | None = None
        self._leak: Leak | None = None
        self._warn_at: int | None = None

    def read(self) -> tuple[int, int, int]:
        """Returns the allocator's peak, its reserved bytes and the size of the process, with -1 for unknown."""
        if self._now() >= self._read_again_at:
            self._read_process()
        allocator = self._sampler.device.allocator()
        self.level = allocator.peak if allocator else self._process_bytes
        return (allocator.peak, allocator.reserved, self._process_bytes) if allocator else (-1, -1, self._process_bytes)

    def step_ended(self, step: int, is_epochs_first: bool) -> bool:
        """Counts a training step, and reads the memory every few steps. Returns whether it took a census."""
        self._steps += 1
        if is_epochs_first:
            self._last_epoch_start = step
        if self._steps % _INTERVALS[0] == 0:
            self._look(step)
        return self._census is not None and self._census.step == step

    def _look(self, step: int) -> None:
        """Reads the gauges. That may lead to a census, and to the warning."""
        allocator = self._sampler.device.allocator()
        levels = {DEVICE: allocator.allocated} if allocator else {}
        levels |= {**self._read_heap(), PROCESS: self._read_process()}
        for watch in self._watches:
            if self._steps % watch.every == 0:
                watch.record(step, levels, may_begin=not any(each.gauge for each in self._watches))
        leak = next((watch.leak for watch in self._watches if watch.leak), None)
        if leak is None:
            if self._leak is not None:
                self._collection.describe(leak=None)
            self._leak = self._warn_at = None
            return
        if self._leak is None:
            self._leak = replace(leak, full_at=self._full_at(leak, step))
            self._warn_at = step + self._steps_to_wait(self._leak, step)
        self._leak = replace(self._leak, last_step=leak.last_step)
        self._collection.describe(leak=self._leak)
        if self._warn_at is not None and step >= self._warn_at:
            self._errors.warn_once("leak", about_leak(self._leak))

    def finish(self) -> None:
        """Takes a census at the end of a run that has none, or whose leak may have been cleared with its last epoch."""
        holder = self._leak and self._leak.holder
        if self._collection.run.census is None:
            self._collection.describe(census=self._sampler.census(None))
        elif self._leak and holder and not holder.place:  # A local variable goes with its function, cleared or not.
            now = self._sampler.census(None, on_host=self._leak.device == "cpu").holders
            left = next((each for each in now if each.key == holder.key), replace(holder, nbytes=0, graph_nodes=0))
            if 2 * left.nbytes <= holder.nbytes and 2 * left.graph_nodes <= holder.graph_nodes:
                self._collection.describe(leak=None)

    def _read_process(self) -> int:
        self._process_bytes, self._read_again_at = self._process.memory_info().rss, self._now() + _PROCESS_EVERY_NS
        return self._process_bytes

    def _read_heap(self) -> dict[str, int]:
        """Returns the heap's gauge, or nothing if reading it has taken too much of the run and it is not growing."""
        began = self._now()
        is_needed = self._steps % _INTERVALS[-1] == 0 or any(watch.gauge == HEAP for watch in self._watches)
        if not is_needed and self._heap_ns > _HEAP_ALLOWANCE_NS + _HEAP_SHARE * (began - self._began):
            return {}
        nbytes = heap.malloc_bytes()
        self._heap_ns += self._now() - began
        return {HEAP: nbytes}

    def _take_census(self, gauge: str, step: int) -> Census | None:
        with self._errors.reporting("census", "count the live tensors"):
            if self._may_spend():
                self._census = with_growth(self._sampler.census(step, on_host=gauge != DEVICE), self._census)
                self._collection.describe(census=self._census)
                return self._census
        return None

    def _full_at(self, leak: Leak, step: int) -> int | None:
        room = machine.room_bytes() if leak.device == "cpu" else self._sampler.device.room_bytes()
        return None if room is None else step + int(room / leak.bytes_per_step)

    def _steps_to_wait(self, leak: Leak, step: int) -> int:
        """Outputs are often kept until the epoch ends. The warning waits for that, if there is room until then."""
        to_next_epoch = None if self._last_epoch_start > leak.first_step else self._training.steps_to_next_epoch()
        if to_next_epoch is None or (leak.full_at is not None and leak.full_at - step < 2 * to_next_epoch):
            return 0
        return to_next_epoch + _STEPS_TO_SEE_CLEARING
