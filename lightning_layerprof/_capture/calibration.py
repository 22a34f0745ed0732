"""Measures what recording one event costs on this machine, so that it can be taken out of the times."""

from __future__ import annotations

from functools import cache
from time import perf_counter_ns
from typing import Any

import torch
from torch.autograd import profiler

from .quiet import kineto_silenced
from .torch_private import unobserved

_TRIES = 6
_REPEATS = 20


def _fastest(operand: torch.Tensor) -> int:
    """A mix like an optimizer's: nested operators, scalar arguments and allocations."""
    times = []
    for _ in range(_TRIES):
        began = perf_counter_ns()
        for _ in range(_REPEATS):
            operand.mul_(1.0).add(operand).t()
        times.append(perf_counter_ns() - began)
    return min(times)


@cache
def event_cost_ns() -> int:
    """With warm caches, so it is the least that an event costs. No other profiler may be running."""
    with unobserved():
        operand = torch.ones(4, 4, dtype=torch.float32, device="cpu")
        plain = _fastest(operand)
        recording: Any = profiler.profile(use_kineto=True, record_shapes=True, profile_memory=True)
        with kineto_silenced(), recording:
            recorded = _fastest(operand)
    return max(0, recorded - plain) * _TRIES // max(1, len(recording.kineto_results.events()))
