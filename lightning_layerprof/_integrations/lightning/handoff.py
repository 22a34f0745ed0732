"""Carries the profile from a spawned rank 0 back to the process that called `fit`. Lightning does not."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import tempfile
import uuid

from ..._data.records import ProfileData
from ..._storage import format as file_format
from ..._storage.files import read_json


class Handoff:
    """Passes a profile to the parent process through a temporary file.

    The path is chosen before any process starts, and the file lives only until the parent has read it.
    """

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._path = os.path.join(tempfile.gettempdir(), f"layerprof-{uuid.uuid4().hex}.json")
        # No finalizer: it would run as a collection of garbage ends, and swallow a Ctrl-C that came during that.
        atexit.register(_remove, self._path, self._parent)

    def give(self, data: ProfileData) -> None:
        """Writes the profile for the parent. It does nothing unless this process is one of the parent's workers."""
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid == self._parent:
            draft = f"{self._path}.tmp"
            with open(draft, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(file_format.encode(data))
            os.replace(draft, self._path)

    def take(self) -> ProfileData | None:
        """Returns the profile that a worker has written, and deletes its file. Returns None if there is none."""
        if not os.path.exists(self._path):
            return None
        data = file_format.decode(read_json(self._path), self._path)
        _remove(self._path, self._parent)
        return data

    def for_this_process(self) -> Handoff:
        """Returns this handoff if it was unpickled in a worker of the parent, and a new one anywhere else."""
        parent = multiprocessing.parent_process()
        spawning = getattr(multiprocessing.current_process(), "_inheriting", False)
        return self if spawning or (parent is not None and parent.pid == self._parent) else Handoff()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.unlink(path)
