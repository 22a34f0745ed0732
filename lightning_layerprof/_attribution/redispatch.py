"""Finds the operators that really ran below one that was intercepted.

Under `vmap` an operator is recorded with one sample's shapes, and again below that with the batch's. The other
transforms, tensor subclasses and dispatch modes call it again too, and forward-mode AD adds the tangent's work to it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from .._costs import Role, Tensor, rule_for
from .._events import OP, AnySpan, Operands, Operator, Span

_PYTHON_DISPATCH = ("PythonSubclass", "PythonDispatchMode")
_TANGENT_BEGINS = ("aten::_fw_primal", "aten::_efficientzerotensor")
_HAS_TANGENT = ("aten::_fw_primal", "aten::_has_same_storage_numel")


def as_run(op: Operator) -> list[Operator] | None:
    """Returns the operators that did the work of `op`, or None if it did that itself, on the operands that it shows."""
    rule = rule_for(op.name)
    if rule.role is Role.VIEW or not (inner := list(operators_in(op))):
        return None
    echoes = [child for child in inner if _drop_echoed_operands(child, op)]
    if any(child.name in _HAS_TANGENT for child in inner):
        return _with_tangent(op, inner, echoes)
    if (rule.role is Role.PRODUCT or op.name == "aten::_trilinear") and _has_zero_factor(op, inner):
        return []
    found = [as_run(child) for child in inner]
    parts = [part for child, parts in zip(inner, found, strict=True) for part in ([child] if parts is None else parts)]
    if any(_is_repeat(child, op) for child in inner):
        return parts
    if rule.from_user or rule.role is Role.UNKNOWN:
        return None
    has_intercepted = any(
        parts is not None and rule_for(child.name).role is not Role.MOVE  # Kernels repeat their own copies.
        for child, parts in zip(inner, found, strict=True)
    )
    if not has_intercepted and not _is_intercepted(op, inner):
        return None
    # Where nothing below shows the arithmetic, the operator's own formula is the best that we have.
    is_shown = rule.formula is None or [] in found or any(_does(part, rule.role) for part in parts)
    return parts if is_shown else None


def all_as_run(operators: Sequence[Operator]) -> list[Operator]:
    """Returns the operators, each replaced by those that really did its work."""
    found = ((op, as_run(op)) for op in operators)
    return [part for op, parts in found for part in ([op] if parts is None else parts)]


def operators_in(span: AnySpan) -> Iterator[Operator]:
    """Yields the outermost operators inside a span."""
    for child in span.children:
        if child.kind == OP:
            yield child
        else:
            yield from operators_in(child)


def _does(span: AnySpan, role: Role) -> bool:
    return rule_for(span.name).role is role or any(_does(child, role) for child in operators_in(span))


def _is_intercepted(op: Operator, inner: Sequence[Operator]) -> bool:
    if any(child.name in _PYTHON_DISPATCH for child in op.children):
        return True
    rule = rule_for(op.name)
    is_nested = op.detail is not None and op.detail.values[:1] == [None]  # A nested tensor is recorded as None.
    is_batched = rule.role is Role.PRODUCT and any(child.name == "aten::matmul" for child in inner)
    return rule.formula is not None and (is_nested or is_batched)


def _is_repeat(inner: Operator, outer: Operator) -> bool:
    """Returns whether `inner` is `outer` dispatched again.

    Another overload, or autocast's call on its casts, is not: the operator's own rule deals with those.
    """
    if inner.name != outer.name or inner.detail is None or outer.detail is None:
        return False
    before, after = outer.detail.values, inner.detail.values
    return len(before) == len(after) and all(
        old is None or getattr(old, "dtype", None) == getattr(new, "dtype", None)
        for old, new in zip(before, after, strict=True)
    )


def _drop_echoed_operands(inner: Operator, outer: Operator) -> bool:
    """Removes the first copy of operands that were recorded twice, and returns whether there was one.

    A transform records the operands that it was given, and then those that it passes on.
    """
    if inner.name != outer.name or inner.detail is None or outer.detail is None:
        return False
    count, values = len(outer.detail.values), inner.detail.values
    if not 0 < count < len(values) or len(values) % count or _shapes(values[:count]) != _shapes(values[-count:]):
        return False
    inner.detail = _last(inner.detail, count)
    return True


def _shapes(values: Sequence[object]) -> list[object]:
    return [value if isinstance(value, Tensor) else None for value in values]


@lru_cache(maxsize=4096)
def _last(operands: Operands, count: int) -> Operands:
    return Operands(operands.values[-count:])


def _with_tangent(op: Operator, inner: list[Operator], echoes: list[Operator]) -> list[Operator]:
    """Returns the operators that ran for the primal and for the tangent of forward-mode AD.

    The tangent's work comes last. It begins by fetching the primals, or else it is one operator.
    """
    working = [at for at, child in enumerate(inner) if rule_for(child.name).role is not Role.VIEW]
    last = working[-1] if working and inner[working[-1]] not in echoes else len(inner)
    split = next((at for at, child in enumerate(inner) if child.name in _TANGENT_BEGINS), last)
    primal: Operator = Span(OP, op.name, op.start, op.end, op.thread, op.detail)
    end = inner[split].start if split < len(inner) else op.end
    primal.children = [child for child in op.children if child.start < end and child.name not in _HAS_TANGENT]
    # A range around the tangent's work would bring it back into the primal.
    is_settled = any(child.name in _HAS_TANGENT for child in operators_in(primal))
    return ([primal] if is_settled else all_as_run([primal])) + all_as_run(inner[split:])


def _has_zero_factor(op: Operator, inner: Sequence[Operator]) -> bool:
    """Returns whether a product multiplies by an absent tangent.

    An absent tangent is a tensor without data, for which torch expands a zero. Such a product is not counted.
    """
    for zero, expansion in pairwise(inner):
        if (zero.name, expansion.name) == ("aten::zeros", "aten::expand") and expansion.detail is not None:
            source, sizes = expansion.detail.values[:2]
            is_bias = "convolution" in op.name and len(sizes or ()) < 2
            if source == () and not is_bias:
                return True
    return False
