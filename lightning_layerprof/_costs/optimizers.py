"""Fused optimizers, which count what their unfused steps would. `_foreach_` operators use the single ones' formulas."""

from __future__ import annotations

from typing import Any

from .registry import Cost, Tensor, counts


def _update(parameters: list[Tensor], operations: int, *options: Any, grad_scale: Tensor | None) -> Cost:
    """Returns the cost of updating the parameters.

    Each option that is switched on costs one more operation for each element.
    """
    if None in options:
        raise ValueError("the optimizer's settings were not recorded")
    operations += sum(map(bool, options)) + isinstance(grad_scale, Tensor)
    return Cost(other=operations * sum(parameter.numel() for parameter in parameters))


@counts("_fused_adam _fused_adamw")
def adam(parameters: list[Tensor], *rest: Any) -> Cost:
    weight_decay, _eps, amsgrad, maximize, grad_scale = rest[8:13]
    # 2 for the mean, 3 for the mean square, 3 for the denominator and 2 for the step.
    return _update(parameters, 10, weight_decay, amsgrad, maximize, grad_scale=grad_scale)


@counts("_fused_adagrad")
def adagrad(parameters: list[Tensor], *rest: Any) -> Cost:
    weight_decay, _eps, maximize, grad_scale = rest[5:9]
    # 2 each for the sum of squares, the denominator and the step.
    return _update(parameters, 6, weight_decay, maximize, grad_scale=grad_scale)


@counts("_fused_sgd")
def sgd(parameters: list[Tensor], *rest: Any) -> Cost:
    weight_decay, momentum, _lr, _dampening, nesterov, maximize, is_first_step, grad_scale = rest[2:10]
    operations = 3 if momentum and not is_first_step else 1
    return _update(parameters, operations, weight_decay, nesterov, maximize, grad_scale=grad_scale)


@counts("_amp_foreach_non_finite_check_and_unscale")
def unscale(gradients: list[Tensor], *_: Any) -> Cost:
    return _update(gradients, 2, grad_scale=None)


@counts("_amp_update_scale")
def update_scale(*_: Any) -> Cost:
    return Cost(other=1)
