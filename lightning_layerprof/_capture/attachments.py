"""All that is attached to torch and Python for one step, and when each part comes off."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from .._torch import dynamo
from .._torch.guard import CallbackGuard
from .._torch.names import look_up, note_on_failure
from .._torch.patches import Patches


class Attachments:
    """The patches of one recording, and the notes on the optional features that have failed.

    Args:
        on_error: Gets any exception of a callback that `guard` has wrapped.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.guard = CallbackGuard(on_error)
        self.plain = Patches(self.guard)
        # Dynamo would compile again on seeing these, so they are lifted while compiled code runs.
        self.hidden_from_dynamo = Patches(self.guard)
        self.while_profiling = Patches(self.guard)  # torch's profiler can outlast the others.
        self.notes: dict[str, str] = {}  # By the feature that they are about.
        self.saw_compiled_code = False
        self._adopted: list[Patches] = []
        self._threads_in_dynamo: set[int] = set()

    @property
    def is_in_compiled_code(self) -> bool:
        """Whether any thread is running compiled code now."""
        return bool(self._threads_in_dynamo)

    def disable(self, feature: str, error: Exception) -> None:
        """Notes that the sample lacks a feature of `_torch.names`, and why."""
        self.notes.setdefault(feature, note_on_failure(feature, error))

    def run_or_disable(self, feature: str, action: Callable[..., object], *arguments: Any) -> None:
        """Calls `action`. If it fails, the sample goes on without the feature."""
        try:
            action(*arguments)
        except Exception as error:
            self.disable(feature, error)

    def adopt(self, patches: Patches) -> None:
        """Hides an adapter's patches from Dynamo too, and undoes them if the step is abandoned."""
        if patches not in self._adopted:
            self._adopted.append(patches)

    def watch_dynamo(self) -> None:
        """Starts to lift patches while compiled code runs. Call it last, as such code may be running already."""
        private, tell = look_up(dynamo.FEATURE), self.guard(self._on_dynamo, may_raise=False)
        original = private.maybe_set_eval_frame

        # Not through `wrap`, whose guard would put back the evaluator that this call sets.
        def switch(callback: object) -> object:
            tell(callback is not None)
            return original(callback)

        private.skip_code(switch.__code__)
        private.set_eval_frame(private.set_eval_frame(None))
        self.plain.replace(sys.modules["torch._dynamo.eval_frame"], "_maybe_set_eval_frame", switch)
        tell(self.guard.is_compiled_code_running())

    def detach(self, with_adopted: bool = False) -> None:
        """Undoes all but `while_profiling`."""
        for patches in (self.plain, self.hidden_from_dynamo, *(self._adopted if with_adopted else ())):
            patches.undo()

    def _on_dynamo(self, is_entering: bool) -> None:
        threads = self._threads_in_dynamo
        (threads.add if is_entering else threads.discard)(threading.get_ident())
        self.saw_compiled_code |= is_entering
        for patches in (self.hidden_from_dynamo, *self._adopted):
            self.run_or_disable(dynamo.FEATURE, patches.lift if threads else patches.put_back)
