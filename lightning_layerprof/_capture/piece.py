"""One run of torch's profiler, and the plain snapshot that is made of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter_ns, process_time_ns
from typing import NamedTuple

import torch

from .._data.records import IDLE
from .._events import OWN, PHASE, AnySpan, Operation, PhaseRange, Recording, Tick, TimeSource
from .._torch.names import MissingNameError, look_up
from .._torch.profiler import TorchProfiler
from .._torch.tensors import OWN_OPERATORS, unobserved
from .devices import Device
from .lines import LineWatch
from .marks import Marks
from .piece_size import SizeWatch
from .reading.flow import FlowReader
from .reading.ranges import EventReader


class Snapshot(NamedTuple):
    """What a piece recorded."""

    recording: Recording
    events: int
    read_flow: Callable[[], list[Operation]]  # It reads torch's results a second time, and so keeps them alive.
    is_sound: bool  # False if one of torch's own ranges was open at the cut. Recording must then not go on.


class EmptiedError(Exception):
    """Another profiler, which we could not see starting, has emptied ours."""


@dataclass
class Piece:
    """The state of a piece while it is being recorded."""

    profiler: TorchProfiler
    device: Device
    time_source: TimeSource
    marks: Marks
    has_shapes: bool
    size: SizeWatch = field(default_factory=SizeWatch)
    window_key: str = ""
    resume_key: str = ""  # Of the marks that show which ranges go on from the last piece, and into the next.
    cut_key: str = ""
    wall_ns: int = 0
    cpu_ns: int = 0
    _began: int = 0
    _ticks: list[Tick] = field(default_factory=list)
    _lines: LineWatch | None = None

    @property
    def is_timed_on_device(self) -> bool:
        """Whether its times come from an accelerator."""
        return self.time_source in (TimeSource.KERNELS, TimeSource.EVENTS)

    def warm_up(self) -> None:
        """Launches one kernel, as the first under the tracer is slow. This also shows how much memory is in use."""
        if self.is_timed_on_device:
            key = self.marks.open(OWN)
            with contextlib.ExitStack() as hidden:
                with contextlib.suppress(MissingNameError):
                    hidden.enter_context(unobserved(look_up(OWN_OPERATORS)))
                torch.zeros(1, device=self.device.main)
            self.device.synchronize()
            self.marks.close(key)

    def start_watching(self, outside: set[tuple[int, int]], on_look: Callable[[str | None], None]) -> None:
        """Starts the thread that looks at the step. See `LineWatch` for the arguments."""
        self._lines = LineWatch(self._ticks, outside, on_look)

    def stop_watching(self) -> None:
        """Stops that thread, if it runs."""
        lines, self._lines = self._lines, None
        if lines is not None:
            lines.stop()

    def begin(self) -> None:
        """Notes the time at which the window is opened."""
        self.cpu_ns, self._began = -process_time_ns(), perf_counter_ns()

    def end(self) -> None:
        """Waits for the device, and notes the piece's length."""
        if self.is_timed_on_device:
            key = self.marks.open(PHASE, PhaseRange(IDLE))
            self.device.synchronize()
            self.marks.close(key)
        self.wall_ns = perf_counter_ns() - self._began
        self.cpu_ns += process_time_ns()

    def read(self, reader: EventReader, recording: Recording, open_ranges: int) -> Snapshot:
        """Fills a recording with the events of the stopped profiler. `open_ranges` is how many we closed at the cut."""
        recording.has_all_operators = reader.read(recording.has_all_operators)
        window = reader.operators.marked.get(self.window_key)
        if window is None:
            raise EmptiedError
        reader.spans.remove(window)
        recording.window, recording.spans, recording.transfers = window, reader.spans, reader.transfers
        offset = window.start - self._began
        recording.ticks = [tick._replace(time=tick.time + offset) for tick in self._ticks if tick.time > self._began]
        work = recording.device_work
        work.kernels, work.elapsed = reader.flat.kernels, reader.elapsed
        if self.is_timed_on_device and not work.kernels and not any(work.elapsed.values()):
            recording.time_source = TimeSource.SILENT  # Not even our warm-up's kernel has come.
        # Our warm-up allocates, so an allocator that shows nothing is one that does not report.
        recording.has_memory &= recording.device in reader.operators.allocating_devices
        if self.resume_key:
            recording.resumed_at = reader.operators.marked[self.resume_key].start
        is_sound = True
        if self.cut_key:
            recording.cut_at = reader.operators.marked[self.cut_key].start
            is_sound = _depth_at(recording.cut_at, window, reader.spans) <= open_ranges
        read_flow = FlowReader(reader.source.results, reader.flat, reader.source.private.TensorMetadata).read
        return Snapshot(recording, reader.operators.events, read_flow, is_sound)


def _depth_at(time: int, window: AnySpan, spans: list[AnySpan]) -> int:
    """Returns how many ranges of the window's thread were open. One that torch never saw ending has no length."""
    around = (span for span in spans if span.start < time and (span.end > time or span.end < span.start))
    return 1 + sum(span.thread == window.thread for span in around)
