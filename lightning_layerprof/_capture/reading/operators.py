"""Reads an operator's arguments and what lies inside it. torch's tree can be trusted there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from ... import _events as events
from ..._costs import Role, Tensor, leaf_rule, rule_for
from ..._events import OP, RANGE, Allocation, AnySpan, Operands, Span, TimeSource, classify
from ..devices import Device
from ..inventory import device_text, dtype_text
from ..marks import Meaning
from .flat import FlatEvents

MEMORY = "[memory]"
_CASTING = frozenset(f"aten::{name}{suffix}" for name in ("add", "sub", "mul", "div") for suffix in ("", "_"))
_AFTER_CAST = (["aten::to", MEMORY], ["aten::to", MEMORY, MEMORY])  # In place, or with a result.
_EVENTS_IN_CAST = 4
_LARGEST_NUMBER = 8
# These show that operators are intercepted: by a subclass, a mode, forward-mode AD, autograd's vmap or a nested tensor.
_INTERCEPTIONS = ("Python", "aten::_make_dual", "aten::_fw_primal", "aten::_add_batch_dim", "aten::_nested_")


@dataclass(slots=True)
class EventKind:
    """What follows from an event's name."""

    kind: events.Kind
    detail: Any
    is_view: bool = False
    is_leaf: bool = False  # What it calls cannot change its cost.
    needs_operands: bool = False  # For its formula, or for the flow of data.
    needs_lists: bool = False
    may_need_lists: bool = False  # If it turns out to have a kernel of its own.


@dataclass(frozen=True)
class Source:
    """The raw output of torch's profiler for one piece of a step, with what is needed to read it."""

    results: Any
    private: Any  # torch's private names for recording.
    meanings: dict[str, Meaning]  # Of our own ranges.
    device: Device
    time_source: TimeSource
    has_shapes: bool


