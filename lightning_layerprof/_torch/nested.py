"""Finds the tensors in a batch, or in a layer's arguments or results, without running any of the user's code."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import UserDict
from itertools import islice

import torch

from .._data.records import RAGGED, Shapes

_MAX_TENSORS = 16
_MAX_ITEMS = 64
_MAX_DEPTH = 4


def tensors_in(value: object, found: list[torch.Tensor] | None = None, depth: int = 0) -> list[torch.Tensor]:
    """Returns the first tensors in lists, tuples, dicts and dataclasses. They are added to `found`, if it is given."""
    found = [] if found is None else found
    if isinstance(value, torch.Tensor):
        if len(found) < _MAX_TENSORS:
            found.append(value)
    elif depth < _MAX_DEPTH:
        for item in _items(value)[:_MAX_ITEMS]:
            if type(item) is torch.Tensor and len(found) < _MAX_TENSORS:  # The usual case, without a further call.
                found.append(item)
            elif item is not None:
                tensors_in(item, found, depth + 1)
    return found


def tensor_named(key: str, value: object, depth: int = 0) -> torch.Tensor | None:
    """Returns the first tensor that a dict has under `key`, in the same nestings as `tensors_in` looks into."""
    stored = value.data if isinstance(value, UserDict) else value
    if isinstance(stored, dict) and isinstance(found := dict.get(stored, key), torch.Tensor):
        return found
    inner = (tensor_named(key, item, depth + 1) for item in _items(value)[:_MAX_ITEMS] if depth < _MAX_DEPTH)
    return next((tensor for tensor in inner if tensor is not None), None)


def shapes_of(tensors: list[torch.Tensor]) -> Shapes:
    """Returns the tensors' shapes, with RAGGED where the parts of a nested tensor differ."""
    return tuple([_nested_shape(tensor) if tensor.is_nested else tuple(tensor.shape) for tensor in tensors])


def _nested_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    sizes = [RAGGED] * tensor.dim()
    for axis in range(len(sizes)):
        with contextlib.suppress(RuntimeError):  # The strided layout refuses a ragged axis. The jagged has a symbol.
            sizes[axis] = size if type(size := tensor.size(axis)) is int else RAGGED
    return tuple(sizes)


def _items(value: object) -> list[object] | tuple[object, ...]:
    if isinstance(value, (tuple, list)):
        return value
    # Only what is stored: another mapping's lookup is the user's code, which may do anything.
    stored = value.data if isinstance(value, UserDict) else value
    if isinstance(stored, dict):
        return list(islice(dict.values(stored), _MAX_ITEMS))
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()
