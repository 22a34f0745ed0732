"""Gives each run a file of its own in a folder that runs may share, and finds the newest run in a folder.

The first run writes `layerprof.json` in the folder itself, and later ones write it in `run_2`, `run_3` and so on.
Each file begins with a stamp, which says when its run began and tells one writer from another.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from .._data.records import ProfileData
from . import format as file_format
from .files import PROFILE_NAME, PathLike, create_exclusively, is_remote, join, locate, read_json, write_atomically

_MAX_DEPTH = 5  # Of a profile below a log folder.
_HEAD = re.compile(rb'\{"format":"[\w-]+","version":\d+,"stamp":"((\d+)-\w+)","run":\{"id":"(\w+)"')
_HEAD_BYTES = 256
_LATER_RUN = re.compile(r"run_(\d+)")


class _Head(NamedTuple):
    stamp: str
    began_ns: int
    run_id: str


class RunFile:
    """The file of one run. It never replaces what another run wrote, even if the two run at the same time.

    Args:
        shared_folder: A local folder or an fsspec URL.
    """

    def __init__(self, shared_folder: str) -> None:
        self.shared_folder = shared_folder
        self.path: str | None = None
        self._stamp = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        self._replaces: str | None = None  # The stamp of the resumed run's file, until that has been written again.
        self._encoder = file_format.Encoder()

    def resume(self, run_id: str, earlier_path: str | None) -> ProfileData | None:
        """Returns the saved profile of a run that goes on, if it can be read. One in this folder becomes this file.

        Args:
            run_id: The run's id.
            earlier_path: Where its checkpoint says that it saved. A URL is read only within this folder's own store.
        """
        here = list(runs_in(self.shared_folder))
        is_trusted = earlier_path and (
            not is_remote(earlier_path) or _store(earlier_path) == _store(self.shared_folder)
        )
        for path in (*here, *([earlier_path] if earlier_path and is_trusted else [])):
            with contextlib.suppress(OSError, ValueError):
                if (head := _head_of(*locate(path))) is not None and head.run_id == run_id:
                    data = file_format.decode(read_json(path), path)
                    self.path, self._replaces = (path, head.stamp) if path in here else (None, None)
                    return data
        return None

    def claim(self, data: ProfileData) -> str:
        """Takes the first free place, unless this file has one. Returns the run's own folder."""
        if self.path is None:
            empty = file_format.Encoder().encode(ProfileData(replace(data.run, samples_taken=0)), self._stamp)
            later = itertools.count(max(_later_numbers(self.shared_folder), default=1) + 1)
            folders = itertools.chain([self.shared_folder], (join(self.shared_folder, f"run_{n}") for n in later))
            paths = (join(folder, PROFILE_NAME) for folder in folders)
            self.path = next(path for path in paths if create_exclusively(path, empty))
            if data.samples:
                self.write(data)
        return os.path.dirname(self.path)

    def write(self, data: ProfileData) -> str:
        """Saves the profile atomically, and returns its text. If another run has taken the file, claims a new one."""
        if self.path is not None and not self._is_ours(self.path):
            self.path = None
        self.claim(ProfileData(data.run))
        assert self.path is not None
        write_atomically(self.path, text := self._encoder.encode(data, self._stamp))
        self._replaces = None
        return text

    def keep_copy(self) -> None:
        """Copies the file to a new name beside it, as some of its samples are about to be replaced."""
        if self.path is not None:
            filesystem, inner = locate(self.path)
            text, folder = filesystem.cat_file(inner).decode(), os.path.dirname(self.path)
            names = (join(folder, f"layerprof_before_resume_{number}.json") for number in itertools.count(1))
            next(name for name in names if create_exclusively(name, text))

    def _is_ours(self, path: str) -> bool:
        filesystem, inner = locate(path)
        filesystem.invalidate_cache(inner)
        if not filesystem.isfile(inner):
            return True
        return (head := _head_of(filesystem, inner)) is not None and head.stamp in (self._stamp, self._replaces)


def runs_in(shared_folder: str) -> Iterator[str]:
    """Yields the paths at which the runs of a folder may have saved, the latest place first."""
    for number in sorted(_later_numbers(shared_folder), reverse=True):
        yield join(join(shared_folder, f"run_{number}"), PROFILE_NAME)
    yield join(shared_folder, PROFILE_NAME)


def find_profiles(path: PathLike) -> list[str]:
    """Returns `path` if it is a file or a pipe. For a folder it returns all profiles in and below it, newest first.

    Raises:
        FileNotFoundError: If there is no such path, or no profile in the folder.
    """
    filesystem, inner = locate(path)
    if not filesystem.exists(inner):
        raise FileNotFoundError(f"{os.fspath(path)} does not exist")
    if not filesystem.isdir(inner):
        return [os.fspath(path)]
    if not (found := list(_profiles_in(filesystem, inner, _MAX_DEPTH))):
        raise FileNotFoundError(f"{os.fspath(path)} holds no {PROFILE_NAME}. To open a trace, name its file.")

    def age(name: str) -> tuple[float, int, str]:
        head = _head_of(filesystem, name)
        return head.began_ns if head else 1e9 * filesystem.modified(name).timestamp(), len(name), name

    return [join(path, name[len(inner) :].lstrip("/")) for name in sorted(found, key=age, reverse=True)]


def _profiles_in(filesystem: Any, folder: str, depth: int) -> Iterator[str]:
    """fsspec's own `find` passes over links to folders."""
    with contextlib.suppress(PermissionError):
        for entry in filesystem.ls(folder, detail=True):
            name = entry["name"].rstrip("/")
            if name.endswith(f"/{PROFILE_NAME}") and filesystem.isfile(name):
                yield name
            elif depth > 1 and entry["type"] != "file" and filesystem.isdir(name):
                yield from _profiles_in(filesystem, name, depth - 1)


def _later_numbers(shared_folder: str) -> list[int]:
    filesystem, inner = locate(shared_folder)
    filesystem.invalidate_cache(inner)
    names = filesystem.ls(inner, detail=False) if filesystem.isdir(inner) else ()
    return [int(found[1]) for name in names if (found := _LATER_RUN.fullmatch(name.rstrip("/").rpartition("/")[2]))]


def _head_of(filesystem: Any, path: str) -> _Head | None:
    """Returns None for a file that no run is writing, such as one from `Profile.save` or of an earlier format."""
    found = _HEAD.match(filesystem.cat_file(path, 0, _HEAD_BYTES))
    return _Head(found[1].decode(), int(found[2]), found[3].decode()) if found else None


def _store(url: str) -> list[str]:
    """Returns the protocol, and the host or bucket."""
    return url.split("/")[:3]
