"""Makes our callbacks safe to run in the middle of the user's step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from . import dynamo, signals

_P = ParamSpec("_P")
_R = TypeVar("_R")


def raise_error(error: Exception) -> None:
    """An `on_error` for callbacks that do not run in the user's training."""
    raise error


class CallbackGuard:
    """Wraps a callback so that Dynamo does not compile it, signals wait for it, and its errors stay out of the step.

    Args:
        on_error: Gets any exception of a callback, which then returns None. By default the exception is raised.
    """

    def __init__(self, on_error: Callable[[Exception], None] = raise_error) -> None:
        self._on_error = on_error
        self._switch = dynamo.frame_switch()

    def __call__(self, callback: Callable[_P, _R], may_raise: bool = True) -> Callable[_P, _R | None]:
        """Returns the guarded callback.

        Args:
            callback: Any function of ours.
            may_raise: False where Python would ignore an exception. Waiting signals are then left to a later callback.
        """
        switch, on_error, pending = self._switch, self._on_error, signals.pending

        @dynamo.never_compiled
        @signals.deferring
        def guarded(*args: Any, **kwargs: Any) -> Any:
            evaluator = switch(None)
            try:
                return callback(*args, **kwargs)
            except Exception as error:
                on_error(error)
            finally:
                try:
                    if pending and may_raise:
                        signals.deliver()
                finally:
                    switch(evaluator)

        return guarded

    def is_compiled_code_running(self) -> bool:
        """Returns whether this thread is inside a function that torch.compile made."""
        evaluator = self._switch(None)
        self._switch(evaluator)
        return evaluator is not None and self._switch is not bool
