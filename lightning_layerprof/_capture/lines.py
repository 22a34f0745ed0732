"""Looks from a thread of its own at which line the step is running. It sleeps without the interpreter's lock."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from functools import lru_cache
from time import perf_counter_ns
from types import FrameType

from .._events import Tick
from .heap import without_garbage_collection

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.002, 0.01
_MOST_TICKS = 100_000
_OURS, _FRAMEWORK, _LIBRARY, _USERS = range(4)  # The more a line is the user's own, the better it explains.
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")


@lru_cache(maxsize=4096)
def _rank_of(path: str) -> int:
    if path.startswith(_PACKAGE):
        return _OURS
    _, found, inside = path.rpartition(f"-packages{os.sep}")
    if found:
        return _FRAMEWORK if inside.partition(os.sep)[0] in _FRAMEWORKS else _LIBRARY
    return _FRAMEWORK if path.startswith((sysconfig.get_path("stdlib"), "<frozen")) else _USERS


def is_users(path: str) -> bool:
    """Returns whether a source file is the user's own, and not that of a library or of Python."""
    return _rank_of(path) == _USERS


def is_ours(path: str) -> bool:
    """Returns whether a source file is part of this package."""
    return _rank_of(path) == _OURS


def frames_now() -> set[tuple[int, int]]:
    """Returns the identity and position of each running frame."""
    return {(id(frame), frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe())}


class LineWatch:
    """Runs from its construction to `stop`.

    Args:
        ticks: The list that gets what it sees, with the times of `perf_counter_ns`.
        outside: `frames_now` as the step began. One that has not moved since, such as `fit`'s caller, explains nothing.
        on_look: Gets the name of the innermost function after each look, on the watching thread.
    """

    def __init__(self, ticks: list[Tick], outside: set[tuple[int, int]], on_look: Callable[[str | None], None]) -> None:
        self._ticks = ticks
        self._at_start = outside
        self._on_look = on_look
        self._watched = threading.get_ident()
        self._running = threading.Lock()
        self._running.acquire()
        self._thread = threading.Thread(target=self._watch, name="layerprof lines", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Ends the thread, and waits for it."""
        self._running.release()
        self._thread.join()

    def _watch(self) -> None:
        began, pause = perf_counter_ns(), _SHORTEST_PAUSE_S
        while not self._running.acquire(timeout=pause):
            woke = perf_counter_ns()
            # A collection would free the user's tensors on this thread, and can deadlock `_current_frames`.
            with without_garbage_collection():
                place = self._place_of(frame := sys._current_frames().get(self._watched))
                function, frame = frame and frame.f_code.co_name, None
            self._on_look(function)
            held_ns = perf_counter_ns() - woke
            if place is not None and len(self._ticks) < _MOST_TICKS:
                self._ticks.append(Tick(woke, *place, held_ns))
            # Taking the interpreter's lock costs the step more than we can measure, so slow looks are spaced out.
            pause = min(max((woke - began) / 50e9, 50e-9 * held_ns, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)

    def _place_of(self, frame: FrameType | None) -> tuple[str, str] | None:
        """Returns the line and function of the innermost frame that is the user's, or else of the nearest to that."""
        best, best_rank = None, _OURS
        while frame is not None and best_rank < _USERS and (id(frame), frame.f_lasti) not in self._at_start:
            if (rank := _rank_of(frame.f_code.co_filename)) > best_rank:
                best, best_rank = frame, rank
            frame = frame.f_back
        return best and (f"{os.path.basename(best.f_code.co_filename)}:{best.f_lineno}", best.f_code.co_name)
