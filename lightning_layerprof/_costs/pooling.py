"""Pooling and interpolation: one operation per element of each window, or two per tap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from .convolution import per_axis
from .elementwise import per_element
from .registry import Cost, Tensor, counts, counts_as_leaf


def _windows(
    axes: int, x: Tensor, kernel: list[int], stride: list[int], padding: list[int], dilation: Sequence[int], ceil: bool
) -> Cost:
    work = math.prod(x[:-axes])
    settings = (per_axis(values, axes) for values in (kernel, stride or kernel, padding, dilation))
    for size, width, step, pad, gap in zip(x[-axes:], *settings, strict=True):
        room = size + 2 * pad - gap * (width - 1) - 1
        outputs = (room + (step - 1 if ceil else 0)) // step + 1
        if ceil and (outputs - 1) * step >= size + pad:
            outputs -= 1  # A window may not start in the padding on the right.
        work *= outputs * width
    return Cost(other=work)


def _max_pool(axes: int, x: Tensor, *settings: Any) -> Cost:
    return _windows(axes, x, *settings[:5])


def _average_pool(axes: int, x: Tensor, kernel: list[int], stride: list[int], padding: list[int], *rest: Any) -> Cost:
    return _windows(axes, x, kernel, stride, padding, [1], ceil=rest[0])


def _average_pool_backward(axes: int, grad: Tensor, _x: Tensor, kernel: list[int], *_: Any) -> Cost:
    return Cost(other=grad.numel() * math.prod(per_axis(kernel, axes)))


counts("max_pool1d", needs_lists=True)(partial(_max_pool, 1))
for _axes in (2, 3):
    counts(f"max_pool{_axes}d_with_indices mkldnn_max_pool{_axes}d", needs_lists=True)(partial(_max_pool, _axes))
    counts_as_leaf(f"max_pool{_axes}d", needs_lists=True)(partial(_max_pool, _axes))
    counts(f"avg_pool{_axes}d", needs_lists=True)(partial(_average_pool, _axes))
    counts(f"avg_pool{_axes}d_backward", needs_lists=True)(partial(_average_pool_backward, _axes))
    per_element(1, f"max_pool{_axes}d_with_indices_backward adaptive_max_pool{_axes}d_backward")
    per_element(1, f"_adaptive_avg_pool{_axes}d adaptive_max_pool{_axes}d fractional_max_pool{_axes}d")
    per_element(1, f"_adaptive_avg_pool{_axes}d_backward", argument=1)
    per_element(1, f"fractional_max_pool{_axes}d_backward")
    per_element(1, f"reflection_pad{_axes}d_backward replication_pad{_axes}d_backward")
per_element(1, "max_pool2d_backward reflection_pad1d_backward replication_pad1d_backward")


def _interpolation(taps: int, x: Tensor, output_size: list[int], *_: Any) -> Cost:
    return Cost(other=2 * taps * x[0] * x[1] * math.prod(output_size))


def _antialiased(width: int, x: Tensor, other_size: list[int], *_: Any) -> Cost:
    """Returns the cost of antialiased resizing.

    The filter widens by as much as the image shrinks, so its taps go by the larger of the two sizes.
    """
    taps = math.prod(width * max(sizes) for sizes in zip(x[2:], other_size, strict=True))
    return Cost(other=2 * x[0] * x[1] * taps)


def _antialiased_backward(width: int, grad: Tensor, _output_size: list[int], input_size: list[int], *_: Any) -> Cost:
    return _antialiased(width, grad, input_size[2:])


def _grid_sample(taps: int, x: Tensor, grid: Tensor, *_: Any) -> Cost:
    return Cost(other=2 * taps * x[1] * math.prod(grid[:-1]))


for _name, _taps in {"linear1d": 2, "bilinear2d": 4, "trilinear3d": 8, "bicubic2d": 16}.items():
    counts(f"upsample_{_name}", needs_lists=True)(partial(_interpolation, _taps))
    per_element(2 * _taps, f"upsample_{_name}_backward")
for _name, _width in {"bilinear": 2, "bicubic": 4, "lanczos": 6}.items():
    counts(f"_upsample_{_name}2d_aa", needs_lists=True)(partial(_antialiased, _width))
    counts(f"_upsample_{_name}2d_aa_backward", needs_lists=True)(partial(_antialiased_backward, _width))
for _axes in (1, 2, 3):
    per_element(1, f"upsample_nearest{_axes}d_backward _upsample_nearest_exact{_axes}d_backward")
for _axes in (2, 3):
    counts(f"grid_sampler_{_axes}d")(partial(_grid_sample, 2**_axes))
    per_element(4 * 2**_axes, f"grid_sampler_{_axes}d_backward")


@counts("torchvision::roi_align")
def roi_align(x: Tensor, boxes: Tensor, _scale: float, height: int, width: int, sampling_ratio: int, *_: Any) -> Cost:
    if sampling_ratio <= 0:
        raise ValueError("adaptive sampling depends on the boxes' sizes, which are data")
    return Cost(other=8 * sampling_ratio**2 * boxes[0] * x[1] * height * width)


@counts("torchvision::_roi_align_backward")
def roi_align_backward(grad: Tensor, boxes: Tensor, scale: float, height: int, width: int, *rest: Any) -> Cost:
    return roi_align(grad, boxes, scale, height, width, sampling_ratio=rest[4])
