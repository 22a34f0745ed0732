"""The saved profiles among TensorBoard's runs. The tab reads those files, so event files stay small."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from ..._analysis.analysis import Analysis
from ..._storage import format as file_format
from ..._storage.files import PROFILE_NAME, ProfileError, join, locate, read_json
from ..web.data import view
from ..web.plans import plans


def _folders(logdir: str, run: str) -> Iterator[str]:
    """Yields the folders that a run may be in. `logdir` may also be a --logdir_spec: `name:path,name:path`."""
    yield join(os.path.expanduser(logdir), run)
    for part in logdir.split(","):
        named = re.fullmatch(r"([^:/]{2,}):(?!//)(.+)", part)
        if named is None:
            yield join(os.path.expanduser(part), run)
        elif f"{run}/".startswith(f"{named[1]}/"):
            yield join(os.path.expanduser(named[2]), run[len(named[1]) + 1 :])


@lru_cache(maxsize=4)
def _open(path: str, _stamp: str) -> Analysis:
    document = read_json(path)
    if not file_format.is_profile(document):
        raise ProfileError(f"{path} is not a saved profile")
    return Analysis(file_format.decode(document, path))


class SavedRuns:
    """Finds and opens the saved profiles of TensorBoard's runs.

    Only runs that TensorBoard itself lists can be opened, so a request cannot name another path.
    """

    def __init__(self, logdir: str, runs: Sequence[str]) -> None:
        self._found: dict[str, tuple[str, str]] = {}
        for run in runs:
            for folder in dict.fromkeys(_folders(logdir, run)):
                path = join(folder, PROFILE_NAME)
                with contextlib.suppress(OSError, ValueError):
                    filesystem, inner = locate(path)
                    filesystem.invalidate_cache(inner)
                    self._found[run] = path, f"{filesystem.modified(inner).timestamp():020.6f} {filesystem.size(inner)}"
                    break

    def list(self) -> Sequence[dict[str, str]]:
        """Returns each run's name and stamp, the newest first. The stamp changes whenever the run's file does."""
        runs = [{"name": run, "stamp": stamp} for run, (_, stamp) in self._found.items()]
        return sorted(runs, key=lambda run: run["stamp"], reverse=True)

    def view(self, run: str, rank: str, stage: str, baseline: str) -> dict[str, Any]:
        """Returns the web view's data for a run.

        A rank or stage that the run lacks may come from an old link, and gives the default.
        """
        saved = self._analysis(run)
        stages = saved.whole.stages
        stage = stage if stage in stages[1:] else ""
        chosen = whole = saved.of_stage(stage or saved.stage)
        rank = rank if rank in map(str, whole.data.ranks) else ""
        before = self._analysis(baseline).of_stage(whole.stage) if baseline else None
        if rank:
            chosen, before = whole.of_rank(int(rank)), before and before.of_rank(int(rank))
        choices = {"allRanks": whole.data.ranks, "rank": rank, "allStages": stages, "stage": stage}
        return view(chosen, before) | choices | {"plans": plans(whole)}

    def _analysis(self, run: str) -> Analysis:
        if run not in self._found:
            raise FileNotFoundError(f"The run {run!r} has no saved profile")
        return _open(*self._found[run])
