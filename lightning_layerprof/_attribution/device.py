"""Gives each kernel to the cell that launched it, and accounts for every moment of the device's time.

`device_ns` is the plain sum of a cell's kernels. `ns` divides the step: kernels that run at once split that time
evenly, and communication gets only the time in which nothing else runs.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from .._data import records
from .._data.records import Facts
from .._events import COLLECTIVE_NAME, Kernel, TimeSource
from .intervals import Timeline
from .sites import Cell
from .walk import Move, Walk

_COLLECTIVE_KERNEL = re.compile(r"(void )?(nccl|rccl|msccl|deep_ep::)", re.IGNORECASE)
_COPY = re.compile(r"Mem(cpy|set)")
_UNKNOWN_WORK = records.NO_FORMULA | records.UNKNOWN_MACS | records.NO_ARGUMENTS
_HOST_COPY = re.compile(r"Memcpy (HtoD|DtoH)")


def charge_device(walk: Walk, facts: Facts) -> Facts:
    """Fills the cells' `ns` and `device_ns`, and adds to the facts of the step."""
    work, sites = walk.recording.device_work, walk.sites
    kernels = without_skew(work.kernels, {number: launch.start for number, launch in walk.launches.items()})
    untimed = _untimed_cells(walk)
    if untimed:
        kernels = [kernel for kernel in kernels if _cell_of(kernel, walk) not in untimed]
    computing: list[tuple[int, int, Cell]] = []
    communicating: list[tuple[int, int, Cell]] = []
    for kernel in kernels:
        cell = _cell_of(kernel, walk)
        if _HOST_COPY.match(kernel.name) and not cell.syncs:
            cell.syncs = 1
        if _lacks_operator(cell, walk):
            cell = _named_cell(kernel, cell, walk)
        cell.device_ns += kernel.end - kernel.start
        (communicating if cell.phase == records.COMMUNICATION else computing).append((kernel.start, kernel.end, cell))

    compute, communication = ([(start, end) for start, end, _ in part] for part in (computing, communicating))
    _divide(computing, hidden_by=Timeline(work.earlier))
    _divide(communicating, hidden_by=Timeline(work.earlier + compute))
    cells = {cell for _, _, cell in computing + communicating}
    overlap = sum(cell.device_ns - cell.ns for cell in cells if cell is not sites.discarded)
    exposed = sum(cell.ns for cell in cells if cell.phase == records.COMMUNICATION)
    idle = _charge_waits(walk, Timeline(work.earlier + compute + communication + work.later))

    found = {kernel.correlation for kernel in kernels}
    launches, left_out = walk.launches.items(), {sites.discarded, *untimed}
    expected = {number: cell for number, (cell, _, expects) in launches if expects and cell not in left_out}
    lost = [cell for number, cell in expected.items() if number not in found]
    for cell in (*lost, *untimed):
        cell.flags |= records.LOST_KERNELS | (_UNKNOWN_WORK if _lacks_operator(cell, walk) else 0)
        idle.flags |= records.SHARED  # The lost kernels ran in what looks like idle time.
    hidden = Timeline(communication).length - exposed
    return replace(
        facts,
        overlap_ns=(facts.overlap_ns or 0) + overlap,
        hidden_communication_ns=(facts.hidden_communication_ns or 0) + hidden,
        launches=(facts.launches or 0) + len(expected),
        lost_launches=(facts.lost_launches or 0) + len(lost),
    )


def _untimed_cells(walk: Walk) -> set[Cell]:
    """Returns the cells of the operators that ran on a device for which there are no events."""
    layers, devices = walk.recording.model.layers, walk.recording.device_work.untimed
    sites = (site for site in walk.sites if site.owner >= 0 and layers[site.owner].device in devices)
    return {cell for site in sites for cell in site.cells.values() if cell.op} if devices else set()


