"""Reads the live profiler's results directly, which costs a small part of what `prof.events()` does."""

from __future__ import annotations

from functools import cache, cached_property
from operator import attrgetter
from typing import Any

import torch

from .._attribution import events
from .._attribution.compiled import extend_marks
from .._attribution.events import ALLOCATION, FUSED, NODE, OP, RANGE, Allocation, Clock, Kernel, Span, classify
from .._attribution.operators import computes_out_of_sight
from .._costs import Arguments, Role, Tensor, rule_for
from .inventory import device_text, dtype_text
from .marks import Meaning
from .torch_private import KINETO_EVENT, DeviceType, TensorMetadata

_MEMORY = "[memory]"


class TooManyEventsError(Exception):
    pass


@cache
def _element(dtype: torch.dtype) -> tuple[str, int]:
    return dtype_text(dtype), dtype.itemsize


def _tensor(metadata: Any) -> Tensor:
    tensor = Tensor(metadata.sizes)
    tensor.dtype, tensor.itemsize = _element(metadata.dtype)
    if metadata.layout is not torch.strided:
        raise ValueError("the work on a sparse tensor depends on its values")
    return tensor


class KinetoResults:
    """One window's events. Spans refer to it for their arguments, so it lives until attribution is over."""

    def __init__(self, results: Any, meanings: dict[str, Meaning], clock: Clock, max_events: int) -> None:
        self._results = results
        self._meanings = meanings
        self._clock = clock
        self._only_cpu = clock is Clock.HOST and not torch.cuda.is_initialized()
        self._has_runtime_events = clock is Clock.KERNELS
        self._saw_fused = False
        self.room = max_events
        self.transfers: list[events.Interval] = []
        self.allocating_devices = {"cpu"}
        self.kernels: list[Kernel] = []
        self.outermost: list[Span] = []

    def read(self) -> None:
        for event in self._results.experimental_event_tree():
            self._read(event, event.start_tid, self.outermost, RANGE)
        if self._clock is Clock.KERNELS:
            self.kernels = [
                Kernel(event.name(), event.start_ns(), event.start_ns() + event.duration_ns(), event.correlation_id())
                for event in self._flat
                if event.device_type() != DeviceType.CPU and _is_device_work(event)
            ]
        elif self._clock is Clock.EVENTS:
            for span in self.outermost:
                self._time_with_events(span)

    def _read(self, event: Any, thread: int, siblings: list[Span], parent_kind: int) -> None:
        self.room -= 1
        name = event.name
        if name == _MEMORY:
            siblings.append(self._allocation(event))
            return
        if self._has_runtime_events and event.tag == KINETO_EVENT:
            self._read_runtime(event, name, siblings)
            for child in event.children:
                self._read(child, thread, siblings, parent_kind)
            return
        start, end = event.start_time_ns, event.end_time_ns
        meaning = self._meanings.get(name)
        if meaning is not None:
            span = Span(meaning.kind, meaning.name, start, end, thread, meaning.detail)
            self._saw_fused |= meaning.kind == FUSED
        else:
            kind, detail = classify(name)
            if kind == events.TRANSFER:
                self.transfers.append((start, end))
                kind = RANGE
            span = Span(kind, name, start, end, thread, detail)
            if kind != events.PHASE:
                self._read_operator(event, span, parent_kind)
        siblings.append(span)
        room = self.room
        if span.kind == OP and rule_for(name).is_leaf:
            self._read_instants(event, span.children)
        else:
            for child in event.children:
                self._read(child, span.thread, span.children, span.kind)
            if self._has_runtime_events:
                span.children.sort(key=attrgetter("start"))  # torch lists launches first.
            if self._saw_fused and span.kind != OP and any(child.kind == FUSED for child in span.children):
                extend_marks(span)
        span.inner_events = room - self.room
        if self.room < 0:
            raise TooManyEventsError

    def _read_operator(self, event: Any, span: Span, parent_kind: int) -> None:
        if span.kind == NODE:
            # The tree puts the backward thread's nodes under the thread that waits for them.
            thread, span.thread = span.thread, event.start_tid
            if span.thread != thread or not self._only_cpu:
                recorded = self._operators.get(event.correlation_id)
                span.detail = (recorded and recorded.fwd_thread_id()) or None
        else:
            span.detail = (self, event)
        if parent_kind != OP:
            span.sequence = getattr(event.extra_fields, "sequence_number", -1)
            if span.kind == RANGE and span.sequence >= 0 and parent_kind != NODE:
                span.kind = events.FUNCTION

    def _read_instants(self, event: Any, found: list[Span]) -> None:
        """Below an operator that is counted whole, only memory and launches matter."""
        for child in event.children:
            self.room -= 1
            name = child.name
            if name == _MEMORY:
                found.append(self._allocation(child))
            elif name in self._meanings:
                self._read(child, child.start_tid, found, OP)
            else:
                if self._has_runtime_events and child.tag == KINETO_EVENT:
                    self._read_runtime(child, name, found)
                self._read_instants(child, found)

    def _read_runtime(self, event: Any, name: str, siblings: list[Span]) -> None:
        if events.RUNTIME_CALL.match(name):
            siblings.append(Span(events.LAUNCH, name, event.start_time_ns, event.end_time_ns, 0, event.correlation_id))

    def _allocation(self, event: Any) -> Span:
        fields, time = event.extra_fields, event.start_time_ns
        if self._only_cpu:
            allocation = Allocation(fields.ptr, fields.alloc_size, "cpu", 0)
        else:
            allocation = Allocation(fields.ptr, fields.alloc_size, device_text(fields.device), fields.total_allocated)
            self.allocating_devices.add(allocation.device)
        return Span(ALLOCATION, _MEMORY, time, time, 0, allocation)

    def _time_with_events(self, span: Span) -> None:
        """Turns the time between each outermost operator's two CUDA events into a kernel with a launch."""
        is_custom_kernel = span.name.startswith("triton") if span.kind == RANGE else span.kind == events.FUNCTION
        if span.kind != OP and not (is_custom_kernel and computes_out_of_sight(span)):
            for child in span.children:
                self._time_with_events(child)
            return
        number = span.detail[1].correlation_id
        recorded = self._operators.get(number)
        elapsed = recorded.cuda_elapsed_us() if recorded and rule_for(span.name).role is not Role.VIEW else 0
        if elapsed > 0:
            start = max(span.start, self.kernels[-1].end if self.kernels else 0)
            self.kernels.append(Kernel(span.name, start, start + 1000 * elapsed, number))
            span.children.append(Span(events.LAUNCH, "cudaEventRecord", span.start, span.start, 0, number))

    @cached_property
    def _flat(self) -> list[Any]:
        return list(self._results.events())

    @cached_property
    def _operators(self) -> dict[int, Any]:
        """The flat form of the same events, which alone has lists of integers and a node's forward thread."""
        if not self._has_runtime_events:
            return {event.correlation_id(): event for event in self._flat}
        # The GPU's runtime numbers its own calls, and those numbers collide with torch's.
        on_host = (event for event in self._flat if event.device_type() == DeviceType.CPU)
        return {e.correlation_id(): e for e in on_host if classify(e.name())[0] in (OP, NODE)}

    def arguments(self, event: Any, with_lists: bool) -> Arguments | None:
        try:
            arguments = [
                _tensor(value)
                if type(value) is TensorMetadata
                else [_tensor(item) for item in value]
                if type(value) is list and value and type(value[0]) is TensorMetadata
                else value
                for value in event.extra_fields.inputs
            ]
        except ValueError:
            return None
        if with_lists and (recorded := self._operators.get(event.correlation_id)) is not None:
            for position, value in enumerate(recorded.concrete_inputs()[: len(arguments)]):
                if arguments[position] is None:
                    arguments[position] = value
        return arguments


def _is_device_work(event: Any) -> bool:
    """Annotations, allocations and the records of waits also name a GPU as their device."""
    no_work = (_MEMORY, "[OutOfMemory]", "Stream Sync", "Event Sync", "Context Sync", "Stream Wait Event")
    return not event.is_user_annotation() and event.name() not in no_work and not event.name().startswith("layerprof ")


def arguments_of(span: Span, with_lists: bool) -> Arguments | None:
    results, event = span.detail
    arguments: Arguments | None = results.arguments(event, with_lists)
    return arguments


def first_operand_of(span: Span) -> events.Operand | None:
    inputs = span.detail[1].extra_fields.inputs
    first: Any = inputs[0] if inputs else None
    if type(first) is TensorMetadata:
        return events.Operand(tuple(first.sizes), first.impl_ptr, first.storage_data_ptr)
    return None
