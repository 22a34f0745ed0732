"""Follows the batch's dimension through a step, from the batch's tensors to every block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._data.records import ACTIVATIONS, DATA, OPTIMIZER, Shapes
from ..._events import Batch, View
from ..ledger import Array, Blocks
from . import rules
from .dataflow import Dataflow, Linked
from .dimensions import Dimension, Factor, Storage, Tensor, Variable, grows
from .scratch import scratch_storage

_MOST_BATCH_SIZES = 3
_SIZED_BY_ARGUMENTS = ("repeat", "repeat_interleave", "cat", "stack")


class Growth(NamedTuple):
    """By block: the power of the batch size that it grows with. The two differ where the step does not show it."""

    least: Array
    most: Array
    # The growing tensors that are older than the step and in no block, such as targets that were moved before it.
    older_bytes: int


def batch_sizes(batch: Shapes) -> list[int]:
    """Returns the numbers that the size of a batch with these shapes may be. The first is the most likely."""
    shapes = [shape for shape in batch if shape]
    leading = [shape[0] for shape in shapes]
    # Sequences may come with time first. Images and videos do not.
    second = [shape[1] for shape in shapes if len(shape) in (2, 3)]
    shared = [size for size in second if all(size in shape[:2] for shape in shapes)]
    ordered = sorted(dict.fromkeys([*leading, *shared]), key=lambda size: -sum(size in shape[:2] for shape in shapes))
    return [size for size in ordered if size > 1][:_MOST_BATCH_SIZES]


def growth_of(blocks: Blocks, dataflow: Dataflow, batch: Shapes, batch_size: int) -> Growth:
    """Returns how the blocks grow, if `batch_size` is the size of the batch with the shapes `batch`."""
    tracer = _Tracer(blocks, dataflow, batch, batch_size)
    for time, event in dataflow.events:
        if isinstance(event, Batch):
            tracer.see_batch(event, time)
        else:
            tracer.see_operation(event)
    return tracer.growth()


class _Tracer:
    """Gives a variable to each dimension whose size came from Python, and lets the operators settle it."""

    def __init__(self, blocks: Blocks, dataflow: Dataflow, batch: Shapes, batch_size: int) -> None:
        self._blocks = blocks
        self._nbytes, self._phases = blocks.nbytes.tolist(), blocks.phase.tolist()
        self._dataflow = dataflow
        self._batch_size = batch_size
        self._batch_axes = [shape[:2].index(batch_size) if batch_size in shape[:2] else None for shape in batch]
        self._batch = Variable(grows=True)
        self._fixed = set(np.flatnonzero(blocks.kind < ACTIVATIONS).tolist())
        self._storages: dict[int, Storage] = {}  # By block.
        self._older_batches: dict[int, Storage] = {}  # By address.
        self._older: dict[View, tuple[int | None, Storage]] = {}  # Other tensors whose making we did not see.
        self._forward_dims: dict[tuple[int, ...], list[Dimension] | None] = {}  # By shape, or None if they differ.
        self._growing_sizes = {batch_size}

    def see_batch(self, batch: Batch, time: int) -> None:
        views = [tensor.view for tensor in batch.tensors]
        axes = self._batch_axes if batch.is_certain and len(views) == len(self._batch_axes) else [None] * len(views)
        for view, axis in zip(views, axes, strict=True):
            if axis is not None and axis < len(view.sizes):
                self._batch_size = max(view.sizes[axis], 2)  # The last micro-batch may be short.
            else:
                axis = 0 if view.sizes[:1] == (self._batch_size,) else None
            block = self._dataflow.addresses.find(view.address, time)
            if block not in self._fixed:
                self._see_input(view, block, axis, batch.is_certain)

    def see_operation(self, linked: Linked) -> None:
        operation, operand_blocks, made = linked
        name = operation.name.rpartition("::")[2]
        is_in_place = name.endswith("_") and not name.endswith("__") and len(operand_blocks) > 1
        if name == "AccumulateGrad":
            for view, block in zip(operation.operands, operand_blocks, strict=True):
                self._settle(self._tensor(view, block), batch_axis=None)
        if not (made or is_in_place) or (made and self._phases[made[0][0]] == OPTIMIZER):
            return
        pairs = zip(operation.operands, operand_blocks, strict=True)
        operands = [self._tensor(view, block, operation.in_backward) for view, block in pairs]
        for operand in () if operation.in_backward else operands:
            self._remember(operand)
        if is_in_place:
            rules.in_place(name[:-1], operands)
        results, scratch = [], []
        for block, allocation in made:
            seen = self._dataflow.results.get(block)
            if seen is not None and 2 * seen.nbytes > self._nbytes[block]:
                results.append(self._result(linked, name, operands, seen))
                self._storages[block] = results[-1].storage
            elif not operands and allocation.shape is not None:
                self._storages[block] = self._result(linked, name, [], _contiguous(allocation.shape)).storage
            else:
                scratch.append((block, allocation))
        for block, allocation in scratch if operands else ():
            tensors = [*operands, *results]
            self._storages[block] = scratch_storage(self._nbytes[block], allocation.shape, tensors, self._batch_size)

    def growth(self) -> Growth:
        older = [(view, *its) for view, its in self._older.items()]
        self._settle_the_rest([*self._storages.values(), *(storage for _, _, storage in older)])
        blocks = self._blocks
        # A block that no operator accounts for may grow, unless its size rules that out.
        powers = np.stack([np.zeros_like(blocks.nbytes), blocks.nbytes % self._batch_size == 0], axis=1)
        for row, storage in self._storages.items():
            powers[row] = _powers(storage)
        older_bytes: dict[int, int] = {}
        for view, block, storage in older:
            if block is not None and block not in self._storages:
                powers[block] = _powers(storage)
            elif block is None and _powers(storage)[0]:
                older_bytes[view.address] = max(view.nbytes, older_bytes.get(view.address, 0))
        powers[blocks.phase == DATA] = 1  # There may be a block for each example.
        powers[(blocks.phase == OPTIMIZER) | (blocks.kind < ACTIVATIONS)] = 0
        return Growth(powers[:, 0], powers[:, 1], sum(older_bytes.values()))

    def _see_input(self, view: View, block: int | None, axis: int | None, is_certain: bool) -> None:
        tensor = self._tensor(view, block)
        if axis is not None:
            self._settle(tensor, axis)
        if (
            not is_certain
            or not view.sizes
            or ((axis is not None and grows(tensor.dims[axis])) and block in self._storages)
        ):
            return
        dims: list[Dimension] = [(Factor(self._batch, 1),) * (each == axis) for each in range(len(view.sizes))]
        storage = Storage.laid_out(view, dims, is_doubtful=axis is None)
        if block is None:
            self._older_batches[view.address] = storage
            self._older.pop(view, None)
        else:
            self._storages[block] = storage

    def _settle(self, tensor: Tensor, batch_axis: int | None) -> None:
        """Takes in that a tensor has the batch in that dimension, and in no other."""
        for axis, dim in enumerate(tensor.dims):
            for factor in dim:
                factor.variable.merge(self._batch if axis == batch_axis else Variable(grows=False))

    def _tensor(self, view: View, block: int | None, in_backward: bool = False) -> Tensor:
        if block in self._fixed:
            storage = Storage()
        elif block is not None and block in self._storages:
            storage = self._storages[block]
        elif block is None and view.address in self._older_batches:
            storage = self._older_batches[view.address]
        else:
            if view not in self._older:
                self._older[view] = block, Storage.laid_out(view, self._open(view.sizes, [None] * len(view.sizes)))
            storage = self._older[view][1]
        tensor = storage.seen_as(view)
        if 0 in view.strides:  # It was expanded, to sizes that came from Python.
            kept = [dim if stride else None for dim, stride in zip(tensor.dims, view.strides, strict=True)]
            tensor.dims[:] = self._open(view.sizes, kept, in_backward)
        return tensor

    def _result(self, linked: Linked, name: str, operands: list[Tensor], view: View) -> Tensor:
        operation, shape = linked.operation, view.sizes
        found: rules.Found = rules.result_of(name, operands, shape, operation.dims) if operands else [None] * len(shape)
        has_batch = any(dim and grows(dim) for dim in found)
        new = [axis for axis, dim in enumerate(found) if dim is None and shape[axis] > 1]
        if (
            not operands
            or name == "repeat"
            or (not any(found) and (operation.in_backward or name in _SIZED_BY_ARGUMENTS))
        ):
            found = [*self._open(shape, found, operation.in_backward)]
        elif new and not any(found) and (lost := next((v for each in operands for v in each.variables), None)):
            # The batch has gone into a dimension of the operator's own making, as into a recurrent layer's workspace.
            found[new[0]] = (Factor(lost, max(1, shape[new[0]] // self._batch_size)),)
        dims = [dim or () for dim in found]
        is_doubtful = not has_batch and any(operand.is_doubtful for operand in operands)
        if name == "cat" and has_batch:  # A queue of fixed length may be joined to the batch.
            is_doubtful = any(operand.view.nbytes and not any(operand.dims) for operand in operands)
        return Tensor(view, dims, Storage.laid_out(view, dims, is_doubtful), is_doubtful)

    def _open(self, shape: Sequence[int], found: rules.Found, in_backward: bool = False) -> list[Dimension]:
        """Gives a new variable to each unexplained dimension whose size allows it to hold the batch."""
        # A gradient has the dimensions of its tensor.
        known = self._forward_dims.get(tuple(shape)) if in_backward else None
        dims: list[Dimension] = []
        for axis, (size, dim) in enumerate(zip(shape, found, strict=True)):
            if dim is None and known is not None:
                dim = known[axis]
            elif dim is None and size > 1 and (size % self._batch_size == 0 or size in self._growing_sizes):
                dim = (Factor(Variable(), max(1, size // self._batch_size)),)
            dims.append(dim or ())
        return dims

    def _remember(self, tensor: Tensor) -> None:
        """Notes what a forward operand shows of its shape and its sizes."""
        sizes = tensor.view.sizes
        if tensor.is_doubtful:
            return
        dims = [tuple(factor for factor in dim if factor.variable.root.grows is not False) for dim in tensor.dims]
        if any(dim and not grows(dim) for dim in dims):
            self._forward_dims[sizes] = None
            return
        self._growing_sizes.update(size for size, dim in zip(sizes, dims, strict=True) if dim)
        if self._forward_dims.setdefault(sizes, dims) != dims:
            self._forward_dims[sizes] = None

    def _settle_the_rest(self, storages: list[Storage]) -> None:
        """A dimension that lies beside the batch, as the others of a mask do, is fixed."""
        for storage in storages:
            if any(variable.root.grows for variable, _ in storage.axes):
                for variable, _ in storage.axes:
                    variable.merge(Variable(grows=False))


def _powers(storage: Storage) -> tuple[int, int]:
    states = [variable.root.grows for variable, _ in storage.axes]
    known = min(states.count(True), 2)
    if known:
        return known - storage.is_doubtful, known
    return 0, int(storage.is_doubtful or None in states)


def _contiguous(shape: tuple[int, ...]) -> View:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return View(0, shape, tuple(strides), 1)
