"""The figures of memory that follow from the ledger: peaks, activations, and who holds what."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._data import records
from .._data.records import ACTIVATIONS, BRACKETS, FORWARD, TEMPORARIES, UNATTRIBUTED, UNTRACKED, Sample, integers
from .ledger import OURS, Array, Blocks, Ledger, LedgerWriter, Moments, rows_of
from .walk import Walk

TIMELINE_POINTS = 96


class _Peak(NamedTuple):
    nbytes: int
    phase: int
    by_kind: Array
    by_owner: Array


class Stretch(NamedTuple):
    """A part of a step that leaves no activation waiting for its backward pass, such as some micro-batches."""

    ledger: Ledger
    peak_bytes: int


class MemoryAccount:
    """The memory figures of a step so far, on its main device.

    The ledger is closed and reduced to figures whenever a piece ends after a backward pass, so a step of many
    micro-batches needs no more room than one of few.
    """

    def __init__(self) -> None:
        self.writer = LedgerWriter()
        self.closed: Stretch | None = None  # The one that the latest piece has ended, if any.
        self._peak: _Peak | None = None
        self._by_owner: dict[str, Array] = {}
        self._by_phase = np.zeros(len(records.PHASES), dtype=np.int64)
        self._activation_bytes: int | None = None
        self._timeline: list[Array] = []
        self._unclosed: tuple[Sequence[int], list[int]] | None = None

    def add(self, walk: Walk, shown_as: Sequence[int]) -> None:
        """Adds a piece. `shown_as` maps each owner to the one whose row takes its costs."""
        self.writer.add(walk)
        self.closed, self._unclosed = None, (shown_as, [layer.parent for layer in walk.recording.model.layers])
        if walk.progress.in_backward and not walk.recording.is_last:
            self._close()

    def added_to(self, sample: Sample) -> Sample:
        """Returns the sample with its memory figures, once the last piece has been added."""
        self._close()
        peak, columns = self._peak, dict(self._by_owner)
        assert peak is not None
        columns["held_at_peak"] = peak.by_owner
        for name in ("peak", "peak_inclusive"):
            columns[name][UNATTRIBUTED] = max(columns[name][UNATTRIBUTED], peak.by_owner[UNATTRIBUTED])
        timeline = _highest_points(*np.concatenate(self._timeline, axis=1))
        facts = {"peak_bytes": peak.nbytes, "peak_phase": peak.phase, "activation_bytes": self._activation_bytes}
        return replace(
            sample,
            facts=replace(sample.facts, **facts),  # type: ignore[arg-type]
            owners={**sample.owners, **{name: integers(values.tolist()) for name, values in columns.items()}},
            peak_by_kind={"bytes": integers(peak.by_kind.tolist())},
            peak_by_phase={"bytes": integers(self._by_phase.tolist())},
            timeline=dict(zip(("ns", "bytes", "phase"), map(integers, timeline.tolist()), strict=True)),
        )

    def _close(self) -> None:
        if self._unclosed is None:
            return
        (shown_as, parents), self._unclosed = self._unclosed, None
        ledger, owners = self.writer.close(shown_as), len(parents) + len(BRACKETS)
        moments, at_backward = ledger.moments, _mark_activations(ledger, owners)
        self.writer.carry_on(ledger)
        blocks = rows_of(ledger.blocks, (ledger.blocks.kind != OURS) & (ledger.blocks.device == 0))
        totals = in_use(blocks, moments) + untracked(ledger, 0)
        peak = _peak_of(blocks, moments, totals, owners)
        self._peak = peak if self._peak is None or peak.nbytes > self._peak.nbytes else self._peak
        self._by_phase = np.maximum(self._by_phase, _reduce(np.maximum, moments.phase, totals, len(records.PHASES)))
        self._timeline.append(_highest_points(np.maximum(moments.elapsed, 0), totals, moments.phase))

        highest = _high_water_marks(blocks, parents)
        if at_backward:
            highest["activation"] = np.max(at_backward, axis=0)
            self._activation_bytes = max(self._activation_bytes or 0, *(int(each.sum()) for each in at_backward))
        self._by_owner |= {name: np.maximum(self._by_owner.get(name, 0), new) for name, new in highest.items()}
        made = rows_of(blocks, (blocks.born >= 0) & ~moments.is_ours[blocks.born])
        allocated = _reduce(np.add, moments.owner[made.born], made.nbytes, owners)
        self._by_owner["allocated"] = self._by_owner.get("allocated", 0) + allocated
        self.closed = Stretch(ledger, peak.nbytes)


def in_use(blocks: Blocks, moments: Moments) -> Array:
    """Returns the bytes of these blocks that are alive after each moment."""
    edges, changes = np.concatenate([blocks.born, blocks.died]), np.concatenate([blocks.nbytes, -blocks.nbytes])
    return np.cumsum(_reduce(np.add, edges + 1, changes, len(moments.time) + 2))[1:-1]


def untracked(ledger: Ledger, device: int) -> Array:
    """Returns, after each moment, what a device's allocator counts beyond the blocks that we follow."""
    moments = ledger.moments
    is_reading = (moments.allocator_total >= 0) & (moments.device == device)
    if not is_reading.any():
        return np.zeros(len(is_reading), dtype=np.int64)
    followed = in_use(rows_of(ledger.blocks, ledger.blocks.device == device), moments)
    latest = np.maximum.accumulate(np.where(is_reading, np.arange(len(followed)), -1))
    return np.where(latest >= 0, np.maximum(moments.allocator_total - followed, 0)[latest], 0)


