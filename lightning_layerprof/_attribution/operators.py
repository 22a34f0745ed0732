"""Counts the arithmetic and the bytes of an outermost operator."""

from __future__ import annotations

import re
from functools import lru_cache

from .._costs import Arguments, Formula, Role, Rule, Tensor, leaf_rule, packed_cost, rule_for, traffic_of
from .._data.records import NO_ARGUMENTS, NO_FORMULA, PRODUCT_DTYPES, UNKNOWN_MACS, UNKNOWN_READ, UNKNOWN_WRITTEN
from .._events import ALLOCATION, LAUNCH, OP, Allocation, AnySpan, Operands, Operator, Recording
from .redispatch import all_as_run, as_run, operators_in
from .sites import Cell

_REMEMBERED = 16_384  # Repeated blocks and repeated steps make most operators equal.
_FLOAT32 = PRODUCT_DTYPES.index("float32")
# An operator of torch's that we do not know has no MACs, unless its name says otherwise.
_TORCHS_OWN = ("aten::", "quantized::")
_PRODUCT_NAME = re.compile(r"conv(?!ert)|m[mv](_|$)|matmul|(?<![a-z])linear(?!\d)|attention|transformer|rnn|lstm|gru")
_IN_PLACE_OPERATORS = ("aten::__iand__", "aten::__ior__", "aten::__ixor__")
# These use their first operand's shape, but never its values.
_OVERWRITING = frozenset(
    f"aten::{name}"
    for name in """copy_ fill_ zero_ normal_ uniform_ bernoulli_ zeros_like ones_like full_like rand_like randn_like
    new_zeros new_ones new_full""".split()
)
# These may hand their input on, or a view of it. Any other composite that calls nothing has a kernel of its own.
_MAY_DO_NOTHING = frozenset(
    f"aten::{name}"
    for name in """to type_as contiguous reshape reshape_as flatten ravel item is_nonzero pin_memory to_dense coalesce
    _autocast_to_full_precision _autocast_to_reduced_precision dropout feature_dropout alpha_dropout einsum meshgrid
    feature_alpha_dropout atleast_1d atleast_2d atleast_3d sum_to_size diff flatten_dense_tensors
    unflatten_dense_tensors embedding_sparse_backward""".split()
) | {"inductor::accumulate_grad_"}


