"""Opens a range around each call of a layer.

This wraps `Module.__call__` and registers no hook. Nothing is stored on a module, so a copy made meanwhile is clean;
fast paths that look for hooks stay on; a layer's own hooks count as its work; and Ctrl-C closes the range too.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from time import perf_counter_ns
from typing import Any

import torch
from torch import nn

from .._data.records import OUTPUT
from .._events import LAYER, OWN, Call
from .._torch import dynamo
from .._torch.guard import CallbackGuard
from .._torch.modules import without_compile_wrapper
from .._torch.nested import shapes_of, tensors_in
from .._torch.tensors import PLAIN_TENSORS
from .attachments import Attachments
from .inventory import device_text
from .marks import Marks, Meaning
from .tensor_stats import TensorStats


def _addresses(tensors: list[torch.Tensor]) -> list[int]:
    """Returns the addresses of their storages, where they have any."""
    try:
        return [t.data_ptr() - int(t.storage_offset()) * t.element_size() for t in tensors if type(t) is torch.Tensor]
    except RuntimeError:
        return []


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []


class LayerCalls:
    """Wraps `Module.__call__` for one capture.

    Args:
        layer_of: Each layer's index, by the id of its module.
        private: torch's private names for recording.
        marks: Opens the ranges.
        stats: Gets each layer's outputs, if they are wanted.
        before_call: Gets the module, its index and its input tensors. It may cut or abandon the recording.
        addresses: Returns the addresses of some tensors' storages.
    """

    def __init__(
        self,
        layer_of: Mapping[int, int],
        private: Any,
        marks: Marks,
        stats: TensorStats | None,
        before_call: Callable[[nn.Module, int, list[torch.Tensor]], None],
        addresses: Callable[[list[torch.Tensor]], list[int]] = _addresses,
    ) -> None:
        self._addresses = addresses
        self._layer_of = layer_of
        self._private = private
        self._marks = marks
        self._stats = stats
        self._before_call = before_call
        self.running = _Stack()
        self.attached = self.saw_subclass = self.saw_data_parallel = False
        self.devices: dict[int, str] = {}
        self.on_other_threads: set[int] = set()

    def attach(self, attachments: Attachments) -> None:
        """Puts the wrapper on. It comes off with the attachments."""
        wrapper = self.wrapped(nn.Module.__call__, attachments.guard)
        attachments.hidden_from_dynamo.replace(nn.Module, "__call__", wrapper)

    def wrapped(self, original: Callable[..., Any], guard: CallbackGuard) -> Callable[..., Any]:
        """Returns the wrapper around `original`, which takes a module and its arguments."""
        enter, leave, is_compiling = guard(self._enter), guard(self._leave), torch.compiler.is_dynamo_compiling

        # A model that is compiled during the step holds on to this function.
        @dynamo.never_compiled
        def call_layer(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(module, *args, **kwargs)
            arrived = perf_counter_ns()
            opened = enter(module, args, kwargs)
            if opened is None:
                return original(module, *args, **kwargs)
            call, key = opened
            began = perf_counter_ns()
            try:
                output = original(module, *args, **kwargs)
            except BaseException:
                leave(key, None)
                raise
            ended = perf_counter_ns()
            leave(key, output)
            call.inner_ns += ended - began
            call.outer_ns = perf_counter_ns() - arrived
            return output

        self.attached = True
        return call_layer

    def detach(self) -> None:
        """Lets every call pass, as someone may have kept the wrapper."""
        self.attached = False

    def continued(self, still_open: dict[str, Meaning]) -> dict[str, Meaning]:
        """Gives each running call a new record when the recording restarts, and returns the ranges to open again."""
        sequence = self._private.get_sequence_nr()
        new = {id(call): Call(call.layer, (sequence, sequence)) for call in self.running.calls}
        self.running.calls[:] = new.values()
        return {key: its._replace(detail=new.get(id(its.detail), its.detail)) for key, its in still_open.items()}

    def unseen_calls(self) -> tuple[Call, ...]:
        """Returns the layers that are running now, but were called from compiled code, where we see no call."""
        calls = []
        for frame_locals in dynamo.module_calls_on_stack(stop_at="call_layer"):
            layer = self._layer_of.get(id(frame_locals["self"]))
            if layer is not None:
                # Kept with the frame, so that each graph of one call finds the same record.
                calls.append(frame_locals.setdefault("_layerprof_call", Call(layer)))
        return tuple(calls)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, str] | None:
        layer = self._layer_of.get(id(module))
        if layer is None:
            self.saw_data_parallel |= isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
            layer = self._layer_of.get(id(without_compile_wrapper(module)))
        if layer is None or not self.attached or self._is_no_call(module, layer):
            return None
        if not self._private.profiler_enabled():
            self.on_other_threads.add(layer)
            return None
        inputs = tensors_in(kwargs, tensors_in(args)) if kwargs else tensors_in(args)
        self._before_call(module, layer, inputs)
        if not self.attached:
            return None
        first = self._private.get_sequence_nr()
        call = Call(layer, (first, first), shapes_of(inputs))
        if inputs:
            call.input_addresses = self._addresses(inputs)
            self.saw_subclass |= type(inputs[0]) not in PLAIN_TENSORS
            self.devices[layer] = device_text(inputs[0].device)
        self.running.calls.append(call)
        return call, self._marks.open(LAYER, call)

    def _is_no_call(self, module: nn.Module, layer: int) -> bool:
        # To run `training_step` inside DDP, Lightning calls the module with a stand-in for `forward`.
        redirected = layer == 0 and getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"
        return redirected or bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]

    def _leave(self, key: str, output: object) -> None:
        call = self.running.calls.pop()
        call.sequences = call.sequences and (call.sequences[0], self._private.get_sequence_nr())
        outputs = tensors_in(output)
        if self._stats is not None and self.attached and self._private.current_graph_task_id() == -1:
            own, began = self._marks.open(OWN), perf_counter_ns()
            self._stats.add(call.layer, OUTPUT, [tensor for tensor in outputs if not tensor.is_nested])
            call.inner_ns = perf_counter_ns() - began  # The OWN range takes it out, so it is not overhead too.
            self._marks.close(own)
        self._marks.close(key)
        call.outputs = shapes_of(outputs)
