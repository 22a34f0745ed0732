"""Links a checkpoint to its run's profile. Nothing is put into the checkpoint, as that may be pushed to the Hub."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ..._data.records import ProfileData
from ..._storage import format as file_format
from ..._storage.files import read_json
from ..._storage.run_file import runs_in

_IN_OLDER_CHECKPOINTS = "layerprof_state.json"  # With format version 2, the profile lay in the checkpoint's folder.
_REMEMBERED = 1000


def folder_of(output_dir: str, step: int, resumed_from: object = None) -> str:
    """Returns a checkpoint's folder. `resumed_from` is what `train` was given: a folder, or True for the latest."""
    if isinstance(resumed_from, str | os.PathLike):
        return str(os.fspath(resumed_from))
    return os.path.join(output_dir, f"checkpoint-{step}")


def with_checkpoint(known: tuple[str, ...], folder: str) -> tuple[str, ...]:
    """Returns a run's fingerprints with that of a new checkpoint, if there is one in the folder."""
    return (*known, *filter(None, [_fingerprint(folder)]))[-_REMEMBERED:]


def profile_of(folder: str, shared_folders: Iterable[str]) -> tuple[ProfileData, str | None] | None:
    """Returns the profile of the run that saved a checkpoint, and its path, if one of those folders has it."""
    fingerprint = _fingerprint(folder)
    for path in (path for shared in dict.fromkeys(shared_folders) for path in runs_in(shared)):
        with contextlib.suppress(OSError, ValueError):
            if fingerprint in (data := file_format.decode(read_json(path), path)).run.checkpoints:
                return data, path
    older = os.path.join(folder, _IN_OLDER_CHECKPOINTS)
    return (file_format.decode(read_json(older), older), None) if os.path.exists(older) else None


def _fingerprint(folder: str) -> str | None:
    """If two runs have written the same state, the later one has overwritten the checkpoint, and is found first."""
    state = Path(folder, "trainer_state.json")
    return hashlib.sha256(state.read_bytes()).hexdigest()[:16] if state.exists() else None
