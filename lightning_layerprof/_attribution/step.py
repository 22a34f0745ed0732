"""Turns each piece of a step into costs, adds the pieces up, and packs the sums into a sample."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from operator import add, attrgetter

from .._costs import rule_for
from .._data import records
from .._data.records import OPAQUE, Columns, Facts, Sample, columns_of, integers
from .._events import Recording, TimeSource
from .calls import NodeMakers
from .device import charge_device
from .hidden_layers import HiddenLayers
from .memory import MemoryAccount
from .overhead import remove_overhead
from .places import Places
from .sites import MEASURES, Cell, Site
from .walk import Progress, Walk

_TIME_NOTES = {
    TimeSource.EVENTS: "Device time comes from CUDA events around operators, so it includes waits and is an estimate.",
    TimeSource.HOST_ONLY: "Device time is unavailable, as this device's kernels cannot be read. Times are the host's.",
    TimeSource.SILENT: "The device's tracer delivered no kernels in some samples, so their device time is unknown.",
    TimeSource.NONE: "The meta device runs nothing, so time and memory are unknown.",
}
_NOT_MEASURED = {
    TimeSource.HOST: ("host_ns", "device_ns", "syncs", "launches"),
    TimeSource.HOST_ONLY: ("device_ns", "syncs", "launches"),
    TimeSource.SILENT: ("ns", "device_ns", "syncs", "launches"),
    TimeSource.NONE: ("ns", "host_ns", "device_ns", "syncs", "launches"),
    TimeSource.FAKE: ("ns", "host_ns", "device_ns", "syncs", "launches"),
    TimeSource.EVENTS: ("syncs",),
    TimeSource.KERNELS: (),
}
_NOT_RECORDED = records.NO_FORMULA | records.UNKNOWN_MACS | records.NO_ARGUMENTS
_SHARED_MEASURES = ("ns", "host_ns", "device_ns", "macs", "flops", "read", "written")
_WORK_COLUMNS = ("flags", "dtype", *MEASURES)
_work_of = attrgetter(*_WORK_COLUMNS)


class StepAttribution:
    """The costs of one step so far. It keeps sums, and nothing of a piece's events once `add` has returned.

    Args:
        earlier_makers: Who made the backward nodes of the step before, if a step may run another's nodes.
    """

    _latest: Recording

    def __init__(self, earlier_makers: NodeMakers | None = None) -> None:
        self.progress = Progress(makers=earlier_makers or NodeMakers())
        self.memory = MemoryAccount()
        self._keeps_makers = earlier_makers is not None
        self._hidden = HiddenLayers()
        self._places = Places()
        self._work: dict[tuple[int, int, str], tuple[int, ...]] = {}  # By owner, phase and operator.
        self._facts = Facts()
        self._notes: dict[str, None] = {}
        self._has_memory = True
        self._is_silent = False

    def add(self, recording: Recording) -> None:
        """Adds the next piece. Its spans are nested in place."""
        walk = Walk(recording, self.progress).run()
        if recording.has_lost_operators:
            walk.sites.of(records.UNATTRIBUTED).cell(records.FORWARD).flags |= _NOT_RECORDED
        self._settle_times(walk)
        cells = _cells(walk.sites)
        _flag_unrecorded_convolutions(cells, recording.live.scripted)
        self._hidden.add(walk, cells)
        self._add_work(cells)
        self._add_calls(walk.sites.calls)
        self._places.add(walk, cells)
        self._has_memory &= recording.has_memory and not recording.live.is_data_parallel
        self._is_silent |= recording.time_source is TimeSource.SILENT
        if self._has_memory:
            self.memory.add(walk, self._hidden.find(recording, self.progress.calls.latest).shown_as)
        if not recording.is_last or self._keeps_makers:
            walk.sites.pass_makers_on()
        self._notes |= dict.fromkeys(_notes_of(walk))
        for site in (*walk.sites, walk.parameters.pool):
            site.cells.clear()  # Cells refer back to their site, and would wait for the garbage collector.
        self._latest = replace(recording, spans=[], ticks=[], window=recording.window.without_children())

    def sample(self, step: int, rank: int) -> Sample:
        """Returns the sum of the pieces. There must have been one."""
        recording = self._latest
        time_source = TimeSource.SILENT if self._is_silent else recording.time_source
        is_timed = "ns" not in _NOT_MEASURED[time_source]
        flags, shown_as = self._hidden.find(recording, self.progress.calls.latest)
        ops, work = self._work_columns(shown_as, _NOT_MEASURED[time_source])
        shapes, calls = self.progress.calls.columns(is_timed)
        texts, places, labels = self._places.columns(shown_as, is_timed)
        live = recording.live
        notes = [_TIME_NOTES.get(time_source), *self._notes]
        notes += self._hidden.notes(recording) if any(flag & OPAQUE for flag in flags) else ()
        sample = Sample(
            step=step,
            rank=rank,
            model=recording.model,
            facts=replace(
                self._facts,
                time_estimated=time_source in (TimeSource.EVENTS, TimeSource.HOST_ONLY),
                has_unseen_threads=live.is_data_parallel or bool(live.on_other_threads),
            ),
            ops=ops,
            work=work,
            owners={"flags": integers(flags)},
            calls=calls,
            shapes=shapes,
            notes=tuple(filter(None, notes)),
            places=places,
            labels=labels,
            texts=texts,
        )
        return self.memory.added_to(sample) if self._has_memory else sample

    @property
    def shows_blocks(self) -> bool:
        """Whether each block of memory can be traced to an operator. Compiled code does not show that."""
        return self._has_memory and not self._hidden.saw_compiled_code

    def _settle_times(self, walk: Walk) -> None:
        """Gives each cell its share of the step's time, without the profiler's own."""
        remove_overhead(walk)
        shared = walk.parameters.shared_cells() + walk.compiled.shared_cells
        self._facts = replace(self._facts, data_measured=self._facts.data_measured or walk.saw_data)
        if walk.recording.time_source in (TimeSource.KERNELS, TimeSource.EVENTS):
            self._facts = charge_device(walk, self._facts)
        else:
            for cell in [*shared, *_cells(walk.sites)]:
                cell.ns = cell.host_ns
        for cell in shared:
            _share_out(cell)

    def _add_work(self, cells: list[Cell]) -> None:
        work = self._work
        for cell in cells:
            key = cell.site.owner, cell.phase, "" if cell.phase == records.CALLBACKS else cell.op
            work[key] = _summed(work[key], _work_of(cell)) if key in work else _work_of(cell)

    def _add_calls(self, sites: list[Site]) -> None:
        table = self.progress.calls
        table.make_room()
        ns, macs = table.ns, table.macs
        for site in sites:
            row, flags = site.index, 0
            for cell in site.cells.values():
                flags |= cell.flags
                if cell.phase in ns:
                    ns[cell.phase][row] += cell.ns
                    macs[cell.phase][row] += cell.macs
            table.flags[row] |= flags

    def _work_columns(self, shown_as: list[int], not_measured: tuple[str, ...]) -> tuple[tuple[str, ...], Columns]:
        ops = {"": 0}
        rows: dict[tuple[int, int, int], tuple[int, ...]] = {}
        for (owner, phase, op), values in self._work.items():
            key = shown_as[owner], phase, ops.setdefault(op, len(ops))
            rows[key] = _summed(rows[key], values) if key in rows else values
        columns = columns_of(("owner", "phase", "op", *_WORK_COLUMNS), [key + values for key, values in rows.items()])
        return tuple(ops), {name: column for name, column in columns.items() if name not in not_measured}


def _summed(old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, ...]:
    return old[0] | new[0], old[1] or new[1], *map(add, old[2:], new[2:])


def _cells(sites: Iterable[Site]) -> list[Cell]:
    return [cell for site in sites for cell in site.cells.values()]


def _share_out(whole: Cell) -> None:
    total_weight = sum(weight for _, weight in whole.shares) or 1
    largest = max(whole.shares, key=lambda share: share[1])[0]
    for measure in _SHARED_MEASURES:
        amount = left = getattr(whole, measure)
        for cell, weight in whole.shares if amount else ():
            part = amount * weight // total_weight
            setattr(cell, measure, getattr(cell, measure) + part)
            left -= part
        setattr(largest, measure, getattr(largest, measure) + left)
    largest.calls += whole.calls
    largest.launches += whole.launches
    for cell, _ in whole.shares:
        cell.flags |= whole.flags | (records.SHARED if len(whole.shares) > 1 else 0)


def _flag_unrecorded_convolutions(cells: list[Cell], scripted: Iterable[int]) -> None:
    """`optimize_for_inference` calls oneDNN past the profiler, which sees only the conversion of the input."""
    for cell in cells if scripted else ():
        if cell.op == "aten::to_mkldnn" and cell.site.owner in scripted:
            cell.flags |= records.NO_FORMULA | records.UNKNOWN_MACS


def _notes_of(walk: Walk) -> list[str]:
    recording, notes = walk.recording, []
    if untimed := recording.device_work.untimed:
        notes.append(f"CUDA events time only the current device, so time is unknown on {', '.join(untimed)}.")
    if recording.live.is_data_parallel:
        notes.append(
            "nn.DataParallel runs copies of the model on threads that torch does not record, so the layers' costs "
            "and the memory are unknown. Use DistributedDataParallel."
        )
    elif recording.live.on_other_threads:
        notes.append("Some layers ran on threads that torch does not record, so their work there is unknown.")
    if walk.has_bare_kernels:
        notes.append("Kernels that no recorded operator launched are listed by name, and their FLOPs are unknown.")
    if walk.counter.failures and not recording.has_arguments and recording.model.parameters is None:
        notes.append("The trace has shapes but no other arguments, so some FLOPs are unknown: use torch 2.1 or later.")
    # Our own formulas fail only on data that is not recorded, and the operator is then listed as having none.
    failures = walk.counter.failures.items()
    notes += [f"The formula of {op} failed: {error}" for op, error in failures if rule_for(op).from_user]
    if others := _other_devices(recording):
        notes.append(f"Memory is that of {recording.device}, so it is unknown on {', '.join(others)}.")
    return notes


def _other_devices(recording: Recording) -> list[str]:
    devices = {layer.device or "cpu" for layer in recording.model.layers} if recording.has_memory else set()
    return sorted(devices - {"cpu", "meta", recording.device})
