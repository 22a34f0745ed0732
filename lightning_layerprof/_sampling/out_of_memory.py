"""What can be told of an out-of-memory error afterwards, from its traceback and the model's state."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Sequence
from types import FrameType

import torch
from torch.optim import Optimizer

from .._analysis.tables.groups import group_names
from .._capture.devices import Device
from .._capture.inventory import Inventory
from .._capture.model_state import ModelState
from .._data.records import ACTIVATIONS, BRACKETS, MEMORY_KINDS, PHASES, TRAIN, Model, OutOfMemory, Sample, Shapes
from .._torch.nested import shapes_of, tensors_in
from .timer import Step

_HOLDERS = 8
_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory")
_PHASE_OF_PACKAGE = {"torch.autograd": "backward", "torch.optim": "optimizer", "torch.utils.data": "data"}


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an allocator of the host or of a device has failed."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _MESSAGES)


def describe(
    error: BaseException,
    step: Step | None,
    inventory: Inventory,
    device: Device,
    optimizers: Sequence[Optimizer],
    sample: Sample | None,
    last_operator: tuple[int, int] | None,
) -> OutOfMemory:
    """Returns the report on an error.

    `sample` is of the failed step if that was being sampled, with the owner and phase of its `last_operator`, and
    otherwise the latest one.
    """
    model = inventory.describe({}, str(device.main))
    phase, layer, inputs = _whereabouts(error, inventory)
    if last_operator is not None and layer is None:
        layer = last_operator[0] if PHASES[last_operator[1]] == phase else None
    by_kind, by_owner = _holdings(inventory, device, optimizers, sample, model)
    holders: Counter[str] = Counter()
    for owner, nbytes in by_owner.items():
        holders[[*group_names(model), *BRACKETS][owner]] += nbytes
    allocator = device.allocator()
    return OutOfMemory(
        step=step.number if step else None,
        stage=step.stage if step else TRAIN,
        phase=phase,
        layer=None if layer is None else model.owner_names[layer],
        batch=(step and step.batch) or inputs,
        by_kind={MEMORY_KINDS[kind]: nbytes for kind, nbytes in (+by_kind).most_common()},
        holders=dict((+holders).most_common(_HOLDERS)),
        allocated=allocator and allocator.allocated,
        reserved=allocator and allocator.reserved,
    )


def _whereabouts(error: BaseException, inventory: Inventory) -> tuple[str | None, int | None, Shapes]:
    """The phase, the innermost layer that was running, and the shapes that the outermost one was given."""
    phase = layer = None
    inputs: Shapes = ()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if function == "_call_impl" and module == "torch.nn.modules.module":
            its_layer, shapes = _call_in(frame, inventory)
            if its_layer is not None:
                phase = "recompute" if phase in ("backward", "recompute") else "forward"
                layer, inputs = its_layer, inputs or shapes
        elif function in ("closure", "training_step", "validation_step", "test_step", "predict_step"):
            phase = "forward"  # Lightning runs these inside the optimizer's step.
        elif module != "torch.autograd.function":
            phase = next((its for package, its in _PHASE_OF_PACKAGE.items() if module.startswith(package)), phase)
    return phase, layer, inputs


def _call_in(frame: FrameType, inventory: Inventory) -> tuple[int | None, Shapes]:
    values = frame.f_locals
    found = inventory.layer_of.get(id(values.get("self")))
    shapes = shapes_of(tensors_in((values.get("args"), values.get("kwargs"))))
    if isinstance(values, dict):
        values.clear()  # Before Python 3.13 it is a copy, which would hold the tensors after the frame is cleared.
    return found, shapes


def _holdings(
    inventory: Inventory, device: Device, optimizers: Sequence[Optimizer], sample: Sample | None, model: Model
) -> tuple[Counter[int], Counter[int]]:
    """Bytes by kind and by owner: the state as it is now, and the activations as they were in a sample."""
    by_kind: Counter[int] = Counter()
    by_owner: Counter[int] = Counter()
    state = ModelState(inventory, device, optimizers, lambda *_: None)
    for _, nbytes, kind, owner, _ in {held.address: held for held in state.before()}.values():
        by_kind[kind] += nbytes
        by_owner[owner] += nbytes
    state.stop_watching()
    if sample is not None and len(sample.model.layers) == len(model.layers):
        activations = sample.owners.get("activation", ())
        for owner, nbytes in zip([*range(len(model.layers)), *range(-len(BRACKETS), 0)], activations, strict=False):
            by_kind[ACTIVATIONS] += nbytes
            by_owner[owner] += nbytes
    return by_kind, by_owner
