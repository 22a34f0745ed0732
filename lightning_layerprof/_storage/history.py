"""Keeps an endless run's samples within a fixed size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from .._data.records import LISTS, TABLES, Sample, integers

MAX_NUMBERS = 1_000_000
MAX_SAMPLES = 1024
MIN_SAMPLES = 12
MIN_SAMPLES_OF_RANK = 2


class History:
    """Keeps one series of samples. When full it drops one of each pair, so the rest stay spread over the whole run.

    The newest sample is always kept. What a sample has in common with the one before is stored once.
    """

    def __init__(self, max_numbers: int = MAX_NUMBERS, min_samples: int = MIN_SAMPLES) -> None:
        self._max_numbers = max_numbers
        self._min_samples = min_samples
        self.restore((), 0)

    def restore(self, samples: Iterable[Sample], taken: int) -> None:
        """Replaces the samples. `taken` is how many the run has taken so far, dropped ones included."""
        self.samples: list[Sample] = []
        self._users: Counter[int] = Counter()
        self._numbers = 0
        for sample in samples:
            self._keep(sample)
        self.taken = max(taken, len(self.samples))
        self._stride = max(1, round(self.taken / max(1, len(self.samples))))
        self._newest_is_off_stride = False

    def add(self, sample: Sample, like: Sample | None = None) -> None:
        """Adds a sample, and thins the series if it is full.

        `like` is another rank's sample to share equal parts with.
        """
        for other in filter(None, (like, *self.samples[-1:])):
            sample = _sharing_with(other, sample)
        if self._newest_is_off_stride:
            self._count(self.samples.pop(), -1)
        self._keep(sample)
        self._newest_is_off_stride = not _is_chosen(self.taken, self._stride)
        self.taken += 1
        too_large = self._numbers > self._max_numbers and len(self.samples) >= 2 * self._min_samples
        if too_large or len(self.samples) > MAX_SAMPLES:
            self._thin()

    def _thin(self) -> None:
        *older, newest = self.samples
        self.samples = []
        for position, sample in enumerate(older):
            if _is_chosen(position, 2):
                self.samples.append(sample)
            else:
                self._count(sample, -1)
        self.samples.append(newest)
        self._stride *= 2
        self._newest_is_off_stride = not _is_chosen(self.taken - 1, self._stride)

    def _keep(self, sample: Sample) -> None:
        self.samples.append(sample)
        self._count(sample, +1)

    def _count(self, sample: Sample, change: int) -> None:
        for part, size in _parts(sample):
            key = id(part)
            before = self._users[key]
            self._users[key] += change
            if not before or not self._users[key]:
                self._numbers += change * size
            if not self._users[key]:
                del self._users[key]


def _is_chosen(position: int, stride: int) -> bool:
    """Chooses one position in each stride. Always the first would meet work that recurs always, or never."""
    block, offset = divmod(position, stride)
    return offset == (block * 0x9E3779B1 >> 15) % stride


def _parts(sample: Sample) -> Iterator[tuple[object, int]]:
    """Yields everything that samples can share, with its size in numbers."""
    model = sample.model
    yield model, 8 * (len(model.layers) + len(model.parameters or ()))
    yield sample.ops, 4 * len(sample.ops)
    yield sample.shapes, 4 * len(sample.shapes)
    yield sample.texts, 4 * len(sample.texts)
    for table in TABLES:
        for column in getattr(sample, table).values():
            yield column, len(column)


def _sharing_with(previous: Sample, sample: Sample) -> Sample:
    shared: dict[str, Any] = {
        name: getattr(previous, name) for name in LISTS if getattr(previous, name) == getattr(sample, name)
    }
    for table in TABLES:
        old = getattr(previous, table)
        shared[table] = {
            name: old[name] if old.get(name) == new else new for name, new in getattr(sample, table).items()
        }
    return replace(sample, **shared)


def coarsened_for(world_size: int, sample: Sample) -> Sample:
    """Merges each layer's operators, if one sample from every rank would otherwise exceed the budget."""
    work = sample.work
    if len(work["op"]) * world_size <= MAX_NUMBERS:
        return sample
    merged: dict[tuple[int, int], dict[str, int]] = {}
    work = {name: column for name, column in work.items() if name != "dtype"}
    measures = [name for name in work if name not in ("owner", "phase", "op", "flags")]
    for row, key in enumerate(zip(work["owner"], work["phase"], strict=True)):
        sums = merged.setdefault(key, {"owner": key[0], "phase": key[1], "op": 1, **dict.fromkeys(measures, 0)})
        sums["flags"] = sums.get("flags", 0) | work["flags"][row]
        for name in measures:
            sums[name] += work[name][row]
    columns = {name: integers(sums[name] for sums in merged.values()) for name in work}
    facts = replace(sample.facts, operators_merged=True)
    return replace(sample, ops=("", "(all operators)"), work=columns, facts=facts)
