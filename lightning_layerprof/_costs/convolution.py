"""Convolutions of any rank, grouped, dilated or transposed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .registry import Cost, Role, Tensor, counts


def per_axis(values: int | Sequence[int], axes: int) -> list[int]:
    """Returns a setting for each axis, as torch lets one number stand for all of them."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * axes if len(listed) == 1 else listed


@counts("convolution _convolution convolution_overrideable", Role.PRODUCT, needs_lists=True)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> Cost:
    axes = weight.ndim - 2
    settings = (per_axis(values, axes) for values in (stride, padding, dilation, output_padding))
    positions = x[0]
    for size, kernel, step, pad, gap, extra in zip(x[2:], weight[2:], *settings, strict=True):
        reach = gap * (kernel - 1) + 1
        positions *= (size - 1) * step - 2 * pad + reach + extra if transposed else (size + 2 * pad - reach) // step + 1
    channels = weight[1] * groups if transposed else weight[0]
    # The whole weight meets each position of the output, or of the input when transposed.
    applications = _positions(x) if transposed else positions
    return Cost(applications * weight.numel(), 0 if bias is None else positions * channels)


@counts("convolution_backward", Role.PRODUCT, needs_lists=True)
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Cost:
    transposed, wanted = settings[4], settings[7]
    forward = _positions(x if transposed else grad) * weight.numel()
    return Cost(forward * (wanted[0] + wanted[1]), grad.numel() * wanted[2])


@counts("_mps_convolution", Role.PRODUCT, needs_lists=True)
def mps(x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int], stride: list[int], *rest: Any) -> Cost:
    return convolution(x, weight, bias, stride, padding, rest[0], False, [0], rest[1])


@counts("_mps_convolution_transpose", Role.PRODUCT)
def mps_transposed(x: Tensor, weight: Tensor, *_: Any) -> Cost:
    return Cost(_positions(x) * weight.numel())


@counts("mps_convolution_backward", Role.PRODUCT, needs_lists=True)
def mps_backward(_x: Tensor, grad: Tensor, weight: Tensor, *settings: Any) -> Cost:
    wanted = settings[4]  # The bias is left to the caller.
    return Cost(_positions(grad) * weight.numel() * (wanted[0] + wanted[1]))


@counts("mps_convolution_transpose_backward", Role.PRODUCT, needs_lists=True)
def mps_transposed_backward(x: Tensor, _grad: Tensor, weight: Tensor, *settings: Any) -> Cost:
    return Cost(_positions(x) * weight.numel() * sum(settings[5]))


def _positions(x: Tensor) -> int:
    return x[0] * math.prod(x[2:])
