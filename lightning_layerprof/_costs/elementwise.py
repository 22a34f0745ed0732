"""Elementwise work, activations, reductions and scatters."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from .registry import Cost, Role, Rule, Tensor, counts, declare


def per_element(operations: int, names: str, argument: int = 0) -> None:
    """Registers operators that spend `operations` on each element of one argument."""

    def formula(*arguments: Any) -> Cost:
        return Cost(other=operations * arguments[argument].numel())

    counts(names)(formula)


def _broadcast(arguments: tuple[Any, ...]) -> int:
    shapes = [argument for argument in arguments if isinstance(argument, Tensor)]
    widest = max(shapes, key=len)
    if all(shape == widest or not shape for shape in shapes):
        return widest.numel()
    sizes = list(widest)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1:
                sizes[axis] = shape[axis]
    return math.prod(sizes)


@counts(
    """add sub rsub floor_divide remainder fmod pow neg abs sign sgn signbit reciprocal sqrt rsqrt exp exp2
    expm1 log log2 log10 log1p logit logaddexp logaddexp2 xlogy sin cos tan asin acos atan atan2 sinh cosh asinh acosh
    atanh sinc erf erfc erfinv lgamma digamma polygamma i0 hypot angle copysign ldexp deg2rad rad2deg polar heaviside
    ceil floor round trunc frac clamp clamp_min clamp_max maximum minimum fmax fmin nan_to_num
    eq ne lt le gt ge equal isnan isinf isneginf isposinf logical_and logical_or logical_xor logical_not where
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift __lshift__ __rshift__
    masked_fill special_erfcx special_ndtri special_log_ndtr special_entr special_xlog1py special_i0e special_i1
    relu threshold leaky_relu _prelu_kernel elu celu gelu silu mish sigmoid tanh softplus hardtanh hardsigmoid
    hardswish hardshrink softshrink"""
)
def one_operation(*arguments: Any) -> Cost:
    return Cost(other=_broadcast(arguments))


def _product(is_quotient: bool, left: Any, right: Any = None, *_: Any) -> Cost:
    parts = [isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex) for x in (left, right)]
    # A complex quotient is a product with the conjugate, the squared size, and two divisions.
    operations = 11 if is_quotient and parts[1] else (1, 2, 6)[sum(parts)]
    return Cost(other=operations * _broadcast((left, right)))


declare("mul", Rule(Role.ARITHMETIC, partial(_product, False)))
declare("div", Rule(Role.ARITHMETIC, partial(_product, True)))


@counts("addcmul addcdiv lerp _add_relu")
def two_operations(*arguments: Any) -> Cost:
    return Cost(other=2 * _broadcast(arguments))


@counts("max min")
def extreme(x: Tensor, other: Any = None, *_: Any) -> Cost:
    """Counts a reduction, or an elementwise operation when given two tensors."""
    return Cost(other=_broadcast((x, other)))


per_element(1, "glu log_sigmoid_forward rrelu_with_noise threshold_backward hardtanh_backward hardshrink_backward")
per_element(1, "softshrink_backward leaky_relu_backward hardsigmoid_backward _masked_scale")
# The derivative, and its product with the incoming gradient.
per_element(
    2,
    """gelu_backward silu_backward mish_backward elu_backward sigmoid_backward tanh_backward softplus_backward
    hardswish_backward logit_backward log_sigmoid_backward rrelu_with_noise_backward _prelu_kernel_backward""",
)
per_element(2, "glu_backward", argument=1)
per_element(2, "native_dropout _fused_dropout native_dropout_backward")

per_element(
    1,
    """sum nansum mean prod amax amin argmax argmin all any cumsum cumprod cummax cummin count_nonzero _is_all_true
    _is_any_true bincount histc""",
)
per_element(2, "aminmax linalg_vector_norm norm native_norm linalg__powsum powsum")
per_element(3, "var std var_mean std_mean logsumexp logcumsumexp renorm dist")

per_element(1, "embedding_dense_backward unfold_backward col2im")
per_element(1, "scatter_add scatter_reduce", argument=2)
per_element(1, "index_add index_reduce", argument=3)


@counts("index_put _index_put_impl _unsafe_index_put")
def index_put(_x: Tensor, _indices: Any, values: Tensor, accumulate: bool = False, *_: Any) -> Cost:
    return Cost(other=values.numel() if accumulate else 0)


@counts("_embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward")
def embedding_bag(rows: Tensor, indices: Tensor, *_: Any) -> Cost:
    return Cost(other=indices.numel() * rows[-1])
