"""Measures what recording one event costs, so that it can be taken out of the times."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Mapping
from functools import partial
from itertools import count
from time import perf_counter_ns

import numpy as np
import torch

from .._events import OWN, AnySpan
from .._torch.names import look_up
from .._torch.tensors import OWN_OPERATORS, unobserved
from .marks import Marks

_TRIES, _FIRST_TRIES = 5, 25
_KEPT, _PERIOD = 7, 3
_MOST_EVENTS_IN_TRY = 24
# Kept for good: a block that came and went with each sample would split the free ones that the step reuses.
_filler = np.empty(2**20, dtype=np.uint8)
_recent_ns: deque[float] = deque(maxlen=_KEPT)
_samples = count()


class Calibration:
    """Times a few operators just before torch's profiler starts, and again under it."""

    def __init__(self) -> None:
        # A machine's speed drifts, so this is repeated, though not in every sample.
        is_due = len(_recent_ns) < _KEPT or next(_samples) % _PERIOD == 0
        self._tries = _FIRST_TRIES if not _recent_ns else _TRIES if is_due else 0
        self.most_events = self._tries * _MOST_EVENTS_IN_TRY
        self._extra_ns = -self._typical_ns()
        self._key = ""

    def run_recorded(self, marks: Marks) -> None:
        """Times the operators again. The profiler must be running."""
        self._key = marks.open(OWN)
        self._extra_ns += self._typical_ns()
        marks.close(self._key)

    def event_cost_ns(self, marked: Mapping[str, AnySpan]) -> int:
        """Returns the cost of one event. `marked` has a piece's spans of our own, by their key."""
        span = marked.get(self._key)
        if span is not None and self._tries and span.inner_events:
            _recent_ns.append(self._extra_ns * self._tries / span.inner_events)
        return max(0, round(statistics.median(_recent_ns or [0])))

    def _typical_ns(self) -> float:
        """Of a mix like a step's: nested operators, views, several operands, numbers as arguments, and allocations."""
        if not self._tries:
            return 0
        with unobserved(look_up(OWN_OPERATORS)):
            x = torch.zeros(4, 4, dtype=torch.float32, device="cpu")
            operators = (partial(x.mul_, 1.0), partial(x.lerp_, x, 0.5), partial(x.addcmul_, x, x), x.sqrt, x.t)
            times = [0] * self._tries
            for attempt in range(self._tries):
                for operator in operators:
                    _filler.fill(0)  # Real operators, too, push the profiler out of the nearest caches.
                    began = perf_counter_ns()
                    operator()
                    times[attempt] += perf_counter_ns() - began
        return statistics.median(times)
