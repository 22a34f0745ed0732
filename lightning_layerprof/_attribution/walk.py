"""One pass over the spans of a piece of a step, in order of time, that gives every moment and every event an owner.

A cursor moves through the step and never back, and each move is charged to one cell. So the cells add up to the step
whatever the spans look like.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from .. import _events as events
from .._data import records
from .._data.records import BACKWARD, CALLBACKS, COMMUNICATION, DATA, FORWARD, OPTIMIZER, OTHER, RECOMPUTE
from .._events import (
    ALLOCATION,
    COLLECTIVE,
    LAUNCH,
    NEVER,
    NODE,
    OP,
    OWN,
    RELEASE,
    Allocation,
    AnySpan,
    Call,
    FusedKernel,
    Operator,
    PhaseRange,
    Recording,
    Span,
)
from .calls import CallTable, Labels, NodeMakers
from .compiled import CompiledGraphs
from .device_events import add_kernels
from .intervals import Timeline
from .nesting import grow_tree
from .operators import OperatorCounter, computes_out_of_sight, has_products
from .parameters import ParameterWork
from .sites import Cell, Site, Sites

AMBIENT = -1  # Outside layers the phase follows from what ran last: see Progress.ambient.
COMPILED_REGION = "(compiled region)"
_INSTANTS = frozenset((ALLOCATION, RELEASE, LAUNCH))
_SYNCS = re.compile(r"(cuda|hip)(Stream|Device|Event)Synchronize|(cuda|hip)Memcpy(WithStream)?$")
_LAUNCHES = re.compile(r"(?!.*HostFunc).*Launch")


MemoryEvent: TypeAlias = tuple[AnySpan, Cell, int]
"""With the time before it that is no part of the step."""

Move: TypeAlias = tuple[int, int, Cell]
"""One move of the cursor, and the cell that was charged for it."""


class Launch(NamedTuple):
    """A call to the device's runtime, and the cell that made it."""

    cell: Cell
    start: int
    expects_kernel: bool


class WrappedCall(NamedTuple):
    """A layer's call, the cell that made it, and the time that our wrapper measured as its own."""

    site: Site
    phase: int
    caller: Cell
    wrapper_ns: int


class _OuterPhase(NamedTuple):
    """What applied before a range of some phase began."""

    ambient: int
    after_backward: int
    backward_passes: int


@dataclass
class Progress:
    """Where the walk of a step has got to. It is handed from each piece to the next."""

    makers: NodeMakers
    calls: CallTable = field(default_factory=CallTable)
    cursor: int = 0
    left_out: int = 0  # The time before the cursor that is no part of the step.
    ambient: int = OTHER  # The phase of work outside layers.
    after_backward: int = OTHER  # What that becomes once a backward pass has ended.
    in_backward: bool = False  # A backward pass has begun, and no forward work has followed it yet.
    backward_passes: int = 0
    last_operator: tuple[int, int] | None = None  # Its owner and phase: where a failed step had got to.
    opaque_functions: set[str] = field(default_factory=set)
    # What was running when the last piece was cut, innermost first.
    open_calls: list[int] = field(default_factory=list)
    open_phases: list[_OuterPhase] = field(default_factory=list)


