"""Walks from the model and the program's variables to every tensor, and counts each for the first way to it."""

from __future__ import annotations

import gc
import os
import sys
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..._data import records
from ..._data.records import MEMORY_KINDS, MOST_GRAPH_NODES, UNKNOWN_HOLDER, VARIABLE, Holder
from ..._torch.modules import parameters_of, unwrap
from ..._torch.names import look_up
from ..heap import without_garbage_collection
from ..inventory import Inventory
from ..lines import is_ours, is_users
from ..machine import room_bytes
from .frames import variables_of
from .graphs import StepGraph, saved_by
from .objects import Objects, Path, may_hold_tensors

FEATURE = "census"
_TIME_LIMIT_S = 1.2  # For finding names. What has none by then is still counted.
_BYTES_PER_OBJECT = 400  # Of the memory that is left. The census must not run out of it.
_NEGLIGIBLE_BYTES = 2**16
_MANY_ITEMS = 1000  # A longer list waits for the others, as it is most likely a dataset.
_MOST_HOLDERS = 48
_ACTIVATIONS = MEMORY_KINDS[records.ACTIVATIONS]
_UNNAMED = Path("(other tensors)", is_final=True)
_module_dict = vars(ModuleType)["__dict__"].__get__
_Roots = Iterable[tuple[object, Path]]


class FailedStep(NamedTuple):
    """A step that an error has ended, and whose tensors the error's frames still hold."""

    error: BaseException
    first_node: int | None  # Autograd's counter as it began. None if the error came between steps.
    layer: int  # The one that was running, or else the root.


@dataclass(slots=True)
class _Tally:
    kind: str
    nbytes: int = 0
    tensors: int = 0
    graph_bytes: int = 0
    graph_nodes: int = 0


def take_census(
    model: nn.Module,
    inventory: Inventory,
    optimizers: Sequence[Optimizer],
    device: torch.device,
    total_bytes: int,
    layers: Sequence[tuple[str, int]],
    failed: FailedStep | None = None,
) -> tuple[Holder, ...]:
    """Returns the holders of a device's memory, largest first.

    Args:
        model: The model.
        inventory: Its layers and tensors.
        optimizers: Those that are known.
        device: The device whose tensors are counted.
        total_bytes: The memory in use there. What no tensor accounts for gets a row of its own.
        layers: For each layer, the name under which its activations are counted, and its parent.
        failed: The step that has just failed, if any.
    """
    with without_garbage_collection(), look_up(FEATURE).DisableTorchFunction():
        count = _Count(device, failed, StepGraph(_layers_of_parameters(model, inventory), [it for _, it in layers]))
        count.model_state(inventory, optimizers)
        frames = _frames(failed)
        root = unwrap(model)
        count.walk([(root, Path(type(root).__name__)), *_variables(frames.users), *count.globals(users=True)])
        # The outermost first, as its name for a thing says more than that of a helper's argument.
        for frame in frames.libraries if count.is_anything_left() else ():
            count.walk(_variables([frame]))
        count.walk((value, count.path_of_step()) for value, _ in _variables(frames.in_step))
        count.walk(count.globals(users=False) if count.is_anything_left() else ())
        count.finish([name for name, _ in layers])
    return _holders(count.tallies, total_bytes)


@dataclass
class _Frames:
    users: list[FrameType] = field(default_factory=list)
    libraries: list[FrameType] = field(default_factory=list)
    in_step: list[FrameType] = field(default_factory=list)  # From the outermost call of a layer inward.


def _frames(failed: FailedStep | None) -> _Frames:
    # Our own frames are left out, as one that held itself would keep all of the census alive.
    running = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if not is_ours(frame.f_code.co_filename)][
        ::-1
    ]
    left = [frame for frame, _ in traceback.walk_tb(failed.error.__traceback__)] if failed else []
    found = _Frames()
    for frame in dict.fromkeys((*running, *left)):
        file = frame.f_code.co_filename
        if frame in left and (found.in_step or frame.f_code.co_name == "_call_impl"):
            found.in_step.append(frame)
        elif not is_ours(file):
            (found.users if is_users(file) else found.libraries).append(frame)
    return found


def _variables(frames: Iterable[FrameType]) -> Iterator[tuple[object, Path]]:
    for frame in frames:
        code = frame.f_code
        place = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}" if code.co_name != "<module>" else ""
        for name, value in variables_of(frame).items():
            if not name.startswith("__"):
                yield value, Path(type(value).__name__) if name == "self" else Path(name, place)


def _layers_of_parameters(model: nn.Module, inventory: Inventory) -> dict[int, int]:
    uses = Counter(id(parameter) for module in model.modules() for _, parameter in parameters_of(module))
    return {id(parameter): layer for _, parameter, layer in inventory.parameters if uses[id(parameter)] == 1}


