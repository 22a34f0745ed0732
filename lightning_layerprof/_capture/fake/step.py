"""Turns the operators, layer calls and storages of a step on fake tensors into spans."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ... import _events as events
from ..._data.records import FORWARD, OPTIMIZER, Model, Shapes
from ..._events import (
    NODE,
    OP,
    OWN,
    PHASE,
    Allocation,
    AnySpan,
    BatchTensor,
    Made,
    Operation,
    PhaseRange,
    Recording,
    Span,
    TimeSource,
    View,
)
from ..._torch.guard import raise_error
from ..._torch.nested import shapes_of, tensors_in
from ..attachments import Attachments
from ..devices import Device
from ..inventory import Inventory
from ..layer_calls import LayerCalls
from ..marks import Marks
from ..model_state import ModelState
from ..probes import recomputation
from ..reading.flow import BY_SIZE, dims_of
from ..reading.operators import operands_of
from .scratch import kernel_of, scratch_sizes
from .tensors import FakeTensors, arguments_of, tensors_of

_THREAD = 1


class FakeStep:
    """Records one step. Its clock counts events, as nothing takes any time.

    Args:
        model: The model, with its fake tensors.
        optimizers: Its optimizers.
        tensors: Runs the operators.
        device: The name of the device that the estimate is for.
        ignore: The layers to fold into their parents.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        tensors: FakeTensors,
        device: str,
        ignore: Sequence[Any],
    ) -> None:
        self.operations: list[Operation] = []
        self.batch: Shapes = ()
        self.random_choices: set[int] = set()  # The layers that have read a random number.
        self.inventory = Inventory(model, ignore)
        self.state = ModelState(self.inventory, Device(tensors.device), optimizers, None, self._locate)
        self._optimizers, self._tensors, self._device = optimizers, tensors, device
        self._clock = count(1)
        self._spans: list[AnySpan] = []
        self._node: tuple[object, AnySpan | None] = None, None  # The backward node that is running, and its span.
        self._marks = Marks(lambda key: _Range(self, key))
        private = SimpleNamespace(**vars(tensors.private), profiler_enabled=lambda: True)
        self._calls = LayerCalls(self.inventory.layer_of, private, self._marks, None, lambda *_: None, self._addresses)

    @contextlib.contextmanager
    def recording(self, batch: object) -> Iterator[None]:
        """Records what the block does."""
        tensors, marks, attachments = self._tensors, self._marks, Attachments(raise_error)
        window = marks.open(PHASE, PhaseRange(FORWARD))
        marks.point(OWN, self.state.before())
        self._note_batch(tensors_in(batch))
        tensors.on_free = lambda address, nbytes: self._spans.append(self._allocation(address, -nbytes))
        tensors.on_random_choice = lambda: self.random_choices.update(
            each.layer for each in self._calls.running.calls[-1:]
        )
        try:
            self._calls.attach(attachments)
            recomputation.watch(attachments, self._calls, marks)
            for optimizer in self._optimizers:
                self._watch_updates(optimizer, attachments)
            with _mode_calling(self._run, tensors.private.TorchDispatchMode):
                yield
        finally:
            tensors.on_free = lambda *_: None
            self._calls.detach()
            attachments.detach(with_adopted=False)
        marks.point(OWN, self.state.after())
        marks.close(window)

    def events(self) -> Recording:
        """Returns what was recorded."""
        *spans, window = self._spans
        for span in spans:
            if span.kind == events.LAYER:
                span.detail.outer_ns = 0
        described = self.inventory.describe({}, self._device)
        model = Model(tuple(layer._replace(device=self._device) for layer in described.layers), described.parameters)
        live = events.LiveModel(
            self.inventory.aliases,
            state_owners=self.state.owners,
            gradient_owners=self.state.gradient_owners,
            optimized=self.state.optimized,
        )
        return Recording(model, window, spans, self._device, TimeSource.FAKE, live=live)

    def now(self) -> int:
        """Returns the next moment, after opening or closing the span of a backward node if another one is running."""
        node = self._tensors.private.current_autograd_node()
        # All nodes that accumulate gradients have one number.
        key = node and (node._sequence_nr(), id(getattr(node, "variable", None)))
        if key != self._node[0]:
            if (running := self._node[1]) is not None:
                running.end = next(self._clock)
            span = None
            if node is not None:
                sequence = key[0] if key[0] < events.NEVER else -1
                span = Span(NODE, events.NODE_PREFIX + node.name(), next(self._clock), 0, _THREAD, None, sequence)
                self._spans.append(span)
            self._node = key, span
        return next(self._clock)

    def add_range(self, key: str, start: int) -> None:
        """Takes in one of our ranges, which has just ended."""
        meaning = self._marks.meanings[key]
        span = Span(meaning.kind, meaning.name, start, self.now(), _THREAD, meaning.detail)
        self._spans.append(span)

    def _locate(self, tensor: torch.Tensor) -> tuple[int, int, str]:
        is_there = tensor.device == self._tensors.device
        return self._tensors.address_of(tensor) * is_there, tensor.untyped_storage().nbytes(), self._device

    def _addresses(self, tensors: list[torch.Tensor]) -> list[int]:
        return [self._tensors.address_of(tensor) for tensor in tensors]

    def _view(self, tensor: torch.Tensor) -> View:
        return View(self._tensors.address_of(tensor), tuple(tensor.shape), tensor.stride(), tensor.element_size())

    def _allocation(self, address: int, nbytes: int) -> Allocation:
        return Allocation(self.now(), _THREAD, address, nbytes, self._device, -1)

    def _note_batch(self, tensors: list[torch.Tensor]) -> None:
        self.batch = shapes_of(tensors)
        described = [
            BatchTensor(self._view(each), int(each.storage_offset()), *self._locate(each)[1:]) for each in tensors
        ]
        self._marks.point(OWN, events.Batch(described, True))

    def _watch_updates(self, optimizer: Optimizer, attachments: Attachments) -> None:
        keys: list[str] = []

        def begins(*_: object) -> None:
            keys.append(self._marks.open(PHASE, PhaseRange(OPTIMIZER)))

        def ends(*_: object) -> None:
            self._marks.point(OWN, self.state.after_update(optimizer))
            self._marks.close(keys.pop())

        attachments.plain.add(lambda: optimizer.register_step_pre_hook(begins).remove)
        attachments.plain.add(lambda: optimizer.register_step_post_hook(ends).remove)

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        tensors, name = self._tensors, operator._schema.name
        arguments = arguments_of(operator, args, kwargs)
        operands = list(tensors_of(arguments))
        is_constant = name == "aten::lift_fresh"  # `torch.tensor` has made it where no mode sees.
        views = [] if is_constant else [self._view(each) for each in operands]
        start = self.now()
        known = tensors.new_address()  # Any higher one is of a storage that this operator has made.
        with _without_frees(tensors) as freed:
            result = tensors.run(operator, args, kwargs, operands)
        results = list(tensors_of(result))
        new = {tensors.address_of(each): each for each in results if tensors.address_of(each) > known}
        tensors.note_results(list(new.values()))
        sizes = {
            address: each.untyped_storage().nbytes() for address, each in new.items() if each.device == tensors.device
        }
        made = [self._allocation(address, nbytes) for address, nbytes in sizes.items() if nbytes]
        kernel = kernel_of(name, arguments) if self._device == "cpu" else name
        sizes_of_scratch = scratch_sizes(kernel, arguments, results) if self._device == "cpu" else []
        scratch = [self._allocation(tensors.new_address(), nbytes) for nbytes in sizes_of_scratch if nbytes]
        inside = [*made, *scratch, *(self._allocation(each.address, -each.nbytes) for each in scratch)]
        span = Span(OP, name, start, self.now(), _THREAD, operands_of(name, *map(_key_of, arguments)))
        span.children = inside
        span.target = (0, views[0].address) if views else None
        self._spans += [span, *(self._allocation(address, -nbytes) for address, nbytes in freed)]
        blocks = [
            Made(each.address, each.start, tuple(new[each.address].shape) if each.address in new else None)
            for each in (*made, *scratch)
        ]
        dims = dims_of(name, lambda: arguments) if made else []
        in_backward = self._node[1] is not None
        self.operations.append(
            Operation(kernel, start, span.end, [] if name.startswith(BY_SIZE) else views, blocks, in_backward, dims)
        )
        return result


class _Range:
    """Stands in for a range of torch's profiler."""

    def __init__(self, step: FakeStep, key: str) -> None:
        self._step, self._key, self._start = step, key, 0

    def __enter__(self) -> None:
        self._start = self._step.now()

    def __exit__(self, *_: object) -> None:
        self._step.add_range(self._key, self._start)


@contextlib.contextmanager
def _without_frees(tensors: FakeTensors) -> Iterator[list[tuple[int, int]]]:
    """Collects what the garbage collector frees during an operator, as no other span may begin inside its own."""
    freed: list[tuple[int, int]] = []
    on_free, tensors.on_free = tensors.on_free, lambda *block: freed.append(block)
    try:
        yield freed
    finally:
        tensors.on_free = on_free


def _mode_calling(run: Any, base: Any) -> Any:
    class Mode(base):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(operator, args, kwargs or {})

    return Mode()


def _key_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.layout, *value.shape
    if isinstance(value, list | tuple):
        return tuple(map(_key_of, value))
    return value if isinstance(value, int | float | str) else None
