"""Decides when a recording is cut into pieces, so that torch never holds many events at once.

The best place is between two micro-batches, and the next best is before a layer or a backward pass. A long stretch
without either is interrupted. Inside a backward pass or an operator, torch's profiler cannot be stopped at all, and a
recording that grows too large there is given up, and its events are dropped unread.
"""

from __future__ import annotations

import sys
import time
from types import FrameType
from typing import Any, Protocol

import torch

from . import interrupts, piece_size
from .attachments import Attachments
from .interrupts import InterruptibleThread
from .piece import Piece
from .probes import user_ranges
from .reasons import Abandoned


class Cuttable(Protocol):
    """What `Cuts` needs of the capture."""

    piece: Piece | None
    attachments: Attachments

    @property
    def is_recording(self) -> bool: ...
    @property
    def is_on_own_thread(self) -> bool: ...
    @property
    def is_in_layer(self) -> bool: ...
    def cut(self, has_shapes: bool) -> None: ...
    def abandon(self, reason: Abandoned) -> None: ...
    def drop_events(self) -> None: ...


class Cuts:
    """Hears of the places at which a step could be cut, and cuts it there if the piece has grown large.

    Args:
        capture: The recording.
        private: torch's private names for recording.
        max_events: The most events that one forward and backward pass may have.
        familiar_ns: The CPU time of the last such step, if that fitted into one piece. Estimating a size costs time,
            and so do the needless cuts that follow where tensors share the heap. While a step looks like that one, it
            is done only for the stretches without a layer.
    """

    def __init__(self, capture: Cuttable, private: Any, max_events: int, familiar_ns: int) -> None:
        self._capture, self._private, self._max_events = capture, private, max_events
        self._familiar_until = time.process_time_ns() + 2 * familiar_ns
        self._limit = piece_size.MOST_EVENTS if familiar_ns else piece_size.USUAL_EVENTS
        self._calls_at_last_look = 0
        self._own_thread = InterruptibleThread()
        self._in_custom_backward: list[InterruptibleThread] = []  # An accelerator's backward has its own thread.
        self._read_in_pass = 0  # Events, since the last cut between two passes.
        self._calls = 0  # Of layers, in this piece.
        self._first_node, self._nodes = private.get_sequence_nr(), 0
        self._first_node_of_piece = self._first_node
        self._backward_events = 0  # Expected in this piece.
        self._transforms = 0  # Of torch.func, that are running.
        self._is_after_backward = False  # And before any further layer.
        self.had_backward = False  # In this piece.

    @property
    def room(self) -> int:
        """How many events the piece may have, for `max_events` to hold."""
        return self._max_events - self._read_in_pass

    @property
    def unread_events(self) -> int:
        """About how many events were recorded and never read."""
        return self._calls * piece_size.EVENTS_PER_CALL + self._backward_events

    def piece_ended(self, events: int) -> None:
        """Takes in the true size of the piece."""
        self._read_in_pass = 0 if self._is_after_backward and self.had_backward else self._read_in_pass + events
        self._calls = self._backward_events = 0
        self._first_node_of_piece = self._private.get_sequence_nr()
        self.had_backward = False

    def between_passes(self) -> None:
        """A micro-batch is about to begin. After a cut here, all that is kept of the earlier ones is their sums."""
        if self._is_after_backward and self._read_in_pass + self._estimate() > self._limit // 5:
            self._cut(sys._getframe())

    def before_layer(self) -> None:
        """A layer is about to be called, on any thread."""
        if (piece := self._capture.piece) is None:
            return
        self._calls += 1
        piece.size.bare_events = 0
        if self._is_after_backward and self._private.current_graph_task_id() == -1:
            self.between_passes()
            self._is_after_backward = False
        elif (least := self._calls * piece_size.EVENTS_PER_CALL) > self.room:
            self._capture.abandon(Abandoned.TOO_MANY_EVENTS)
        elif max(least, piece.size.events) > self._limit:
            self._cut_or_give_up(sys._getframe(), least)

    def before_backward(self) -> None:
        """A backward pass is about to begin. It has to fit into one piece."""
        if not self._capture.is_on_own_thread or self._private.current_graph_task_id() != -1:
            return
        sequence = self._private.get_sequence_nr()
        # Without new nodes, the last graph is run again.
        self._nodes, self._first_node = sequence - self._first_node or self._nodes, sequence
        expected = self._nodes * piece_size.EVENTS_PER_NODE
        if expected > piece_size.MOST_EVENTS:
            self._capture.abandon(Abandoned.LARGE_BACKWARD)
            return
        if self._estimate() + expected > self._limit:
            self._cut(_caller_of_backward(sys._getframe()))
        self._backward_events += expected
        self._is_after_backward = self.had_backward = True

    def after_backward(self) -> None:
        """A backward pass has ended. If the sample was given up in there, autograd has put the profiler back."""
        self._capture.drop_events()

    def before_custom_backward(self) -> None:
        """The backward of a custom autograd function is about to run, on any thread. It may be a long loop."""
        self._capture.drop_events()
        self._in_custom_backward.append(InterruptibleThread())

    def after_custom_backward(self) -> None:
        """The backward of a custom autograd function has ended."""
        del self._in_custom_backward[-1:]

    def drop_events_on_own_thread(self) -> None:
        """Has the step's thread stop recording, for a sample that another thread has given up."""

        def drop(frame: FrameType | None) -> None:
            if not interrupts.is_inside_profiler(frame):
                self._capture.drop_events()

        self._own_thread.call_soon(self._capture.attachments.guard(drop, may_raise=False))

    def give_up_if_too_large(self) -> None:
        """Gives the sample up if the piece is too large to read, as after a long loop in TorchScript."""
        nodes = self._private.get_sequence_nr() - self._first_node_of_piece
        if self._capture.is_recording and self._capture.is_on_own_thread and nodes > piece_size.MOST_FORWARD_NODES:
            self._capture.abandon(Abandoned.UNCUTTABLE)

    def transform_begins(self) -> None:
        """Recorded shapes would keep every temporary of a torch.func transform alive, so its piece has none."""
        if self._capture.is_recording and self._private.profiler_enabled():
            self._transforms += 1
            if self._transforms == 1 and not self._cut(sys._getframe(), is_optional=False):
                self._capture.abandon(Abandoned.NESTED_TRANSFORM)

    def transform_ends(self) -> None:
        """The next piece has shapes again, once the outermost transform has ended."""
        if self._transforms and self._private.profiler_enabled():
            self._transforms -= 1
            if not self._transforms:
                self._cut(sys._getframe(), is_optional=False)

    def on_look(self, piece: Piece, function: str | None) -> None:
        """Called every few milliseconds from the watching thread, with the function that the step is running."""
        *_, thread = self._own_thread, *self._in_custom_backward  # In one go, as another thread changes the list.
        function = function if thread.ident == self._own_thread.ident else thread.running_function()
        is_in_engine = function in (None, "_engine_run_backward")
        calls, self._calls_at_last_look = self._calls_at_last_look, self._calls
        if (is_in_engine or calls != self._calls) and time.process_time_ns() < self._familiar_until:
            piece.size.skip()
            return
        piece.size.look(not is_in_engine and not self._capture.attachments.is_in_compiled_code)
        has_no_layers = piece.size.bare_events > min(self._limit, piece_size.USUAL_EVENTS) // 4
        if has_no_layers and piece.size.events > self._limit:
            thread.call_soon(self._capture.attachments.guard(self._interrupt, may_raise=False))

    def _interrupt(self, frame: FrameType | None) -> None:
        piece = self._capture.piece
        if piece is None or not self._capture.is_recording or interrupts.is_inside_profiler(frame):
            return
        if piece.size.events > self._limit:
            self._cut_or_give_up(frame, piece.size.bare_events)

    def _cut_or_give_up(self, frame: FrameType | None, least_events: int) -> None:
        if not self._cut(frame) and least_events > piece_size.MOST_EVENTS / 2:
            self._capture.abandon(Abandoned.UNCUTTABLE)

    def _estimate(self) -> int:
        piece = self._capture.piece
        return max(piece.size.events if piece else 0, self.unread_events)

    def _cut(self, frame: FrameType | None, is_optional: bool = True) -> bool:
        """Cuts the recording if that is possible in this frame, and returns whether it was."""
        capture, attachments = self._capture, self._capture.attachments
        if not (capture.is_recording and capture.is_on_own_thread) or self._private.current_graph_task_id() != -1:
            return False
        if user_ranges.FEATURE in attachments.notes or interrupts.is_inside_torch(frame, attachments.saw_compiled_code):
            return False
        # A custom autograd function, such as reentrant checkpointing's, has a range open and forward-mode AD off.
        if not self._private.is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            return False
        if is_optional and capture.is_in_layer and _has_collectives_on_threads():
            return False
        self.give_up_if_too_large()
        if capture.is_recording:
            capture.cut(has_shapes=not self._transforms)
        return True


def _caller_of_backward(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_globals.get("__name__", "").startswith(
        ("lightning_layerprof", "torch.autograd")
    ):
        frame = frame.f_back
    return frame


def _has_collectives_on_threads() -> bool:
    """gloo ends a collective's range on a thread of its own. Inside a layer, such as one of FSDP, one may be open."""
    group = torch.distributed
    return group.is_available() and group.is_initialized() and "nccl" not in group.get_backend()