class Walk:
    """Charges the spans of one piece to cells. `run` does the work, and the attributes then hold its results."""

    def __init__(self, recording: Recording, progress: Progress) -> None:
        self.recording = recording
        self.progress = progress
        self.sites = Sites(progress.calls, progress.makers)
        self.counter = OperatorCounter(recording)
        self.compiled = CompiledGraphs(recording, self.sites)
        self.parameters = ParameterWork(recording, self.sites)
        self.moves: list[Move] = []
        self.memory_events: list[MemoryEvent] = []
        self.backward_starts: list[int] = []
        self.wrapped_calls: list[WrappedCall] = []
        self.launches: dict[int, Launch] = {}
        self.label_calls: Counter[str] = Counter()
        self.saw_data = self.has_bare_kernels = False

        self._transfers = Timeline(recording.transfers)
        self._has_transfers = bool(recording.transfers)
        self._cursor, self._left_out = recording.window.start, progress.left_out
        self._ambient, self._after_backward = progress.ambient, progress.after_backward
        self._last_maker: tuple[Site, Labels] = self.sites.outside, ()
        self._last_operator: Cell | None = None
        self._node_numbers = _node_numbers(recording)
        self._resumed_calls, progress.open_calls = progress.open_calls, []
        self._resumed_phases, progress.open_phases = progress.open_phases, []
        self._visitors: dict[int, Callable[[AnySpan, Site, int], None]] = {
            events.OP: self._operator,
            events.LAYER: self._layer,
            events.NODE: self._node,
            events.RANGE: self._children,
            events.PHASE: self._phase,
            events.COLLECTIVE: self._collective,
            events.REGION: self._region,
            events.FUSED: self._fused,
            events.OWN: self._own,
            events.FUNCTION: self._function,
            events.LABEL: self._label,
        }

    def run(self) -> Walk:
        """Walks the piece, brings `progress` up to its end, and returns this object."""
        window, progress = self.recording.window, self.progress
        beside = Span(events.RANGE, "", 0, 0, 0, None)
        beside.children = grow_tree(self.recording)
        if self.recording.time_source is events.TimeSource.EVENTS:
            add_kernels(window, self.recording.device_work)
        self._left_out += window.start - progress.cursor
        self._phase(window, self.sites.outside, AMBIENT)
        progress.cursor, progress.left_out = self._cursor, self._left_out
        progress.ambient, progress.after_backward = self._ambient, self._after_backward
        # Other threads take none of the step's time, but their kernels and memory count.
        self._cursor = NEVER
        self._children(beside, self.sites.outside, AMBIENT)
        if (last := self._last_operator) is not None:
            progress.last_operator = last.site.owner, last.phase
        self._visitors.clear()  # They refer back to the walk, which would outlive the sample.
        return self

    def _children(self, span: AnySpan, site: Site, phase: int, op: str = "") -> None:
        """Time between the children goes to the cell `op` of the site."""
        here, previous = site, -1
        gap = None if phase == AMBIENT else site.cell(phase, op)
        for child in span.children:
            kind = child.kind
            if kind in _INSTANTS:
                cell = gap or here.cell(self._ambient, op)
                if kind == ALLOCATION:
                    cell.events += 1
                    self.memory_events.append((child, cell, self._left_out))
                else:
                    self._instant(child, cell)
                continue
            if kind == NODE and previous == NODE:
                cell = here.cell(BACKWARD, op)
            elif gap is None:
                if kind == OP and child.sequence >= 0 and child.sequence in self._node_numbers:
                    self._ambient = FORWARD
                if kind == OP and self._ambient == OPTIMIZER:
                    here = self.parameters.optimizer_site(child, here)
                elif kind != OWN:
                    here = site
                cell = here.cell(self._ambient, op)
            else:
                cell = gap
            if self._has_transfers and kind != NODE and (phase == AMBIENT or previous == COLLECTIVE):
                self._wait(child.start)
            self._advance(child.start, cell)
            self._visitors[kind](child, here, phase)
            previous = kind
        if self._has_transfers and (phase == AMBIENT or previous == COLLECTIVE):
            self._wait(span.end)
        self._advance(span.end, gap or site.cell(self._ambient, op))

    def _wait(self, until: int) -> None:
        """On a CPU the wait for a collective shows as time in no operator."""
        if blocked := self._transfers.covered(self._cursor, until):
            self._advance(self._cursor + blocked, self.sites.of(records.COMMUNICATION_OWNER).cell(COMMUNICATION))

    def _advance(self, until: int, cell: Cell) -> None:
        if until > self._cursor:
            cell.host_ns += until - self._cursor
            self.moves.append((self._cursor, until, cell))
            self._cursor = until

    def _instant(self, span: AnySpan, cell: Cell) -> None:
        if span.kind != LAUNCH:
            cell.own_ns += span.detail.hook_ns if span.kind == RELEASE else 0
            self.memory_events.append((span, cell, self._left_out))
            return
        # Another thread's kernel may be meant for another device, or still be queued when the recording ends.
        expects_kernel = span.thread != events.FOREIGN_THREAD and _LAUNCHES.match(span.name) is not None
        self.launches[span.detail] = Launch(cell, span.start, expects_kernel)
        cell.launches += expects_kernel
        cell.syncs += _SYNCS.match(span.name) is not None

    def _absorb(self, span: AnySpan, cell: Cell) -> int:
        """Gives `cell` everything inside `span`. Returns the bytes that were allocated there and not freed."""
        if not span.children:
            self._advance(span.end, cell)
            return 0
        blocks: dict[int, int] = {}
        pending = list(reversed(span.children))
        while pending:
            child = pending.pop()
            kind = child.kind
            if type(child) is Allocation:
                blocks[child.address] = child.nbytes if child.nbytes > 0 else 0
                self.memory_events.append((child, cell, self._left_out))
            elif kind in _INSTANTS:
                self._instant(child, cell)
            elif kind == OWN:
                self._advance(child.start, cell)
                self._own(child, cell.site, cell.phase)
            elif kind == COLLECTIVE and cell.phase != COMMUNICATION:
                self._advance(child.start, cell)
                self._collective(child, cell.site, cell.phase)
            elif child.children:
                pending += reversed(child.children)
        self._advance(span.end, cell)
        return sum(blocks.values())

    def _label(self, span: AnySpan, site: Site, phase: int) -> None:
        scope, outer = self.sites.scope, self.sites.scope.labels
        self.label_calls[span.name] += span.start > self.recording.resumed_at
        scope.labels = outer if span.name in outer else (*outer, span.name)
        self._children(span, site, phase)
        scope.labels = outer

    def _operator(self, span: Operator, site: Site, phase: int) -> None:
        if phase == AMBIENT:
            phase = self._ambient
        if span.sequence >= 0:
            self.sites.mark(span.thread, span.sequence, site)
        cell = self._last_operator = site.cell(phase, "" if phase == DATA else span.name)
        cell.calls += phase != DATA
        cell.events += span.inner_events
        allocated = self._absorb(span, cell)
        if phase in records.COUNTED_PHASES:
            self.counter.count(span, cell, allocated)
            self.progress.in_backward &= phase != FORWARD
        elif phase != DATA and cell.calls == 1:
            self.counter.classify(span, cell)

    def _layer(self, span: Span[Call], site: Site, phase: int) -> None:
        call = span.detail
        if phase in (BACKWARD, RECOMPUTE):
            inner, inner_phase = self.sites.latest(call.layer), RECOMPUTE
            if phase == BACKWARD:  # A trace has no range around the recomputation.
                self.counter.expect_interruption(span)
        else:
            is_resumed = span.start <= self.recording.resumed_at
            inner = self.sites.resume(self._resumed_calls.pop(), call) if is_resumed else self.sites.enter(call, site)
            inner.interval, inner_phase = (span.start, span.end), FORWARD
            self.progress.in_backward = False
            if phase == AMBIENT:
                self._ambient = FORWARD
        if call.sequences:
            self.sites.mark(span.thread, call.sequences[0], inner)
        self._children(span, inner, inner_phase)
        if span.end >= self.recording.cut_at:
            self.progress.open_calls.append(inner.index)
        elif call.sequences:
            self.sites.mark(span.thread, call.sequences[1], site)
        if call.outer_ns:
            caller = site.cell(self._ambient if phase == AMBIENT else phase)
            self.wrapped_calls.append(WrappedCall(inner, inner_phase, caller, call.outer_ns - call.inner_ns))
            length = min(max(span.end - span.start, call.inner_ns), call.outer_ns)
            inner.cell(inner_phase).own_ns += length - call.inner_ns
            caller.own_ns += call.outer_ns - length

    def _node(self, span: Span[int | None], site: Site, phase: int) -> None:
        if not self.progress.in_backward:
            self.progress.in_backward = True
            self.progress.backward_passes += 1
            self.backward_starts.append(span.start)
        name = span.name.removeprefix(events.NODE_PREFIX)
        if name.endswith("AccumulateGrad"):
            owner = self.parameters.accumulator_site(span, self._last_maker[0])
            _mark_communication_hook(span)
        else:
            thread = self.recording.window.thread if span.detail is None else span.detail
            sequence = span.sequence
            if sequence < 0:  # Hooks on the node can hide its number, but not that of the span inside.
                sequence = max((child.sequence for child in span.children if child.name == name), default=-1)
            self._last_maker = self.sites.maker_of(thread, sequence) if sequence >= 0 else (self.sites.outside, ())
            owner = self._last_maker[0]
        scope, outer = self.sites.scope, self.sites.scope.labels
        if self._last_maker[1]:
            scope.labels = tuple(dict.fromkeys((*outer, *self._last_maker[1])))
        cell = owner.cell(BACKWARD)
        cell.events += 2  # The node, and the span inside it.
        if name.removesuffix("Backward") in self.progress.opaque_functions:
            cell.flags |= records.NO_FORMULA | records.UNKNOWN_MACS
        # Reentrant checkpointing repeats the forward pass here, and then starts a backward pass of its own.
        self._children(span, owner, RECOMPUTE if name == "CheckpointFunctionBackward" else BACKWARD)
        scope.labels = outer
        if phase == AMBIENT:
            self._ambient = self._after_backward

    def _phase(self, span: Span[PhaseRange], site: Site, phase: int) -> None:
        marked, layer, callback = span.detail
        if marked == CALLBACKS:
            self._absorb(span, self.sites.of(records.CALLBACKS_OWNER).cell(CALLBACKS, callback))
        elif marked == records.IDLE:
            self._absorb(span, self.sites.of(records.IDLE_OWNER).cell(records.IDLE))
        elif marked == DATA:
            self.saw_data = True
            self._children(span, self.sites.of(records.DATA_OWNER), DATA)
        elif marked == RECOMPUTE:
            self.counter.expect_interruption(span)
            self._children(span, self.sites.outside if layer is None else self.sites.latest(layer), RECOMPUTE)
        else:
            self._ambient_phase(span, marked)

    def _ambient_phase(self, span: AnySpan, marked: int) -> None:
        """Walks a range that sets the phase of the work outside layers."""
        progress = self.progress
        if span.start <= self.recording.resumed_at:
            outer = self._resumed_phases.pop()
        else:
            outer = _OuterPhase(self._ambient, self._after_backward, progress.backward_passes)
            self._ambient, self._after_backward = marked, OTHER if marked == FORWARD else marked
        self._children(span, self.sites.outside, AMBIENT)
        if span.end >= self.recording.cut_at:
            progress.open_phases.append(outer)
        else:
            moved_on = marked == BACKWARD or progress.backward_passes > outer.backward_passes
            self._ambient = outer.after_backward if moved_on else outer.ambient
            self._after_backward = outer.after_backward

    def _collective(self, span: AnySpan, _site: Site, _phase: int) -> None:
        # FSDP appends the layer's name.
        cell = self.sites.of(records.COMMUNICATION_OWNER).cell(COMMUNICATION, span.name.partition(" ")[0])
        cell.calls += 1
        self._absorb(span, cell)

    def _own(self, span: AnySpan, _site: Site, _phase: int) -> None:
        if span.detail is not None:
            self._instant(span, self.sites.discarded)
        self._absorb(span, self.sites.discarded)
        if self._cursor != NEVER:
            self._left_out += span.end - span.start

    def _function(self, span: AnySpan, site: Site, phase: int) -> None:
        self.sites.mark(span.thread, span.sequence, site)
        if span.name == "CompiledFunction" and _has_fused_kernels(span):
            self._children(span, site, phase)
            self.sites.mark(span.thread, span.sequence, self.compiled.latest_caller)
            return
        if site.owner < 0 or not computes_out_of_sight(span):
            self._children(span, site, phase)
            return
        self.progress.opaque_functions.add(span.name)
        cell = site.cell(phase, span.name)
        cell.calls += 1
        cell.flags |= records.NO_FORMULA | records.UNKNOWN_MACS
        self._absorb(span, cell)

    def _region(self, span: AnySpan, site: Site, phase: int) -> None:
        if phase == AMBIENT and self._ambient != OPTIMIZER:
            # A compiled training_step, or a compiled function around the model.
            self._ambient = FORWARD
        if _has_fused_kernels(span) or (phase == AMBIENT and self._ambient == OPTIMIZER):
            if phase != BACKWARD and any(child.kind == OP and has_products(child) for child in span.children):
                self.compiled.unmapped.add(max(site.owner, 0))  # Some layer in there could not be compiled.
            self._children(span, site, phase)
            return
        if site.owner == records.OUTSIDE:
            site, phase = self.sites.latest(0), self._ambient if phase == AMBIENT else phase
        if site.owner >= 0:
            self.compiled.unmapped.add(site.owner)
        site.cell(phase, COMPILED_REGION).flags |= records.NO_FORMULA
        self._children(span, site, phase, COMPILED_REGION)

    def _fused(self, span: Span[FusedKernel], site: Site, phase: int) -> None:
        if phase == AMBIENT:
            phase = self._ambient
        self.progress.in_backward &= phase != FORWARD
        cell = self._last_operator = self.compiled.cell_for(span, site, phase)
        if span.detail.generated:
            self._absorb(span, cell)
        else:
            self._children(span, cell.site, cell.phase)


def _node_numbers(recording: Recording) -> set[int]:
    """Returns the sequence numbers of the backward nodes. Those of a piece that was cut may run in a later one."""
    numbers = {span.sequence for span in recording.spans if span.kind == NODE}
    if not recording.is_last:
        shown = {span.sequence for span in recording.spans if span.kind == OP}
        numbers |= shown - {max(shown, default=0)}  # Once the counter has moved on, its number was taken.
    return numbers


def _mark_communication_hook(accumulation: AnySpan) -> None:
    """DDP runs its hook after the gradient that fills a bucket. What that computes is not the layer's work."""
    if any(child.kind == COLLECTIVE for child in accumulation.children):
        for child in accumulation.children:
            if child.kind == OP:
                child.kind = COLLECTIVE


def _has_fused_kernels(span: AnySpan) -> bool:
    return any(
        child.kind == events.FUSED or (child.kind != OP and _has_fused_kernels(child)) for child in span.children
    )
