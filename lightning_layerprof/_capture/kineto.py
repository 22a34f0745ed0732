"""Reads the live profiler's results directly, which costs a small part of what `prof.events()` does.

torch's tree is trusted only inside an operator. Everything else is listed flat, for attribution to nest.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from .. import _events as events
from .._costs import Role, Tensor, leaf_rule, rule_for
from .._events import LAYER, NODE, OP, OWN, RANGE, Allocation, AnySpan, Operands, Span, TimeSource, classify
from .devices import Device
from .inventory import device_text, dtype_text
from .kernels import FlatEvents
from .marks import Marks

_MEMORY = "[memory]"
_CASTING = frozenset(f"aten::{name}{suffix}" for name in ("add", "sub", "mul", "div") for suffix in ("", "_"))
_AFTER_CAST = (["aten::to", _MEMORY], ["aten::to", _MEMORY, _MEMORY])  # In place, or with a result.
_EVENTS_IN_CAST = 4
_LARGEST_NUMBER = 8
# These show that operators are intercepted: by a subclass, a mode, forward-mode AD, autograd's vmap or a nested tensor.
_INTERCEPTIONS = ("Python", "aten::_make_dual", "aten::_fw_primal", "aten::_add_batch_dim", "aten::_nested_")


class TooManyEventsError(Exception):
    pass


@dataclass(slots=True)
class _Kind:
    kind: events.Kind
    detail: Any
    is_view: bool = False
    is_leaf: bool = False  # What it calls cannot change its cost.
    has_formula: bool = False  # Or else needs its operands all the same.
    needs_lists: bool = False
    may_need_lists: bool = False  # If it turns out to have a kernel of its own.


class EventReader:
    """Reads one piece. Each call into torch's objects costs more than all that we do with its result."""

    def __init__(
        self, results: Any, private: Any, marks: Marks, device: Device, clock: TimeSource, room: int, has_shapes: bool
    ) -> None:
        self.results = results
        self._has_shapes = has_shapes
        self._first_room = room
        self.marked: dict[str, AnySpan] = {}
        self._private = private
        self._meanings = marks.meanings
        self._only_cpu = not device.is_accelerator and not torch.cuda.is_initialized()
        self._has_runtime_events = clock is TimeSource.KERNELS
        self._has_device_events = clock is TimeSource.EVENTS
        self._kinds: dict[str, _Kind] = {}
        self._reads_all = self._saw_interception = False
        self.flat = FlatEvents(results, device, clock)
        self.room = room
        self.spans: list[AnySpan] = []
        self.transfers: list[events.Interval] = []
        self.elapsed: dict[AnySpan, int] = {}
        self.allocating_devices = {"cpu"}

    @property
    def events(self) -> int:
        return self._first_room - self.room

    def read(self, all_operators: bool) -> bool:
        """What lies below a leaf operator is skipped, unless it may be the real work. Returns whether it was read."""
        self._reads_all, room = all_operators, self.room
        for event in self.results.experimental_event_tree():
            self._read_flat([event], event.start_tid, None, False)
        if self.room < 0:
            raise TooManyEventsError
        if self._saw_interception and not all_operators:
            self.room, self._kinds, self.spans, self.transfers, self.elapsed = room, {}, [], [], {}
            return self.read(all_operators=True)
        return all_operators

    def _read_flat(self, listed: list[Any], thread: int, node: AnySpan | None, in_model: bool) -> None:
        """`node` is the backward node whose own children these are."""
        spans = self.spans
        self.room -= len(listed)
        if self.room < 0:
            raise TooManyEventsError
        for event in listed:
            name = event.name
            if name == _MEMORY:
                spans.append(self._allocation(event, thread))
                continue
            if self._has_runtime_events and event.tag == self._private.Kineto:
                self._read_runtime(event, name, thread, spans)
                self._read_flat(event.children, thread, node, in_model)
                continue
            about = self._kinds.get(name) or self._kind_of(name, event)
            if node and about.kind == RANGE and in_model and not self._has_device_events and _is_body(name, node):
                self._read_flat(event.children, thread, None, in_model)
                continue
            span = Span(about.kind, name, event.start_time_ns, event.end_time_ns, thread, about.detail)
            spans.append(span)
            if name in self._meanings:
                self.marked[name], span.name = span, self._meanings[name].name or name
            if self._has_device_events and not about.is_view:
                self.elapsed[span] = self.flat.elapsed_ns(event.correlation_id)
            if span.kind == OP:
                fields = event.extra_fields
                span.sequence = getattr(fields, "sequence_number", -1)
                self._read_inside(span, event, about)
                if not (about.is_view and in_model):
                    self._read_operands(span, event, fields, about, with_target=not in_model)
            elif span.kind == OWN:
                self._read_inside(span, event, about)
            else:
                below = self._read_range(span, event, node is not None, in_model)
                self._read_flat(event.children, span.thread, span if span.kind == NODE else None, below)

    def _kind_of(self, name: str, event: Any) -> _Kind:
        if (meaning := self._meanings.get(name)) is not None:
            return _Kind(meaning.kind, meaning.detail, is_leaf=True)
        kind, detail = classify(name, getattr(event.extra_fields, "scope", None) == self._private.USER_SCOPE)
        rule, own = rule_for(name), leaf_rule(name)
        is_view = rule.role is Role.VIEW
        traits = is_view, rule.is_leaf, rule.formula is not None, rule.needs_lists, bool(own and own.needs_lists)
        if self._reads_all:
            is_expand = name == "aten::expand"  # Its sizes tell which tangent is absent.
            traits = False, is_view, is_expand or not is_view, is_expand or rule.needs_lists, traits[-1]
        elif name.startswith(_INTERCEPTIONS):
            self._saw_interception = True
        self._kinds[name] = _Kind(kind, detail, *traits) if kind == OP else _Kind(kind, detail)
        return self._kinds[name]

    def _read_range(self, span: AnySpan, event: Any, in_node: bool, in_model: bool) -> bool:
        """Returns whether operators below it are the model's own work, and so cannot be work on a parameter."""
        kind, name = span.kind, span.name
        if kind == events.TRANSFER:
            self.transfers.append((span.start, span.end))
            span.kind = RANGE
        elif kind in (NODE, RANGE):
            fields = event.extra_fields
            span.sequence = getattr(fields, "sequence_number", -1)
            if kind == NODE:
                waiting_thread, span.thread = span.thread, event.start_tid
                if span.thread != waiting_thread or not self._only_cpu:
                    span.detail = self.flat.forward_thread_of(event.correlation_id)
            elif span.sequence >= 0 and not in_node:
                span.kind = events.FUNCTION
        if name.endswith("AccumulateGrad"):
            if kind != NODE:
                self._read_operands(span, event, event.extra_fields, _Kind(RANGE, None), with_target=True)
            return False
        return kind in (LAYER, NODE) or (in_model and kind != events.PHASE)

    def _read_inside(self, span: AnySpan, event: Any, about: _Kind) -> None:
        if not (children := event.children):
            return
        room = self.room
        found: list[AnySpan] = []
        if about.is_leaf:
            self._read_instants(children, found, span)
        else:
            if span.sequence < 0 and not span.name.startswith("aten::"):
                # A custom operator that we announced has no number, but the autograd function inside it has.
                span.sequence = getattr(children[0].extra_fields, "sequence_number", -1)
            self._read_nested(children, found, span)
        span.children, span.inner_events = found, room - self.room

    def _read_nested(self, listed: list[Any], found: list[AnySpan], outer: AnySpan) -> None:
        self.room -= len(listed)
        for event in listed:
            name = event.name
            if name == _MEMORY:
                found.append(self._allocation(event, outer.thread))
                continue
            if self._has_runtime_events and event.tag == self._private.Kineto:
                self._read_runtime(event, name, outer.thread, found)
                self._read_nested(event.children, found, outer)
                continue
            about = self._kinds.get(name) or self._kind_of(name, event)
            if about.is_view:  # It adds nothing itself to the operator around it.
                if children := event.children:
                    self._read_instants(children, found, outer)
                continue
            span = Span(about.kind, name, event.start_time_ns, event.end_time_ns, outer.thread, about.detail, 0)
            found.append(span)
            if name in self._meanings:
                self.marked[name] = span
            self._read_inside(span, event, about if about.kind == OP else _Kind(RANGE, None))
            if about.has_formula or (about.kind == OP and not about.is_leaf and not _calls_operators(span)):
                self._read_operands(span, event, event.extra_fields, about, with_target=False)

    def _read_instants(self, listed: list[Any], found: list[AnySpan], outer: AnySpan) -> None:
        """Below an operator that is counted whole, only memory, launches and our own marks matter."""
        if outer.name in _CASTING and self._only_cpu and self._read_cast_of_number(listed, found):
            return
        self.room -= len(listed)
        for event in listed:
            name = event.name
            if name == _MEMORY:
                found.append(self._allocation(event, outer.thread))
            elif name in self._meanings:
                self._read_nested([event], found, outer)
            else:
                if self._has_runtime_events and event.tag == self._private.Kineto:
                    self._read_runtime(event, name, outer.thread, found)
                if children := event.children:
                    self._read_instants(children, found, outer)

    def _read_cast_of_number(self, listed: list[Any], found: list[AnySpan]) -> bool:
        """`x * 0.9` casts the number, in four nested events that make up a third of an optimizer's.

        The cast's block is the last to be freed, which tells its address and size without reading them.
        """
        if len(listed) not in (2, 3) or [event.name for event in listed] not in _AFTER_CAST:
            return False
        *result, freed = (self._allocation(event, 0) for event in listed[1:])
        if not -_LARGEST_NUMBER <= freed.nbytes < 0 or (result and result[0].nbytes <= 0):
            return False
        found += [Allocation(listed[0].start_time_ns, 0, freed.address, -freed.nbytes, "cpu", 0), *result, freed]
        self.room -= len(listed) + _EVENTS_IN_CAST
        return True

    def _read_runtime(self, event: Any, name: str, thread: int, found: list[AnySpan]) -> None:
        if events.RUNTIME_CALL.match(name):
            launch = Span(events.LAUNCH, name, event.start_time_ns, event.end_time_ns, thread, event.correlation_id)
            if launch.detail in self.flat.foreign_calls:
                launch.thread, found = events.FOREIGN_THREAD, self.spans
            found.append(launch)

    def _allocation(self, event: Any, thread: int) -> Allocation:
        fields = event.extra_fields
        if self._only_cpu:
            return Allocation(event.start_time_ns, thread, fields.ptr, fields.alloc_size, "cpu", 0)
        device = device_text(fields.device)
        self.allocating_devices.add(device)
        return Allocation(event.start_time_ns, thread, fields.ptr, fields.alloc_size, device, fields.total_allocated)

    def _read_operands(self, span: AnySpan, event: Any, fields: Any, about: _Kind, with_target: bool) -> None:
        if not self._has_shapes:
            return
        inputs, metadata = fields.inputs, self._private.TensorMetadata
        if with_target and inputs and type(inputs[0]) is metadata:
            span.target = inputs[0].impl_ptr, inputs[0].storage_data_ptr
        if about.needs_lists or (about.may_need_lists and not _calls_operators(span)):
            lists = self.flat.lists_of(event.correlation_id)
            inputs = [lists[at] if value is None and at < len(lists) else value for at, value in enumerate(inputs)]
        key = [
            (value.dtype, value.layout, *value.sizes)
            if type(value) is metadata
            else tuple([(v.dtype, v.layout, *v.sizes) if type(v) is metadata else v for v in value])
            if type(value) is list
            else value
            for value in inputs
        ]
        span.detail = _operands(span.name, *key)


def _is_body(name: str, node: AnySpan) -> bool:
    """A node holds a range of its own name, which tells nothing more unless hooks have hidden the node's number."""
    return node.sequence >= 0 and node.name.removeprefix(events.NODE_PREFIX) == name


def _calls_operators(span: AnySpan) -> bool:
    return any(child.kind == OP for child in span.children)


@lru_cache(maxsize=16_384)
def _operands(_name: str, *key: Any) -> Operands | None:
    try:
        return Operands([_argument(part) for part in key])
    except ValueError:
        return None


def _argument(part: Any) -> Any:
    if type(part) is not tuple:
        return part
    if not part or not isinstance(part[0], torch.dtype):
        return [_argument(item) for item in part]
    dtype, layout, *sizes = part
    if layout is not torch.strided:
        raise ValueError("the work on a sparse tensor depends on its values")
    tensor = Tensor(sizes)
    tensor.dtype, tensor.itemsize = dtype_text(dtype), dtype.itemsize
    return tensor
