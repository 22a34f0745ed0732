"""Gives a sample up before a CUDA graph is captured. Waiting for the device, or timing it, would spoil the capture."""

from __future__ import annotations

import torch

from ..reasons import Abandoned
from .context import Context

FEATURE = "graph capture"


def attach(context: Context) -> None:
    """Does nothing on a device that has no graphs."""
    graph = getattr(getattr(torch, context.device.main.type, None), "CUDAGraph", None)
    if graph is not None:
        context.attachments.plain.wrap(
            graph, "capture_begin", lambda *_, **__: context.abandon(Abandoned.GRAPH_CAPTURE)
        )
