"""Times the wait for a DataLoader, where no trainer tells of it."""

from __future__ import annotations

from typing import Any

from .._sampling.run import Run
from .._storage.collection import Collection
from .._torch.names import look_up, note_on_failure
from .._torch.patches import FinishedCall, Patches

_FEATURE = "data waits"


def time_fetches(patches: Patches, run: Run, collection: Collection | None = None) -> None:
    """Tells the run how long each fetch takes. If torch does not allow that, `collection` gets a note."""

    def fetched(call: FinishedCall) -> None:
        if call.error is None:
            iterator: Any = call.args[0]
            run.waited(run.now() - call.token, is_first := getattr(iterator, "_num_yielded", 0) == 1, id(iterator))
            if is_first:
                run.saw_loader(getattr(iterator, "_num_workers", None), getattr(iterator, "_persistent_workers", False))

    try:
        patches.wrap(look_up(_FEATURE).BaseDataLoaderIter, "__next__", lambda _: run.now(), fetched)
    except Exception as error:
        if collection is not None:
            collection.note(note_on_failure(_FEATURE, error))
