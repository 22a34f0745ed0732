"""What a CPU's kernels allocate for themselves, which no fake tensor shows.

oneDNN lays a convolution's tensors out anew, with their channels filled up to whole vectors. The sizes here are those
on a CPU with AVX-512.
"""

from __future__ import annotations

from typing import Any

import torch

from ..._data.records import LARGE_BATCH

_VECTOR = 16
_COPIES_OF_WINDOWS = 256  # A depthwise convolution with a large window sums its gradient in so many.
# With the positions of the arguments that they copy unless those are contiguous.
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
    if kernel == "aten::convolution":
        return _of_forward(arguments[0], arguments[1], results[0], groups=arguments[8])
    if kernel == "aten::convolution_backward":
        return _of_backward(*(arguments[at] for at in (0, 1, 2, 4, 9, 10)))
    if kernel == "aten::_slow_conv2d_backward":
        return [] if arguments[0].is_contiguous() or _is_channels_last(*arguments[1:3]) else [_bytes(arguments[0])]
    if kernel in ("aten::mm", "aten::addmm"):  # BLAS takes rows or columns, but not the expanded gradient of a sum.
        operands = arguments[kernel == "aten::addmm" :][:2]
        return [
            _bytes(each) for each in operands if min(each.shape) > 1 and (1 not in each.stride() or 0 in each.stride())
        ]
    return [_bytes(arguments[at]) for at in _COPYING.get(kernel, ()) if not arguments[at].is_contiguous()]


def _of_forward(x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor, groups: int) -> list[int]:
    if _is_channels_last(x, weight):
        return [*_if_copied(x, True), _bytes(weight), *[_bytes(weight)] * (groups == 1)]
    filters = _in_vectors(weight, 0, *[1] * (groups == 1 and x.shape[1] > 3))
    reordered = [filters, _in_vectors(y, 1) - _bytes(y), *[_in_vectors(x, 1)] * (x.shape[1] > 3)]
    at_end = [_in_vectors(y, 1)] * (1 if x.dtype is torch.float32 else 2)
    return [*_if_copied(x, False), *max(reordered, at_end, key=sum)]


def _of_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, stride: list[int], groups: int, wanted: list[bool]
) -> list[int]:
    is_channels_last = _is_channels_last(x, weight)
    copies = [*_if_copied(grad, is_channels_last), *_if_copied(x, is_channels_last)]
    if is_channels_last:
        has_large_windows = wanted[1] and 1 < groups == x.shape[1] and weight.shape[-1] > 3
        return [*copies, _bytes(weight), _bytes(weight) * (_COPIES_OF_WINDOWS if has_large_windows else 1)]
    options: list[list[int]] = [[]]
    if wanted[0]:  # It comes first, so the weights' gradient does not exist yet.
        options.append([_in_vectors(grad, 1), *[_bytes(weight)] * (not wanted[1])])
        is_converted_twice = x.dtype is not torch.float32 or (max(stride) > 1 and groups == 1)
        options.append([_bytes(x)] * (1 + is_converted_twice))
    if wanted[1] and groups < x.shape[1]:
        options += [[_in_vectors(grad, 1), *[_in_vectors(x, 1)] * (x.shape[1] > 3)], [_in_vectors(weight, 0)]]
    return [*copies, *max(options, key=sum)]


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _in_vectors(tensor: torch.Tensor, *dims: int) -> int:
    nbytes = _bytes(tensor)
    for size in (tensor.shape[dim] for dim in dims if nbytes):
        nbytes = nbytes // size * (size + -size % _VECTOR)
    return nbytes


def _is_channels_last(*tensors: torch.Tensor) -> bool:
    return any(each.dim() > 3 and each.stride(1) < each.stride(-1) and each.shape[1] > 1 for each in tensors)


def _if_copied(tensor: torch.Tensor, is_channels_last: bool) -> list[int]:
    is_laid_out = (tensor.movedim(1, -1) if is_channels_last else tensor).is_contiguous()
    return [] if is_laid_out else [_bytes(tensor)]
