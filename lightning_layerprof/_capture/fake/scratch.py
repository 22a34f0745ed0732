"""What a CPU's kernels allocate for themselves, which no fake tensor shows.

Most just copy an operand whose layout does not suit them. What oneDNN needs for a convolution, or for a product in 16
bits, depends on the CPU's instruction set and on the number of threads. So a small one is run once, on zeros, and
measured.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..._data.records import LARGE_BATCH
from ..._torch.names import CORE, look_up
from ..._torch.profiler import TorchProfiler
from ..._torch.tensors import OWN_OPERATORS, unobserved

_MOST_MEASURED_BYTES = 2**27  # Of an operator's operands and results.
# A larger product is not run, as some CPUs are very slow in 16 bits. That leaves out under 1 MiB for each thread.
_MOST_MEASURED_MACS = 2**28
# Matrix products, each with the number of its tensor arguments. The last two of those are the factors.
_PRODUCTS = {"aten::mm": 2, "aten::bmm": 2, "aten::addmm": 3, "aten::baddbmm": 3}
# Operators that copy an argument unless it is contiguous, each with the positions of those arguments.
_COPYING = {
    "aten::native_layer_norm": (0,),
    "aten::native_layer_norm_backward": (0, 1),
    "aten::_softmax": (0,),
    "aten::_log_softmax": (0,),
    "aten::_softmax_backward_data": (0, 1),
    "aten::_log_softmax_backward_data": (0, 1),
}


def kernel_of(name: str, arguments: list[Any]) -> str:
    """Returns the name of the operator that does the work, if that decides what a larger batch needs."""
    if name not in ("aten::convolution", "aten::convolution_backward"):
        return name
    is_backward = name.endswith("backward")
    x, weight, _, stride, _, dilation, transposed, _, groups = arguments[is_backward : 9 + is_backward]
    is_pointwise = all(size == 1 for size in (*weight.shape[2:], *stride, *dilation, groups)) and not transposed
    if is_pointwise and x.dtype is torch.float32 and len(x) < LARGE_BATCH and torch.get_num_threads() == 1:
        return "aten::_slow_conv2d_backward" if is_backward else "aten::_slow_conv2d_forward"
    return name


def scratch_sizes(kernel: str, arguments: list[Any], results: list[torch.Tensor]) -> list[int]:
    """Returns the bytes of each block that a kernel holds beside its results, when it holds the most."""
    if kernel in ("aten::convolution", "aten::convolution_backward"):
        if _is_measurable(arguments, results):
            return _measured(kernel, arguments, results)
        # oneDNN usually lays out anew the input, the output or its gradient, and the weights.
        return _bytes_of_each(arguments if kernel.endswith("backward") else [*arguments, *results])
    if kernel in _PRODUCTS:
        return _of_product(kernel, arguments[: _PRODUCTS[kernel]], results)
    if kernel == "aten::_slow_conv2d_backward":
        is_channels_last = any(each.stride(1) < each.stride(-1) and each.shape[1] > 1 for each in arguments[1:3])
        return [] if arguments[0].is_contiguous() or is_channels_last else [_bytes(arguments[0])]
    return [_bytes(arguments[at]) for at in _COPYING.get(kernel, ()) if not arguments[at].is_contiguous()]


class _Layout(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def zeros(self) -> torch.Tensor:
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        storage = torch.zeros(span if math.prod(self.shape) else 0, dtype=self.dtype, device="cpu")
        return storage.as_strided(self.shape, self.strides)


def _of_product(kernel: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> list[int]:
    left, right = factors = operands[-2:]
    macs = left.numel() * right.shape[-1]
    if results[0].element_size() == 2 and macs <= _MOST_MEASURED_MACS and _is_measurable(operands, results):
        return _measured(kernel, operands, results)
    if kernel not in ("aten::mm", "aten::addmm"):
        return []
    # BLAS takes rows or columns, but not the expanded gradient of a sum.
    return [_bytes(each) for each in factors if min(each.shape) > 1 and (1 not in each.stride() or 0 in each.stride())]


def _is_measurable(arguments: list[Any], results: list[torch.Tensor]) -> bool:
    is_small = sum(_bytes_of_each([*arguments, *results])) <= _MOST_MEASURED_BYTES
    return is_small and not look_up(CORE).profiler_enabled()


def _measured(kernel: str, arguments: list[Any], results: list[torch.Tensor]) -> list[int]:
    layouts = tuple(map(_hashable, arguments))
    blocks, unmade = list(_blocks_at_peak(kernel, layouts, torch.get_num_threads())), 0
    for nbytes in map(_bytes, results):
        if nbytes in blocks:
            blocks.remove(nbytes)
        else:
            unmade += nbytes
    # Results are counted from the operator's start, so they take the place of scratch that was freed before them.
    for at, nbytes in enumerate(blocks):
        blocks[at], unmade = max(0, nbytes - unmade), max(0, unmade - nbytes)
    return blocks


def _hashable(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return _Layout(tuple(argument.shape), argument.stride(), argument.dtype)
    return tuple(argument) if isinstance(argument, list) else argument


@lru_cache(maxsize=4096)
def _blocks_at_peak(kernel: str, arguments: tuple[Any, ...], _threads: int) -> tuple[int, ...]:
    """Runs an operator for real, and returns the sizes of the blocks that it held at its peak, largest first.

    `_threads` is only part of the cache's key, as the sizes depend on the number of threads.
    """
    with unobserved(look_up(OWN_OPERATORS)), torch.autocast("cpu", enabled=False):
        real = [each.zeros() if isinstance(each, _Layout) else each for each in arguments]
        profiler = TorchProfiler(None, with_kernels=True, with_shapes=False, disable=lambda *_: None)
        try:
            getattr(torch.ops.aten, kernel.removeprefix("aten::"))(*real)
        finally:
            recorded = profiler.stop().events()
    changes = [event.nbytes() for event in sorted(recorded, key=lambda event: event.start_ns())]
    alive: list[int] = []
    fullest: list[int] = []
    for change in changes:
        if change > 0:
            alive.append(change)
        elif -change in alive:
            alive.remove(-change)
        fullest = max(fullest, alive.copy(), key=sum)
    return tuple(sorted(fullest, reverse=True))


def _bytes_of_each(values: list[Any]) -> list[int]:
    return [_bytes(each) for each in values if isinstance(each, torch.Tensor)]


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
