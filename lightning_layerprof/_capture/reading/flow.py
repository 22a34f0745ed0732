"""Reads a recording a second time, for which tensors each operator took and which blocks it allocated.

That costs about as much as the first reading, so it is done only for the step with the highest peak.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from ..._events import NODE, OP, Made, Operation, View, classify
from .flat import FlatEvents

_ALLOCATORS = {"aten::empty": 0, "aten::empty_strided": 0, "aten::resize_": 1}  # With the position of the size.
BY_SIZE = ("aten::new_", "aten::resize_")  # What they allocate does not follow from the tensor that they get.
_WITH_DIMS = re.compile(
    r"aten::(index_select|(nan)?(sum|mean|median)|(a|arg)?(max|min)|any|all|prod|logsumexp|(var|std)(_mean)?|mode|"
    r"count_nonzero|(?P<later>(linalg_vector_)?norm|kthvalue))$"
)


def dims_of(name: str, arguments: Callable[[], Sequence[Any]]) -> list[int]:
    """Returns the dimensions that an operator reduces or indexes. Its arguments are fetched only if it has any."""
    match = _WITH_DIMS.match(name)
    argument = arguments()[2 if match["later"] else 1 :][:1] if match else ()
    return [dim for each in argument for dim in (each if type(each) is list else [each]) if type(dim) is int]


class FlowReader:
    """Reads one piece. `metadata` is the class of torch's descriptions of tensors."""

    def __init__(self, results: Any, flat: FlatEvents, metadata: Any) -> None:
        self._results = results
        self._flat = flat
        self._metadata = metadata
        self._found: list[Operation] = []

    def read(self) -> list[Operation]:
        """Returns the outermost operators, those inside them that allocate, and those that may read such a result."""
        pending = [(event, False) for event in self._results.experimental_event_tree()]
        while pending:
            event, in_backward = pending.pop()
            name = event.name
            kind = classify(name)[0]
            if kind == OP or name == "torch::autograd::AccumulateGrad":
                self._add(event, name, self._views(event), self._allocations(event, name, in_backward), in_backward)
            else:
                pending += [(child, in_backward or kind == NODE) for child in event.children]
        return self._found

    def _add(self, event: Any, name: str, views: list[View], made: list[Made], in_backward: bool) -> None:
        dims = dims_of(name, lambda: self._flat.lists_of(event.correlation_id)) if made else []
        if made and name == "aten::index":  # torch does not record its list of indices, but it reshapes each.
            views += [view for child in event.children if child.name == "aten::reshape" for view in self._views(child)]
        self._found.append(Operation(name, event.start_time_ns, event.end_time_ns, views, made, in_backward, dims))

    def _allocations(self, event: Any, name: str, in_backward: bool) -> list[Made]:
        """Returns those that no operator further inside accounts for."""
        made, first = [], len(self._found)
        for child in event.children:
            inner = child.name
            if inner == "[memory]":
                if (fields := child.extra_fields).alloc_size > 0:
                    made.append(Made(fields.ptr, child.start_time_ns, self._size(event, name)))
                continue
            follows_result = len(self._found) > first
            below = self._allocations(child, inner, in_backward)
            if (below or follows_result) and (views := self._views(child)):
                self._add(child, inner, views, below, in_backward)
            else:
                made += below
        return made

    def _size(self, event: Any, name: str) -> tuple[int, ...] | None:
        if name not in _ALLOCATORS:
            return None
        size = self._flat.lists_of(event.correlation_id)[_ALLOCATORS[name] :][:1]
        return tuple(size[0]) if size and isinstance(size[0], list) else None

    def _views(self, event: Any) -> list[View]:
        if event.name.startswith(BY_SIZE):
            return []
        inputs = getattr(event.extra_fields, "inputs", ())
        tensors: list[Any] = [item for value in inputs for item in (value if type(value) is list else (value,))]
        return [
            View(tensor.storage_data_ptr, tuple(tensor.sizes), tuple(tensor.strides), tensor.dtype.itemsize)
            for tensor in tensors
            if type(tensor) is self._metadata and tensor.storage_data_ptr
        ]
