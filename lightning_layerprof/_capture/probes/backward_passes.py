"""Tells the capture when a backward pass is about to begin, as a recording cannot be cut inside one."""

from __future__ import annotations

import torch

from ..._torch.names import look_up
from .context import Context

FEATURE = "backward passes"


def attach(context: Context) -> None:
    """Wraps the function that both `backward` and `grad` go through."""
    look_up(FEATURE)
    begins = context.cuts.before_backward
    context.attachments.hidden_from_dynamo.wrap(torch.autograd, "_engine_run_backward", lambda *_, **__: begins())
