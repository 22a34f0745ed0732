"""What a trainer's checkpoint holds of a profile: where its file is, and the profile itself while that is small."""

from __future__ import annotations

import json
from typing import Any

from .._data.records import ProfileData, Run
from . import format as file_format

MAX_CHARACTERS = 900_000


def checkpoint_state(data: ProfileData, path: str | None, encoder: file_format.Encoder) -> dict[str, str]:
    """Returns plain text, so that the checkpoint loads without this package. `path` is that of the saved profile."""
    if data.run.id is None and not data.samples:
        return {}
    state = {"run": data.run.id or "", "path": path or ""}
    text = encoder.encode(data)
    return state | {"profile": text} if len(text) <= MAX_CHARACTERS else state


def read_state(state: dict[str, Any]) -> tuple[ProfileData, str | None]:
    """Returns as much of the profile as the state has, and the path of its file.

    Raises:
        ValueError: If the profile is damaged, or from a newer release.
    """
    if "profile" in state:
        return file_format.decode(json.loads(state["profile"]), "The checkpoint's profile"), state.get("path") or None
    return ProfileData(Run(id=str(state["run"]) or None)), state.get("path") or None
