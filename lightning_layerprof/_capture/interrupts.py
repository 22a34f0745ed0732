"""Runs a function on another thread between two of its bytecodes, for a step that calls none of our code.

The main thread gets a pending call. Other threads have none, so they get a callback of `sys.monitoring`, or before
Python 3.12 a trace function. Either takes itself off at once.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._torch import dynamo, signals
from .heap import without_garbage_collection

# Under these, one of torch's own ranges is open, or our bookkeeping is half done.
_MODULES_WITH_RANGES = ("torch.autograd.", "torch._ops", "torch._library", "torch.jit", "torch._functorch._aot")
_FUNCTIONS_IN_OPERATORS = ("__torch_dispatch__", "pack_hook", "pack", "pack_to_cpu")
_TOOL_ID, _TOOL_NAME = 4, "lightning_layerprof"  # The ids 0, 1, 2 and 5 are reserved for other tools.
_monitoring: Any = getattr(sys, "monitoring", None)
_waiting: dict[int, Callable[[FrameType | None], object]] = {}  # By thread.
_local = threading.local()


class _ThreadState:
    """The address of the interpreter's record of a thread. This object goes when the thread ends."""

    def __init__(self) -> None:
        self.address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()


class InterruptibleThread:
    """Lets other threads look at, and interrupt, the thread on which this was made."""

    def __init__(self) -> None:
        if not hasattr(_local, "state"):
            _local.state = _ThreadState()
        self.ident, self._state = threading.get_ident(), weakref.ref(_local.state)
        self._has_debugger = sys.gettrace() is not None

    def running_function(self) -> str | None:
        """Returns the name of the innermost Python function on the thread, if there is one."""
        with without_garbage_collection():  # A collection can deadlock `_current_frames`.
            frame = sys._current_frames().get(self.ident)
            return frame.f_code.co_name if frame else None

    def call_soon(self, action: Callable[[FrameType | None], object]) -> None:
        """Has the thread call `action` with the frame that this interrupts.

        Nothing happens if a call is waiting already, or if it would replace another tool's callback.
        """
        if self.ident in _waiting or (state := self._state()) is None:
            return
        callbacks: tuple[Callable[..., object], ...] = _run_waiting, _on_pending_call, _on_trace, _on_jump
        for function in callbacks:
            dynamo.never_compiled(function)
        _waiting[self.ident] = action
        if self.ident == threading.main_thread().ident:
            if ctypes.pythonapi.Py_AddPendingCall(_PENDING_CALL, None):  # Python's queue is full.
                del _waiting[self.ident]
        elif _monitoring is None and not self._has_debugger:
            ctypes.pythonapi._PyEval_SetTrace(ctypes.c_void_p(state.address), _TRACE_FUNCTION, None)
        elif _monitoring is not None and _monitoring.get_tool(_TOOL_ID) is None:
            _monitoring.use_tool_id(_TOOL_ID, _TOOL_NAME)
            _monitoring.register_callback(_TOOL_ID, _monitoring.events.JUMP, _on_jump)
            _monitoring.set_events(_TOOL_ID, _monitoring.events.JUMP)
        else:
            del _waiting[self.ident]


def cancel_all() -> None:
    """Forgets the calls that are waiting."""
    _waiting.clear()
    _stop_monitoring()


def is_inside_torch(frame: FrameType | None, saw_compiled_code: bool) -> bool:
    """Returns whether torch called that frame from within an operator, a custom function or a compiled function."""
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_MODULES_WITH_RANGES) or frame.f_code.co_name in _FUNCTIONS_IN_OPERATORS:
            return True
        if saw_compiled_code and module == "torch._dynamo.eval_frame":
            return True
        frame = frame.f_back
    return False


def is_inside_profiler(frame: FrameType | None) -> bool:
    """Returns whether that frame is our own, or runs under our own code or a finalizer."""
    is_ours = frame is None or (frame.f_globals.get("__name__") or "").startswith("lightning_layerprof")
    return is_ours or signals.is_deferring(frame) or signals.is_finalizing(frame)


def _stop_monitoring() -> None:
    if _monitoring is not None and _monitoring.get_tool(_TOOL_ID) == _TOOL_NAME:
        _monitoring.set_events(_TOOL_ID, 0)
        _monitoring.free_tool_id(_TOOL_ID)


def _run_waiting(interrupted: FrameType | None) -> int:
    try:
        if (action := _waiting.get(threading.get_ident())) is not None:
            action(interrupted)
    finally:
        _waiting.pop(threading.get_ident(), None)
        if signals.pending:
            signals.deliver_soon()
    return 0


@signals.deferring
def _on_pending_call(_: object) -> int:
    return _run_waiting(sys._getframe().f_back)


def _on_trace(*_: object) -> int:
    sys.settrace(None)
    return _run_waiting(sys._getframe().f_back)


def _on_jump(*_: object) -> None:
    """Every thread calls this in each of its loops, until the one that we want has done so."""
    if (ident := threading.get_ident()) in _waiting and ident != threading.main_thread().ident:
        _stop_monitoring()
        _run_waiting(sys._getframe().f_back)


_PENDING_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_on_pending_call)
_TRACE_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, ctypes.c_int, ctypes.c_void_p)(_on_trace)
