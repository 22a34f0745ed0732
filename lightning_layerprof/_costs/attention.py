"""Fused attention. The math back end is a composite of products, and gives the same MACs."""

from __future__ import annotations

import math
from typing import Any

from .normalization import SOFTMAX, SOFTMAX_BACKWARD
from .registry import Cost, Role, Tensor, counts, counts_as_leaf


def _forward(scores: int, query: Tensor, value: Tensor) -> Cost:
    return Cost(scores * (query[-1] + value[-1]), scores * SOFTMAX)


def _backward(forward: Cost) -> Cost:
    return Cost(2 * forward.macs, forward.other // SOFTMAX * SOFTMAX_BACKWARD)


@counts(
    """_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention _cudnn_attention_forward
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps""",
    Role.PRODUCT,
)
def heads_first(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Cost:
    """Counts attention on (batch, heads, length, width). Grouped keys serve several heads, so the query's count."""
    _require_dense(query)
    return _forward(math.prod(query[:-1]) * key[-2], query, value)


@counts(
    """_scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
    _cudnn_attention_backward _scaled_dot_product_fused_attention_overrideable_backward""",
    Role.PRODUCT,
)
def heads_first_backward(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Cost:
    return _backward(heads_first(query, key, value))


def _length_first(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor | None) -> Cost:
    """Counts attention on (batch, length, heads, width)."""
    _require_dense(query, offsets)
    return _forward(math.prod(query[:-1]) * key[-3], query, value)


def _require_dense(query: Tensor, offsets: Tensor | None = None) -> None:
    if query.ndim != 4 or (isinstance(offsets, Tensor) and offsets.numel() > 1):
        raise ValueError("the lengths of packed sequences are data, which the profiler does not record")


@counts("_flash_attention_forward", Role.PRODUCT)
def flash(query: Tensor, key: Tensor, value: Tensor, cum_seq_q: Tensor | None, *_: Any) -> Cost:
    return _length_first(query, key, value, cum_seq_q)


@counts("_flash_attention_backward", Role.PRODUCT)
def flash_backward(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Cost:
    return _backward(_length_first(query, key, value, offsets=rest[2]))


@counts("_efficient_attention_forward", Role.PRODUCT)
def efficient(query: Tensor, key: Tensor, value: Tensor, _bias: Any, cu_seqlens_q: Tensor | None, *_: Any) -> Cost:
    return _length_first(query, key, value, cu_seqlens_q)


@counts("_efficient_attention_backward", Role.PRODUCT)
def efficient_backward(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Cost:
    return _backward(_length_first(query, key, value, offsets=rest[2]))


@counts("_native_multi_head_attention", Role.PRODUCT)
def multi_head(query: Tensor, key: Tensor, _value: Tensor, embed_dim: int, num_head: int, *_: Any) -> Cost:
    batch, length, width = query
    projected = 2 * (query.numel() + key.numel())
    scores = batch * length * key[1]
    return Cost(projected * embed_dim + 2 * scores * width, projected + scores * num_head * SOFTMAX)


@counts_as_leaf("_transformer_encoder_layer_fwd", Role.PRODUCT)
def encoder_layer(x: Tensor, embed_dim: int, num_heads: int, *rest: Any) -> Cost:
    attention, hidden = multi_head(x, x, x, embed_dim, num_heads), math.prod(x[:-1]) * rest[11][0]
    # The hidden units have a bias and an activation. The output has a bias, two residuals and two norms.
    return Cost(attention.macs + 2 * hidden * embed_dim, attention.other + 2 * hidden + (3 + 2 * 7) * x.numel())
