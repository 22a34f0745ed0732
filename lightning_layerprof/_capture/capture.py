"""Records one step, in one or more pieces, and hands each piece over as a plain snapshot."""

from __future__ import annotations

import enum
import gc
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _events as events
from .._data.records import GRAD, WEIGHT, Phase, Sample
from .._events import OWN, PHASE, LiveModel, PhaseRange, Recording, Span, TimeSource
from .._torch import dynamo
from .._torch.names import CORE, look_up
from .._torch.profiler import DROPPING, TorchProfiler
from .._torch.tensors import OWN_OPERATORS
from . import heap, interrupts, machine, piece_size
from .attachments import Attachments
from .batches import Batches
from .calibration import Calibration
from .cuts import Cuts
from .inventory import Inventory, device_text
from .layer_calls import LayerCalls
from .lines import frames_now
from .marks import Marks
from .model_state import ModelState
from .piece import EmptiedError, Piece, Snapshot
from .probes import PROBES, Context, other_profilers, user_ranges
from .reading.operators import Source
from .reading.ranges import EventReader, TooManyEventsError
from .reasons import TOO_LARGE, Abandoned
from .tensor_stats import TensorStats

_profiling: set[Capture] = set()


class State(enum.Enum):
    """Where a capture is in its life. It may go between RECORDING and PAUSED many times."""

    IDLE = enum.auto()
    RECORDING = enum.auto()
    PAUSED = enum.auto()
    FINISHED = enum.auto()
    ABANDONED = enum.auto()


@dataclass(frozen=True)
class Settings:
    """How a step is to be recorded. `ignore`, `tensor_stats` and `max_events` are the user's options."""

    ignore: Sequence[str | type]
    tensor_stats: bool
    max_events: int
    avoided_time_sources: Collection[TimeSource] = ()
    why_unmapped: str = ""  # Why compiled code may lack a map to its layers.
    has_shapes_in_transforms: bool = False
    familiar_ns: int = 0  # The CPU time of the last such step, if that fitted into one piece.