class OperatorCounter:
    """Adds the MACs, FLOPs and bytes of one piece's operators to their cells."""

    def __init__(self, recording: Recording) -> None:
        self._has_memory = recording.has_memory
        self._has_all_operators = self._looks_inside = recording.has_all_operators
        self._interrupted: dict[AnySpan, list[Operator]] = {}  # With the parts that were finished.
        self._if_failed = NO_FORMULA if recording.has_arguments else NO_FORMULA | NO_ARGUMENTS
        self._packed = recording.live.packed
        self.failures: dict[str, str] = {}  # Formulas that raised, and the error.

    def count(self, op: Operator, cell: Cell, allocated: int) -> None:
        """Adds the cost of `op` to `cell`. `allocated` is the bytes that it allocated and did not free: its results."""
        if (self._looks_inside and self._count_parts(op, cell)) or not self._arithmetic(op, cell):
            return
        self._add_traffic(op, cell, allocated)

    def _count_parts(self, op: Operator, cell: Cell) -> bool:
        """Counts the operators that ran in place of `op`. Returns False if `op` itself is what ran."""
        parts = self._interrupted.pop(op, None)
        self._looks_inside = self._has_all_operators or bool(self._interrupted)
        if self._has_all_operators:
            parts = as_run(op) if parts is None else all_as_run(parts)
        for part in parts or ():
            if self._arithmetic(part, cell) and (part.detail or self._has_all_operators):
                self._add_traffic(part, cell, _allocated_in(part))
        return parts is not None

    def expect_interruption(self, recomputation: AnySpan) -> None:
        """Notes which parts of a recomputation's last operator finished, so that only those are counted.

        Checkpointing stops as soon as the last tensor is saved, which for most operators is before their kernel.
        """
        last = _last_operator(recomputation)
        if last is not None and self._has_memory and (parts := _finished_parts(last)) is not None:
            self._interrupted[last], self._looks_inside = parts, True

    def _add_traffic(self, op: Operator, cell: Cell, allocated: int) -> None:
        if op.detail is None:
            cell.flags |= UNKNOWN_READ | UNKNOWN_WRITTEN
            return
        read, written, flags = _traffic(op.name, op.detail, bool(allocated) if self._has_memory else None)
        cell.read += read
        cell.written += allocated if written is None else written
        cell.flags |= flags

    def classify(self, op: Operator, cell: Cell) -> None:
        """Flags the cell if `op` has no formula. This replaces `count` in phases whose arithmetic is not counted."""
        if rule_for(op.name).role is Role.UNKNOWN:
            cell.flags |= NO_FORMULA

    def _arithmetic(self, op: Operator, cell: Cell) -> bool:
        """Adds the MACs and FLOPs of `op` to `cell`, and returns whether `op` touched any data."""
        rule = rule_for(op.name)
        role = rule.role
        if role is Role.VIEW or role is Role.MOVE:
            return role is Role.MOVE
        # Autocast, tensor subclasses and some overloads call the operator again, with the arguments that count.
        if rule.formula is not None and (not op.children or rule.is_leaf or not _repeats(op, op.name)):
            self._apply(rule.formula, op, cell, UNKNOWN_MACS if role is Role.PRODUCT else 0)
            return True
        if role is Role.UNKNOWN:
            if op.name.startswith("quantized::") and self._count_packed(op, cell):
                return True
            is_plain = op.name.startswith(_TORCHS_OWN) and (not _PRODUCT_NAME.search(op.name) or has_products(op))
            cell.flags |= NO_FORMULA | (0 if is_plain else UNKNOWN_MACS)
        if self._of_children(op, cell) or role is Role.UNKNOWN:
            return True
        if op.name in _MAY_DO_NOTHING or _has_no_elements(op):
            return False
        if (own := leaf_rule(op.name)) is not None and own.formula is not None:
            self._apply(own.formula, op, cell, UNKNOWN_MACS if own.role is Role.PRODUCT else 0)
        else:
            cell.flags |= NO_FORMULA | UNKNOWN_MACS
        return True

    def _count_packed(self, op: Operator, cell: Cell) -> bool:
        weights = self._packed.get(cell.site.owner, ())
        cost = packed_cost(op.name, op.detail.values, _allocated_in(op), weights) if op.detail else None
        if cost is not None:
            cell.macs += cost.macs
            cell.flops += cost.flops
            cell.flags |= UNKNOWN_READ  # The weight.
        return cost is not None

    def _apply(self, formula: Formula, op: Operator, cell: Cell, if_unknown: int) -> None:
        try:
            if op.detail is not None:
                macs, flops, dtype = _cost(formula, op.detail)
                cell.flops += flops
                if macs:
                    cell.macs += macs
                    cell.fp32_macs += macs * (dtype == _FLOAT32)
                    cell.dtype = dtype
                return
        except Exception as error:
            self.failures.setdefault(op.name, f"{type(error).__name__}: {error}")
        cell.flags |= self._if_failed | if_unknown

    def _of_children(self, span: AnySpan, cell: Cell) -> bool:
        touched = False
        for child in span.children:
            if child.kind == OP:
                touched |= self._arithmetic(child, cell)
            elif child.children:
                touched |= self._of_children(child, cell)
        return touched


@lru_cache(maxsize=_REMEMBERED)
def _cost(formula: Formula, operands: Operands) -> tuple[int, int, int]:
    """Returns the MACs, the FLOPs, and the position of their dtype in `PRODUCT_DTYPES`."""
    cost = formula(*operands.values)
    dtype = next((value.dtype for value in operands.values if isinstance(value, Tensor)), "")
    known = (number for number, name in enumerate(PRODUCT_DTYPES) if name and dtype.startswith(name))
    return cost.macs, cost.flops, next(known, PRODUCT_DTYPES.index("other"))


