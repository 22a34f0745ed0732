"""Reads a `torch.profiler` trace file, through the same attribution as a live step."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from .. import _events as events
from .._attribution.calls import NodeMakers
from .._attribution.device import without_skew
from .._attribution.step import StepAttribution
from .._data.peaks import peak_flops_of
from .._data.records import BACKWARD, FORWARD, OTHER, UNATTRIBUTED, ProfileData, Run, Sample
from .._events import NODE, OP, AnySpan, DeviceWork, Kernel, PhaseRange, Recording, Span, TimeSource
from .._storage.files import ProfileError
from .parsing import UNREADABLE, ParsedTrace, Step

_NEIGHBOURS = 2  # The steps on each side whose kernels may run beside a step's own.


def is_trace(document: object) -> bool:
    """Returns whether parsed JSON looks like a Chrome trace."""
    if isinstance(document, list):
        return any(isinstance(event, dict) and "ph" in event for event in document)
    return isinstance(document, dict) and isinstance(document.get("traceEvents"), list)


def read_trace(document: dict[str, Any] | list[Any], source: str) -> ProfileData:
    """Returns a profile with a sample for each step of a trace. `source` names the file in a ProfileError."""
    document = {"traceEvents": document} if isinstance(document, list) else document
    parsed, rank, name = ParsedTrace(document["traceEvents"]), 0, None
    if not parsed.kernels and not any(span.kind == OP for span in parsed.spans):
        if parsed.errors:
            raise ProfileError(f"{source} is a damaged trace. {_about_errors(parsed.errors)}")
        raise ProfileError(
            f"{source} is a trace with no torch operators or kernels. {_about_rest(parsed)}".rstrip(". ")
        )
    trace = _Trace(parsed)
    with suppress(*UNREADABLE):
        rank = max(0, int(document["distributedInfo"]["rank"]))
    with suppress(*UNREADABLE):
        properties = {str(entry.get("id")): entry for entry in document["deviceProperties"]}
        name = str(properties[str(trace.gpu)]["name"] or "") if trace.device != "cpu" else None
    try:
        samples = tuple(_samples(trace, rank))
    except (*UNREADABLE, RecursionError) as error:
        raise ProfileError(f"{source} is a damaged trace: {type(error).__name__}: {error}") from error
    run = Run(device=trace.device, device_name=name or None, peak_flops=peak_flops_of(name), notes=trace.notes())
    if len(samples) > 1 and _lacks_forward(samples[0]) and not _lacks_forward(samples[1]):
        # Its layers would add a backward pass of no cost to each mean.
        run, samples = replace(run, skipped=((samples[0].step, "its forward pass came before the trace"),)), samples[1:]
    return ProfileData(replace(run, samples_taken=len(samples)), samples)


def _lacks_forward(sample: Sample) -> bool:
    return (UNATTRIBUTED, BACKWARD) in zip(sample.work["owner"], sample.work["phase"], strict=True)


def _samples(trace: _Trace, rank: int) -> Iterator[Sample]:
    # Lightning's profiler ends each of its steps between the forward and the backward pass.
    makers = NodeMakers()
    for step, recording in trace.recordings():
        attribution = StepAttribution(makers)
        attribution.add(recording)
        yield attribution.sample(step, rank)
        makers.forget_calls()


def _about_errors(errors: list[str]) -> str:
    count = f"{len(errors):,} unreadable event{'s are' if len(errors) > 1 else ' is'}"
    return f"{count} left out of all figures (the first is {errors[0][:80]!r})." if errors else ""


def _about_rest(parsed: ParsedTrace) -> str:
    kinds = ", ".join(f"{category} ({count:,})" for category, count in parsed.left_out.most_common())
    return f"Events of kinds that layerprof does not know are left out: {kinds}." if kinds else ""


class _Trace:
    """Works out the device of a parsed trace, and splits its events into steps."""

    def __init__(self, parsed: ParsedTrace) -> None:
        self._parsed = parsed
        launches = [span for span in parsed.spans if span.kind == events.LAUNCH]
        self.kernels = without_skew(parsed.kernels, {span.detail: span.start for span in launches})
        self.gpu = max(parsed.gpus, key=parsed.gpus.__getitem__, default=0)
        if self.kernels or (not parsed.other_device and any("Launch" in span.name for span in launches)):
            self._time_source, self.device = TimeSource.KERNELS, f"{parsed.other_device or 'cuda'}:{self.gpu}"
        elif parsed.other_device:
            self._time_source, self.device = TimeSource.HOST_ONLY, parsed.other_device
        else:
            self._time_source, self.device = TimeSource.HOST, "cpu"
        # A ledger with gaps would give wrong figures.
        allocations = [] if parsed.has_lost_allocations else parsed.allocations
        self._has_memory = any(allocation.device == self.device for allocation in allocations)
        self.spans = parsed.spans + allocations
        self._has_operators = any(span.kind == OP for span in parsed.spans)

    def notes(self) -> tuple[str, ...]:
        """Returns the notes that tell the user what the trace lacks or what was left out."""
        parsed = self._parsed
        missing = {
            "The trace has no operators: record it with ProfilerActivity.CPU too.": not self._has_operators,
            "The trace has no module ranges, so there are no layers: record it with with_stack=True.": (
                not parsed.layers
            ),
            "The trace has no shapes, so FLOPs are unknown: record it with record_shapes=True.": (
                not parsed.arguments.saw_shapes
            ),
            "Memory is unknown, as the trace's memory events lack an address or a size.": parsed.has_lost_allocations,
            "Memory that was allocated before the trace began is not counted.": (
                self._has_memory and self.device == "cpu"
            ),
            "The trace has kernels of several GPUs. Those that ran at once split that time; device_ms has it whole.": (
                len(parsed.gpus) > 1
            ),
        }
        found = (_about_errors(parsed.errors), _about_rest(parsed), *filter(missing.get, missing))
        return tuple(filter(None, found))

    def _main_thread(self) -> int:
        if self._parsed.marked_steps:
            return self._parsed.marked_steps[0][1]
        busiest = Counter(span.thread for span in self.spans if span.kind == OP)
        forward = Counter(span.thread for span in self.spans if span.kind == OP and span.sequence >= 0)
        return max(busiest, key=lambda thread: (forward[thread], busiest[thread]), default=0)

    def _resolve_forward_threads(self) -> None:
        """Finds each backward node's forward thread, by a vote among the operators with the same sequence numbers.

        A node names that thread by a number of torch's that no forward operator carries.
        """
        shown: dict[int, set[int]] = defaultdict(set)
        for span in self.spans:
            if span.kind in (OP, events.FUNCTION) and span.sequence >= 0:
                shown[span.sequence].add(span.thread)
        nodes = [span for span in self.spans if span.kind == NODE and span.detail is not None]
        votes: dict[int | None, Counter[int]] = defaultdict(Counter)
        for node in nodes:
            votes[node.detail].update(shown.get(node.sequence, ()))
        for node in nodes:
            node.detail = max(votes[node.detail], key=votes[node.detail].__getitem__, default=None)

    def _steps(self) -> list[Step]:
        if self._parsed.marked_steps:
            return sorted((step for step, _ in self._parsed.marked_steps), key=lambda step: step.start)
        timed: list[AnySpan] | list[Kernel] = self.spans or self.kernels
        first, last = min(event.start for event in timed), max(event.end for event in timed)
        updates = sorted((span.end, span.name) for span in self.spans if span.name.startswith("Optimizer.step#"))
        ends = [end for end, name in updates if name == updates[-1][1]]
        # Optimizers that step with no backward pass between them share a step.
        nodes = sorted(span.start for span in self.spans if span.kind == NODE)
        apart = [a for a, b in pairwise(ends) if not nodes or bisect_right(nodes, a) < bisect_right(nodes, b)]
        edges = [first, *apart, last]
        return [Step(number, *edges[number : number + 2]) for number in range(len(edges) - 1)]

    def recordings(self) -> Iterator[tuple[int, Recording]]:
        """Yields the number and the recording of each step."""
        self._resolve_forward_threads()
        steps, main = self._steps(), self._main_thread()
        later_starts = [step.start for step in steps[1:]]
        # Events before the first step or after the last one join it, so that none is dropped.
        spans: list[list[AnySpan]] = [[] for _ in steps]
        launched_in = {}
        for span in self.spans:
            position = bisect_right(later_starts, span.start)
            spans[position].append(span)
            if span.thread == main and span.start <= steps[position].end:
                edge = steps[position].start if span.start < steps[position].start else steps[position].end
                span.end = min(span.end, edge)
            if span.kind == events.LAUNCH:
                launched_in[span.detail] = position
        kernels: list[list[Kernel]] = [[] for _ in steps]
        for kernel in self.kernels:
            kernels[launched_in.get(kernel.correlation, bisect_right(later_starts, kernel.start))].append(kernel)
        model = self._parsed.layers.name_calls(self.spans)

        phase = PhaseRange(FORWARD if self._has_operators else OTHER)
        device_free = min([steps[0].start, *(kernel.start for kernel in kernels[0])])
        for position, (step, its_spans, work) in enumerate(zip(steps, spans, kernels, strict=True)):
            # The device may run behind the host: a step has it from when the last one left it.
            begin = max(device_free, step.start) if position else device_free
            device_free = max([begin, step.end, *(kernel.end for kernel in work)])
            earlier, later = (
                [(kernel.start, kernel.end) for part in neighbours for kernel in part]
                for neighbours in (
                    kernels[max(0, position - _NEIGHBOURS) : position],
                    kernels[position + 1 :][:_NEIGHBOURS],
                )
            )
            recording = Recording(
                model=model,
                window=Span(events.PHASE, "", step.start, step.end, main, phase),
                spans=its_spans,
                device=self.device,
                time_source=self._time_source,
                has_memory=self._has_memory,
                has_lost_operators=self._parsed.has_lost_operators,
                has_arguments=self._parsed.arguments.saw_values,
                has_all_operators=self._parsed.arguments.saw_shapes,
                device_work=DeviceWork(work, (begin, device_free), earlier, later),
                transfers=self._parsed.transfers,
            )
            yield step.number, recording
