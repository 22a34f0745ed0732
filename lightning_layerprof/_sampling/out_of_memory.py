"""What can be told of an out-of-memory error from its message and its traceback."""

from __future__ import annotations

import re
import traceback
from collections import Counter
from typing import NamedTuple

import torch

from .._capture.census import variables_of
from .._capture.inventory import Inventory
from .._data.records import UNKNOWN_HOLDER, Census, Shapes
from .._torch.nested import shapes_of, tensors_in

_HOLDERS = 8
_OF_HOST = ("can't allocate memory", "not enough memory")
_MESSAGES = ("out of memory", *_OF_HOST)
_REQUEST = re.compile(r"tried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)", re.IGNORECASE)
_UNITS = {"bytes": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_PHASE_OF_PACKAGE = {"torch.autograd": "backward", "torch.optim": "optimizer", "torch.utils.data": "data"}


class Whereabouts(NamedTuple):
    """Where in a step an error came."""

    phase: str | None
    layer: int | None  # The innermost that was running.
    inputs: Shapes  # What the outermost was given.
    was_evaluating: bool  # Whether the outermost was in evaluation mode.


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an allocator of the host or of a device has failed."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _MESSAGES)


def is_of_host(error: BaseException) -> bool:
    """Returns whether it was the host's memory that ran out."""
    return isinstance(error, MemoryError) or any(message in str(error) for message in _OF_HOST)


def requested_bytes(error: BaseException) -> int | None:
    """Returns the size of the allocation that failed, if the message gives it."""
    found = _REQUEST.search(str(error))
    return round(float(found[1]) * _UNITS[found[2].lower()]) if found else None


def whereabouts(error: BaseException, inventory: Inventory) -> Whereabouts:
    """Returns what the traceback shows."""
    phase = layer = None
    inputs: Shapes = ()
    was_evaluating = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if function == "_call_impl" and module == "torch.nn.modules.module":
            values = variables_of(frame)
            if (its_layer := inventory.layer_of.get(id(values.get("self")))) is not None:
                phase = "recompute" if phase in ("backward", "recompute") else "forward"
                was_evaluating |= layer is None and not getattr(values["self"], "training", True)
                layer, inputs = its_layer, inputs or shapes_of(tensors_in((values.get("args"), values.get("kwargs"))))
        elif function in ("closure", "training_step", "validation_step", "test_step", "predict_step"):
            phase = "forward"  # Lightning runs these inside the optimizer's step.
        elif module != "torch.autograd.function":
            phase = next((its for package, its in _PHASE_OF_PACKAGE.items() if module.startswith(package)), phase)
    return Whereabouts(phase, layer, inputs, was_evaluating)


def summed(census: Census | None) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the bytes of a census by kind, and those of its largest holders."""
    by_kind: Counter[str] = Counter()
    holders = [holder for holder in census.holders if holder.tensors] if census else []
    for holder in holders:
        by_kind[holder.kind] += holder.nbytes
    named = [holder for holder in holders if holder.kind != UNKNOWN_HOLDER]
    return dict(by_kind.most_common()), {holder.title: holder.nbytes for holder in named[:_HOLDERS]}
