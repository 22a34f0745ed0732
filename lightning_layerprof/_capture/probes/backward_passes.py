"""Tells the capture when a backward pass is about to begin, as a recording cannot be cut inside one."""

from __future__ import annotations

import torch

from ..._data.records import BACKWARD
from ..._events import PHASE, PhaseRange
from ..._torch.names import CORE, look_up
from .context import Context

FEATURE = "backward passes"


def attach(context: Context) -> None:
    """Wraps the function that both `backward` and `grad` go through."""
    look_up(FEATURE)
    private, calls, marks = look_up(CORE), context.calls, context.marks

    def begins(*_: object, **__: object) -> str:
        context.cuts.before_backward()
        # The engine sorts the whole graph before it runs a node, which would otherwise count as forward.
        is_outermost = not calls.running.calls and private.current_graph_task_id() == -1
        return (
            marks.open(PHASE, PhaseRange(BACKWARD))
            if is_outermost and calls.attached and private.profiler_enabled()
            else ""
        )

    patches = context.attachments.hidden_from_dynamo
    patches.wrap(torch.autograd, "_engine_run_backward", begins, lambda call: marks.close(call.token))