def _reduce(operation: np.ufunc, keys: Array, values: Array, count: int) -> Array:
    result = np.zeros(count, dtype=np.int64)
    operation.at(result, keys, values)
    return result


def _peak_of(blocks: Blocks, moments: Moments, totals: Array, owners: int) -> _Peak:
    position = int(totals.argmax()) if len(totals) else -1
    nbytes, phase = (int(totals[position]), int(moments.phase[position])) if len(totals) else (0, records.OTHER)
    alive = rows_of(blocks, (blocks.born <= position) & (position < blocks.died))
    by_owner = _reduce(np.add, alive.owner, alive.nbytes, owners)
    by_kind = _reduce(np.add, alive.kind, alive.nbytes, len(records.MEMORY_KINDS))
    rest = nbytes - alive.nbytes.sum()
    by_owner[UNATTRIBUTED] += rest
    by_kind[UNTRACKED] += rest
    return _Peak(nbytes, phase, by_kind, by_owner)


def _mark_activations(ledger: Ledger, owners: int) -> list[Array]:
    """Changes the kind of what forward made and backward found alive. Returns those bytes by pass and owner."""
    blocks = ledger.blocks
    candidates = np.flatnonzero((blocks.kind == TEMPORARIES) & (blocks.phase == FORWARD) & (blocks.born >= 0))
    by_pass = []
    for start in np.searchsorted(ledger.moments.time, ledger.backward_starts):
        alive = candidates[(blocks.born[candidates] < start) & (start <= blocks.died[candidates])]
        blocks.kind[alive] = ACTIVATIONS
        alive = np.flatnonzero((blocks.kind == ACTIVATIONS) & (blocks.born < start) & (start <= blocks.died))
        by_pass.append(_reduce(np.add, blocks.owner[alive], blocks.nbytes[alive] * (blocks.device[alive] == 0), owners))
    return by_pass


def _high_water_marks(blocks: Blocks, parents: list[int]) -> dict[str, Array]:
    """Returns the most that each owner held at once: alone, and with the layers below it."""
    count = len(parents) + len(BRACKETS)
    # A block that takes another's address frees it in the same moment, and first.
    in_time = np.argsort(np.concatenate([2 * blocks.born + 1, 2 * blocks.died]), kind="stable")
    changes, owner = np.concatenate([blocks.nbytes, -blocks.nbytes])[in_time], np.tile(blocks.owner, 2)[in_time] % count

    def highest(keys: Array, amounts: Array) -> Array:
        # Every block is freed in the end, so one running sum starts from 0 for each key.
        order = np.argsort(keys, kind="stable")
        return _reduce(np.maximum, keys[order], np.cumsum(amounts[order]), count)

    own = highest(owner, changes)
    above, depths = np.array([*parents, *[-1] * len(BRACKETS)]), [0] * count
    for layer, parent in enumerate(parents[1:], 1):
        depths[layer] = depths[parent] + 1
    depth, inclusive = np.array(depths), own.copy()
    for level in range(max(depths), 0, -1):
        owner = np.where(depth[owner] == level, above[owner], owner)
        here = depth[owner] == level - 1
        inclusive = np.maximum(inclusive, highest(owner[here], changes[here]))
    return {"peak": own, "peak_inclusive": inclusive}


def _highest_points(elapsed: Array, totals: Array, phase: Array) -> Array:
    """Returns those three rows for the highest point in each of some equal stretches of time."""
    stretch = elapsed * TIMELINE_POINTS // (elapsed.max(initial=0) + 1)
    highest = np.flatnonzero(totals == _reduce(np.maximum, stretch, totals, TIMELINE_POINTS)[stretch])
    points = highest[np.unique(stretch[highest], return_index=True)[1]]
    return np.array([elapsed[points], totals[points], phase[points]])