class Capture:
    """The recording of one step. Whatever makes the step useless calls `abandon`. Nothing here raises into the step.

    Args:
        model: The model whose layers get the costs.
        optimizers: Those that are known. Others are found as they step.
        device: The device that the loop trains on, if it knows.
        settings: How to record.
        on_piece: Gets the snapshot of each piece but the last, which `finish` returns.
        now: The clock for `ns_between_pieces`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        device: torch.device | None,
        settings: Settings,
        on_piece: Callable[[Snapshot], None],
        now: Callable[[], int],
    ) -> None:
        self.state = State.IDLE
        self.why_abandoned: Abandoned | None = None
        self.error: Exception | None = None  # Ours, if that is why.
        self.wall_ns = self.cpu_ns = self.ns_between_pieces = self.events = 0
        self._private = look_up(CORE)
        self._settings, self._on_piece, self._now = settings, on_piece, now
        self._thread = threading.get_ident()
        self._outside_frames: set[tuple[int, int]] = set()
        self._inventory = Inventory(model, settings.ignore)
        self.device = self._inventory.device(device)
        self.time_source = self.device.time_source(settings.avoided_time_sources)
        self.marks = Marks(self._private.RecordFunctionFast)
        self.attachments = Attachments(self._fail)
        self.stats: TensorStats | None = None
        if settings.tensor_stats:
            self.attachments.run_or_disable(OWN_OPERATORS, lambda: setattr(self, "stats", TensorStats()))
        self.model_state = ModelState(self._inventory, self.device, optimizers, self._callback(self._on_release, False))
        self.batches = Batches(self.marks, self.model_state)
        self._cuts = Cuts(self, self._private, settings.max_events, settings.familiar_ns)
        self._calls = LayerCalls(self._inventory.layer_of, self._private, self.marks, self.stats, self._on_layer)
        self._calibration: Calibration | None = None
        self.piece: Piece | None = None  # It may outlast the recording, where torch's profiler cannot be stopped.
        self._collection_key = ""
        # Dropping events inside backward also ends a user's ExecutionTraceObserver, so only a sample that has grown
        # too large does it.
        self._drops_in_backward = False

    @property
    def is_recording(self) -> bool:
        """Whether the step's events are being recorded now."""
        return self.state is State.RECORDING

    def start(self, phase: Phase) -> None:
        """Starts to record, or goes on after `pause`. `phase` is that of work outside layers, until told otherwise."""
        if self.state not in (State.IDLE, State.PAUSED):
            return
        if self.device.is_capturing_graph():
            self.abandon(Abandoned.GRAPH_CAPTURE)
        elif self._private.profiler_enabled() or other_profilers.is_any_active(self.attachments):
            self.abandon(Abandoned.OTHER_PROFILER)
        else:
            if self.stats is not None and self.state is State.IDLE:
                for _, parameter, layer in self._inventory.parameters:
                    self.stats.add(layer, WEIGHT, [parameter])
            held, self._outside_frames = self.model_state.before(), frames_now()
            piece = self._start_profiler(has_shapes=True)
            self._attach()
            piece.begin()
            piece.window_key = self.marks.open(PHASE, PhaseRange(phase))
            self.marks.point(OWN, held)

    def note_batch(self, batch: object, is_whole: bool) -> None:
        """Takes in a micro-batch. Unless it `is_whole`, it is only the inputs of a layer that is about to be called."""
        if self.is_recording and is_whole:
            self._cuts.between_passes()
            self.batches.announce(batch)
        if self.is_recording:
            self.attachments.run_or_disable(OWN_OPERATORS, self.batches.count_padding, batch)

    def pause(self) -> None:
        """Stops recording until the next `start`, as for a validation in the middle of the step."""
        if (snapshot := self._end(State.PAUSED)) is not None:
            self._on_piece(snapshot)

    def finish(self) -> Snapshot | None:
        """Ends the recording, and returns its last piece. That is None if it was paused, or has been abandoned."""
        return self._end(State.FINISHED)

    def cut(self, has_shapes: bool) -> None:
        """Hands the piece over and starts the next, in which the ranges that are open go on. `Cuts` says when."""
        piece, began = self.piece, self._now()
        assert piece is not None
        if self.device.is_capturing_graph():
            self.abandon(Abandoned.GRAPH_CAPTURE)
            return
        self.state = State.PAUSED
        with heap.without_garbage_collection():
            key = self.marks.open(OWN)
            piece.stop_watching()
            self.marks.close(key)
            if self._cuts.had_backward:
                self._note_state(self.model_state.gradients)
            piece.end()
            piece.cut_key = self.marks.point(OWN)
            self.attachments.while_profiling.lift()
            still_open = self._calls.continued(self.marks.close_all())
            snapshot = self._read(piece, self._stop_profiler(), len(still_open))
            if snapshot is None:
                return
            if not snapshot.is_sound:
                self.abandon(Abandoned.UNCUTTABLE)
                return
            self._on_piece(snapshot)
            del snapshot
            window_key, piece = piece.window_key, self._start_profiler(has_shapes)
            piece.begin()
            self.marks.reopen(still_open)
            piece.window_key, piece.resume_key = window_key, self.marks.point(OWN)
        self.ns_between_pieces += self._now() - began

    def abandon(self, reason: Abandoned) -> None:
        """Gives the sample up, takes everything off, and stops torch's profiler if that is possible here."""
        self.state, self.why_abandoned = State.ABANDONED, self.why_abandoned or reason
        self._detach()
        self.model_state.stop_watching()
        if reason in TOO_LARGE or reason is Abandoned.OTHER_PROFILER:
            # Once another profiler has started, the events that we would drop could be its own.
            self._drops_in_backward = reason in TOO_LARGE
        if (piece := self.piece) is None:
            return
        if self._private.current_graph_task_id() != -1:
            self.drop_events()  # Stopping would not last, as autograd puts the thread's settings back after each node.
        elif not self.is_on_own_thread:  # Only its own thread can stop torch's profiler.
            if reason is Abandoned.OTHER_PROFILER:
                self.attachments.run_or_disable(DROPPING, piece.profiler.give_way)
            self._cuts.drop_events_on_own_thread()
        elif reason is Abandoned.COMPILED or user_ranges.FEATURE in self.attachments.notes:
            self.drop_events()  # Ranges that we cannot end may be open, such as Dynamo's. It stops at the step's end.
        else:
            if reason in TOO_LARGE:
                self.drop_events()
            self._stop_profiler()

    def drop_events(self) -> None:
        """Once the sample is given up, keeps torch's profiler from recording more on the caller's thread."""
        may_drop = self.is_on_own_thread if self._private.current_graph_task_id() == -1 else self._drops_in_backward
        if may_drop and self.piece is not None and self.state is State.ABANDONED:
            self.attachments.run_or_disable(DROPPING, self.piece.profiler.drop_events)

    @property
    def is_on_own_thread(self) -> bool:
        """Whether the caller runs on the thread that started the recording."""
        return threading.get_ident() == self._thread

    @property
    def is_in_layer(self) -> bool:
        """Whether the caller's thread is inside a call of one of the model's layers."""
        return bool(self._calls.running.calls)

    def completed(self, sample: Sample) -> Sample:
        """Returns the sample with what only the live process knows."""
        allocator = self.device.allocator()
        facts = replace(
            sample.facts,
            wall_ns=self.wall_ns,
            cpu_percent=round(100 * self.cpu_ns / self.wall_ns, 1),
            rss_bytes=heap.process_bytes(),
            reserved_bytes=allocator and allocator.reserved_peak,
            foreign_bytes=self.device.foreign_bytes(),
            padding=self.batches.padding,
            machine_ns=machine.workload_ns(),
        )
        return replace(
            sample,
            facts=facts,
            batch=self.batches.largest,
            parameters=self.model_state.by_parameter(Phase.BACKWARD in sample.work["phase"]),
            tensors=self.stats.columns() if self.stats else {},
            notes=(*sample.notes, *self.attachments.notes.values()),
        )

    def release(self) -> None:
        """Ends the capture, whatever its state. Our callbacks form cycles, in which no tensor may be left waiting."""
        try:
            self.abandon(Abandoned.FAILED)
            if self.piece is not None and self.is_on_own_thread:
                self._stop_profiler()
        finally:
            self._inventory.clear()
            self.marks.meanings.clear()
            if self.piece is None:
                interrupts.cancel_all()
            self.error = None
            self._on_piece = lambda _: None
            if self.stats is not None:
                self.stats.clear()
        heap.trim_after(self.events + self._cuts.unread_events)

    def _end(self, state: State) -> Snapshot | None:
        if self.is_recording and self.device.is_capturing_graph():
            self.abandon(Abandoned.GRAPH_CAPTURE)
        self._cuts.give_up_if_too_large()
        piece, was_recording = self.piece, self.is_recording
        self.state = self.state if self.state is State.ABANDONED else state
        if piece is None:
            return None
        if not was_recording:
            self._stop_profiler()
            return None
        key = self.marks.open(OWN)
        self._detach()
        self.marks.close(key)
        piece.end()
        self._note_state(self.model_state.after)
        return self._read(piece, self._stop_profiler(), 0)

    def _start_profiler(self, has_shapes: bool) -> Piece:
        attachments, is_first = self.attachments, self.state is State.IDLE
        self.device.synchronize()  # Or else earlier steps' kernels would run inside this one.
        if is_first:
            attachments.run_or_disable(OWN_OPERATORS, lambda: setattr(self, "_calibration", Calibration()))
        _stop_before_each_fork()
        with_kernels = self.time_source is TimeSource.KERNELS
        timed = self.device.main.type if with_kernels or self.time_source is TimeSource.EVENTS else None
        profiler = TorchProfiler(timed, with_kernels, has_shapes, attachments.disable)
        piece = self.piece = Piece(profiler, self.device, self.time_source, self.marks, has_shapes)
        _profiling.add(self)
        attachments.while_profiling.put_back()
        piece.warm_up()
        if self._calibration is not None and is_first:
            self._calibration.run_recorded(self.marks, self._private)
        self.state = State.RECORDING
        piece.start_watching(self._outside_frames, partial(self._cuts.on_look, piece))
        return piece

    def _stop_profiler(self) -> Any:
        piece, self.piece = self.piece, None
        assert piece is not None
        try:
            _profiling.discard(self)
            piece.stop_watching()
            if not piece.cut_key:
                self.attachments.while_profiling.undo()
            self.marks.close_all()
        finally:
            results = piece.profiler.stop()
        return results

    def _read(self, piece: Piece, results: Any, open_ranges: int) -> Snapshot | None:
        self.wall_ns += piece.wall_ns
        self.cpu_ns += piece.cpu_ns
        room = self._cuts.room + (self._calibration.most_events if self._calibration else 0)
        source = Source(results, self._private, self.marks.meanings, self.device, self.time_source, piece.has_shapes)
        reader = EventReader(source, room)
        try:
            snapshot = piece.read(reader, self._new_recording(piece), open_ranges)
        except (TooManyEventsError, EmptiedError) as error:
            self.events += reader.operators.events
            self.abandon(Abandoned.OTHER_PROFILER if type(error) is EmptiedError else Abandoned.TOO_MANY_EVENTS)
            return None
        finally:
            self.marks.meanings.clear()
        self.events += snapshot.events
        self._cuts.piece_ended(snapshot.events)
        if self._calibration is not None:
            snapshot.recording.costs = self._calibration.costs(reader.operators.marked)
        return snapshot

    def _new_recording(self, piece: Piece) -> Recording:
        inventory, state, calls, device = self._inventory, self.model_state, self._calls, device_text(self.device.main)
        live = LiveModel(
            aliases=inventory.aliases,
            why_unmapped=self._settings.why_unmapped,
            on_other_threads=frozenset(calls.on_other_threads),
            is_data_parallel=calls.saw_data_parallel,
            other_devices=sorted({*map(device_text, self.device.all)} - {device}) * self.device.is_accelerator,
            scripted=inventory.scripted,
            packed=inventory.packed,
            state_owners=state.owners,
            gradient_owners=state.gradient_owners,
            optimized=state.optimized,
        )
        model, no_window = inventory.describe(calls.devices, device), Span(PHASE, "", 0, 0, 0, PhaseRange(Phase.OTHER))
        recording = Recording(model, no_window, [], device, self.time_source, self.device.reports_memory, live=live)
        recording.is_last, recording.has_arguments = self.state is State.FINISHED, piece.has_shapes
        recording.has_all_operators = piece.has_shapes and (calls.saw_subclass or inventory.has_subclasses)
        if self.time_source is TimeSource.EVENTS:
            recording.device_work.untimed = sorted(map(device_text, self.device.not_current()))
        return recording

    def _attach(self) -> None:
        attachments = self.attachments
        self._calls.attach(attachments)
        after_update = self._callback(self._on_update)
        attachments.hidden_from_dynamo.add(lambda: register_optimizer_step_post_hook(after_update).remove)
        on_collection = self._callback(self._on_garbage_collection, may_raise=False)
        attachments.plain.add(lambda: gc.callbacks.append(on_collection) or partial(gc.callbacks.remove, on_collection))  # type: ignore[func-returns-value]
        context = Context(
            attachments,
            self.marks,
            self._calls,
            self._cuts,
            self.device,
            self.abandon,
            has_shapes_in_transforms=self._settings.has_shapes_in_transforms,
        )
        for feature, attach in PROBES.items():
            attachments.run_or_disable(feature, attach, context)
        attachments.run_or_disable(DROPPING, look_up, DROPPING)  # The sample gets a note if torch lacks those names.
        attachments.run_or_disable(dynamo.FEATURE, attachments.watch_dynamo)

    def _detach(self) -> None:
        self._calls.detach()
        if self.piece is not None:
            self.piece.stop_watching()
        self.attachments.detach(with_adopted=self.state is State.ABANDONED)
        if self.piece is None:
            self.attachments.while_profiling.undo()

    def _callback(self, action: Callable[..., None], may_raise: bool = True) -> Callable[..., None]:
        def while_recording(*arguments: Any) -> None:
            if self.state is State.RECORDING:
                action(*arguments)

        return self.attachments.guard(while_recording, may_raise)

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.abandon(Abandoned.FAILED)

    def _on_layer(self, module: nn.Module, layer: int, inputs: list[torch.Tensor]) -> None:
        """A layer is about to be called."""
        if piece_size.is_too_long_to_record(module, inputs):
            self.abandon(Abandoned.UNCUTTABLE)
        self._cuts.before_layer()
        if not self.is_in_layer and self.is_recording and self._private.current_graph_task_id() == -1:
            self.batches.infer(layer, inputs)

    def _on_garbage_collection(self, edge: str, about: dict[str, int]) -> None:
        """Our own records set collections off, so they are left out. A small one in a layer is mostly its wrapper's."""
        if self.is_on_own_thread:
            if edge != "start":
                self.marks.close(self._collection_key)
            elif about["generation"] == 2 or not self.is_in_layer:
                self._collection_key = self.marks.open(OWN)

    def _on_release(self, address: int, _reference: object) -> None:
        began, release = time.perf_counter_ns(), events.Release(address)
        self.marks.point(events.RELEASE, release)
        release.hook_ns = time.perf_counter_ns() - began

    def _on_update(self, optimizer: Optimizer, *_: object) -> None:
        self._note_state(partial(self.model_state.after_update, optimizer))

    def _note_state(self, look: Callable[[], list[events.Held]]) -> None:
        held: list[events.Held] = []
        key = self.marks.open(OWN, held)
        held += look()
        if self.stats is not None and self.state is not State.PAUSED:
            for layer, gradient in self.model_state.new_gradients():
                self.stats.add(layer, GRAD, [gradient])
        self.marks.close(key)


@cache
def _stop_before_each_fork() -> None:
    """A child, such as a DataLoader's worker, would go on recording for as long as it lives."""

    def stop() -> None:
        for capture in list(_profiling):
            capture.abandon(Abandoned.FORKED)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=stop)