class OperatorReader:
    """Builds spans from the events of operators.

    Each access to torch's event objects costs more than all that we do with its result, so it makes as few as it can.

    Args:
        source: What to read.
        flat: Its flat list.
        reads_all: Whether to read also what lies below an operator that has a formula. It is the real work where a
            tensor subclass or a transform intercepts the operators.
    """

    def __init__(self, source: Source, flat: FlatEvents, reads_all: bool) -> None:
        self._private, self._meanings, self._has_shapes = source.private, source.meanings, source.has_shapes
        self._flat, self._reads_all = flat, reads_all
        self.only_cpu = not source.device.is_accelerator and not torch.cuda.is_initialized()
        self.has_runtime_events = source.time_source is TimeSource.KERNELS
        self.kinds: dict[str, EventKind] = {}  # By name. `kind_of` fills it.
        self.events = 0
        self.saw_interception = False
        self.marked: dict[str, AnySpan] = {}  # The spans of our own ranges, by their key.
        self.foreign_launches: list[AnySpan] = []
        self.allocating_devices = {"cpu"}

    def kind_of(self, name: str, event: Any) -> EventKind:
        """Returns what follows from a name that `kinds` lacks."""
        if (meaning := self._meanings.get(name)) is not None:
            return EventKind(meaning.kind, meaning.detail, is_leaf=True)
        kind, detail = classify(name, getattr(event.extra_fields, "scope", None) == self._private.USER_SCOPE)
        rule, own = rule_for(name), leaf_rule(name)
        is_view = rule.role is Role.VIEW
        traits = is_view, rule.is_leaf, rule.formula is not None, rule.needs_lists, bool(own and own.needs_lists)
        if self._reads_all:
            is_expand = name == "aten::expand"  # Its sizes tell which tangent is absent.
            traits = False, is_view, is_expand or not is_view, is_expand or rule.needs_lists, traits[-1]
        elif name.startswith(_INTERCEPTIONS):
            self.saw_interception = True
        self.kinds[name] = EventKind(kind, detail, *traits) if kind == OP else EventKind(kind, detail)
        return self.kinds[name]

    def read_inside(self, span: AnySpan, event: Any, about: EventKind) -> None:
        """Fills the span's children, and counts the events below it."""
        if not (children := event.children):
            return
        before = self.events
        found: list[AnySpan] = []
        if about.is_leaf:
            self._read_instants(children, found, span)
        else:
            if span.sequence < 0 and not span.name.startswith("aten::"):
                # A custom operator that we announced has no number, but the autograd function inside it has.
                span.sequence = getattr(children[0].extra_fields, "sequence_number", -1)
            self._read_nested(children, found, span)
        span.children, span.inner_events = found, self.events - before

    def _read_nested(self, listed: list[Any], found: list[AnySpan], outer: AnySpan) -> None:
        self.events += len(listed)
        for event in listed:
            name = event.name
            if name == MEMORY:
                found.append(self.allocation(event, outer.thread))
                continue
            if self.has_runtime_events and event.tag == self._private.Kineto:
                self.read_runtime(event, name, outer.thread, found)
                self._read_nested(event.children, found, outer)
                continue
            about = self.kinds.get(name) or self.kind_of(name, event)
            if about.is_view:  # It adds nothing itself to the operator around it.
                if children := event.children:
                    self._read_instants(children, found, outer)
                continue
            span = Span(about.kind, name, event.start_time_ns, event.end_time_ns, outer.thread, about.detail, 0)
            found.append(span)
            if name in self._meanings:
                self.marked[name] = span
            self.read_inside(span, event, about if about.kind == OP else EventKind(RANGE, None))
            if about.needs_operands or (about.kind == OP and not about.is_leaf and not _calls_operators(span)):
                self.read_operands(span, event, event.extra_fields, about, with_target=False)

    def _read_instants(self, listed: list[Any], found: list[AnySpan], outer: AnySpan) -> None:
        """Below an operator that is counted whole, only memory, launches and our own marks matter."""
        if outer.name in _CASTING and self.only_cpu and self._read_cast_of_number(listed, found):
            return
        self.events += len(listed)
        for event in listed:
            name = event.name
            if name == MEMORY:
                found.append(self.allocation(event, outer.thread))
            elif name in self._meanings:
                self._read_nested([event], found, outer)
            else:
                if self.has_runtime_events and event.tag == self._private.Kineto:
                    self.read_runtime(event, name, outer.thread, found)
                if children := event.children:
                    self._read_instants(children, found, outer)

    def _read_cast_of_number(self, listed: list[Any], found: list[AnySpan]) -> bool:
        """`x * 0.9` casts the number, in four nested events that make up a third of an optimizer's.

        The cast's block is the last to be freed, which tells its address and size without reading them.
        """
        if len(listed) not in (2, 3) or [event.name for event in listed] not in _AFTER_CAST:
            return False
        *result, freed = (self.allocation(event, 0) for event in listed[1:])
        if not -_LARGEST_NUMBER <= freed.nbytes < 0 or (result and result[0].nbytes <= 0):
            return False
        found += [Allocation(listed[0].start_time_ns, 0, freed.address, -freed.nbytes, "cpu", 0), *result, freed]
        self.events += len(listed) + _EVENTS_IN_CAST
        return True

    def read_runtime(self, event: Any, name: str, thread: int, found: list[AnySpan]) -> None:
        """Adds an event of Kineto's to `found`, if it is a call to the device's runtime."""
        if events.RUNTIME_CALL.match(name):
            launch = Span(events.LAUNCH, name, event.start_time_ns, event.end_time_ns, thread, event.correlation_id)
            if launch.detail in self._flat.foreign_calls:
                launch.thread, found = events.FOREIGN_THREAD, self.foreign_launches
            found.append(launch)

    def allocation(self, event: Any, thread: int) -> Allocation:
        """Returns the span of a memory event."""
        fields = event.extra_fields
        if self.only_cpu:
            return Allocation(event.start_time_ns, thread, fields.ptr, fields.alloc_size, "cpu", 0)
        device = device_text(fields.device)
        self.allocating_devices.add(device)
        return Allocation(event.start_time_ns, thread, fields.ptr, fields.alloc_size, device, fields.total_allocated)

    def read_operands(self, span: AnySpan, event: Any, fields: Any, about: EventKind, with_target: bool) -> None:
        """Sets the span's detail, and with `with_target` also the identity of its first tensor."""
        if not self._has_shapes:
            return
        inputs, metadata = fields.inputs, self._private.TensorMetadata
        if with_target and inputs and type(inputs[0]) is metadata:
            span.target = inputs[0].impl_ptr, inputs[0].storage_data_ptr
        if about.needs_lists or (about.may_need_lists and not _calls_operators(span)):
            lists = self._flat.lists_of(event.correlation_id)
            inputs = [lists[at] if value is None and at < len(lists) else value for at, value in enumerate(inputs)]
        key = [
            (value.dtype, value.layout, *value.sizes)
            if type(value) is metadata
            else tuple([(v.dtype, v.layout, *v.sizes) if type(v) is metadata else v for v in value])
            if type(value) is list
            else value
            for value in inputs
        ]
        span.detail = operands_of(span.name, *key)


def _calls_operators(span: AnySpan) -> bool:
    return any(child.kind == OP for child in span.children)


@lru_cache(maxsize=16_384)
def operands_of(_name: str, *key: Any) -> Operands | None:
    """Returns an operator's arguments. In `key`, a tensor is its dtype, its layout and its sizes in one tuple."""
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
