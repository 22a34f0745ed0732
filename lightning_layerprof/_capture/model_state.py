"""Where a model's parameters, gradients, buffers and optimizer state lie in memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

import torch
from torch.optim import Optimizer

from .._data.records import BUFFERS, GRADIENTS, OPTIMIZER_STATE, OUTSIDE, PARAMETERS, Columns, integers
from .._events import Held
from .._torch.tensors import bytes_of, identity_of, local_part
from .devices import Device
from .inventory import Inventory, device_text

Locate = Callable[[torch.Tensor], tuple[int, int, str]]
"""Returns the address of a tensor's storage, its size and its device. The address is 0 if it is not followed."""


def _locate(devices: Collection[torch.device], tensor: torch.Tensor) -> tuple[int, int, str]:
    if tensor.device not in devices:
        return 0, 0, ""
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes(), device_text(storage.device)
    except RuntimeError:  # Sparse tensors and wrapper subclasses have no storage of their own.
        return 0, 0, ""


def _tensors_in(value: object) -> list[torch.Tensor]:
    if not isinstance(value, dict | list | tuple):
        return [value] if isinstance(value, torch.Tensor) else []
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        found += [item] if type(item) is torch.Tensor else _tensors_in(item)
    return found


class ModelState:
    """Keeps addresses and sizes, never the gradients or the optimizer's tensors themselves.

    Args:
        inventory: The model's tensors.
        device: The devices whose memory is followed.
        optimizers: Those that are known so far.
        on_release: Gets the address of a watched storage as that is freed. None if frees are seen anyway.
        locate: Finds a tensor's storage, if it is no real one.
    """

    def __init__(
        self,
        inventory: Inventory,
        device: Device,
        optimizers: Iterable[Optimizer],
        on_release: Callable[..., None] | None,
        locate: Locate | None = None,
    ) -> None:
        # By id. A script may drop its optimizer while a step is being recorded.
        self.optimizers = weakref.WeakValueDictionary({id(optimizer): optimizer for optimizer in optimizers})
        self.has_updated = False
        self._inventory = inventory
        self._locate = locate or partial(_locate, device.all)
        self._on_cpu = device.main.type == "cpu"
        self._gradients_given: set[int] = set()
        self._on_release = on_release
        self._position = {id(tensor): index for index, (_, tensor, _) in enumerate(inventory.parameters)}
        self._grad_bytes = [0] * (len(self._position) + len(inventory.hidden))
        self._optimizer_bytes: dict[int, dict[int, int]] = {}  # By the optimizer's id, then the parameter's position.
        self._watched: list[weakref.ref[torch.UntypedStorage]] = []
        self._was_lazy = False
        self.owners: dict[int, int] = {}
        self.gradient_owners: dict[tuple[tuple[int, ...], int | None], int] = {}
        self.optimized: dict[int, int] = {}

    def before(self) -> list[Held]:
        """Returns all of the state, as a recording starts."""
        held = self._model_state()
        for _, parameter, layer in self._inventory.parameters:
            if parameter.is_leaf and parameter.grad is not None:
                self._hold(parameter.grad, GRADIENTS, layer, held, watch=True)
        for optimizer in self.optimizers.values():
            self._optimizer_state(optimizer, held, watch=True)
        return held

    def after_update(self, optimizer: Optimizer) -> list[Held]:
        """Returns an optimizer's gradients and state. A loop may clear the gradients right after the update."""
        self.has_updated = True
        self.optimizers[id(optimizer)] = optimizer
        held: list[Held] = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                position = self._position.get(id(parameter))
                if position is not None and self._gradient(position, held):
                    layer = self._inventory.parameters[position][2]
                    self.optimized[layer] = self.optimized.get(layer, 0) + parameter.numel()
        self._optimizer_state(optimizer, held)
        return held

    def gradients(self) -> list[Held]:
        """Returns the gradients, at a cut after a backward pass."""
        held: list[Held] = []
        for position in range(len(self._position)):
            self._gradient(position, held)
        return held

    def new_gradients(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields the layer and the gradient of each parameter, once in a step."""
        for position, (_, parameter, layer) in enumerate(self._inventory.parameters):
            if position not in self._gradients_given and parameter.is_leaf and parameter.grad is not None:
                self._gradients_given.add(position)
                yield layer, parameter.grad

    def after(self) -> list[Held]:
        """Returns what no optimizer's update has shown, as a recording stops."""
        held = self._model_state() if self._was_lazy else []
        for position, nbytes in enumerate(self._grad_bytes[: len(self._position)]):
            if not nbytes:
                self._gradient(position, held)
        self.stop_watching()
        return held

    def watch(self, storage: torch.UntypedStorage) -> None:
        """Has a storage's release reported. The CPU allocator does not do that for one older than the recording."""
        if self._on_cpu and self._on_release is not None:
            self._watched.append(weakref.ref(storage, partial(self._on_release, storage.data_ptr())))

    def stop_watching(self) -> None:
        """Forgets the watched storages."""
        self._watched.clear()

    def by_parameter(self, backward_ran: bool) -> Columns:
        """Returns the bytes of each parameter's gradient and optimizer state, as far as they are known."""
        # A loop can clear its gradients before we get to see any.
        seen = any(self._grad_bytes) or not backward_ran
        columns = {"grad_bytes": integers(self._grad_bytes)} if seen else {}
        if self._optimizer_bytes:
            totals = [0] * len(self._grad_bytes)
            for sizes in self._optimizer_bytes.values():
                for position, nbytes in sizes.items():
                    totals[position] += nbytes
            columns["optimizer_bytes"] = integers(totals)
        return columns

    def _model_state(self) -> list[Held]:
        held: list[Held] = []
        self._was_lazy = any(local_part(tensor) is None for _, tensor, _ in self._inventory.parameters)
        for _, parameter, layer in self._inventory.parameters:
            self._hold(parameter, PARAMETERS, layer, held)
        for buffer, layer in self._inventory.buffers:
            self._hold(buffer, BUFFERS, layer, held)
        return held

    def _gradient(self, position: int, held: list[Held]) -> bool:
        _, parameter, layer = self._inventory.parameters[position]
        gradient = parameter.grad if parameter.is_leaf else None
        if gradient is None:
            return False
        self._grad_bytes[position] = bytes_of(gradient)
        self.gradient_owners[tuple(gradient.shape), self._hold(gradient, GRADIENTS, layer, held)] = layer
        return True

    def _optimizer_state(self, optimizer: Optimizer, held: list[Held], watch: bool = False) -> None:
        sizes = self._optimizer_bytes[id(optimizer)] = {}
        for parameter, state in optimizer.state.items():
            position = self._position.get(id(parameter))
            layer = OUTSIDE if position is None else self._inventory.parameters[position][2]
            nbytes = 0
            for tensor in _tensors_in(state):
                nbytes += bytes_of(tensor)
                self._hold(tensor, OPTIMIZER_STATE, layer, held, watch)
            if position is not None:
                sizes[position] = nbytes

    def _hold(self, tensor: torch.Tensor, kind: int, layer: int, held: list[Held], watch: bool = False) -> int | None:
        # The last step's gradients are about to be freed, and then anything may get their addresses.
        owners = {} if kind == GRADIENTS and watch else self.owners
        owners[identity_of(tensor)] = layer
        local = local_part(tensor)
        address, nbytes, device = (0, 0, "") if local is None else self._locate(local)
        if local is None or not address:
            return None
        owners[address] = layer
        held.append(Held(address, nbytes, kind, layer, device))
        if watch:
            self.watch(local.untyped_storage())
        return address
