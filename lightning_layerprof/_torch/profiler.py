"""Starts and stops torch's profiler, as cheaply and as quietly as it allows."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.autograd import profiler

from .names import look_up

_LIGHT_START = "light start"
DROPPING = "dropping events"
# torch warns that it cannot find the events which Kineto was told to drop.
_NOT_IN_KINETO = ("ignore", re.compile("Failed to recover relationship between all profiler"), UserWarning, None, 0)


class TorchProfiler:
    """Records from its construction on.

    Args:
        device_type: That of an accelerator to be timed, or None.
        with_kernels: Whether to trace its kernels. If not, pairs of its events time the operators.
        with_shapes: Whether to record the operators' arguments.
        disable: Gets the name of an optional feature that has failed, and its error.
    """

    def __init__(
        self, device_type: str | None, with_kernels: bool, with_shapes: bool, disable: Callable[[str, Exception], None]
    ) -> None:
        use_kineto = with_kernels or device_type is None
        self._profile: Any = profiler.profile(
            use_device=device_type, use_kineto=use_kineto, record_shapes=with_shapes, profile_memory=True
        )
        # On leaving, torch would synchronize the current device, which need not be ours. We have done that by then.
        self._profile.use_device = None
        self._call: Callable[..., object] = lambda function, _: function()
        self._drops, self._has_given_way = 0, False
        with _kineto_silenced():
            if with_kernels or not self._start_without_kineto(disable):
                self._profile.__enter__()

    def _start_without_kineto(self, disable: Callable[[str, Exception], None]) -> bool:
        """Kineto's copy of each event serves only to find its kernels. It costs a third of torch's time, and CUPTI."""
        activities, self._profile.kineto_activities = self._profile.kineto_activities, set()
        try:
            private = look_up(_LIGHT_START)
            # This turns the warnings of torch's C++ into Python's. They would go straight to the terminal.
            private.disabled_torch_function_impl(tuple, ())
            private.prepare_trace(self._profile)
        except Exception as error:
            self._profile.entered = False
            disable(_LIGHT_START, error)
            return False
        finally:
            self._profile.kineto_activities = activities
        private.start_trace(self._profile)
        self._call = private.disabled_torch_function_impl
        return True

    def drop_events(self) -> None:
        """Records no more on this thread, and has `stop` return no events. Reading them takes ten times their memory.

        Inside a backward pass this lasts until the node ends, as autograd then puts the thread's settings back.
        """
        private = look_up(DROPPING)
        if private.profiler_enabled():
            # This takes any kind of profiler off its thread, and is the only call that does not read the events.
            private.disable_profiler_legacy(private.ProfilerDisableOptions(True, False))
            self._drops += 1

    def give_way(self) -> None:
        """Frees Kineto for a profiler that is about to start on this thread, which is not the one being recorded."""
        private = look_up(DROPPING)
        if not self._has_given_way and not private.profiler_enabled():
            self._has_given_way = True
            private.start_trace(self._profile)
            self._exit()

    def stop(self) -> Any:
        """Ends the recording, and returns torch's results."""
        if self._drops or self._has_given_way:
            private = look_up(DROPPING)
            self.drop_events()
            if self._drops > 1:
                # Autograd has put back a callback whose handle torch no longer has. It would double later events.
                private.clear_callbacks()
            if self._has_given_way:
                return None
            private.start_trace(self._profile)  # Kineto is still tracing, and only the end of a recording stops it.
        return self._exit()

    def _exit(self) -> Any:
        # Not through `catch_warnings`, after which Python repeats every warning that it has shown.
        filters: Any = warnings.filters
        filters.insert(0, _NOT_IN_KINETO)
        try:
            self._call(partial(self._profile.__exit__, None, None, None), ())
        finally:
            filters.remove(_NOT_IN_KINETO)
        return self._profile.kineto_results


@contextlib.contextmanager
def _kineto_silenced() -> Iterator[None]:
    """Kineto reads its level once, as it first starts. Only level 6 stops its two lines per recording."""
    if "KINETO_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        yield
    finally:
        del os.environ["KINETO_LOG_LEVEL"]
