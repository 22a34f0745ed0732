"""Where costs are collected during the walk."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from .._data.records import BRACKETS, OUTSIDE, UNATTRIBUTED
from .._events import Call, Interval
from .calls import NO_CALL, CallTable, Labels, Maker, NodeMakers

MEASURES = ("calls", "ns", "host_ns", "device_ns", "macs", "flops", "fp32_macs", "read", "written", "syncs", "launches")

_number = itemgetter(0)


@dataclass(slots=True)
class Scope:
    """The user's ranges that apply where the walk is now."""

    labels: Labels = ()


class Cell:
    """The costs of one operator, in one phase, at one site."""

    __slots__ = (
        *MEASURES,
        "dtype",
        "estimated_ns",
        "events",
        "flags",
        "labels",
        "op",
        "own_ns",
        "phase",
        "shares",
        "site",
    )

    def __init__(self, site: Site, phase: int, op: str, labels: Labels) -> None:
        self.site = site
        self.phase = phase
        self.op = op
        self.labels = labels
        self.calls = self.ns = self.host_ns = self.device_ns = self.syncs = self.launches = 0
        self.macs = self.flops = self.fp32_macs = self.read = self.written = self.flags = self.dtype = 0
        self.events = 0
        self.own_ns = self.estimated_ns = 0  # The profiler's own parts of `host_ns`: measured, and estimated.
        self.shares: Sequence[tuple[Cell, int]] = ()  # The cells that divide its costs, with their weights.


class Site:
    """One forward call of a layer with the backward work that it caused, or a bracket."""

    __slots__ = ("_scope", "call", "cells", "index", "interval", "owner", "parent")

    def __init__(
        self, owner: int, scope: Scope, call: Call | None = None, parent: int = -1, index: int = NO_CALL
    ) -> None:
        self.owner = owner
        self._scope = scope
        self.call = call
        self.parent = parent
        self.index = index  # Its row among the step's calls.
        self.interval: Interval | None = None  # Of the forward call, if this piece has it.
        self.cells: dict[tuple[int, str, Labels], Cell] = {}

    def cell(self, phase: int, op: str = "") -> Cell:
        """Returns the cell of an operator, or of the time between operators, under the labels that apply now."""
        key = phase, op, self._scope.labels
        cell = self.cells.get(key)
        if cell is None:
            cell = self.cells[key] = Cell(self, *key)
        return cell


class Sites:
    """The sites of one piece. A call of an earlier piece gets a new site when this one has work for it."""

    def __init__(self, table: CallTable, earlier_makers: NodeMakers) -> None:
        self._table = table
        self._earlier_makers = earlier_makers
        self.scope = Scope()
        self.calls: list[Site] = []
        self._by_row: dict[int, Site] = {}
        self._whole: dict[int, Site] = {owner: Site(owner, self.scope) for owner in range(-len(BRACKETS), 0)}
        self._marks: dict[int, list[tuple[int, Site, Labels]]] = defaultdict(list)
        self.outside = self._whole[OUTSIDE]
        self.discarded = Site(OUTSIDE, self.scope).cell(0)

    def __iter__(self) -> Iterator[Site]:
        yield from self.calls
        yield from self._whole.values()

    def of(self, owner: int) -> Site:
        """Returns the site for an owner's work that belongs to none of its calls."""
        site = self._whole.get(owner)
        if site is None:
            site = self._whole[owner] = Site(owner, self.scope)
        return site

    def enter(self, call: Call, parent: Site) -> Site:
        """Returns the site of a new call."""
        row = self._table.add(call, parent.index)
        site = self._by_row[row] = Site(call.layer, self.scope, call, parent.index, row)
        self.calls.append(site)
        return site

    def resume(self, row: int, call: Call) -> Site:
        """Returns the site of a call that was running when the last piece was cut."""
        self._table.finish(row, call)
        site = self._of_row(row)
        site.call = call
        return site

    def latest(self, layer: int) -> Site:
        """Returns the site of a layer's last call, or of the layer itself if it has had none."""
        row = self._table.latest.get(layer)
        return self.of(layer) if row is None else self._of_row(row)

    def beside(self, cell: Cell, op: str) -> Cell:
        """Returns the cell of `op` at the site of `cell`, in its phase and under its labels."""
        outer, self.scope.labels = self.scope.labels, cell.labels
        found = cell.site.cell(cell.phase, op)
        self.scope.labels = outer
        return found

    def mark(self, thread: int, sequence: int, site: Site) -> None:
        """Nodes from number `sequence` on are made at `site`, until a later mark says otherwise."""
        self._marks[thread].append((sequence, site, self.scope.labels))

    def maker_of(self, thread: int, sequence: int) -> tuple[Site, Labels]:
        """Returns the site at which a backward node was made, and the labels that applied there."""
        # Operators show the next free number whether or not they take it, so the last to show it took it.
        marks = self._marks[thread]
        if position := bisect_right(marks, sequence, key=_number):
            return marks[position - 1][1:]
        owner, row, labels = self._earlier_makers.find(thread, sequence) or Maker(UNATTRIBUTED, NO_CALL, ())
        return self.of(owner) if row == NO_CALL else self._of_row(row), labels

    def pass_makers_on(self) -> None:
        """Notes who made this piece's nodes, for a later piece that runs them."""
        for thread, marks in self._marks.items():
            makers = ((sequence, Maker(site.owner, site.index, labels)) for sequence, site, labels in marks)
            self._earlier_makers.extend(thread, makers)

    def _of_row(self, row: int) -> Site:
        site = self._by_row.get(row)
        if site is None:
            site = self._by_row[row] = Site(self._table.layer[row], self.scope, None, self._table.parent[row], row)
            self.calls.append(site)
        return site
