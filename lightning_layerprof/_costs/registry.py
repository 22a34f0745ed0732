"""Which rule counts which operator."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

Arguments: TypeAlias = Sequence[Any]
Formula: TypeAlias = Callable[..., "Cost"]
_F = TypeVar("_F", bound=Callable[..., Any])


class Tensor(tuple[int, ...]):
    """Stands in for a tensor in a formula. It is its own shape, so `x[0]` and `x.shape[0]` both work."""

    dtype: str = "unknown"
    itemsize: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the sizes as a plain tuple."""
        return tuple(self)

    @property
    def ndim(self) -> int:
        """Returns the number of dimensions."""
        return len(self)

    @property
    def is_complex(self) -> bool:
        """Returns whether the dtype is complex."""
        return "complex" in self.dtype

    def numel(self) -> int:
        """Returns the number of elements."""
        return math.prod(self)


class Cost(NamedTuple):
    """Holds the arithmetic of one call of an operator."""

    macs: int = 0
    other: int = 0  # Real arithmetic beyond the 2 x MACs.

    @property
    def flops(self) -> int:
        """Returns 2 x MACs plus the other arithmetic."""
        return 2 * self.macs + self.other


class Role(enum.Enum):
    """Says what kind of work an operator does."""

    VIEW = enum.auto()  # Touches no data.
    MOVE = enum.auto()  # Copies, fills or gathers, without arithmetic.
    ARITHMETIC = enum.auto()
    PRODUCT = enum.auto()  # Has MACs.
    COMPOSITE = enum.auto()
    UNKNOWN = enum.auto()


_LEAF_ROLES = (Role.VIEW, Role.MOVE, Role.ARITHMETIC)


class Rule(NamedTuple):
    """Says how an operator is counted: its role, and its formula if it has one."""

    role: Role
    formula: Formula | None = None
    needs_lists: bool = False  # Lists of integers are costly to fetch from the live profiler.
    from_user: bool = False

    @property
    def is_leaf(self) -> bool:
        """Returns whether the operators that it calls can never change its cost."""
        return self.role in _LEAF_ROLES and not self.needs_lists


_UNKNOWN = Rule(Role.UNKNOWN)
_rules: dict[str, Rule] = {}
_leaf_rules: dict[str, Rule] = {}


def declare(names: str, rule: Rule) -> None:
    """Registers a rule for the space-separated operators `names`. The default namespace is `aten`."""
    for name in names.split():
        _rules[name if "::" in name else f"aten::{name}"] = rule


def counts(names: str, role: Role = Role.ARITHMETIC, *, needs_lists: bool = False) -> Callable[[_F], _F]:
    """Registers a formula for the operators `names` and their in-place forms. It gets their positional arguments."""

    def register(formula: _F) -> _F:
        declare(names, Rule(role, _allowing_for_complex(formula), needs_lists))
        return formula

    return register


def counts_as_leaf(name: str, role: Role = Role.ARITHMETIC, *, needs_lists: bool = False) -> Callable[[_F], _F]:
    """Registers the formula of a composite that has a kernel of its own on some device."""

    def register(formula: _F) -> _F:
        _leaf_rules[f"aten::{name}"] = Rule(role, _allowing_for_complex(formula), needs_lists)
        return formula

    return register


def leaf_rule(name: str) -> Rule | None:
    """Returns the rule for a composite that called nothing that computes, as `linear` does on MPS."""
    return _leaf_rules.get(name)


def _allowing_for_complex(formula: Formula) -> Formula:
    """Wraps a formula so that it counts complex operands in real operations.

    A complex multiply-add is one MAC and 8 FLOPs. Any other operation is done for both parts.
    """

    def real_cost(*arguments: Any) -> Cost:
        cost = formula(*arguments)
        if any(isinstance(argument, Tensor) and argument.is_complex for argument in arguments):
            return Cost(cost.macs, 6 * cost.macs + 2 * cost.other)
        return cost

    return real_cost


@cache
def rule_for(name: str) -> Rule:
    """Returns an operator's rule. In-place and `_foreach_` forms use that of the plain operator."""
    if name in _rules:
        return _rules[name]
    if name.endswith("_") and name[:-1] in _rules:
        return _rules[name[:-1]]
    if name.startswith("aten::_foreach_"):
        single = rule_for(name.replace("_foreach_", ""))
        if single.formula is not None:
            return Rule(single.role, _over_lists(single.formula))
        return single
    return _UNKNOWN


def _over_lists(formula: Formula) -> Formula:
    def total(*arguments: Any) -> Cost:
        # The other arguments are numbers, even those that come in a tensor.
        lists = [each for each in arguments if isinstance(each, list) and each and isinstance(each[0], Tensor)]
        if not lists:
            raise ValueError("the list of tensors was not recorded")
        costs = [formula(*operands) for operands in zip(*lists, strict=True)]
        return Cost(sum(cost.macs for cost in costs), sum(cost.other for cost in costs))

    return total


def register_flops(name: str) -> Callable[[_F], _F]:
    """Registers the decorated function as the formula of an operator, replacing any earlier one.

    The function gets the operator's arguments by position. A tensor arrives as a tuple of its sizes that also has
    `.shape`, `.dtype` (such as `"float32"`) and `.numel()`. It returns the FLOPs, or a dict with `"macs"` and, if
    they are more than 2 x MACs, `"flops"`.

    Raises:
        ValueError: If `name` is no qualified name.

    Example:
        >>> @register_flops("mylib::my_op")
        ... def my_op(x, weight, *rest):
        ...     return {"macs": x.numel() * weight.shape[0]}
    """
    if not isinstance(name, str) or "::" not in name or len(name.split()) != 1:
        raise ValueError(f"name must be an operator's qualified name, such as 'mylib::my_op', not {name!r}")

    def register(function: _F) -> _F:
        def formula(*arguments: Any) -> Cost:
            return _as_cost(function(*arguments))

        # The profiler reports no overload names.
        declare(name.partition(".")[0], Rule(Role.PRODUCT, formula, needs_lists=True, from_user=True))
        rule_for.cache_clear()
        return function

    return register


def _as_cost(result: object) -> Cost:
    figures = dict(result) if isinstance(result, Mapping) else {"flops": result}
    if not figures or figures.keys() - {"macs", "flops"}:
        raise ValueError(f"a formula must return a number or a dict of 'macs' and 'flops', not {result!r}")
    macs = _whole(figures.get("macs", 0))
    return Cost(macs, _whole(figures.get("flops", 2 * macs)) - 2 * macs)


def _whole(number: Any) -> int:
    whole = round(number) if isinstance(number, float) else operator.index(number)
    if not 0 <= whole < 2**60:
        raise ValueError(f"a formula returned {number!r}, which is not a count")
    return whole
