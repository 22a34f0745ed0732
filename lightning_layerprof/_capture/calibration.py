"""Measures what recording one event and wrapping one call cost, so that this can be taken out of the times."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Mapping
from functools import partial
from itertools import count
from time import perf_counter_ns
from typing import Any

import numpy as np
import torch
from torch import nn

from .._events import LAYER, OWN, AnySpan, RecordingCosts
from .._torch.guard import CallbackGuard
from .._torch.names import look_up
from .._torch.tensors import OWN_OPERATORS, unobserved
from .layer_calls import LayerCalls
from .marks import Marks

_TRIES, _FIRST_TRIES = 5, 25
_KEPT, _PERIOD = 7, 3
_MOST_EVENTS_IN_TRY, _CALLS_IN_TRY = 28, 4
# Kept for good: a block that came and went with each sample would split the free ones that the step reuses.
_filler = np.empty(2**20, dtype=np.uint8)
_recent: deque[tuple[float, float, float]] = deque(maxlen=_KEPT)  # The fields of RecordingCosts.
_samples = count()


class Calibration:
    """Times a few operators just before torch's profiler starts, and again under it."""

    def __init__(self) -> None:
        # A machine's speed drifts, so this is repeated, though not in every sample.
        is_due = len(_recent) < _KEPT or next(_samples) % _PERIOD == 0
        self._tries = _FIRST_TRIES if not _recent else _TRIES if is_due else 0
        self.most_events = self._tries * _MOST_EVENTS_IN_TRY
        with unobserved(look_up(OWN_OPERATORS)):  # Made here, or its events would count among those that we time.
            self._operand = torch.zeros(4, 4, dtype=torch.float32, device="cpu")
        self._extra_ns = -self._typical_ns()
        self._key = ""
        self._wrapper_ns = 0.0, 0.0

    def run_recorded(self, marks: Marks, private: Any) -> None:
        """Times the operators again, and our wrapper of layers. The profiler must be running."""
        if not self._tries:
            return
        self._key = marks.open(OWN)
        self._extra_ns += self._typical_ns()
        marks.close(self._key)
        key = marks.open(OWN)
        self._wrapper_ns = _time_wrapper(self._tries * _CALLS_IN_TRY, marks, private)
        marks.close(key)

    def costs(self, marked: Mapping[str, AnySpan]) -> RecordingCosts:
        """Returns the medians of the latest measurements. `marked` has a piece's spans of our own, by their key."""
        span = marked.get(self._key)
        if span is not None and span.inner_events:
            _recent.append((self._extra_ns * self._tries / span.inner_events, *self._wrapper_ns))
        return RecordingCosts(*(max(0, round(statistics.median(costs))) for costs in zip(*_recent, strict=True)))

    def _typical_ns(self) -> float:
        """Of a mix like a step's: nested operators, views, several operands, numbers as arguments, and allocations."""
        if not self._tries:
            return 0
        with unobserved(look_up(OWN_OPERATORS)):
            x = self._operand
            operators = (partial(x.mul_, 1.0), partial(x.lerp_, x, 0.5), partial(x.addcmul_, x, x), x.sqrt, x.t)
            times = [0] * self._tries
            for attempt in range(self._tries):
                for operator in operators:
                    _filler.fill(0)  # Real operators, too, push the profiler out of the nearest caches.
                    began = perf_counter_ns()
                    operator()
                    times[attempt] += perf_counter_ns() - began
        return statistics.median(times)


def _time_wrapper(repeats: int, marks: Marks, private: Any) -> tuple[float, float]:
    """Returns the time that our wrapper measures as its own around an empty layer, and the time that it misses."""
    with unobserved(look_up(OWN_OPERATORS)):
        layer, x = nn.Identity(), torch.empty(0, 0, device="cpu")
    calls = LayerCalls({id(layer): 1}, private, marks, None, lambda *_: None)
    # Not around `__call__`, as the user's global hooks must not see this layer.
    call_layer, times = calls.wrapped(nn.Identity.forward, CallbackGuard()), []
    for _ in range(repeats):
        began = perf_counter_ns()
        call_layer(layer, x)
        times.append(perf_counter_ns() - began)
    own = [its.detail.outer_ns - its.detail.inner_ns for its in marks.meanings.values() if its.kind == LAYER]
    return statistics.median(own), statistics.median(times) - statistics.median(own)
