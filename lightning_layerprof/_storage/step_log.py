"""The step timer's record of every step, within a fixed size."""

from __future__ import annotations

from array import array
from collections import Counter

import numpy as np

from .._data.records import KEPT_EXTRA, SAMPLED, SLOW, STAGES, TRAIN, SeenBatch, Shapes, Timing, batch_length, integers

MAX_ROWS = 16_384
_MOST_EXTRA = MAX_ROWS // 16  # Of slow steps, and again of sampled ones.
COLUMNS = tuple("stage step ns data_ns lost_ns peak reserved rss gc_ns queued_ns items tokens elements flags".split())
_STAGE_NUMBERS = {stage: number for number, stage in enumerate(STAGES)}


def _scattered(step: int) -> int:
    """Plain multiples would fall in step with whatever a run does every so many steps."""
    return step * 0x9E3779B1 >> 12


class StepLog:
    """A row for each step. When full it keeps every second step, and also the slow and the sampled ones."""

    _slowest_ns: int
    _columns: dict[str, array[int]] | None

    def __init__(self, timing: Timing) -> None:
        self._stride = timing.stride
        self.stage_ns = Counter(timing.stage_ns)
        self.timer_ns = timing.timer_ns
        self.stage_steps = Counter(timing.stage_steps)
        self._longest, self._longest_sampled = dict(timing.longest_batch), dict(timing.longest_sampled_batch)
        self._last_batch: tuple[str, Shapes] = TRAIN, ()
        unknown = [-1] * len(timing.steps.get("step", ()))
        self._keep(np.array([timing.steps.get(name, unknown) for name in COLUMNS], dtype=np.int64).T)

    def add(self, stage: str, step: int, ns: int, figures: tuple[int, ...], flags: int, batch: Shapes = ()) -> None:
        """Takes in a step. `figures` are the columns from `data_ns` to `elements`, with -1 for unknown."""
        self.stage_steps[stage] += 1
        if batch and (flags & SAMPLED or (stage, batch) != self._last_batch):
            self._last_batch = stage, batch
            for longest in (self._longest, self._longest_sampled) if flags & SAMPLED else (self._longest,):
                if stage not in longest or batch_length(batch) > batch_length(longest[stage].shapes):
                    longest[stage] = SeenBatch(step, batch)
        if _scattered(step) % self._stride:
            if not flags & (SLOW | SAMPLED) and ns <= self._slowest_ns:
                return
            flags |= KEPT_EXTRA
        if ns > self._slowest_ns:
            self._slowest_ns = ns
        self._cells.extend((_STAGE_NUMBERS[stage], step, ns, *figures, flags))
        self._columns = None
        if len(self._cells) >= MAX_ROWS * len(COLUMNS):
            self._thin()

    @property
    def timing(self) -> Timing:
        """The log as it is stored."""
        if self._columns is None:
            width = len(COLUMNS)
            self._columns = {name: self._cells[at::width] for at, name in enumerate(COLUMNS)} if self._cells else {}
        counts = dict(+self.stage_ns), dict(+self.stage_steps)
        batches = dict(self._longest), dict(self._longest_sampled)
        return Timing(self._columns, self._stride, *counts, *batches, self.timer_ns)

    def rewind(self, step: int) -> None:
        """Forgets the training from `step` on."""
        rows = self._rows()
        later = (rows[:, 0] == _STAGE_NUMBERS[TRAIN]) & (rows[:, 1] >= step)
        forgotten = rows[later & (rows[:, -1] & KEPT_EXTRA == 0)]
        self.stage_ns[TRAIN] -= self._stride * int(forgotten[:, 2].sum())
        self.stage_steps[TRAIN] -= self._stride * len(forgotten)
        self._keep(rows[~later])
        if TRAIN in self._longest_sampled and self._longest_sampled[TRAIN].step >= step:
            del self._longest_sampled[TRAIN]

    def _rows(self) -> np.typing.NDArray[np.int64]:
        return np.array(self._cells, dtype=np.int64).reshape(-1, len(COLUMNS))

    def _keep(self, rows: np.typing.NDArray[np.int64]) -> None:
        self._cells = integers(rows.ravel().tolist())
        self._slowest_ns = int(rows[:, 2].max(initial=0))
        self._columns = None

    def _thin(self) -> None:
        rows = self._rows()
        steps, ns, flags = rows[:, 1], rows[:, 2], rows[:, -1]
        if np.count_nonzero(flags & KEPT_EXTRA == 0) > MAX_ROWS // 2:
            self._stride *= 2
        kept = np.array([_scattered(step) % self._stride == 0 for step in steps.tolist()])
        flags[~kept] |= KEPT_EXTRA
        slow, sampled = np.flatnonzero(flags & SLOW), np.flatnonzero(flags & SAMPLED)
        kept[slow[np.argsort(-rows[slow, 4])[:_MOST_EXTRA]]] = True
        kept[sampled[:: len(sampled) // _MOST_EXTRA + 1]] = True
        kept[ns.argmax()] = True
        self._keep(rows[kept])
