"""Reads torch's tree down to the operators. Above those it cannot be trusted, so the spans are listed flat."""

from __future__ import annotations

from typing import Any

from ... import _events as events
from ..._events import LAYER, NODE, OP, OWN, RANGE, AnySpan, Span, TimeSource
from .flat import FlatEvents
from .operators import MEMORY, EventKind, OperatorReader, Source


class TooManyEventsError(Exception):
    """The piece has more events than it may."""


class EventReader:
    """Reads one piece. The attributes hold the results of `read`.

    Args:
        source: What to read.
        most_events: How many events it may have.
    """

    def __init__(self, source: Source, most_events: int) -> None:
        self.source, self._most_events = source, most_events
        self._has_device_events = source.time_source is TimeSource.EVENTS
        self.flat = FlatEvents(source.results, source.device, source.time_source)
        self._begin(reads_all=False)

    def read(self, all_operators: bool) -> bool:
        """Reads the piece, and returns whether that took in the operators below those that have a formula.

        Args:
            all_operators: Whether those are needed. They are also read if the events show that they are.

        Raises:
            TooManyEventsError: As soon as the limit is passed.
        """
        self._begin(all_operators)
        for event in self.source.results.experimental_event_tree():
            self._read([event], event.start_tid, None, False)
        if self.operators.events > self._most_events:
            raise TooManyEventsError
        if self.operators.saw_interception and not all_operators:
            return self.read(all_operators=True)
        self.spans += self.operators.foreign_launches
        return all_operators

    def _begin(self, reads_all: bool) -> None:
        self.operators = OperatorReader(self.source, self.flat, reads_all)
        self.spans: list[AnySpan] = []
        self.transfers: list[events.Interval] = []
        self.elapsed: dict[AnySpan, int] = {}

    def _read(self, listed: list[Any], thread: int, node: AnySpan | None, in_model: bool) -> None:
        """`node` is the backward node whose own children these are."""
        spans, operators, meanings = self.spans, self.operators, self.source.meanings
        operators.events += len(listed)
        if operators.events > self._most_events:
            raise TooManyEventsError
        for event in listed:
            name = event.name
            if name == MEMORY:
                spans.append(operators.allocation(event, thread))
                continue
            if operators.has_runtime_events and event.tag == self.source.private.Kineto:
                operators.read_runtime(event, name, thread, spans)
                self._read(event.children, thread, node, in_model)
                continue
            about = operators.kinds.get(name) or operators.kind_of(name, event)
            kind = about.kind
            if node and kind == RANGE and in_model and not self._has_device_events and _is_body(name, node):
                self._read(event.children, thread, None, in_model)
                continue
            span = Span(kind, name, event.start_time_ns, event.end_time_ns, thread, about.detail)
            spans.append(span)
            if self._has_device_events and not about.is_view:
                self.elapsed[span] = self.flat.elapsed_ns(event.correlation_id)
            if kind == OP:
                fields = event.extra_fields
                span.sequence = getattr(fields, "sequence_number", -1)
                operators.read_inside(span, event, about)
                if not (about.is_view and in_model):
                    operators.read_operands(span, event, fields, about, with_target=not in_model)
                continue
            if name in meanings:
                operators.marked[name], span.name = span, meanings[name].name or name
            if kind == OWN:
                operators.read_inside(span, event, about)
            else:
                below = self._read_range(span, event, node is not None, in_model)
                self._read(event.children, span.thread, span if span.kind == NODE else None, below)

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
                if span.thread != waiting_thread or not self.operators.only_cpu:
                    span.detail = self.flat.forward_thread_of(event.correlation_id)
            elif span.sequence >= 0 and not in_node:
                span.kind = events.FUNCTION
        if name.endswith("AccumulateGrad"):
            if kind != NODE:
                self.operators.read_operands(span, event, event.extra_fields, EventKind(RANGE, None), with_target=True)
            return False
        return kind in (LAYER, NODE) or (in_model and kind != events.PHASE)


def _is_body(name: str, node: AnySpan) -> bool:
    """A node holds a range of its own name, which tells nothing more unless hooks have hidden the node's number."""
    return node.sequence >= 0 and node.name.removeprefix(events.NODE_PREFIX) == name
