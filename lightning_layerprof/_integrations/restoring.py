"""Lets `profile()` run a model and leave no trace on it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from .._torch.modules import buffer_slots, children_of, parameters_of


@contextlib.contextmanager
def left_as_found(model: nn.Module, device: torch.device, train: bool | None, backward: bool) -> Iterator[None]:
    """Restores the model's modes, buffers and gradients, and the random generators, when the block ends.

    Inside the block, `train` sets the mode unless it is None, and `backward` says whether autograd is on.
    """
    with contextlib.ExitStack() as restore:
        restore.enter_context(same_random_state(device))
        if backward:
            restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.set_grad_enabled(backward))
        for parameter in model.parameters():
            restore.callback(setattr, parameter, "grad", parameter.grad)
        copies: dict[int, torch.Tensor] = {}
        for module in model.modules():
            if hasattr(module, "training"):
                restore.callback(setattr, module, "training", module.training)
            else:  # A frozen module has no mode, until `train` gives it one.
                restore.callback(vars(module).pop, "training", None)
            restore.enter_context(_on_copies_of_buffers(module, copies))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                for weight in module.parameters(recurse=False):  # Forward rescales it.
                    restore.callback(weight.data.copy_, weight.detach().clone())
        if train is not None:
            model.train(train)
        yield


@contextlib.contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    """Restores the random generators of torch, Python and NumPy when the block ends."""
    on_accelerator = device.type not in ("cpu", "meta")
    with contextlib.ExitStack() as restore:
        restore.enter_context(
            torch.random.fork_rng([device] * on_accelerator, device_type=device.type if on_accelerator else "cuda")
        )
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        yield


@contextlib.contextmanager
def _on_copies_of_buffers(module: nn.Module, copies: dict[int, torch.Tensor]) -> Iterator[None]:
    """Swaps a module's buffers for copies, so that the real ones keep their values and their version counts."""
    slots = buffer_slots(module)
    originals = {name: buffer for name, buffer in slots.items() if not nn.parameter.is_lazy(buffer)}
    was_lazy = len(originals) < len(slots.keys())
    attributes, parts = dict(vars(module)), _parts(module)
    for name, buffer in originals.items():
        if buffer is not None:
            slots[name] = copies.setdefault(id(buffer), buffer.detach().clone())
    lent = dict(slots.items())
    try:
        yield
    finally:
        replaced = {name for name in originals if name not in slots or slots[name] is not lent[name]}
        has_built_itself = was_lazy or _parts(module) != parts  # Which cannot be undone, so it keeps what it made.
        for name in originals.keys() - (replaced if has_built_itself else set()):
            slots[name] = originals[name]
        if replaced and not has_built_itself:
            # A cache that has grown keeps its length in an attribute, which must go back with the buffer.
            vars(module).clear()
            vars(module).update(attributes)
        if was_lazy and not any(nn.parameter.is_lazy(buffer) for _, buffer in slots.items()):
            getattr(module, "reset_running_stats", lambda: None)()


def _parts(module: nn.Module) -> list[str]:
    members = (*children_of(module), *parameters_of(module))
    return [name for name, member in members if member is not None]
