"""Turns the times between pairs of a device's events into kernels with launches, for where kernels are not traced."""

from __future__ import annotations

from .._events import FUNCTION, LAUNCH, LAYER, NODE, OP, OWN, RANGE, AnySpan, DeviceWork, Kernel, Span
from .operators import computes_out_of_sight

_TOLERANCE_NS = 20_000  # Recording the events takes time too.


class _Queue:
    """Replays the device's one queue: work starts when it is issued, or when the work before it has ended."""

    def __init__(self, work: DeviceWork) -> None:
        self._work = work
        self._free_at = 0
        self._opaque_backwards: set[str] = set()

    def replay(self, span: AnySpan) -> None:
        begin = max(self._free_at, span.start)
        end = begin + self._work.elapsed.get(span, 0)
        if span.kind in (OP, OWN) or span.name in self._opaque_backwards or _is_own_kernel(span):
            if span.kind == FUNCTION:
                self._opaque_backwards.add(f"{span.name}Backward")
            self._run(span, begin, end)
            return
        for child in span.children:
            self.replay(child)
        # What neither its operators nor the wait for the host explains is a kernel that no operator launched.
        explained = max(self._free_at, span.end)
        if span.kind in (LAYER, NODE, FUNCTION, RANGE) and end > explained + _TOLERANCE_NS:
            self._run(span, explained, end)

    def _run(self, span: AnySpan, begin: int, end: int) -> None:
        if end > begin:
            number, self._free_at = len(self._work.kernels), end
            self._work.kernels.append(Kernel(span.name, begin, end, number))
            span.children = [*span.children, Span(LAUNCH, "Launch", begin, begin, span.thread, number)]


def _is_own_kernel(span: AnySpan) -> bool:
    is_candidate = span.name.startswith("triton") if span.kind == RANGE else span.kind in (FUNCTION, LAYER)
    return is_candidate and (not span.children if span.kind == LAYER else computes_out_of_sight(span))


def add_kernels(window: AnySpan, work: DeviceWork) -> None:
    """Adds a kernel to `work`, and a launch to the spans, for each stretch that the events timed."""
    _Queue(work).replay(window)
