"""Reads the variables of running functions, and of those that an error has left."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Returns a copy of a frame's variables. That is empty for a function which may hold its own `locals()`."""
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_function and "locals" in frame.f_code.co_names and sys.version_info < (3, 13):
        return {}  # Reading them would change that dict.
    values = frame.f_locals
    if not is_function:
        return dict(values) if type(values) is dict else {}  # The body of a class may have the user's own mapping.
    copy = dict(values)
    if type(values) is dict:
        values.clear()  # Before Python 3.13 this is a copy too, which would keep the tensors alive with the frame.
    return copy
