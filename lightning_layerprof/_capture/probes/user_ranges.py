"""Follows the ranges that others open with `record_function`, as they must end before torch's profiler stops."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from torch.autograd.profiler import record_function

from ..._events import classify
from ..._torch.names import look_up
from ..._torch.patches import FinishedCall
from ..marks import Meaning
from .context import Context

FEATURE = "open ranges"


def attach(context: Context) -> None:
    """Hands each such range of this thread to the capture's marks, which end it at a cut and open it again."""
    private, marks, thread = look_up(FEATURE), context.marks, threading.get_ident()
    keys: dict[int, str] = {}

    def end(range_: Any) -> None:
        """Its own exit then does nothing."""
        if id(range_) in keys and range_.record is not None:
            with private.DisableTorchFunctionSubclass():
                private.RecordFunction(range_.record)

    def opened(call: FinishedCall) -> None:
        if call.error is None and threading.get_ident() == thread:
            range_ = call.args[0]
            keys[id(range_)] = marks.adopt(Meaning(*classify(range_.name, True), range_.name), partial(end, range_))

    def closes(range_: object, *_: object) -> None:
        marks.close(keys.pop(id(range_), ""))

    context.attachments.hidden_from_dynamo.wrap(record_function, "__enter__", after=opened)
    context.attachments.hidden_from_dynamo.wrap(record_function, "__exit__", before=closes)
