"""Readings of the machine that do not depend on the model: its speed, its load, and its room for more memory."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from pathlib import Path
from time import perf_counter_ns

import numpy as np
import psutil

if sys.platform == "linux":
    import resource

_TRIES = 8
_RESERVE_BYTES = 48 * 2**20
_numbers = np.ones(2**14, dtype=np.float32)
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def workload_ns() -> int:
    """Returns the time of a small fixed workload. The fastest try counts, as another process may interrupt the rest.

    Half of it is arithmetic whose speed depends only on the clock rate. The other half is Python, which also slows
    when another hardware thread shares the core. That sharing slows a training by an amount between the two.
    """

    def one_try() -> int:
        began = perf_counter_ns()
        for _ in range(8):
            np.sqrt(_numbers, out=_numbers)
        sorted(f"{number}." for number in range(400))
        return perf_counter_ns() - began

    return min(one_try() for _ in range(_TRIES))


class QueueClock:
    """Tells how long the thread that made it has waited for a core. Only Linux says that."""

    def __init__(self) -> None:
        self._file: int | None = None
        with contextlib.suppress(OSError):
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def __call__(self) -> int:
        """Returns the nanoseconds so far, or -1 if they are unknown."""
        try:
            return -1 if self._file is None else int(os.pread(self._file, 64, 0).split()[1])
        except OSError:  # The thread has ended, and another one goes on with the loop.
            return -1

    def close(self) -> None:
        """Frees its file."""
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


def reserve() -> mmap.mmap | None:
    """Returns address space to give back when an allocation fails, so that there is room to say why.

    It is never written to, so it takes no memory. It counts only against a limit, which is when allocations fail.
    """
    try:
        return mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)
    except OSError:
        return None


def room_bytes() -> int:
    """Returns how much more memory this process can get, within its own limits and those of its container."""
    used, rooms = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    if sys.platform == "linux":
        # psutil can read limits too, but not on the builds of Python that lack prlimit.
        for kind, taken in ((resource.RLIMIT_DATA, used.data), (resource.RLIMIT_AS, used.vms)):
            limit = resource.getrlimit(kind)[0]
            rooms += [limit - taken] * (limit != resource.RLIM_INFINITY)
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # Without a limit, the file says "max".
            rooms.append(int(Path(path).read_text()) - used.rss)
    return int(max(0, min(rooms)))
