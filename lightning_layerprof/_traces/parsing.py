"""A trace file's events as spans and kernels. What cannot be used costs only its own figures, and gets a note."""

from __future__ import annotations

import re
from collections import Counter
from operator import itemgetter
from typing import Any, NamedTuple

from .. import _events as events
from .._attribution.lightning_actions import phase_of_action
from .._events import NODE, OP, RANGE, Allocation, AnySpan, Kernel, Span, classify
from .arguments import TraceArguments
from .layers import TraceLayers

UNREADABLE = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_RUNTIME = re.compile(r"(\w+_)?(runtime|driver)")
_HOST = ("cpu_op", "user_annotation", "operator", "")  # The autograd profiler's export has no categories.
_NO_WORK = ("python_function", "gpu_user_annotation", "cuda_sync", "cuda_event", "overhead", "trace")
_OTHER_DEVICE = re.compile(r"(?!cuda_|hip_)([a-z0-9]+)_(runtime|driver|ccp_events)|(hpu)_op")
_BARE_NODE = re.compile(r"[\w:<>]*Backward\w*|torch::autograd::\w+")
_MEMORY = "[memory]"
_STEP = "ProfilerStep#"
_ACTION = "[pl][profile]"


class Step(NamedTuple):
    """Holds the number of one step of a trace, and its start and end in nanoseconds."""

    number: int
    start: int
    end: int


class ParsedTrace:
    """Sorts a trace's raw events into spans, allocations and kernels, and notes those that it cannot use."""

    def __init__(self, listed: list[Any]) -> None:
        self.spans: list[AnySpan] = []
        self.allocations: list[Allocation] = []
        self.kernels: list[Kernel] = []
        self.transfers: list[events.Interval] = []
        self.marked_steps: list[tuple[Step, int]] = []  # With their thread.
        self.gpus: Counter[int] = Counter()
        self.left_out: Counter[str] = Counter()  # By category.
        self.errors: list[str] = ["it is no object" for event in listed if not isinstance(event, dict)]
        self.has_lost_allocations = self.has_lost_operators = False
        self.arguments = TraceArguments()

        raw = [event for event in listed if isinstance(event, dict)]
        raw = [event for event in raw if event.get("ph") in ("X", "B") or event.get("name") == _MEMORY]
        names = {str(event.get("name")) for event in raw}
        self.layers = TraceLayers(names)
        devices = filter(None, map(_OTHER_DEVICE.fullmatch, sorted(set(map(_category, raw)))))
        self.other_device: str | None = next((match[1] or match[3] for match in devices), None)
        self._has_bare_nodes = not any(name.startswith(events.NODE_PREFIX) for name in names)
        self._threads: dict[tuple[str, str], int] = {}
        on_host = (event for event in raw if _category(event) in _HOST and event.get("pid") is not None)
        self._processes = {str(event.get("tid")): event["pid"] for event in on_host}

        timed = []
        for event in raw:
            try:
                timed.append((_ns(event["ts"]), event))
            except UNREADABLE as error:
                self._note_unreadable(event, error)
        for start, event in sorted(timed, key=itemgetter(0)):
            try:
                self._add(event, start)
            except UNREADABLE as error:
                self._note_unreadable(event, error)

    def _note_unreadable(self, event: dict[str, Any], error: Exception) -> None:
        if event.get("name") == _MEMORY:
            self.has_lost_allocations = True
        else:
            self.has_lost_operators |= "name" not in event or classify(str(event["name"]))[0] == OP
            cause = f"it has no {error}" if isinstance(error, KeyError) else "it has a bad value"
            self.errors.append(f"{event['name']}: {cause}" if "name" in event else cause)

    def _thread(self, event: dict[str, Any]) -> int:
        thread = str(event.get("tid"))
        process = self._processes.get(thread) if event.get("pid") is None else event["pid"]
        return self._threads.setdefault((str(process), thread), len(self._threads))

    def _add(self, event: dict[str, Any], start: int) -> None:
        name, category = str(event["name"]), _category(event)
        args = event["args"] if isinstance(event.get("args"), dict) else {}
        if name == _MEMORY:
            device = "cpu" if args["Device Type"] == 0 else f"{self.other_device or 'cuda'}:{int(args['Device Id'])}"
            address, nbytes, total = int(args["Addr"]), int(args["Bytes"]), _number(args, "Total Allocated", 0)
            self.allocations.append(Allocation(start, self._thread(event), address, nbytes, device, total))
            return
        end = start + max(0, _ns(event.get("dur", 0)))
        if event["ph"] == "B":
            self.left_out["begin-and-end"] += 1
        elif category in _DEVICE_WORK:
            self.kernels.append(Kernel(name, start, end, _number(args, "correlation", -1)))
            self.gpus[_number(args, "device", 0)] += 1
        elif category in (*_HOST, "python_function") and self.layers.is_layer(name):
            self.spans.append(Span(events.LAYER, name, start, end, self._thread(event), None))
        elif category in _HOST:
            span = Span(RANGE, name, start, end, self._thread(event), None, _number(args, "Sequence number", -1))
            self._add_host(span, args, category == "user_annotation")
        elif _RUNTIME.fullmatch(category):
            correlation = _number(args, "correlation", -2)  # Which no kernel has.
            self.spans.append(Span(events.LAUNCH, name, start, end, self._thread(event), correlation))
        elif category not in _NO_WORK:
            self.left_out[category] += 1

    def _add_host(self, span: AnySpan, args: dict[str, Any], is_annotation: bool) -> None:
        name, forward_thread = span.name, _number(args, "Fwd thread id", 0) or None
        kind, span.detail = classify(name, is_annotation)
        if name.startswith(_STEP):
            self.marked_steps.append((Step(int(name.removeprefix(_STEP)), span.start, span.end), span.thread))
            return
        if kind == events.TRANSFER:
            self.transfers.append((span.start, span.end))
            return
        if name.startswith(_ACTION) and (phase := phase_of_action(name.removeprefix(_ACTION))) is not None:
            kind, span.detail = events.PHASE, phase
        elif kind == NODE:
            span.detail = forward_thread
        elif kind in (OP, RANGE):
            span.detail = self.arguments(args)
            if kind == RANGE and self._has_bare_nodes and _is_node(span, forward_thread):
                around = events.NODE_PREFIX + name
                self.spans.append(Span(NODE, around, span.start, span.end, span.thread, forward_thread, span.sequence))
            elif kind == RANGE and span.sequence >= 0 and not forward_thread:
                kind = events.FUNCTION
        span.kind = kind
        self.spans.append(span)


def _is_node(span: AnySpan, forward_thread: int | None) -> bool:
    """Returns whether a range is a backward node. Before torch 1.10 no range of the engine's lies around one."""
    is_numbered = span.sequence >= 0 or span.name.endswith("AccumulateGrad")
    return is_numbered and (forward_thread is not None or _BARE_NODE.fullmatch(span.name) is not None)


def _category(event: dict[str, Any]) -> str:
    return str(event.get("cat") or ("cuda functions" if event.get("pid") == "CUDA functions" else "")).lower()


def _number(args: dict[str, Any], key: str, default: int) -> int:
    try:
        return int(args.get(key, default))
    except UNREADABLE:
        return default


def _ns(microseconds: Any) -> int:
    ns = microseconds * 1000 if isinstance(microseconds, int) else round(float(microseconds) * 1000)
    if abs(ns) >= 2**62:
        raise ValueError("the time is out of range")
    return ns
