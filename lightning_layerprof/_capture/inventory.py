"""The layers and parameters of a live model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache

import torch
from torch import nn
from torch.fx import GraphModule

from .._data.records import Layer, Model, Parameter, Shapes
from .._events import Alias
from .._torch.modules import buffer_slots, children_of, parameters_of, type_name, unwrap
from .._torch.tensors import PLAIN_TENSORS, bytes_of, local_part
from .devices import Device
from .hidden_weights import hidden_weights, may_hide_weights


@cache
def device_text(device: torch.device) -> str:
    """Returns a device's name, such as "cuda:0"."""
    return str(device)


@cache
def dtype_text(dtype: torch.dtype) -> str:
    """Returns a dtype's name, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))  # torch is retiring TorchScript.


class Inventory:
    """Lists a model's layers, parameters and buffers. It is made anew for each sample, as the model may change."""

    def __init__(self, model: nn.Module, ignore: Sequence[str | type]) -> None:
        self._globs = [pattern for pattern in ignore if isinstance(pattern, str)]
        self._types = tuple(pattern for pattern in ignore if isinstance(pattern, type))
        self.aliases: dict[str, Alias] = {}
        self.layer_of: dict[int, int] = {}  # By a module's id; ignored modules are absent.
        self.parameters: list[tuple[str, torch.Tensor, int]] = []
        self.buffers: list[tuple[torch.Tensor, int]] = []
        self.hidden: list[Parameter] = []
        self._rows: list[tuple[str, nn.Module, int]] = []
        self._seen_modules: dict[int, Alias] = {}
        self._seen_tensors: set[int] = set()
        self._visit(unwrap(model), "", -1, False, ())

    def _visit(self, module: nn.Module, name: str, parent: int, ignored: bool, path: tuple[int, ...]) -> None:
        if id(module) in path:
            return
        alias = self._seen_modules.get(id(module))
        if alias is None:
            ignored = ignored or (parent >= 0 and self._is_ignored(module, name))
            alias = Alias(parent if ignored else len(self._rows), type_name(type(module)), not ignored)
            self._seen_modules[id(module)] = alias
            if not ignored:
                self.layer_of[id(module)] = alias.layer
                self._rows.append((name, module, parent))
            self._add_tensors(module, name, alias.layer)
        self.aliases[name] = alias
        for key, child in children_of(module):
            self._visit(child, f"{name}.{key}" if name else key, alias.layer, not alias.has_row, (*path, id(module)))

    def _is_ignored(self, module: nn.Module, name: str) -> bool:
        for glob in self._globs:
            if any(label == glob or fnmatchcase(label, glob) for label in (name, type_name(type(module)))):
                return True
        return isinstance(module, self._types)

    def _add_tensors(self, module: nn.Module, name: str, layer: int) -> None:
        for key, parameter in parameters_of(module):
            if parameter is not None and id(parameter) not in self._seen_tensors:
                self._seen_tensors.add(id(parameter))
                self.parameters.append((f"{name}.{key}" if name else key, parameter, layer))
        self.buffers += [(buffer, layer) for _, buffer in buffer_slots(module).items() if buffer is not None]
        kind: type = type(module)
        if may_hide_weights(kind):
            self.hidden += hidden_weights(module, name, layer)

    def clear(self) -> None:
        """Drops the references to the model's modules and tensors."""
        for references in (self.parameters, self.buffers, self._rows):
            references.clear()

    @property
    def scripted(self) -> list[int]:
        """Returns the indices of the layers that are TorchScript modules or FX graphs."""
        rows = enumerate(self._rows)
        return [index for index, (_, module, _) in rows if _is_scripted(module) or isinstance(module, GraphModule)]

    @property
    def has_subclasses(self) -> bool:
        """Returns whether any parameter is a tensor subclass, such as a DTensor."""
        return any(type(tensor) not in PLAIN_TENSORS for _, tensor, _ in self.parameters)

    @property
    def packed(self) -> dict[int, Shapes]:
        """Returns the shapes of each layer's hidden weights, if they are known."""
        shapes: dict[int, Shapes] = {}
        for parameter in self.hidden:
            shapes[parameter.layer] = (*shapes.get(parameter.layer, ()), parameter.shape or ())
        return shapes

    def device(self, given: torch.device | None) -> Device:
        """Returns the device to measure: the first accelerator among `given` and the model's devices, or the CPU."""
        tensors = [tensor for _, tensor, _ in self.parameters] or [tensor for tensor, _ in self.buffers]
        devices = dict.fromkeys(tensor.device for tensor in tensors)
        # A model may have put itself on an accelerator that the loop knows nothing of.
        accelerators = (device for device in (given, *devices) if device is not None and device.type != "cpu")
        return Device(next(accelerators, torch.device("cpu")), devices)

    def describe(self, call_devices: Mapping[int, str], default_device: str) -> Model:
        """Returns the model as plain data. Call it after the step, when lazy modules have their types and shapes."""
        devices = dict(call_devices)
        devices.update((layer, device_text(tensor.device)) for _, tensor, layer in reversed(self.parameters))
        layers = []
        for index, (name, module, parent) in enumerate(self._rows):
            kind = getattr(module, "original_name", None) if _is_scripted(module) else None
            device = devices.setdefault(index, devices.get(parent, default_device))
            is_time_first = vars(module).get("batch_first") is False
            layers.append(Layer(name, str(kind or type_name(type(module))), parent, device, is_time_first))
        parameters = tuple(
            Parameter(
                name,
                layer,
                None if local_part(tensor) is None else tuple(tensor.shape),
                dtype_text(tensor.dtype),
                bytes_of(tensor),
                tensor.requires_grad,
            )
            for name, tensor, layer in self.parameters
        )
        return Model(tuple(layers), (*parameters, *self.hidden))
