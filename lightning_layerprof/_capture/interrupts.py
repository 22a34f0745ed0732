"""Runs a function on another thread between two of its bytecodes, for a step that calls none of our code.

Python can do that only for the main thread. Any other thread gets a trace function, which takes itself off at once.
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

# Under these, one of torch's own ranges is open, or our bookkeeping is half done.
_MODULES_WITH_RANGES = ("torch.autograd.", "torch._ops", "torch._library", "torch.jit", "torch._functorch._aot")
_FUNCTIONS_IN_OPERATORS = ("__torch_dispatch__", "pack_hook", "pack", "pack_to_cpu")
_TRACES_ALL_THREADS = sys.version_info >= (3, 12)  # Later versions cannot set one thread's trace function.
_waiting: dict[int, Callable[[FrameType | None], object]] = {}  # By thread.
_local = threading.local()


class _ThreadState:
    """The address of the interpreter's record of a thread. This object goes when the thread ends."""

    def __init__(self) -> None:
        self.address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()


class InterruptibleThread:
    """The thread that constructs it."""

    def __init__(self) -> None:
        if not hasattr(_local, "state"):
            _local.state = _ThreadState()
        self._ident, self._state = threading.get_ident(), weakref.ref(_local.state)
        self._is_traced = sys.gettrace() is not None or threading.gettrace() is not None

    def call_soon(self, action: Callable[[FrameType | None], object]) -> None:
        """Has the thread call `action` with the frame that this interrupts. Any thread may ask.

        Nothing happens if a call is waiting already, or if it would take a debugger's trace function away.
        """
        is_main, state = self._ident == threading.main_thread().ident, self._state()
        if self._ident in _waiting or state is None or (self._is_traced and not is_main):
            return
        dynamo.never_compiled(_run)
        dynamo.never_compiled(_on_trace)
        _waiting[self._ident] = action
        if is_main:
            if ctypes.pythonapi.Py_AddPendingCall(_PENDING_CALL, None):  # Python's queue is full.
                del _waiting[self._ident]
        elif _TRACES_ALL_THREADS:
            ctypes.pythonapi.PyEval_SetTraceAllThreads(_TRACE_FUNCTION, None)
        else:
            ctypes.pythonapi._PyEval_SetTrace(ctypes.c_void_p(state.address), _TRACE_FUNCTION, None)


def cancel_all() -> None:
    """Forgets the calls that are waiting, as a trace function that is left on an idle thread slows all threads."""
    has_trace_function = any(ident != threading.main_thread().ident for ident in list(_waiting))
    _waiting.clear()
    if has_trace_function and _TRACES_ALL_THREADS:
        ctypes.pythonapi.PyEval_SetTraceAllThreads(None, None)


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


@signals.deferring
def _run(_: object, depth: int = 1) -> int:
    try:
        if (action := _waiting.get(threading.get_ident())) is not None:
            action(sys._getframe(depth - 1).f_back)
    finally:
        _waiting.pop(threading.get_ident(), None)
        if signals.pending:
            signals.deliver_soon()
    return 0


@signals.deferring
def _on_trace(*_: Any) -> int:
    sys.settrace(None)
    if _TRACES_ALL_THREADS and threading.get_ident() in _waiting:
        ctypes.pythonapi.PyEval_SetTraceAllThreads(None, None)
    return _run(None, depth=2)


_PENDING_CALL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_run)
_TRACE_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, ctypes.c_int, ctypes.c_void_p)(_on_trace)