class _Count:
    """The state of one census."""

    def __init__(self, device: torch.device, failed: FailedStep | None, step_graph: StepGraph) -> None:
        self.tallies: dict[tuple[str, str], _Tally] = {}  # By name and place.
        self._device, self._failed, self._step_graph = device, failed, step_graph
        self._first_node = failed.first_node if failed and failed.first_node is not None else sys.maxsize
        self._most_objects = room_bytes() // _BYTES_PER_OBJECT
        self._modules = {
            name: _module_dict(module)
            for name, module in list(sys.modules.items())
            if issubclass(type(module), ModuleType)
        }
        self._files = {name: file for name, its in self._modules.items() if type(file := its.get("__file__")) is str}
        self._files.setdefault("__main__", "<notebook>")
        self._objects = Objects(self._files)
        self._addresses: set[int] = set()
        self._seen: dict[int, object] = {}  # By id. It holds them, so that no id is used twice.
        self._queue: deque[tuple[object, Path]] = deque()
        self._of_step: list[torch.Tensor] = []
        everything = gc.get_objects()
        kinds = {id(kind): kind for kind in map(type, everything)}
        wanted = {key for key, kind in kinds.items() if issubclass(kind, torch.Tensor | Optimizer)}
        found = [each for each in everything if id(type(each)) in wanted]
        self._tensors: list[torch.Tensor] = [each for each in found if issubclass(type(each), torch.Tensor)]
        self._optimizers = [each for each in found if issubclass(type(each), Optimizer)]
        # From here on, as in a process with very many objects the scan above would leave no time for any name.
        self._deadline = time.monotonic() + _TIME_LIMIT_S

    def model_state(self, inventory: Inventory, optimizers: Sequence[Optimizer]) -> None:
        """Counts the parameters, buffers, gradients and optimizer state, so that no variable is blamed for them."""
        parameters = [parameter for _, parameter, _ in inventory.parameters]
        # Before the first sample, a loop may not have shown its optimizer.
        states = [self._objects.attribute(each, "state") for each in (*optimizers, *self._optimizers)]
        own = {id(parameter) for parameter in parameters}
        states = [it for it in states if issubclass(type(it), dict) and not own.isdisjoint(map(id, dict.keys(it)))]
        state: dict[int, Sequence[object]] = {
            records.PARAMETERS: parameters,
            records.BUFFERS: [buffer for buffer, _ in inventory.buffers],
            records.GRADIENTS: [parameter.grad for parameter in parameters if parameter.is_leaf],
            records.OPTIMIZER_STATE: states,
        }
        for kind, values in state.items():
            self._tally(path := Path(MEMORY_KINDS[kind], is_final=True), MEMORY_KINDS[kind])
            if kind == records.PARAMETERS:  # Their own attributes, such as their gradients, come later.
                for parameter in parameters:
                    self._count(getattr(parameter, "_local_tensor", parameter), self._tally(path))
                    self._seen[id(parameter)] = parameter
            else:
                self.walk((value, path) for value in values)

    def globals(self, users: bool) -> Iterator[tuple[object, Path]]:
        """Yields the global variables of the user's modules, or of the libraries."""
        for module, file in self._files.items():
            if is_users(file) == users and not is_ours(file):
                prefix = "" if module == "__main__" else f"{module}."
                for name, value in list(self._modules.get(module, {}).items()):
                    if gc.is_tracked(value) and type(name) is str and not name.startswith("__"):
                        yield value, Path(prefix + name)

    def walk(self, roots: _Roots) -> None:
        """Counts all that the roots lead to, the nearest first."""
        queue, seen, objects = self._queue, self._seen, self._objects
        later: deque[tuple[list[object], Path]] = deque()
        queue.extend(roots)
        while (queue or later) and time.monotonic() < self._deadline and len(seen) < self._most_objects:
            if not queue:
                items, path = later.popleft()
                queue.extend([(item, path) for item in items] if self.is_anything_left() else ())
                continue
            value, path = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            layout = objects.layout(type(value))
            if layout.is_tensor:
                self._tensor(value, path)  # type: ignore[arg-type]
            if layout.is_opaque or type(value) is torch.Tensor:
                continue
            for found, its_path in objects.referents(value, layout, path):
                items = list(filter(may_hold_tensors if path.is_in_graph else gc.is_tracked, found))
                if len(items) > _MANY_ITEMS and type(items[0]) is not torch.Tensor:
                    later.append((items, its_path))
                else:
                    queue.extend([(item, its_path) for item in items])
        queue.clear()

    def finish(self, layer_names: Sequence[str]) -> None:
        """Counts the tensors that no walk has reached, and the activations of the failed step."""
        self._tally(_UNNAMED, UNKNOWN_HOLDER)
        unnamed = [tensor for tensor in self._tensors if id(tensor) not in self._seen]
        made_here = [tensor for tensor in unnamed if self._is_of_step(_node_of(tensor))]
        for tensor in made_here:
            self._tensor(tensor, _UNNAMED)

        def count_for(tensor: torch.Tensor, layer: int) -> None:
            name = f"{_ACTIVATIONS} of {layer_names[layer]}" if layer else _ACTIVATIONS
            self._count(tensor, self._tally(Path(name), _ACTIVATIONS))

        self._step_graph.hand_out(self._failed.layer if self._failed else 0, count_for)
        for tensor in self._of_step:
            count_for(tensor, 0)
        for tensor in unnamed:
            self._tensor(tensor, _UNNAMED)
        self._queue.clear()

    def is_anything_left(self) -> bool:
        """Returns whether the tensors that have no name yet are worth looking further."""
        self._tensors = [tensor for tensor in self._tensors if id(tensor) not in self._seen]
        nbytes = 0
        for tensor in self._tensors:
            address, size = self._storage_of(tensor)
            nbytes += size * (address not in self._addresses)
            if nbytes > _NEGLIGIBLE_BYTES or _node_of(tensor) is not None:
                return True
        return False

    def _tally(self, path: Path, kind: str = VARIABLE) -> _Tally:
        tally = self.tallies.get(key := path[:2])
        if tally is None:
            tally = self.tallies[key] = _Tally(kind)
        return tally

    def _tensor(self, tensor: torch.Tensor, path: Path) -> None:
        node, tally = _node_of(tensor), self._tally(path)
        if self._is_of_step(node):
            self._of_step.append(tensor)
        else:
            tally.graph_bytes += self._count(tensor, tally) * path.is_in_graph
        if node is not None:
            self._graph(node, tally, path)
        elif tensor.requires_grad and tensor.is_leaf and tensor.grad is not None:
            self._count(tensor.grad, tally)

    def _is_of_step(self, node: Any) -> bool:
        return node is not None and self._first_node <= node._sequence_nr() < sys.maxsize

    def _graph(self, last: Any, tally: _Tally, path: Path) -> None:
        pending, seen = [last], self._seen
        while pending and tally.graph_nodes < MOST_GRAPH_NODES:
            node = pending.pop()
            if node is None or id(node) in seen:
                continue
            seen[id(node)] = node
            pending += [source for source, _ in node.next_functions]
            tensors: list[Any] = []
            for saved in saved_by(node):
                if issubclass(type(saved), torch.Tensor):
                    tensors.append(saved)
                else:
                    holder = self.path_of_step() if self._is_of_step(node) else path
                    self._queue.append((saved, holder._replace(is_final=True, is_in_graph=True)))
            if self._is_of_step(node):
                self._step_graph.add(node, node._sequence_nr(), tensors)
            else:
                tally.graph_nodes += 1
                tally.graph_bytes += sum([self._count(tensor, tally) for tensor in tensors])

    def path_of_step(self) -> Path:
        """Returns the path for what belongs to the failed step, but to no layer that is known."""
        self._tally(path := Path(_ACTIVATIONS, is_final=True), _ACTIVATIONS)
        return path

    def _count(self, tensor: torch.Tensor, tally: _Tally) -> int:
        """Adds a tensor's storage to the tally, unless it is counted already. Returns the bytes that were added."""
        address, nbytes = self._storage_of(tensor)
        if not address or address in self._addresses:
            return 0
        self._addresses.add(address)
        tally.nbytes += nbytes
        tally.tensors += 1
        return nbytes

    def _storage_of(self, tensor: torch.Tensor) -> tuple[int, int]:
        try:
            storage = torch.Tensor.untyped_storage(tensor)
            return (storage.data_ptr(), storage.nbytes()) if storage.device == self._device else (0, 0)
        except RuntimeError:  # Sparse tensors and wrapper subclasses have no storage of their own.
            return 0, 0


