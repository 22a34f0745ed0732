"""Turns the profiler's own errors into warnings, so that they stay out of the training."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator

from .._torch.signals import came_from_signal

STRICT_VARIABLE = "LAYERPROF_STRICT"

_log = logging.getLogger("lightning_layerprof")


class ErrorReporter:
    """Warns once about each topic.

    Args:
        strict: Whether to raise errors instead, as `LAYERPROF_STRICT=1` also asks.
    """

    def __init__(self, strict: bool = False) -> None:
        self._strict = strict
        self._reported: set[str] = set()

    def warn_once(self, topic: str, message: str) -> None:
        """Warns, unless there has been a warning on this topic. It never raises, even under `-W error`."""
        if topic in self._reported:
            return
        self._reported.add(topic)
        try:
            warnings.warn(f"lightning_layerprof: {message}", stacklevel=2)
        except Warning as raised:
            _log.warning("%s", raised)

    def report(self, topic: str, doing: str, error: Exception) -> None:
        """Warns that we could not do something. An error that the user's signal handler raised is raised again."""
        if came_from_signal(error) or self._strict or os.environ.get(STRICT_VARIABLE) == "1":
            raise error
        _log.debug("Could not %s", doing, exc_info=error)
        cause = f"{type(error).__name__}: {error}"
        self.warn_once(topic, f"Could not {doing} ({cause}). Training goes on. {STRICT_VARIABLE}=1 raises instead.")

    @contextlib.contextmanager
    def reporting(self, topic: str, doing: str) -> Iterator[None]:
        """Reports any exception of the block, and goes on after it."""
        try:
            yield
        except Exception as error:
            self.report(topic, doing, error)
