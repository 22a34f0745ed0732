"""The process's heap, in which torch keeps a recording."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator
from functools import cache
from typing import Any

import psutil

# Below this, the next sample's page faults would cost more than the memory is worth.
_MANY_EVENTS = 100_000


class _Usage(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    )


@cache
def _glibc() -> Any:
    library = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if hasattr(library, "mallinfo2"):
        library.mallinfo2.restype = _Usage  # type: ignore[union-attr]
    return library


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Our many short-lived records would set off collections of the whole heap, which cost more than we do."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def process_bytes() -> int:
    """Returns the resident size of this process."""
    return psutil.Process().memory_info().rss


def malloc_bytes() -> int:
    """Returns the bytes that glibc's malloc has handed out, or 0 if it does not tell.

    This shows growth while free memory is reused, which the size of the process does not. It goes through all free
    blocks, which can take milliseconds.
    """
    usage = _glibc().mallinfo2() if hasattr(_glibc(), "mallinfo2") else _Usage()
    return int(usage.uordblks + usage.hblkhd)


def trim_after(events: int) -> None:
    """Gives the system back what a large recording has freed. glibc would keep it, at about 2 KiB an event."""
    if events >= _MANY_EVENTS and _glibc() is not None:
        _glibc().malloc_trim(0)
