"""Tells a slow step from ordinary jitter, and notices if sampling slows the steps that are not sampled."""

from __future__ import annotations

import statistics
from collections import deque

from .._data.records import Shapes, batch_length

_MS = 10**6
_RECENT, _LEAST_RECENT, _RENEWED_EVERY = 64, 5, 8
_LEAST_LOST_NS = 20 * _MS
_LEAST_LOST_IF_SAMPLED_NS = 250 * _MS  # Its length is an estimate, and calling it slow takes it out of the means.
_STALL_NS = 100 * _MS
_NEW_NORMAL_AFTER = 100  # Slow steps in a row.
_NEIGHBOURS = 8
_STEPS_TO_JUDGE = 20
_TOLERATED = 1.1


class SlowStepDetector:
    """Compares each training step with the recent ones."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._added = self._typical_ns = self._limit_ns = 0
        self._streak = self._streak_lost_ns = 0

    @property
    def is_stalled(self) -> bool:
        """Whether the latest steps were slow, and have lost enough time to be worth a sample."""
        return self._streak_lost_ns >= _STALL_NS

    def record(self, duration_ns: int, was_sampled: bool) -> int:
        """Takes in the next step. Returns how much longer than usual it took if it was slow, and otherwise 0."""
        least = _LEAST_LOST_IF_SAMPLED_NS if was_sampled and not self.is_stalled else _LEAST_LOST_NS
        excess = duration_ns - self._typical_ns
        lost = excess if 0 < self._limit_ns <= duration_ns and excess >= least else 0
        self._streak, self._streak_lost_ns = (self._streak + 1, self._streak_lost_ns + lost) if lost else (0, 0)
        if self._streak > _NEW_NORMAL_AFTER:
            self._recent.clear()
            self._limit_ns = 0
        # A stall is left out of what is usual. Its first step is not, so that what recurs often becomes usual.
        if self._streak <= 1:
            self._remember(duration_ns)
        return lost

    def _remember(self, duration_ns: int) -> None:
        self._recent.append(duration_ns)
        self._added += 1
        count = len(self._recent)
        if count >= _LEAST_RECENT and (count < _RECENT or self._added % _RENEWED_EVERY == 0):
            ordered = sorted(self._recent)
            self._typical_ns = ordered[count // 2]
            self._limit_ns = max(2 * self._typical_ns, 3 * ordered[9 * count // 10 - 1] // 2)


class UnsampledSteps:
    """The lengths of the latest ordinary steps, which a sample's times are checked against."""

    def __init__(self) -> None:
        self._latest: deque[tuple[int, Shapes]] = deque(maxlen=_RECENT)  # Each with its batch.
        self._before_ns: float | None = None
        self._after: list[int] | None = None
        self.slowdown: float | None = None  # The factor since the first sample, if it is too large.

    def typical_ns(self, batch: Shapes) -> int | None:
        """Returns the median of the latest that had a batch of those shapes, or None if none had."""
        alike = [ns for ns, its_batch in self._latest if its_batch == batch][-_NEIGHBOURS:]
        return round(statistics.median(alike)) if alike else None

    @property
    def usual_batch(self) -> Shapes:
        """The shapes of a batch of middle length among the latest."""
        batches = sorted((batch for _, batch in self._latest), key=batch_length)
        return batches[len(batches) // 2] if batches else ()

    def record(self, duration_ns: int, batch: Shapes = ()) -> None:
        """Takes in a step that was neither sampled nor slow."""
        self._latest.append((duration_ns, batch))
        if self._after is not None and self._before_ns:
            self._after.append(duration_ns)
            if len(self._after) == _STEPS_TO_JUDGE:
                slowdown, self._after = statistics.median(self._after) / self._before_ns, None
                self.slowdown = slowdown if slowdown > _TOLERATED else None

    def sample_begins(self, queued_ns: int) -> None:
        """The host runs ahead of a GPU at first, so what is still queued at the first sample belongs to these steps."""
        if self._latest and self._before_ns is None:
            share = queued_ns // len(self._latest)
            self._latest = deque(((ns + share, batch) for ns, batch in self._latest), _RECENT)
            self._before_ns, self._after = max(self._latest)[0], []  # They are few, so take the slowest.
