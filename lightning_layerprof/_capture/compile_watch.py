"""Notices compilation, for as long as a run is being profiled."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from .._torch import dynamo, inductor
from .._torch.names import look_up
from .._torch.patches import Patches

_log = logging.getLogger(__name__)


class CompileWatch:
    """Listens to Dynamo. Inductor is slow to import, so it is only touched once something is compiled.

    Args:
        on_compile: Called before Dynamo traces a frame.
        annotate: Whether Inductor should note in its code which layers each kernel came from.
    """

    def __init__(self, on_compile: Callable[[], None], annotate: bool) -> None:
        self._on_compile = on_compile
        self._annotate = annotate
        self._patches = Patches()
        self._tried = False
        self._listener = self._before_compile
        self._listeners: list[Callable[..., None]] = []
        self.why_unmapped = (
            "it was compiled before profiling began or not by Inductor, or it runs eagerly or as a CUDA graph"
            if annotate
            else "compiled_layers is off"
        )

    def keep_watching(self) -> None:
        """Registers with Dynamo, unless that is done. `torch.compiler.reset()` forgets its listeners."""
        if self._listener not in self._listeners:
            with contextlib.suppress(Exception):  # Each sample has a note of it.
                self._listeners = look_up(dynamo.FEATURE).start_callbacks
            self._listeners.append(self._listener)

    def close(self) -> None:
        """Stops listening, and leaves Inductor as it was."""
        if self._listener in self._listeners:
            self._listeners.remove(self._listener)
        self._patches.undo()
        self._tried = False

    def _before_compile(self, *_: object) -> None:
        self._on_compile()
        if self._annotate and not self._tried:
            self._tried = True
            try:
                supported = inductor.annotate_new_code(self._patches)
            except Exception:
                _log.debug("Could not prepare Inductor", exc_info=True)
                supported = False
            if not supported:
                self.why_unmapped = "this version of torch gives none"
