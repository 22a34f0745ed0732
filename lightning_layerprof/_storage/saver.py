"""Keeps the saved profile less than a minute behind, without writing it after every sample."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from .._data.records import ProfileData

INTERVAL_S = 20.0
BACKSTOP_S = 45.0


class Saver:
    """The training thread saves between steps. If it is busy or stuck for too long, a timer's thread does.

    Args:
        write: Writes a profile, and reports its own errors.
        now: The clock, in nanoseconds.
    """

    def __init__(self, write: Callable[[ProfileData], None], now: Callable[[], int]) -> None:
        self._write, self._now = write, now
        self._lock = threading.Lock()
        self._unsaved: ProfileData | None = None
        self._next_at = -math.inf
        self._timer: threading.Timer | None = None

    def is_due(self) -> bool:
        """Returns whether something is unsaved, and the last save is long enough ago."""
        return self._unsaved is not None and self._now() >= self._next_at

    def offer(self, data: ProfileData) -> None:
        """Saves the profile now if that is due, and otherwise within BACKSTOP_S."""
        with self._lock:
            self._unsaved = data
            is_due = self.is_due()
            if not is_due and self._timer is None:
                self._timer = threading.Timer(BACKSTOP_S, self.save)
                self._timer.daemon = True
                self._timer.start()
        if is_due:
            self.save()

    def save(self, data: ProfileData | None = None) -> None:
        """Saves that profile, or the last one that was offered."""
        with self._lock:
            data, self._unsaved = data or self._unsaved, None
            self._next_at = self._now() + 1e9 * INTERVAL_S
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if data is not None:
                self._write(data)
