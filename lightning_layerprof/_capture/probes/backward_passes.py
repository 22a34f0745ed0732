"""Tells the capture when backward passes begin and end, as a recording cannot be cut inside one."""

from __future__ import annotations

import torch

from ..._data.records import BACKWARD
from ..._events import PHASE, PhaseRange
from ..._torch.names import CORE, look_up
from ..._torch.patches import FinishedCall
from .context import Context

FEATURE = "backward passes"


def attach(context: Context) -> None:
    """Wraps the function that both `backward` and `grad` go through, and those that run a custom backward."""
    custom_node = look_up(FEATURE).BackwardCFunction
    private, calls, marks, cuts = look_up(CORE), context.calls, context.marks, context.cuts

    def begins(*_: object, **__: object) -> str:
        cuts.before_backward()
        # The engine sorts the whole graph before it runs a node, which would otherwise count as forward.
        is_outermost = not calls.running.calls and private.current_graph_task_id() == -1
        return (
            marks.open(PHASE, PhaseRange(BACKWARD))
            if is_outermost and calls.attached and private.profiler_enabled()
            else ""
        )

    def ends(call: FinishedCall) -> None:
        marks.close(call.token)
        cuts.after_backward()

    context.attachments.hidden_from_dynamo.wrap(torch.autograd, "_engine_run_backward", begins, ends)
    for name in {"apply", "apply_boxed"} & vars(custom_node).keys():
        context.attachments.while_profiling.wrap(
            custom_node, name, lambda *_: cuts.before_custom_backward(), lambda _: cuts.after_custom_backward()
        )
