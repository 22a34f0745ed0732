"""Listens to the lines that `_torch.inductor` has put into generated code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._events import FUSED, CompiledCall, FusedKernel, Share
from ..._torch import inductor
from .context import Context

FEATURE = inductor.FEATURE


def attach(context: Context) -> None:
    """Gives every generated module a listener, which marks each kernel call in the recording."""
    graphs: dict[int, tuple[CompiledCall, ...]] = {}

    def listener(name: str, generated: bool, first: bool, describe: Callable[[], Any]) -> None:
        try:
            calls, listed = describe()
            if id(calls) not in graphs:
                graphs[id(calls)] = tuple(CompiledCall(*call) for call in calls)
            shares = tuple(Share(*share) for share in listed)
            kernel = FusedKernel(graphs[id(calls)], shares, generated, context.calls.unseen_calls() if first else None)
        except Exception:  # Such as a size that the wrapper has not defined at this point.
            kernel = FusedKernel((), (), generated, None)
        context.marks.point(FUSED, kernel, name)

    guarded = context.attachments.guard(listener)
    for module in inductor.generated_modules():
        context.attachments.plain.replace(module, inductor.LISTENER, guarded)
