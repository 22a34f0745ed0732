"""The bytes of operators that do not simply read all their operands and write their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .registry import Arguments, Tensor


class Traffic(NamedTuple):
    """Holds the bytes that one call of an operator reads and writes."""

    read: int
    written: int | None = None  # None is the size of the results, as for any other operator.


def _bytes(*operands: Any) -> int:
    tensors = (each for operand in operands for each in (operand if isinstance(operand, list) else [operand]))
    return sum(_elements(tensor, tensor.numel()) for tensor in tensors if isinstance(tensor, Tensor))


def _elements(tensor: Tensor, count: int) -> int:
    if tensor.itemsize is None:
        raise ValueError("the size of an element is not known")
    return count * tensor.itemsize


def _slices(table: Tensor, axis: int, indices: Tensor) -> int:
    """Returns the bytes of the slices that `indices` look up. One that is looked up twice counts twice."""
    size = table.numel() // max(table[axis], 1) if table else 1
    return _elements(table, indices.numel() * size)


def _embedding(table: Tensor, indices: Tensor, *_: Any) -> Traffic:
    return _index_select(table, 0, indices)


def _embedding_bag(table: Tensor, indices: Tensor, *rest: Any) -> Traffic:
    return Traffic(_slices(table, 0, indices) + _bytes(indices, *rest))


def _index_select(table: Tensor, axis: int, indices: Tensor, *_: Any) -> Traffic:
    found = _slices(table, axis, indices)
    return Traffic(found + _bytes(indices), found)


def _gather(table: Tensor, _axis: int, indices: Tensor, *_: Any) -> Traffic:
    found = _elements(table, indices.numel())
    return Traffic(found + _bytes(indices), found)


def _update(parameters: list[Tensor], gradients: list[Tensor], state: list[Any], grad_scale: Any) -> Traffic:
    """Returns the traffic of a fused optimizer step, without step counters and other single numbers."""
    updated = _bytes(parameters, *state)
    return Traffic(updated + _bytes(gradients), updated + _bytes(gradients) * isinstance(grad_scale, Tensor))


def _adam(parameters: list[Tensor], gradients: list[Tensor], *rest: Any) -> Traffic:
    amsgrad = rest[9]
    return _update(parameters, gradients, [*rest[: 2 + amsgrad]], grad_scale=rest[11])


def _adagrad(parameters: list[Tensor], gradients: list[Tensor], sums: list[Tensor], *rest: Any) -> Traffic:
    return _update(parameters, gradients, [sums], grad_scale=rest[6])


def _sgd(parameters: list[Tensor], gradients: list[Tensor], buffers: list[Tensor], *rest: Any) -> Traffic:
    momentum = rest[1]
    return _update(parameters, gradients, [buffers] if momentum != 0 else [], grad_scale=rest[7])


_FORMULAS: dict[str, Callable[..., Traffic]] = {
    "aten::embedding": _embedding,
    "aten::embedding_bag": _embedding_bag,
    "aten::_embedding_bag": _embedding_bag,
    "aten::_embedding_bag_forward_only": _embedding_bag,
    "aten::index_select": _index_select,
    "aten::gather": _gather,
    "aten::take": lambda table, indices, *_: _gather(table, 0, indices),
    "aten::_fused_adam_": _adam,
    "aten::_fused_adamw_": _adam,
    "aten::_fused_adagrad_": _adagrad,
    "aten::_fused_sgd_": _sgd,
    "aten::_foreach_zero_": lambda targets: Traffic(0, _bytes(targets)),
    "aten::_foreach_copy_": lambda targets, sources, *_: Traffic(_bytes(sources), _bytes(targets)),
}


def traffic_of(name: str, arguments: Arguments) -> Traffic | None:
    """Returns the traffic of an operator that has a special formula, or None if the general rule applies.

    Raises:
        ValueError: If it does not, and too little was recorded to say more.
    """
    if name not in _FORMULAS:
        return None
    try:
        return _FORMULAS[name](*arguments)
    except (AttributeError, IndexError, TypeError) as error:
        raise ValueError(f"the arguments of {name} were not all recorded") from error
