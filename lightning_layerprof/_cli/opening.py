"""Opens the profile that a command was given."""

from __future__ import annotations

from .._profile import Profile, open_newest
from .._storage.run_file import find_profiles
from .streams import complain


def open_profile(path: str) -> Profile:
    """Loads a profile, and says on standard error which run it opened if the folder has several."""
    newest, *older = found = find_profiles(path)
    if older:
        complain(f"opened {newest}, the newest of {len(older) + 1} runs. The one before it is {older[0]}.")
    return open_newest(path, found)
