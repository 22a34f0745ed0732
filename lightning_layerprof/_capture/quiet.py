"""Keeps the profiler's own log lines off the terminal, and nobody else's."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator

import torch

_ALLOCATOR_WARNING = b"Memory block of unknown size"
_WARNING_PERIOD = 1000
_BATCH = 25


@contextlib.contextmanager
def kineto_silenced() -> Iterator[None]:
    """Kineto reads its level once, as it first starts. Only level 6 stops its two lines per recording."""
    if "KINETO_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        yield
    finally:
        del os.environ["KINETO_LOG_LEVEL"]


class AllocatorWarning:
    """The CPU allocator logs every 1,000th free of a block that is older than the recording, and has no switch.

    So we free blocks of our own until it has logged, catch that one line, and leave the step a fresh allowance.
    """

    def __init__(self) -> None:
        self._blocks: list[torch.UntypedStorage] = []

    def prepare(self) -> None:
        """Before the profiler starts."""
        # Some addresses are known from an earlier recording, and do not count.
        missing = _WARNING_PERIOD + 8 * _BATCH - len(self._blocks)
        self._blocks += [torch.UntypedStorage(1, device="cpu") for _ in range(missing)]

    def use_up(self) -> None:
        """After it has started."""
        with contextlib.suppress(OSError), _scratch_file() as scratch:
            terminal = os.dup(2)
            try:
                os.dup2(scratch, 2)
                while self._blocks and not os.fstat(scratch).st_size:
                    del self._blocks[-_BATCH:]
            finally:
                os.dup2(terminal, 2)
                os.close(terminal)
            os.lseek(scratch, 0, os.SEEK_SET)
            lines = os.read(scratch, os.fstat(scratch).st_size).splitlines(keepends=True)
            if of_other_threads := b"".join(line for line in lines if _ALLOCATOR_WARNING not in line):
                os.write(2, of_other_threads)


@contextlib.contextmanager
def _scratch_file() -> Iterator[int]:
    with open(os.memfd_create("layerprof"), "rb+") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        yield file.fileno()
