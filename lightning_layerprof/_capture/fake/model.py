"""Puts fake tensors into a model for the length of an estimate, and leaves it as it was."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..._torch.modules import type_name
from .tensors import FakeTensors

_CONTAINERS = (dict, OrderedDict, list, set)


@contextlib.contextmanager
def on_fake_tensors(model: nn.Module, tensors: FakeTensors) -> Iterator[None]:
    """Replaces the model's tensors. Afterwards each module has its attributes back, with their items.

    Raises:
        ValueError: If a part of the model cannot be replaced.
    """
    _check(model)
    replaced: dict[int, torch.Tensor] = {}

    def stand_in(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in replaced:
            is_parameter = isinstance(value, nn.Parameter)
            copy = tensors.copy_of(value)
            replaced[id(value)] = nn.Parameter(copy, value.requires_grad) if is_parameter else copy
        return replaced[id(value)]

    modules = list(model.modules())
    held = (value for module in modules for value in vars(module).values() if type(value) in _CONTAINERS)
    containers = {id(each): each for each in (*held, *map(vars, modules))}.values()
    originals: list[tuple[Any, Any]] = [(container, container.copy()) for container in containers]
    try:
        for container, original in originals:
            for key, value in enumerate(original) if type(original) is list else getattr(original, "items", tuple)():
                if isinstance(value, torch.Tensor):
                    container[key] = stand_in(value)
        yield
    finally:
        for container, original in originals:
            container.clear()
            container.extend(original) if type(original) is list else container.update(original)


def _check(model: nn.Module) -> None:
    for name, module in model.named_modules():
        what = f"{name or 'The model'} ({type_name(type(module))})"
        if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            raise ValueError(f"Cannot estimate: {what} is TorchScript. Give the module that it was made from.")
        for parameter in module.parameters(recurse=False):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"Cannot estimate: {what} is lazy, so its size is unknown. Run it once first.")
            if type(parameter) is not nn.Parameter:
                kind = type(parameter).__name__
                raise ValueError(f"Cannot estimate: {what} has a parameter of type {kind}, whose memory is unknown.")
