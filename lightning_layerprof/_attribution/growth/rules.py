"""Which dimensions of an operator's operands and result are the same dimension."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from .dimensions import Dimension, Factor, Tensor, equate, grows

Shape: TypeAlias = tuple[int, ...]
Found: TypeAlias = list[Dimension | None]
"""A result's dimensions. None is one that no operand has."""

# In einsum's notation. Shapes are aligned at their ends, so a bias or a missing batch of matrices fits too.
_EQUATIONS = {
    **dict.fromkeys(("mm", "_int_mm", "_scaled_mm", "_grouped_mm"), "ik,kj->ij"),
    **dict.fromkeys(("addmm", "_addmm_activation"), "ij,ik,kj->ij"),
    "bmm": "bik,bkj->bij",
    "baddbmm": "bij,bik,bkj->bij",
    "addbmm": "ij,bik,bkj->ij",
    "mv": "ik,k->i",
    "addmv": "i,ik,k->i",
    "_cdist_forward": "bik,bjk->bij",
    "nll_loss_forward": "ik,i->i",
}
_SELECTING = re.compile(r"nonzero|masked_select|_?unique")  # The length of their result depends on values.
_NOT_ALIGNED = re.compile(r"index|scatter|put|conv|embedding|rnn|attention|norm")
_LENGTHENING = ("cat", "repeat", "constant_pad_nd")


def in_place(name: str, operands: list[Tensor]) -> None:
    """Takes in an operator that writes into its first operand."""
    if name in _EQUATIONS:
        _by_equation(_EQUATIONS[name], operands, ())
    elif not _NOT_ALIGNED.search(name):
        _broadcast(operands, operands[0].view.sizes)


def result_of(name: str, operands: list[Tensor], shape: Shape, arguments: Sequence[int]) -> Found:
    """Returns the dimensions of a result. `arguments` are the dimensions that the operator was told to work on."""
    found: Found | None = None
    if name in _EQUATIONS:
        found = _by_equation(_EQUATIONS[name], operands, shape)
    elif name in ("index", "index_select") and len(operands) > 1:
        found = _indexed(operands[0], operands[1:], shape, arguments if name == "index_select" else ())
    elif name == "_pdist_forward":
        found = [operands[0].dims[0] * 2]
    elif _SELECTING.match(name):
        growing = (dim[0].variable for operand in operands for dim in operand.dims if grows(dim))
        found = [tuple(Factor(variable, 1) for variable in growing)[:1], *[()] * (len(shape) - 1)]
        del found[len(shape) :]
    elif not _NOT_ALIGNED.search(name):
        found = _broadcast(operands, shape)
    return found or _like_an_operand(name, operands, shape) or _aligned(name, operands, shape, arguments)


def _by_equation(equation: str, operands: list[Tensor], shape: Shape) -> Found | None:
    inputs, _, output = equation.partition("->")
    members: dict[tuple[str, int], list[tuple[Tensor, int]]] = defaultdict(list)
    for letters, operand in zip(inputs.split(","), operands, strict=False):
        sizes = operand.view.sizes
        for letter, axis in zip(letters[::-1], reversed(range(len(sizes))), strict=False):
            members[letter, sizes[axis]].append((operand, axis))
    dims = {key: equate(its) for key, its in members.items()}
    letters = output.rjust(len(shape))[-len(shape) :] if shape else ""
    return [dims.get(key) for key in zip(letters, shape, strict=True)]


def _broadcast(operands: list[Tensor], shape: Shape) -> Found | None:
    """For elementwise operators. Returns None if the shapes show that this is none."""
    members: list[list[tuple[Tensor, int]]] = [[] for _ in shape]
    for operand in operands:
        sizes = operand.view.sizes
        if (offset := len(shape) - len(sizes)) < 0:
            return None
        for axis, size in enumerate(sizes):
            if size == shape[offset + axis]:
                members[offset + axis].append((operand, axis))
            elif size != 1:
                return None
    if any(size > 1 and not its for size, its in zip(shape, members, strict=True)):
        return None
    return [equate(its) for its in members]


def _indexed(source: Tensor, indices: list[Tensor], shape: Shape, arguments: Sequence[int]) -> Found | None:
    """The indices' dimensions take the place of as many of the source's as there are index tensors."""
    sizes, index_shape = source.view.sizes, max((index.view.sizes for index in indices), key=len)
    index_dims = _broadcast(indices, index_shape)
    for first in [axis % len(sizes) for axis in arguments if sizes] or range(len(sizes)):
        beyond = first + len(indices)
        if index_dims is not None and shape == sizes[:first] + index_shape + sizes[beyond:]:
            if index_shape == sizes[first : first + 1]:  # Such as a permutation, or `x[arange(len(x)), last]`.
                _share_variables(index_dims[0] or (), source.dims[first])
            return [*source.dims[:first], *index_dims, *source.dims[beyond:]]
    return None


def _like_an_operand(name: str, operands: list[Tensor], shape: Shape) -> Found | None:
    """A result that is shaped like an operand grows like that operand, as a gradient does with its tensor."""
    alike = [operand for operand in operands if operand.view.sizes == shape]
    if not alike:
        return None
    chosen = max(alike, key=lambda operand: any(map(grows, operand.dims)))
    for other in operands[:2] if "conv" in name else operands:
        if other is not chosen and len(other.dims) == len(shape):
            for axis, size in enumerate(shape):
                if other.view.sizes[axis] == size:
                    _share_variables(chosen.dims[axis], other.dims[axis])
    return list(chosen.dims)


def _aligned(name: str, operands: list[Tensor], shape: Shape, arguments: Sequence[int]) -> Found:
    """Any other operator keeps the order of the dimensions of the operand that has the batch."""
    lead = max(operands, key=lambda operand: (any(map(grows, operand.dims)), any(operand.dims)))
    sizes = lead.view.sizes
    found: Found = [None] * len(shape)
    if len(sizes) == len(shape):
        for axis, size in enumerate(shape):
            if name == "cat":
                found[axis] = _concatenated(operands, axis, shape)
            elif size == sizes[axis] or (name in _LENGTHENING and lead.dims[axis]):
                found[axis] = lead.dims[axis]
        return found
    kept = [axis for axis in range(len(sizes)) if axis not in arguments and axis - len(sizes) not in arguments]
    if tuple(sizes[axis] for axis in kept) == shape:
        return [lead.dims[axis] for axis in kept]
    position = len(shape) - len(sizes) if name == "repeat" else 0
    for size, dim in zip(sizes, lead.dims, strict=True):
        if size > 1 and size in shape[position:]:
            position = shape.index(size, position) + 1
            found[position - 1] = dim
    return found


def _concatenated(operands: list[Tensor], axis: int, shape: Shape) -> Dimension | None:
    parts = [operand for operand in operands if len(operand.dims) == len(shape)]
    if all(part.view.sizes[axis] == shape[axis] for part in parts):
        return equate([(part, axis) for part in parts])
    return max((part.dims[axis] for part in parts), key=lambda dim: (grows(dim), len(dim))) or None


def _share_variables(one: Dimension, other: Dimension) -> None:
    """For dimensions that are probably one. Unlike `equate`, it concludes nothing if either of them is fixed."""
    if len(one) == len(other) == 1:
        one[0].variable.merge(other[0].variable)
