"""Tells whether someone else is using torch's profiler, of which a process has only one."""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any

import torch.profiler

from ..._torch.names import look_up
from ..attachments import Attachments
from ..reasons import Abandoned
from .context import Context

FEATURE = "other profilers"


class _Instances:
    """Finds the instances of `torch.profiler.profile`. That is slow, so the heap is searched only for a new one."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._other_references: int | None = None

    def find(self) -> list[Any]:
        kinds = (torch.profiler.profile, *torch.profiler.profile.__subclasses__())
        # Each instance holds a reference to its class.
        references = sum(map(sys.getrefcount, kinds))
        if references - len(self._known) != self._other_references:
            self._known.update(found for found in gc.get_referrers(*kinds) if type(found) in kinds)
            self._other_references = references - len(self._known)
        return list(self._known)


_instances = _Instances()


def is_any_active(attachments: Attachments) -> bool:
    """Returns whether a `torch.profiler.profile` is recording or warming up."""
    try:
        private = look_up(FEATURE)
        was_scheduled = "ProfilerStep" in private.step_dict
        return bool(private.is_profiler_enabled) or (was_scheduled and any(map(_is_warming_up, _instances.find())))
    except Exception as error:
        attachments.disable(FEATURE, error)
        return False


def attach(context: Context) -> None:
    """A second profiler would silently empty the first, so ours stops before another one starts."""
    look_up(FEATURE)
    for name in ("_prepare_trace", "_start_trace"):
        context.attachments.while_profiling.wrap(
            torch.autograd.profiler.profile, name, lambda _: context.abandon(Abandoned.OTHER_PROFILER)
        )


def _is_warming_up(scheduled: Any) -> bool:
    inner: Any = getattr(scheduled, "profiler", None)
    return getattr(inner, "entered", False) and inner.kineto_results is None
