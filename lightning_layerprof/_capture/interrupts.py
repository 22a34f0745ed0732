"""Runs a function on the main thread between two of its bytecodes, for a step that gives us no other turn."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from types import FrameType

from .._torch import dynamo, signals

# Under these, one of torch's own ranges is open, or our bookkeeping is half done.
_MODULES_WITH_RANGES = ("torch.autograd.", "torch._ops", "torch._library", "torch.jit", "torch._functorch._aot")
_FUNCTIONS_IN_OPERATORS = ("__torch_dispatch__", "pack_hook", "pack", "pack_to_cpu")
_waiting: list[Callable[[FrameType | None], object]] = []


def call_on_main_thread(action: Callable[[FrameType | None], object]) -> None:
    """Has Python call `action` soon, with the frame that it interrupts. Any thread may ask."""
    if not _waiting:
        dynamo.never_compiled(_run)
        _waiting.append(action)
        if ctypes.pythonapi.Py_AddPendingCall(_CALLBACK, None):  # Python's queue is full.
            _waiting.clear()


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
def _run(_: object) -> int:
    try:
        _waiting[0](sys._getframe().f_back)
    finally:
        _waiting.clear()
        if signals.pending:
            signals.deliver_soon()
    return 0


_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_run)
