"""Brings the other ranks' samples to rank 0 through the process group's key-value store.

There is no collective: a rank leaves its sample in the store and goes on, and rank 0 takes what it finds there.
"""

from __future__ import annotations

import itertools
import json
import time
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._data.records import WAITING_PHASES, ProfileData, Sample
from .._storage import format as file_format
from .._storage.history import coarsened_for

_SLOTS = 8  # Reused in turn, so the store stays small even if rank 0 never looks.
_DECODED_AT_ONCE = 8  # Ranks. In a larger job the others wait in the store for their turn.
_KEPT_VERDICTS = 8
_runs = itertools.count()


def next_run_name() -> str:
    """Returns a name that is the same on every rank, as they all start their runs in one order."""
    return f"layerprof/{next(_runs)}"


class Exchange:
    """One rank's end of the exchange.

    Args:
        store: The process group's store.
        name: The prefix of this run's keys.
        rank: This process's rank.
        world_size: How many ranks there are.
    """

    def __init__(self, store: Any, name: str, rank: int, world_size: int) -> None:
        self._store = store
        self._name = name
        self._rank = rank
        self._world_size = world_size
        self._sent = 0
        self._taken = [0] * world_size
        self._seen = [(0, 0)] * world_size  # Each one's count of samples and their busy time, at our last look.
        self._verdicts: deque[str] = deque(maxlen=_KEPT_VERDICTS)
        # torchrun keeps the store when it restarts the workers, with the keys of their last attempt.
        for part, value in (("sent", "0"), ("busy", "0"), ("running", "1"), *[("verdicts", "")] * (rank == 0)):
            store.set(self._key(rank, part), value)

    def _key(self, rank: int, part: object) -> str:
        return f"{self._name}/{rank}/{part}"

    def send(self, sample: Sample) -> None:
        """Leaves a sample for rank 0."""
        text = file_format.encode(ProfileData(samples=(coarsened_for(self._world_size, sample),)))
        self._store.set(self._key(self._rank, self._sent % _SLOTS), zlib.compress(text.encode(), 1))
        working = ~np.isin(sample.work["phase"], WAITING_PHASES)
        self._store.add(self._key(self._rank, "busy"), int(np.sum(np.asarray(sample.work.get("ns", 0)) * working)))
        self._sent = self._store.add(self._key(self._rank, "sent"), 1)

    def receive(self, everyone: bool = False) -> Iterator[Sample]:
        """Yields new samples. Decoding is what costs, so a large job's are from the busiest and the stalest ranks."""
        sent, busy = {}, {}
        for rank in range(1, self._world_size):
            count = self._store.add(self._key(rank, "sent"), 0)
            if count < self._seen[rank][0]:  # What we saw was from before a restart.
                self._taken[rank], self._seen[rank] = 0, (0, 0)
            if count > self._taken[rank]:
                sent[rank] = count
            if count > (seen := self._seen[rank])[0]:
                self._seen[rank] = count, self._store.add(self._key(rank, "busy"), 0)
                busy[rank] = (self._seen[rank][1] - seen[1]) / (count - seen[0])
        busiest = sorted(busy, key=busy.__getitem__)[-_DECODED_AT_ONCE // 2 :]
        in_turn = list(dict.fromkeys([*busiest, *sorted(sent, key=self._taken.__getitem__)]))
        # The oldest slot is the next to be overwritten.
        latest = _SLOTS - 1 if self._world_size <= _DECODED_AT_ONCE + 1 else 1 + everyone
        for rank in in_turn if everyone else in_turn[:_DECODED_AT_ONCE]:
            for number in range(max(self._taken[rank], sent[rank] - latest), sent[rank]):
                self._taken[rank] = number + 1
                text = zlib.decompress(self._store.get(self._key(rank, number % _SLOTS)))
                yield from file_format.decode(json.loads(text), f"The sample of rank {rank}").samples

    def announce(self, step: int, verdict: bool) -> None:
        """On rank 0: leaves its verdict on a step where the others find it."""
        self._verdicts.append(f"{step} {int(verdict)}")
        self._store.set(self._key(0, "verdicts"), ",".join(self._verdicts))

    def verdict_on(self, step: int) -> bool | None:
        """Returns rank 0's verdict on a step, or None if it has announced none. It never waits for rank 0."""
        key = self._key(0, "verdicts")
        announced = self._store.get(key).decode().split(",") if self._store.check([key]) else ()
        return next((verdict for verdict in (True, False) if f"{step} {int(verdict)}" in announced), None)

    def finish(self, patience_s: float) -> None:
        """Rank 0 gives the others a little time to send their last sample."""
        self._store.add(self._key(self._rank, "running"), -1)
        deadline = time.monotonic() + patience_s
        for rank in range(1, self._world_size) if self._rank == 0 else ():
            while self._store.add(self._key(rank, "running"), 0) > 0 and time.monotonic() < deadline:
                time.sleep(0.01)
