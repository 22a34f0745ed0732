"""Brings the spans of all threads into one tree, by thread and time.

torch's own tree cannot be used for this: it leaves the backward thread under the first range that waited for it, and
lets other threads' runtime calls close the main thread's ranges.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from operator import attrgetter
from typing import cast

from .._events import ALLOCATION, FUSED, LAUNCH, NEVER, NODE, OP, RANGE, Allocation, AnySpan, Recording, Span

_start, _end, _kind = map(attrgetter, ("start", "end", "kind"))


def grow_tree(recording: Recording) -> list[AnySpan]:
    """Fills the children of the window, and of all spans in it. Returns what ran beside the step."""
    window = recording.window
    by_thread = defaultdict(list)
    for span in (window, *recording.spans):
        by_thread[span.thread].append(span)
    outermost = sorted((span for spans in by_thread.values() for span in nest(spans)), key=_start)
    beside = [span for span in outermost if span is not window and not _attach_backward_node(span, window)]
    if FUSED in map(_kind, recording.spans):
        for holder in [span for span in recording.spans if span.kind != OP and FUSED in map(_kind, span.children)]:
            _extend_marks(holder)
    return beside


def nest(spans: list[AnySpan]) -> list[AnySpan]:
    """Nests one thread's spans, and returns the outermost ones. Of two alike, the first holds the second."""
    spans.sort(key=_end, reverse=True)
    spans.sort(key=_start)
    top: AnySpan = Span(RANGE, "", 0, NEVER, 0, None)
    innermost, around = top, list[AnySpan]()
    for span in spans:
        is_instant = span.kind in (ALLOCATION, LAUNCH)
        while span.start >= innermost.end and not (is_instant and span.end <= innermost.end):
            innermost = around.pop()
        parent = innermost
        while parent.kind == OP and parent.children and parent.children[-1].kind == OP:
            if parent.children[-1].end <= span.start:
                break
            parent = parent.children[-1]  # A reader has nested these already.
        if parent.children:
            _list_of(parent).append(span)
        else:
            parent.children = [span]
        if not is_instant:
            around.append(innermost)
            innermost = span
    return list(top.children)


def _list_of(span: AnySpan) -> list[AnySpan]:
    return cast("list[AnySpan]", span.children)


def _attach_backward_node(span: AnySpan, host: AnySpan) -> bool:
    """Moves a backward node of another thread to where the step's thread waits for it."""
    if span.kind != NODE or not host.start <= span.start <= host.end:
        return False
    while True:
        position = bisect_right(host.children, span.start, key=_start)
        before = host.children[position - 1] if position else None
        # A node that contains it belongs to another thread, and waits for it or runs beside it.
        if before is None or before.end < span.end or before.kind in (OP, NODE):
            host.children = host.children or []
            _list_of(host).insert(position, span)
            return True
        host = before


def _extend_marks(parent: AnySpan) -> None:
    """Compiled code only marks where each kernel call begins. This makes each mark a span up to the next."""
    children: list[AnySpan] = []
    current = None
    waiting: list[AnySpan] = []  # The wrapper allocates a kernel's results before it reaches the mark.
    for child in parent.children:
        if child.kind == FUSED:
            if current is not None:
                current.end = child.start
            current = child
            child.end, child.children, waiting = parent.end, waiting, []
            children.append(child)
        elif isinstance(child, Allocation) and child.nbytes > 0:
            waiting.append(child)
        else:
            (children if current is None else _list_of(current)).append(child)
    (children if current is None else _list_of(current)).extend(waiting)
    parent.children = children
