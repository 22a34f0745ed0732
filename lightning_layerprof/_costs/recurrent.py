"""Fused recurrent layers. Unfused ones are composites of products and elementwise work."""

from __future__ import annotations

import math
from typing import Any

from .registry import Cost, Role, Tensor, counts

# Elementwise operations per hidden unit and time step, by the number of gates: RNN, GRU, LSTM.
GATE_WORK = {1: 4, 3: 15, 4: 21}


def _tokens(x: Tensor) -> int:
    return math.prod(x[:-1])


@counts("mkldnn_rnn_layer", Role.PRODUCT)
def one_layer(x: Tensor, input_weight: Tensor, hidden_weight: Tensor, *_: Any) -> Cost:
    gate_rows, hidden = hidden_weight
    macs = input_weight.numel() + hidden_weight.numel()
    return Cost(_tokens(x) * macs, _tokens(x) * hidden * GATE_WORK[gate_rows // hidden])


@counts("mkldnn_rnn_layer_backward", Role.PRODUCT)
def one_layer_backward(x: Tensor, input_weight: Tensor, hidden_weight: Tensor, *_: Any) -> Cost:
    forward = one_layer(x, input_weight, hidden_weight)
    return Cost(2 * forward.macs, 2 * forward.other)


def _stack(x: Tensor, weights: list[Tensor], weight_stride0: int, hidden_size: int) -> Cost:
    """Returns the cost of all layers and directions at once. Each token meets each matrix once."""
    macs = sum(weight.numel() for weight in weights if weight.ndim == 2)
    units = len(weights) // weight_stride0 * hidden_size
    return Cost(_tokens(x) * macs, _tokens(x) * units * GATE_WORK[weights[0][0] // hidden_size])


@counts("_cudnn_rnn", Role.PRODUCT)
def cudnn(x: Tensor, weight: list[Tensor], weight_stride0: int, *rest: Any) -> Cost:
    return _stack(x, weight, weight_stride0, hidden_size=rest[4])


@counts("miopen_rnn", Role.PRODUCT)
def miopen(x: Tensor, weight: list[Tensor], weight_stride0: int, *rest: Any) -> Cost:
    return _stack(x, weight, weight_stride0, hidden_size=rest[3])


@counts("_cudnn_rnn_backward miopen_rnn_backward", Role.PRODUCT, needs_lists=True)
def stack_backward(x: Tensor, weight: list[Tensor], weight_stride0: int, *rest: Any) -> Cost:
    forward = _stack(x, weight, weight_stride0, hidden_size=rest[8])
    # The gradient of the data is computed whatever the mask says, as the weights' gradient needs it.
    passes = 1 + rest[-1][3]
    return Cost(passes * forward.macs, 2 * forward.other)


@counts("_lstm_mps", Role.PRODUCT)
def mps(x: Tensor, state: list[Tensor], weights: list[Tensor], *_: Any) -> Cost:
    layers_and_directions, _batch, hidden_size = state[1]
    return _stack(x, weights, len(weights) // layers_and_directions, hidden_size)


@counts("lstm_mps_backward", Role.PRODUCT)
def mps_backward(*arguments: Any) -> Cost:
    x, _outputs, state, weights = arguments[5:9]
    forward = mps(x, state, weights)
    return Cost(2 * forward.macs, 2 * forward.other)


@counts("_thnn_fused_lstm_cell")
def lstm_gates(_input_gates: Tensor, _hidden_gates: Tensor, cx: Tensor, *_: Any) -> Cost:
    return Cost(other=cx.numel() * GATE_WORK[4])


@counts("_thnn_fused_lstm_cell_backward_impl")
def lstm_gates_backward(_grad_hy: Any, _grad_cy: Any, cx: Tensor, *_: Any) -> Cost:
    return Cost(other=2 * cx.numel() * GATE_WORK[4])


@counts("_thnn_fused_gru_cell")
def gru_gates(_input_gates: Tensor, _hidden_gates: Tensor, hx: Tensor, *_: Any) -> Cost:
    return Cost(other=hx.numel() * GATE_WORK[3])


@counts("_thnn_fused_gru_cell_backward")
def gru_gates_backward(grad_hy: Tensor, *_: Any) -> Cost:
    return Cost(other=2 * grad_hy.numel() * GATE_WORK[3])
