"""A ledger of memory by address: who allocated each block, what it turned out to be, and when it was freed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._data.records import DATA, OTHER, OUTSIDE, TEMPORARIES
from .._events import RELEASE, Allocation, Batch, Held
from .walk import Walk

Array: TypeAlias = NDArray[Any]
BEFORE = -1  # The birth of a block that is older than the ledger's first moment.
OURS = -1  # In place of a kind: a block of the profiler's own.
_OF_BATCH = TEMPORARIES, OUTSIDE


class Moments(NamedTuple):
    """A column for each property of the memory events, in order of time."""

    time: Array
    elapsed: Array  # Since the step began, without interruptions.
    owner: Array
    phase: Array
    call: Array  # A row of the step's calls, or -1.
    is_ours: Array  # In the profiler's own work.
    device: Array  # 0 is the main one.
    allocator_total: Array  # -1 if the event is none of an accelerator's allocator.


class Blocks(NamedTuple):
    """A column for each property of the blocks of memory."""

    number: Array  # It stays the same from one ledger of a step to the next.
    address: Array
    nbytes: Array
    device: Array
    owner: Array
    kind: Array
    phase: Array  # Of its birth.
    born: Array  # Positions among the moments. Their count stands for a block that is never freed.
    died: Array


@dataclass(slots=True)
class CallSpan:
    """When a forward call ran, and on which blocks."""

    layer: int
    parent: int
    start: int
    end: int
    input_addresses: Sequence[int]


class Ledger(NamedTuple):
    """The memory of a stretch of a step."""

    moments: Moments
    blocks: Blocks
    calls: dict[int, CallSpan]  # By the row of the step's calls.
    batches: list[tuple[int, Batch]]  # With the time at which each was seen.
    backward_starts: list[int]


_Table = TypeVar("_Table", Moments, Blocks)


def rows_of(table: _Table, chosen: Array) -> _Table:
    """Returns the chosen rows of every column."""
    return type(table)(*(column[chosen] for column in table))


def concatenated(*tables: _Table) -> _Table:
    """Returns one table with the rows of all."""
    return type(tables[0])(*(np.concatenate(columns) for columns in zip(*tables, strict=True)))


class LedgerWriter:
    """Follows the blocks through the pieces of a step, in flat containers, as a step can have a million.

    `close` hands the ledger over and starts the next one with the blocks that are still alive.
    """

    def __init__(self) -> None:
        self.devices: dict[str, int] = {}
        self._live: dict[int, int] = {}  # The rows, by address.
        self._next_number = 0
        self._has_recognized = False
        self._begin(Blocks(*np.empty((len(Blocks._fields), 0), dtype=np.int64)))

    def _begin(self, carried: Blocks) -> None:
        self._carried = carried
        self._live = {address: row for row, address in enumerate(carried.address.tolist())}
        self._rows = len(self._live)
        self._older: set[int] = set()  # The rows of the blocks whose allocation was not recorded.
        self._made: list[Array] = []  # For each piece: the address, size, device and birth of its blocks.
        self._deaths: list[Array] = []  # For each piece: rows, and the moments at which they were freed.
        self._known: dict[int, tuple[int, int]] = {}  # By row: the kind and owner, where these were recognized.
        self._batch_views: dict[int, dict[int, int]] = {}  # By address, then offset: the bytes that batches cover.
        self._moments: list[Moments] = []
        self._count = 0
        self._calls: dict[int, CallSpan] = {}
        self._batches: list[tuple[int, Batch]] = []
        self._backward_starts: list[int] = []

    def add(self, walk: Walk) -> None:
        """Enters the memory events of one piece."""
        recording, devices = walk.recording, self.devices
        for name in (recording.device, *recording.live.other_devices):
            devices.setdefault(name, len(devices))
        events = [each for each in walk.memory_events if type(each[0]) is not Allocation or each[0].device in devices]
        events.sort(key=lambda event: event[0].start)
        spans, cells, left_out = zip(*events, strict=True) if events else ((), (), ())
        discarded, on_cpu = walk.sites.discarded, recording.device == "cpu"
        time = _column([span.start for span in spans])
        is_ours = np.array([cell is discarded for cell in cells], dtype=bool)
        device = _column([0] * len(spans) if on_cpu else [devices.get(getattr(s, "device", ""), 0) for s in spans])
        moments = Moments(
            time,
            time - _column(left_out),
            _column([cell.site.owner for cell in cells]),
            np.where(is_ours, OTHER, _column([cell.phase for cell in cells])),
            _column([cell.site.index for cell in cells]),
            is_ours,
            device,
            _column([-1] * len(spans) if on_cpu else [getattr(span, "total", -1) for span in spans]),
        )
        self._moments.append(moments)
        self._follow(spans, [layer.parent for layer in recording.model.layers], on_cpu)
        self._backward_starts += walk.backward_starts
        for site in walk.sites.calls:
            if site.call is not None and site.interval is not None:
                new = CallSpan(site.owner, site.parent, *site.interval, site.call.input_addresses)
                self._calls.setdefault(site.index, new).end = new.end

    def close(self, shown_as: Sequence[int]) -> Ledger:
        """Returns the ledger so far. `shown_as` maps each owner to the one whose row takes its costs."""
        moments, owner_rows = concatenated(*self._moments), _column(shown_as)
        moments = moments._replace(owner=owner_rows[moments.owner])
        address, nbytes, device, born = np.concatenate(self._made).T
        count = len(born)
        number, self._next_number = self._next_number + np.arange(count), self._next_number + count
        is_ours = (born >= 0) & moments.is_ours[born]
        phase = np.where(born >= 0, moments.phase[born], OTHER)
        kind = np.where(is_ours, OURS, TEMPORARIES)
        made = Blocks(number, address, nbytes, device, moments.owner[born], kind, phase, born, np.zeros_like(born))
        blocks = concatenated(self._carried, made)
        blocks.died[:] = self._count
        rows, positions = np.concatenate(self._deaths).T
        blocks.died[rows] = positions
        if self._known:
            kinds, owners = (_column(values) for values in zip(*self._known.values(), strict=True))
            known = _column([*self._known])
            blocks.kind[known], blocks.owner[known] = kinds, owner_rows[owners]
            blocks.phase[known[kinds == TEMPORARIES]] = DATA  # The batches.
        return Ledger(moments, blocks, self._calls, self._batches, self._backward_starts)

    def carry_on(self, ledger: Ledger) -> None:
        """Begins the next ledger with what `ledger`, which `close` returned, leaves alive."""
        alive = rows_of(ledger.blocks, ledger.blocks.died == self._count)
        alive.born[:] = BEFORE
        older = {address for address, row in self._live.items() if row in self._older}
        self._begin(alive)
        self._older = {self._live[address] for address in older}

    def _follow(self, spans: Sequence[Any], parents: list[int], on_cpu: bool) -> None:
        live, devices = self._live, self.devices
        made: list[int] = []
        deaths: list[int] = []
        for position, span in enumerate(spans, self._count):
            if type(span) is Allocation:
                if span.address in live:
                    deaths += live.pop(span.address), position
                if span.nbytes > 0:
                    live[span.address] = self._rows + len(made) // 4
                    made += span.address, span.nbytes, devices[span.device], position
            elif span.kind == RELEASE:
                # The address may have been reused before we were told.
                if live.get(span.detail.address) in self._older:
                    deaths += live.pop(span.detail.address), position
            elif type(span.detail) is Batch:
                self._batches.append((span.start, span.detail))
                self._recognize_batch(span.detail, position if on_cpu else BEFORE, made)
            else:
                # What an accelerator's allocator has not shown us is in its total already.
                self._recognize_state(span.detail, parents, made, may_add=on_cpu or not self._has_recognized)
        self._count += len(spans)
        self._rows += len(made) // 4
        self._made.append(_column(made).reshape(-1, 4))
        self._deaths.append(_column(deaths).reshape(-1, 2))

    def _add_older(self, address: int, nbytes: int, device: str, born: int, made: list[int]) -> int:
        row = self._live[address] = self._rows + len(made) // 4
        self._older.add(row)
        made += address, nbytes, self.devices[device], born
        return row

    def _recognize_state(self, state: list[Held], parents: list[int], made: list[int], may_add: bool) -> None:
        self._has_recognized = True
        owners: dict[int, int] = {}
        for address, nbytes, kind, owner, device in state:
            # Several layers can lie in one storage, as in a bucket of DDP. It then goes to the layer above them all.
            owners[address] = _common_ancestor(parents, owner, owners[address]) if address in owners else owner
            if address not in self._live and may_add:
                self._add_older(address, nbytes, device, BEFORE, made)
            if address in self._live:
                self._known[self._live[address]] = kind, owners[address]

    def _recognize_batch(self, batch: Batch, position: int, made: list[int]) -> None:
        """A batch that is older than the step is a part of its memory. A whole dataset that it is a view of is not."""
        for view, offset, storage_bytes, device in batch.tensors if batch.is_certain else ():
            if view.address in self._live or device not in self.devices:
                continue
            covered = self._batch_views.setdefault(view.address, {})
            covered[offset] = max(covered.get(offset, 0), view.nbytes)
            if 4 * sum(covered.values()) >= 3 * storage_bytes:
                del self._batch_views[view.address]
                self._known[self._add_older(view.address, storage_bytes, device, position, made)] = _OF_BATCH


def _column(values: Sequence[int]) -> Array:
    return np.array(values, dtype=np.int64)


def _common_ancestor(parents: list[int], first: int, second: int) -> int:
    while first != second and min(first, second) >= 0:
        first, second = min(first, second), parents[max(first, second)]
    return min(first, second)


def joined(first: Ledger, second: Ledger) -> Ledger:
    """Returns one ledger of two stretches of a step. What happened between them, if anything, takes no time."""
    shift, early, late = len(first.moments.time), first.blocks, second.blocks
    late = late._replace(born=np.maximum(late.born, 0) + shift, died=late.died + shift)
    _, in_early, in_late = np.intersect1d(early.number, late.number, assume_unique=True, return_indices=True)
    late.born[in_late] = early.born[in_early]
    return Ledger(
        concatenated(first.moments, second.moments),
        concatenated(rows_of(early, ~np.isin(early.number, late.number)), late),
        first.calls | second.calls,
        first.batches + second.batches,
        first.backward_starts + second.backward_starts,
    )