def _node_of(tensor: torch.Tensor) -> Any:
    try:
        return torch.Tensor.grad_fn.__get__(tensor)  # type: ignore[union-attr]
    except RuntimeError:  # A view whose base has been changed in a way that autograd forbids.
        return None


def _holders(tallies: Mapping[tuple[str, str], _Tally], total_bytes: int) -> tuple[Holder, ...]:
    found = [
        Holder(name, its.kind, its.nbytes, its.tensors, place, its.graph_bytes, its.graph_nodes)
        for (name, place), its in tallies.items()
        if its.nbytes or its.graph_nodes
    ]
    found.sort(key=lambda holder: -holder.nbytes - 512 * holder.graph_nodes)
    kept, rest = found[:_MOST_HOLDERS], found[_MOST_HOLDERS:]
    if rest:
        sums = (sum(getattr(holder, measure) for holder in rest) for measure in ("nbytes", "tensors"))
        kept.append(Holder("(smaller holders)", UNKNOWN_HOLDER, *sums))  # type: ignore[arg-type]
    # A tensor may be larger than what the process has of it, if it is a mapped file or has not been written to.
    kept.append(Holder("(unknown)", UNKNOWN_HOLDER, max(0, total_bytes - sum(holder.nbytes for holder in kept))))
    return tuple(sorted(kept, key=lambda holder: -holder.nbytes))
