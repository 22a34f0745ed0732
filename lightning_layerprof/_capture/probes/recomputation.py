"""Non-reentrant checkpointing repeats a function inside whichever backward node first needs its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._data.records import RECOMPUTE
from ..._events import PHASE, PhaseRange
from ..._torch.dynamo import never_compiled
from ..._torch.names import look_up
from ..attachments import Attachments
from ..layer_calls import LayerCalls
from ..marks import Marks
from .context import Context

FEATURE = "recomputation"


def attach(context: Context) -> None:
    """Has each checkpoint that is made from now on open a range around its recomputation."""
    watch(context.attachments, context.calls, context.marks)


def watch(attachments: Attachments, calls: LayerCalls, marks: Marks) -> None:
    """Does the work of `attach`, for any recording."""
    frame_type = look_up(FEATURE).CheckpointFrame
    original, guard = frame_type.__init__, attachments.guard
    if original.__code__.co_varnames[1] != "recompute_fn":
        raise TypeError("a checkpoint's frame no longer takes its function first")
    open_range = guard(lambda caller: marks.open(PHASE, PhaseRange(RECOMPUTE, caller)) if calls.attached else "")
    close_range = guard(marks.close)

    @never_compiled
    def initialize(frame: object, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        running = calls.running.calls
        caller = running[-1].layer if running else None

        @never_compiled
        def recompute(*inputs: Any, **options: Any) -> Any:
            key = open_range(caller)
            try:
                return recompute_fn(*inputs, **options)
            finally:
                close_range(key or "")

        original(frame, recompute, *args, **kwargs)

    attachments.hidden_from_dynamo.replace(frame_type, "__init__", initialize)
