"""Quantized layers. Their weights are packed into objects, of which the profiler records nothing."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from .elementwise import one_operation, per_element
from .products import matrix_product
from .recurrent import GATE_WORK
from .registry import Arguments, Cost, Role, Rule, Tensor, counts, declare

_PACKED = re.compile(r"quantized::(linear|conv(_transpose)?\dd)(_add)?(_relu|_leaky_relu|_tanh)?(_dynamic(_fp16)?)?")


def packed_cost(
    name: str, arguments: Arguments, result_bytes: int, weights: Sequence[Sequence[int]] = ()
) -> Cost | None:
    """Returns the cost of a quantized linear layer or convolution, or None for other operators and in doubt.

    `weights` are the shapes of the layer's weight and bias. Without them only a linear layer can be counted, by the
    size of its result, and no bias is.
    """
    match = _PACKED.fullmatch(name)
    if not match or not arguments or not isinstance(x := arguments[0], Tensor) or not x.itemsize or not x.numel():
        return None
    is_linear, is_transposed = match[1] == "linear", bool(match[2])
    is_known = [len(shape) for shape in weights] in ([2 if is_linear else x.ndim, *bias] for bias in ((), (1,)))
    # The result has the input's type, and whole rows unless the allocator has padded it.
    results = result_bytes // x.itemsize
    if is_linear and is_known and weights[0][1] == x[-1]:
        results = results or math.prod(x[:-1]) * weights[0][0]
    if not results or results % (math.prod(x[:-1]) if is_linear else x[0]) or not (is_linear or is_known):
        return None
    if is_transposed:
        macs = x.numel() * math.prod(weights[0][1:])
    else:
        macs = results * (x[-1] if is_linear else math.prod(weights[0][1:]))
    return Cost(macs, results * (bool(match[3]) + bool(match[4]) + (is_known and len(weights) == 2)))


def _recurrent(gates: int, x: Tensor, hidden: int, layers: int = 1, directions: int = 1) -> Cost:
    units = math.prod(x[:-1]) * directions * hidden
    inputs = x[-1] + (layers - 1) * directions * hidden
    return Cost(units * gates * (inputs + layers * hidden), units * layers * GATE_WORK[gates])


def _hidden_size(state: Tensor | list[Tensor]) -> int:
    return (state[0] if isinstance(state, list) else state)[-1]


def _stack(gates: int, x: Tensor, *rest: Any) -> Cost:
    is_packed = isinstance(rest[0], Tensor) and rest[0].ndim == 1  # The sizes of the batches then come first.
    state, _weights, _has_biases, layers, _dropout, _train, bidirectional = rest[is_packed:][:7]
    return _recurrent(gates, x, _hidden_size(state), layers, 1 + bidirectional)


def _cell(gates: int, x: Tensor, state: Tensor | list[Tensor], *_: Any) -> Cost:
    return _recurrent(gates, x, _hidden_size(state))


for _kind, _gates in {"lstm": 4, "gru": 3, "rnn_relu": 1, "rnn_tanh": 1}.items():
    counts(f"quantized_{_kind}_cell quantized::quantized_{_kind}_cell_dynamic", Role.PRODUCT)(partial(_cell, _gates))
    if _gates > 1:
        counts(f"quantized_{_kind}", Role.PRODUCT)(partial(_stack, _gates))


@counts("quantized::linear_dynamic_fp16_unpacked_weight", Role.PRODUCT)
def unpacked_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Cost:
    return Cost(x.numel() * weight[0], 0 if bias is None else math.prod(x[:-1]) * weight[0])


@counts("quantized::matmul", Role.PRODUCT)
def matmul(left: Tensor, right: Tensor, *_: Any) -> Cost:
    if right.ndim < 2 or right[:-2] not in ((), left[:-2]):
        raise ValueError("only matrices with the same batch are counted")
    return matrix_product(left, right)


counts("quantized::add quantized::mul")(one_operation)
per_element(2, "quantize_per_tensor quantize_per_channel dequantize")  # Scale and shift.
declare(
    """_empty_affine_quantized _empty_per_channel_affine_quantized q_scale q_zero_point qscheme q_per_channel_scales
    q_per_channel_zero_points q_per_channel_axis""",
    Rule(Role.VIEW),
)
