"""Defers Ctrl-C and SIGTERM while the profiler's own code runs, during a sampled step.

A signal's handler runs wherever Python happens to be. Inside our bookkeeping its exception would leave torch half
patched, and inside torch's profiler or a finalizer it would be lost. So there it waits until that code has returned.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Handler = Callable[[int, "FrameType | None"], object]

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Our recursion limit is no round number, so that one which the script sets meanwhile is not taken for it.
_EXTRA_FRAMES = 137
_deferring: set[CodeType] = set()
_recursion_limits: list[int] = []  # The user's and ours, between `install` and `uninstall`.
pending: list[tuple[_Handler, int]] = []
"""The handlers and numbers of the signals that are waiting."""


def deferring(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function in which signals wait, once `install` has been called. It should `deliver` them as it ends."""
    _deferring.add(function.__code__)
    return function


def install() -> None:
    """Puts our handlers in front of the user's, and raises the recursion limit. A second call does nothing."""
    if not _recursion_limits:
        # Our wrapper adds a frame to the three of each layer's call, and attribution follows the calls down.
        limit = sys.getrecursionlimit()
        _recursion_limits[:] = limit, min(2 * limit + _EXTRA_FRAMES, 2**31 - 1)
        sys.setrecursionlimit(_recursion_limits[1])
    for number in _SIGNALS if _is_main_thread() else ():
        handler = signal.getsignal(number)
        if callable(handler) and not isinstance(handler, _DeferringHandler):
            signal.signal(number, _DeferringHandler(handler))


def uninstall() -> None:
    """Undoes `install`, except for what the script has changed since."""
    if not _recursion_limits:
        return
    users, ours = _recursion_limits
    if sys.getrecursionlimit() == ours:
        sys.setrecursionlimit(users)
    for number in _SIGNALS if _is_main_thread() else ():
        if isinstance(current := signal.getsignal(number), _DeferringHandler):
            signal.signal(number, current.handler)
    _recursion_limits.clear()  # Last, as a signal that is no longer deferred may cut this short.


def deliver() -> None:
    """Runs the handlers of the signals that have waited, unless the caller's own caller defers them too."""
    caller = sys._getframe(1)
    while pending and _is_main_thread() and not is_deferring(caller.f_back):
        handler, number = pending.pop(0)
        handler(number, caller)


def deliver_soon() -> None:
    """Sends a waiting signal again in a moment, for a caller whose exceptions Python would ignore."""

    def resend() -> None:
        with contextlib.suppress(IndexError):  # It has been delivered meanwhile.
            _thread.interrupt_main(signal.Signals(pending.pop(0)[1]))

    threading.Timer(0.005, resend).start()


def came_from_signal(error: BaseException) -> bool:
    """Returns whether a signal's handler raised the error. A handler is given the frame that it interrupts."""
    entry: TracebackType | None = error.__traceback__
    while entry is not None and (inner := entry.tb_next) is not None:
        code = inner.tb_frame.f_code
        if code.co_flags & 0x04 or code.co_argcount >= 2:  # It takes *args, or enough by name.
            values = inner.tb_frame.f_locals.values()
            if any(item is entry.tb_frame for v in values for item in (v if type(v) is tuple else (v,))):
                return True
        entry = inner
    return False


def is_deferring(frame: FrameType | None) -> bool:
    """Returns whether a frame, or one that called it, is of a `deferring` function."""
    while frame is not None and frame.f_code not in _deferring:
        frame = frame.f_back
    return frame is not None


def is_finalizing(frame: FrameType | None) -> bool:
    """Returns whether a frame runs under a finalizer or a callback of the garbage collector."""
    callbacks = [getattr(callback, "__code__", None) for callback in (weakref.finalize.__call__, *gc.callbacks)]
    while frame is not None and frame.f_code.co_name != "__del__" and frame.f_code not in callbacks:
        frame = frame.f_back
    return frame is not None


class _DeferringHandler:
    """Calls the user's handler at once where that is safe, and otherwise leaves the signal pending."""

    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        pending.append((self.handler, number))
        # A sample puts collections of garbage off, so the next one is long, and a signal is likely to land in it.
        while pending and not is_deferring(frame) and not is_finalizing(frame):
            handler, number = pending.pop(0)
            handler(number, frame)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