@lru_cache(maxsize=_REMEMBERED)
def _traffic(name: str, operands: Operands, allocates: bool | None) -> tuple[int, int | None, int]:
    """Returns the bytes read, the bytes written (None if that is what was allocated), and flags.

    `allocates` is None if unknown.
    """
    arguments, rule = operands.values, rule_for(name)
    try:
        if (special := traffic_of(name, arguments)) is not None:
            return special.read, special.written, UNKNOWN_WRITTEN * (special.written is None and allocates is None)
        return _usual_traffic(name, arguments, rule, allocates)
    except ValueError:  # A trace has no sizes for a long list of tensors.
        return 0, 0, UNKNOWN_READ | UNKNOWN_WRITTEN


def _usual_traffic(name: str, arguments: Arguments, rule: Rule, allocates: bool | None) -> tuple[int, int | None, int]:
    read = arguments[1:] if name in _OVERWRITING else arguments
    results: Arguments | None = None
    if (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS:
        results = arguments[:1]
    elif allocates is False and rule.role is not Role.UNKNOWN and len(arguments) > 1 and name != "aten::equal":
        # An operator that allocates nothing was given its result, as its last argument.
        results, read = arguments[-1:], read if rule.from_user else read[:-1]
    read_bytes = _size(read)
    written = None if results is None else _size(results)
    is_written_unknown = allocates is None if results is None else written is None
    return read_bytes or 0, written, UNKNOWN_READ * (read_bytes is None) | UNKNOWN_WRITTEN * is_written_unknown


def _size(arguments: Arguments) -> int | None:
    lists = (argument if isinstance(argument, list) else [argument] for argument in arguments)
    tensors = [item for items in lists for item in items if isinstance(item, Tensor)]
    sizes = [tensor.numel() * tensor.itemsize for tensor in tensors if tensor.itemsize is not None]
    return sum(sizes) if len(sizes) == len(tensors) else None


def _last_operator(span: AnySpan) -> Operator | None:
    found = (child if child.kind == OP else _last_operator(child) for child in reversed(span.children))
    return next(filter(None, found), None)


def _finished_parts(op: Operator) -> list[Operator] | None:
    """Returns the parts of an interrupted operator that finished, or None if all of it ran.

    One that has not allocated its result never got to its kernel.
    """
    rule = rule_for(op.name)
    inner = [child for child in operators_in(op) if rule_for(child.name).role is not Role.VIEW]
    if not inner or (rule.formula is not None and not _repeats(op, op.name)):
        return None if op.name.endswith("_") or rule.role is Role.MOVE or _allocated_in(op) else []
    rest = _finished_parts(inner[-1])
    return None if rest is None else inner[:-1] + rest


def _allocated_in(span: AnySpan) -> int:
    blocks: dict[int, int] = {}
    pending = [span]
    while pending:
        event = pending.pop()
        if isinstance(event, Allocation):
            blocks[event.address] = max(event.nbytes, 0)
        pending += reversed(event.children)
    return sum(blocks.values())


def _has_no_elements(op: Operator) -> bool:
    values = op.detail.values if op.detail else ()
    return any(isinstance(value, Tensor) and 0 in value for value in values)


def _repeats(span: AnySpan, name: str) -> bool:
    return any(child.name == name or (child.kind != OP and _repeats(child, name)) for child in span.children)


def computes_out_of_sight(function: AnySpan) -> bool:
    """Returns whether an autograd function does more than pass its input on, yet no operator in it touches data."""
    if function.name == "_NoopSaveInputs":  # How checkpointing keeps its inputs in older versions of torch.
        return False
    inner = [child for child in function.children if child.kind not in (ALLOCATION, LAUNCH)]
    return all(map(_touches_no_data, inner)) and {child.name for child in inner} != {"aten::view_as"}


def _touches_no_data(span: AnySpan) -> bool:
    role = rule_for(span.name).role if span.kind == OP else Role.UNKNOWN
    return role is Role.VIEW or (role is Role.COMPOSITE and all(map(_touches_no_data, span.children)))


def has_products(span: AnySpan) -> bool:
    """Returns whether a span is, or contains, an operator with MACs."""
    return (span.kind == OP and rule_for(span.name).role is Role.PRODUCT) or any(map(has_products, span.children))
