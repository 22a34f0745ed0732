"""A ledger of memory by address: who allocated each block, what it turned out to be, and when it was freed."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from .._data import records
from .._data.records import ACTIVATIONS, BRACKETS, FORWARD, TEMPORARIES, UNATTRIBUTED, UNTRACKED, Columns, integers
from .events import ALLOCATION, RELEASE, Call, Held
from .walk import MemoryEvent, Walk

TIMELINE_POINTS = 96


@dataclass(slots=True)
class _Block:
    nbytes: int
    owner: int
    kind: int
    born: int  # Positions among the events.
    died: int
    hidden: bool = False  # Allocated by the profiler itself.


@dataclass(frozen=True)
class Memory:
    owners: Columns
    peak_by_kind: Columns
    peak_by_phase: Columns
    timeline: Columns
    facts: dict[str, float]
    kept_by_call: list[int]


class Ledger:
    def __init__(self, walk: Walk, shown_as: Sequence[int]) -> None:
        """`shown_as` maps each owner to the one whose row takes its costs."""
        self._walk = walk
        self._shown_as = shown_as
        self._parents = [layer.parent for layer in walk.recording.model.layers]
        self._size = len(self._parents) + len(BRACKETS)
        device = walk.recording.device
        mine = (e for e in walk.memory_events if e.span.kind != ALLOCATION or e.span.detail.device == device)
        self._events = sorted(mine, key=lambda event: event.span.start)
        self._trust_allocator = device != "cpu"
        self._blocks: list[_Block] = []
        self._changes: list[tuple[_Block | None, _Block | None]] = []  # What each event frees, and allocates.
        self._at_address: dict[int, list[tuple[int, _Block]]] = defaultdict(list)
        self._allocated = [0] * self._size

    def settle(self) -> Memory:
        self._follow_blocks()
        activations, activation_peak = self._find_activations()
        owners, totals, tracked = self._sweep()
        position = max(range(len(totals)), key=totals.__getitem__, default=-1)
        peak = totals[position] if totals else 0
        held, by_kind = [0] * self._size, [0] * len(records.MEMORY_KINDS)
        for block in self._blocks:
            if block.born <= position < block.died and not block.hidden:
                held[block.owner] += block.nbytes
                by_kind[block.kind] += block.nbytes
        if totals:
            held[UNATTRIBUTED] += peak - tracked[position]
            by_kind[UNTRACKED] += peak - tracked[position]
        for column in ("peak", "peak_inclusive"):
            owners[column][UNATTRIBUTED] = max(owners[column][UNATTRIBUTED], held[UNATTRIBUTED])
        phases = [self._phase_of(event) for event in self._events]
        by_phase = [0] * len(records.PHASES)
        for phase, total in zip(phases, totals, strict=True):
            by_phase[phase] = max(by_phase[phase], total)
        facts: dict[str, float] = {"peak_bytes": peak, "peak_phase": phases[position] if totals else records.OTHER}
        owners.update(allocated=self._allocated, held_at_peak=held)
        if self._walk.backward_starts:
            owners["activation"] = activations
            facts["activation_bytes"] = activation_peak
            facts["peak_without_activations"] = self._peak_without_activations(totals)
        return Memory(
            {name: integers(values) for name, values in owners.items()},
            {"bytes": integers(by_kind)},
            {"bytes": integers(by_phase)},
            self._timeline(totals, phases),
            facts,
            [self._kept_by_checkpoint(site.call) for site in self._walk.sites.calls if site.call],
        )

    def _phase_of(self, event: MemoryEvent) -> int:
        return records.OTHER if event.cell is self._walk.sites.discarded else event.cell.phase

    def _follow_blocks(self) -> None:
        live: dict[int, _Block] = {}
        never, is_first = len(self._events), True
        discarded = self._walk.sites.discarded
        for position, (span, cell, _) in enumerate(self._events):
            freed = made = None
            if span.kind == RELEASE:
                # The address may have been reused before we were told.
                if span.detail.address in live and live[span.detail.address].born < 0:
                    freed = live.pop(span.detail.address)
            elif span.kind == ALLOCATION:
                address, nbytes, _, _ = span.detail
                freed = live.pop(address, None)
                if nbytes > 0:
                    owner = self._shown_as[cell.site.owner]
                    made = live[address] = _Block(nbytes, owner, TEMPORARIES, position, never, cell is discarded)
                    self._blocks.append(made)
                    self._at_address[address].append((span.start, made))
                    self._allocated[owner] += 0 if made.hidden else nbytes
            else:
                self._recognize(span.detail, live, never, is_first)
                is_first = False
            if freed is not None:
                freed.died = position
            self._changes.append((freed, made))

    def _recognize(self, state: list[Held], live: dict[int, _Block], never: int, is_first: bool) -> None:
        # Several layers can lie in one storage, as in a bucket of DDP. It then goes to the layer above them all.
        owners: dict[int, int] = {}
        for address, _, _, owner in state:
            owners[address] = self._common_ancestor(owner, owners.get(address, owner))
        for address, nbytes, kind, _ in state:
            block, owner = live.get(address), owners[address]
            if block is not None:
                block.kind, block.owner = kind, self._shown_as[owner]
            elif is_first or not self._trust_allocator:
                block = live[address] = _Block(nbytes, self._shown_as[owner], kind, -1, never)
                self._blocks.append(block)

    def _common_ancestor(self, first: int, second: int) -> int:
        while first != second and min(first, second) >= 0:
            first, second = min(first, second), self._parents[max(first, second)]
        return min(first, second)

    def _find_activations(self) -> tuple[list[int], int]:
        times = [event.span.start for event in self._events]
        starts = [bisect_left(times, start) for start in self._walk.backward_starts]
        alive: list[dict[int, int]] = [{} for _ in starts]
        for block in self._blocks:
            if block.kind != TEMPORARIES or block.hidden or self._events[block.born].cell.phase != FORWARD:
                continue
            for index in range(bisect_left(starts, block.born + 1), len(starts)):
                if starts[index] > block.died:
                    break
                block.kind = ACTIVATIONS
                alive[index][block.owner] = alive[index].get(block.owner, 0) + block.nbytes
        largest = [0] * self._size
        for by_owner in alive:
            for owner, nbytes in by_owner.items():
                largest[owner] = max(largest[owner], nbytes)
        return largest, max((sum(by_owner.values()) for by_owner in alive), default=0)

    def _kept_by_checkpoint(self, call: Call) -> int:
        """What checkpointing the call would not save: outputs that others keep, and inputs that it would keep."""
        start, end = call.interval
        kept = 0
        for addresses, time, kind in (
            (call.input_addresses, start, TEMPORARIES),
            (call.output_addresses, end, ACTIVATIONS),
        ):
            for address in set(addresses):
                history = self._at_address.get(address, ())
                position = bisect_left(history, time, key=itemgetter(0))
                if position and history[position - 1][1].kind == kind:
                    born, block = history[position - 1]
                    kept += block.nbytes if kind == TEMPORARIES or born >= start else 0
        return kept

    def _peak_without_activations(self, totals: list[int]) -> int:
        alive = peak = 0
        for total, (freed, made) in zip(totals, self._changes, strict=True):
            alive += made.nbytes if made is not None and made.kind == ACTIVATIONS else 0
            alive -= freed.nbytes if freed is not None and freed.kind == ACTIVATIONS else 0
            peak = max(peak, total - alive)
        return peak

    def _sweep(self) -> tuple[dict[str, list[int]], list[int], list[int]]:
        """High-water marks by owner; and after each event the total in use, and the part of it that has an owner."""
        own, below, peak, peak_below, pressure = ([0] * self._size for _ in range(5))
        parents = self._parents
        tracked = hidden = untracked = 0

        def change(block: _Block, nbytes: int) -> None:
            nonlocal tracked, hidden
            if block.hidden:
                hidden += nbytes
                return
            tracked += nbytes
            owner = block.owner
            own[owner] += nbytes
            if own[owner] > peak[owner]:
                peak[owner] = own[owner]
            while True:
                below[owner] += nbytes
                if below[owner] > peak_below[owner]:
                    peak_below[owner] = below[owner]
                if owner <= 0:
                    break
                owner = parents[owner]

        for block in self._blocks:
            if block.born < 0:
                change(block, block.nbytes)
        totals, owned = [], []
        for (span, cell, _), (freed, made) in zip(self._events, self._changes, strict=True):
            if freed is not None:
                change(freed, -freed.nbytes)
            if made is not None:
                change(made, made.nbytes)
            if self._trust_allocator and span.kind == ALLOCATION:
                untracked = max(0, span.detail.total - hidden - tracked)
            totals.append(tracked + untracked)
            owned.append(tracked)
            if made is not None and not made.hidden and cell.phase in records.MODEL_PHASES:
                owner = self._shown_as[cell.site.owner]
                pressure[owner] = max(pressure[owner], totals[-1])
        return {"peak": peak, "peak_inclusive": peak_below, "pressure": pressure}, totals, owned

    def _timeline(self, totals: list[int], phases: list[int]) -> Columns:
        """The highest point in each of some equal stretches of the step."""
        length = max((event.elapsed for event in self._events), default=0) + 1
        highest: dict[int, int] = {}
        for position, event in enumerate(self._events):
            stretch = max(0, event.elapsed) * TIMELINE_POINTS // length
            if stretch not in highest or totals[position] > totals[highest[stretch]]:
                highest[stretch] = position
        positions = [highest[stretch] for stretch in sorted(highest)]
        return {
            "ns": integers(max(0, self._events[position].elapsed) for position in positions),
            "bytes": integers(totals[position] for position in positions),
            "phase": integers(phases[position] for position in positions),
        }
