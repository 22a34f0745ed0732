"""What is known of a tensor's dimensions: which of them hold the batch, and which might."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ..._events import View


class Variable:
    """Whether some dimensions grow with the batch. Dimensions that an operator needs to be equal share one."""

    __slots__ = ("_parent", "grows")

    def __init__(self, grows: bool | None = None) -> None:
        self.grows = grows  # None until the step shows it. Only that of the root counts.
        self._parent: Variable | None = None

    @property
    def root(self) -> Variable:
        """The variable that stands for all that have been merged with this one."""
        root = self
        while root._parent is not None:
            root = root._parent
        if root is not self:
            self._parent = root
        return root

    def merge(self, other: Variable) -> None:
        """Makes the two one, unless both are known already."""
        mine, theirs = self.root, other.root
        if mine is not theirs and mine.grows is None:
            mine._parent = theirs
        elif mine is not theirs and theirs.grows is None:
            theirs._parent = mine


class Factor(NamedTuple):
    """The part of a dimension that may be the batch. A flattened batch x tokens has the batch `inner` tokens apart."""

    variable: Variable
    inner: int


Dimension: TypeAlias = tuple[Factor, ...]
"""Empty for a dimension that does not grow."""


class Storage:
    """Where the batch lies in a block. It is kept as distances in bytes, which hold for every view of the block."""

    __slots__ = ("axes", "is_doubtful")

    def __init__(self, axes: list[tuple[Variable, int]] | None = None, is_doubtful: bool = False) -> None:
        self.axes = axes or []  # Each with the distance from one example to the next.
        self.is_doubtful = is_doubtful  # It may grow in a way that its axes do not show.

    @classmethod
    def laid_out(cls, view: View, dims: list[Dimension], is_doubtful: bool = False) -> Storage:
        """Returns the storage that has these dimensions when it is seen as `view`."""
        axes = [
            (variable, inner * stride * view.itemsize)
            for dim, stride in zip(dims, view.strides, strict=False)
            for variable, inner in dim
        ]
        return cls(axes, is_doubtful)

    def seen_as(self, view: View) -> Tensor:
        """Returns the tensor that a view of this storage is."""
        dims: list[Dimension] = [()] * len(view.sizes)
        is_doubtful = self.is_doubtful
        for variable, distance in self.axes:
            if (root := variable.root).grows is False:
                continue
            step = distance // view.itemsize
            for axis, (size, stride) in enumerate(zip(view.sizes, view.strides, strict=False)):
                if 0 < stride <= step < stride * size:
                    dims[axis] += (Factor(root, step // stride),)
                    break
            else:
                # It is one example. A loop may go over them all, and then there are more such tensors, not larger ones.
                is_doubtful |= root.grows is True
        return Tensor(view, dims, self, is_doubtful)


class Tensor(NamedTuple):
    """An operand, with what is known of each of its dimensions."""

    view: View
    dims: list[Dimension]
    storage: Storage
    is_doubtful: bool

    @property
    def variables(self) -> list[Variable]:
        """Those of all its dimensions."""
        return [factor.variable for dim in self.dims for factor in dim]


def grows(dim: Dimension) -> bool:
    """Returns whether a dimension is known to hold the batch."""
    return any(factor.variable.root.grows for factor in dim)


def equate(members: list[tuple[Tensor, int]]) -> Dimension:
    """Takes in that these dimensions of these tensors are one, and returns what that one is."""
    dims = [tensor.dims[axis] for tensor, axis in members]
    if not any(dims):
        return ()
    best = max(dims, key=lambda dim: (grows(dim), len(dim)))
    for (tensor, _), dim in zip(members, dims, strict=True):
        if len(dim) == len(best):
            for mine, theirs in zip(dim, best, strict=True):
                mine.variable.merge(theirs.variable)
        elif not dim and not tensor.is_doubtful and grows(best):
            tensor.storage.is_doubtful = True  # We had taken it to be fixed.
        elif not dim and not tensor.is_doubtful:
            for factor in best:
                factor.variable.merge(Variable(grows=False))
    return best