def _charge_waits(walk: Walk, busy: Timeline) -> Cell:
    """Gives the time in which the device ran nothing to the host's work that it waited for, or to the cell returned."""
    recording = walk.recording
    free = busy.gaps_in([recording.device_work.window or (recording.window.start, recording.window.end)])
    gaps = [free.covered(start, end) for start, end, _ in walk.moves]
    idle = walk.sites.of(records.IDLE_OWNER).cell(records.IDLE)
    idle.ns += free.length - sum(gaps)
    for cell, waited in _waits_without_profiler(walk.moves, gaps, walk.sites.discarded).items():
        owner = cell.site.owner
        on_cpu = owner >= 0 and recording.model.layers[owner].device == "cpu"
        (cell if on_cpu or owner in (records.DATA_OWNER, records.CALLBACKS_OWNER) else idle).ns += waited
    return idle


def _waits_without_profiler(moves: list[Move], gaps: list[int], ours: Cell) -> Counter[Cell]:
    """Returns how long the device would have waited in each cell, given its gap in each move.

    Without us the host would be further ahead, also by what we took while the device was busy. That lead closes later
    gaps, until it is used up or the host waits for the device.
    """
    waits: Counter[Cell] = Counter()
    lead = 0
    for (start, end, cell), gap in zip(moves, gaps, strict=True):
        if cell is ours:
            lead += end - start - gap
            continue
        own = cell.own_ns and (end - start) * cell.own_ns // (cell.host_ns + cell.own_ns)
        lead = own if cell.syncs else lead + own
        closed = min(lead, gap)
        lead -= closed
        waits[cell] += gap - closed
    return waits


def _cell_of(kernel: Kernel, walk: Walk) -> Cell:
    launch = walk.launches.get(kernel.correlation)
    if _is_collective(kernel.name) and (launch is None or launch.cell.phase != records.COMMUNICATION):
        return walk.sites.of(records.COMMUNICATION_OWNER).cell(records.COMMUNICATION)
    return launch.cell if launch else walk.sites.of(records.UNATTRIBUTED).cell(records.OTHER)


def _lacks_operator(cell: Cell, walk: Walk) -> bool:
    is_work = cell.phase in records.COUNTED_PHASES or cell.phase == records.OTHER
    return not cell.op and is_work and walk.recording.time_source is TimeSource.KERNELS


def _named_cell(kernel: Kernel, gap: Cell, walk: Walk) -> Cell:
    """Returns a cell that is named after the kernel, for one that no operator launched."""
    cell = walk.sites.beside(gap, kernel.name)
    cell.calls += 1
    cell.flags |= records.UNKNOWN_READ | records.UNKNOWN_WRITTEN
    if not _COPY.match(kernel.name):
        cell.flags |= _UNKNOWN_WORK
        walk.has_bare_kernels = True
    return cell


@lru_cache(maxsize=4096)
def _is_collective(kernel: str) -> bool:
    return bool(_COLLECTIVE_KERNEL.match(kernel) or COLLECTIVE_NAME.match(kernel))


def without_skew(kernels: list[Kernel], launched_at: Mapping[int, int]) -> list[Kernel]:
    """Returns the kernels, shifted so that none starts before its launch.

    No kernel starts before its launch, so if one seems to, the device's clock is behind by at least that much.
    """
    skew = max((launched_at[k.correlation] - k.start for k in kernels if k.correlation in launched_at), default=0)
    return [k._replace(start=k.start + skew, end=k.end + skew) for k in kernels] if skew > 0 else kernels


def _divide(kernels: list[tuple[int, int, Cell]], hidden_by: Timeline) -> None:
    edges = [(time, index) for index, (start, end, _) in enumerate(kernels) if end > start for time in (start, end)]
    running: dict[int, Cell] = {}
    previous = 0
    for time, index in sorted(edges):
        if running:
            each, rest = divmod(time - previous - hidden_by.covered(previous, time), len(running))
            for cell in running.values():
                cell.ns += each + rest
                rest = 0
        previous = time
        if running.pop(index, None) is None:
            running[index] = kernels[index][2]
