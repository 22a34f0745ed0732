"""Leads from costs to the user's code: its lines, its callbacks and its own ranges."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter

from .._data import records
from .._data.records import CALLBACK, CALLBACKS_OWNER, DATA_OWNER, LINE, OUTSIDE, Columns, columns_of
from .sites import Cell
from .walk import Walk


class Places:
    """The time of each line of code and callback, and the costs under each label, summed over a step's pieces."""

    def __init__(self) -> None:
        self._ns: Counter[tuple[int, str, str, int]] = Counter()  # By kind, name, function and owner.
        self._labels: dict[tuple[str, int], list[int]] = {}  # By label and phase: the flags, then the measures.
        self._label_calls: Counter[str] = Counter()

    def add(self, walk: Walk, cells: list[Cell]) -> None:
        """Takes in a piece that has been walked, and its cells."""
        self._ns.update({(LINE, *key): ns for key, ns in _time_by_line(walk, cells).items()})
        self._label_calls.update(walk.label_calls)
        for cell in cells:
            if cell.phase == records.CALLBACKS and cell.op:
                self._ns[CALLBACK, cell.op, "", CALLBACKS_OWNER] += cell.host_ns
            for label in cell.labels:
                flags, ns, macs, flops = self._labels.get((label, cell.phase), (0, 0, 0, 0))
                self._labels[label, cell.phase] = [
                    flags | cell.flags,
                    ns + cell.ns,
                    macs + cell.macs,
                    flops + cell.flops,
                ]

    def columns(self, shown_as: Sequence[int], is_timed: bool) -> tuple[tuple[str, ...], Columns, Columns]:
        """Returns the texts, and the tables of places and of labels, which refer to those."""
        texts = {"": 0}

        def number(text: str) -> int:
            return texts.setdefault(text, len(texts))

        places = [
            (kind, number(name), number(function), shown_as[owner], ns)
            for (kind, name, function, owner), ns in self._ns.items()
            if is_timed
        ]
        calls = dict(self._label_calls)  # They go into a label's first row.
        labels = [(number(name), phase, calls.pop(name, 0), *sums) for (name, phase), sums in self._labels.items()]
        label_columns = columns_of(("name", "phase", "calls", "flags", "ns", "macs", "flops"), labels)
        if not is_timed:
            del label_columns["ns"]
        place_columns = columns_of(("kind", "name", "function", "owner", "ns"), places)
        return tuple(texts), place_columns if places else {}, label_columns if labels else {}


def _time_by_line(walk: Walk, cells: list[Cell]) -> dict[tuple[str, str, int], int]:
    """The walk has measured the time. Ticks only say which line it was, each for its own owner and phase."""
    moves, ticks = walk.moves, defaultdict(list)
    for tick in walk.recording.ticks:
        position = bisect_left(moves, tick.time, key=itemgetter(1))
        if position < len(moves) and (cell := moves[position][2]) is not walk.sites.discarded:
            ticks[cell.site.owner, cell.phase].append(tick)
    left_out = (walk.sites.discarded.site, walk.parameters.pool)
    times = {key: [tick.time for tick in its] for key, its in ticks.items()}
    explained = {
        cell: (ticks[key], times[key], cell.host_ns / (cell.host_ns + cell.own_ns or 1))
        for cell in cells
        if (key := (cell.site.owner, cell.phase)) in ticks and cell.site not in left_out and _is_python(cell)
    }
    found: dict[tuple[str, str, int], int] = defaultdict(int)
    for start, end, cell in moves:
        if cell in explained:
            its_ticks, its_times, real_share = explained[cell]
            for position, ns in _divide(start, end, its_times):
                _, line, function, _ = its_ticks[position]
                found[line, function, cell.site.owner] += round(ns * real_share)
    return found


def _is_python(cell: Cell) -> bool:
    """In a layer, the operators explain their own time."""
    return not cell.op if cell.site.owner >= 0 else cell.site.owner in (OUTSIDE, DATA_OWNER, CALLBACKS_OWNER)


def _divide(start: int, end: int, times: list[int]) -> list[tuple[int, int]]:
    """Among the ticks inside the stretch, or else to the nearest. Returns their positions, and the time for each."""
    first, last = bisect_left(times, start), bisect_left(times, end)
    if first == last:
        is_earlier_nearer = first == len(times) or (first > 0 and start - times[first - 1] <= times[first] - start)
        return [(first - is_earlier_nearer, end - start)]
    edges = [start, *((before + after) // 2 for before, after in pairwise(times[first:last])), end]
    return [(position, until - since) for position, (since, until) in enumerate(pairwise(edges), first)]
