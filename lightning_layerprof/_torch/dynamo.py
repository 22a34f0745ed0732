"""Keeps Dynamo from compiling our code, or from noticing it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from torch import nn

from .names import look_up

_P = ParamSpec("_P")
_R = TypeVar("_R")
FEATURE = "compiled code"


def never_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Has Dynamo pass over this function's frame. It still compiles what the function calls."""
    with contextlib.suppress(Exception):  # Each sample has a note of it.
        _skip(function.__code__)
    return function


_skipped: set[int] = set()


def _skip(code: Any) -> None:
    if id(code) not in _skipped:
        look_up(FEATURE).skip_code(code)
        _skipped.add(id(code))


def frame_switch() -> Callable[[object], object]:
    """Returns the function that sets what evaluates this thread's frames. That takes None for plain Python."""
    try:
        switch: Callable[[object], object] = look_up(FEATURE).set_eval_frame
        switch(switch(None))
    except Exception:  # Each sample has a note of it.
        return bool
    return switch


def module_calls_on_stack(stop_at: str) -> list[dict[str, Any]]:
    """Returns the locals of each `Module.__call__` since the function named `stop_at`, outermost first."""
    calls = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != stop_at:
        if frame.f_code is nn.Module._wrapped_call_impl.__code__:
            calls.append(frame.f_locals)
        frame = frame.f_back
    return calls[::-1]
