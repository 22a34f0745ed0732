"""Keeps `torch.utils.swap_tensors` working. It refuses a tensor with weak references, such as a recording holds."""

from __future__ import annotations

import torch

from ..._torch.dynamo import never_compiled
from ..._torch.names import look_up
from ..reasons import Abandoned
from .context import Context

FEATURE = "swapping"


def attach(context: Context) -> None:
    """Gives the sample up at a swap, which drops the references if torch's profiler can be stopped there."""
    original, give_up = look_up(FEATURE).swap_tensor_impl, context.attachments.guard(context.abandon)

    @never_compiled
    def swap(first: torch.Tensor, second: torch.Tensor) -> None:
        give_up(Abandoned.SWAPPED)
        try:
            original(first, second)
        except RuntimeError as error:
            if "weakref" not in str(error):
                raise
            _swap_contents(first, second)

    context.attachments.while_profiling.replace(torch._C, "_swap_tensor_impl", swap)


def _swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """For a backward pass or another thread, where the profiler cannot be stopped and its references stay."""
    states = [(each.data, each.requires_grad, each.grad if each.is_leaf else None) for each in (second, first)]
    for tensor, (data, requires_grad, gradient) in zip((first, second), states, strict=True):
        tensor.grad = None
        tensor.detach_().requires_grad_(False)
        tensor.data = data
        tensor.requires_grad_(requires_grad).grad = gradient
