"""Sums the samples' rows of work into the columns of time, arithmetic and traffic."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..._data import records
from ..._data.records import COUNTED_PHASES, MODEL_PHASES, PHASES, Run, Sample
from . import headroom
from .cube import Array, Cube, ratio

_TIME_COLUMNS = (*(f"{PHASES[phase]}_ms" for phase in COUNTED_PHASES), "total_ms", "device_ms")
_ESTIMATED, _INCOMPLETE = "_estimated ", "_incomplete "


def measured_alike(sample: Sample) -> Hashable:
    """Returns a key that is equal for samples with the same model and the same kinds of measurement."""
    return id(sample.model), tuple(sample.work), sample.facts.time_estimated


class Work:
    """Concatenates the `work` tables of samples that have the same `measured_alike` key."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self._columns: dict[str, Array] = {}
        self.line = np.repeat(np.arange(len(samples)), [len(sample.work["owner"]) for sample in samples])

    def __contains__(self, column: str) -> bool:
        return column in self.samples[0].work

    def __getitem__(self, column: str) -> Array:
        if column not in self._columns:
            self._columns[column] = np.concatenate([np.asarray(sample.work[column]) for sample in self.samples])
        return self._columns[column]

    def is_counted(self) -> Array:
        """Returns, for each row, whether its arithmetic belongs in the totals."""
        return np.isin(self["phase"], COUNTED_PHASES) | self.is_of_unknown_phase()

    def is_of_unknown_phase(self) -> Array:
        """Returns, for each row, whether it is a kernel without an operator outside the model's passes.

        Such a kernel may belong to any phase.
        """
        return np.asarray((self["phase"] == records.OTHER) & (self["flags"] & records.NO_ARGUMENTS != 0))

    def op_numbers(self) -> tuple[list[str], Array]:
        """Returns the operators of all the samples, and each row's position among them."""
        names: dict[str, int] = {"": 0}
        renumber: dict[int, Array] = {}
        for sample in self.samples:
            if id(sample.ops) not in renumber:
                renumber[id(sample.ops)] = np.array([names.setdefault(op, len(names)) for op in sample.ops], dtype=int)
        numbers = [renumber[id(sample.ops)][np.asarray(sample.work["op"])] for sample in self.samples]
        return list(names), np.concatenate(numbers)

    def sums(self, keys: Array, count: int, run: Run) -> dict[str, Array]:
        """Sums the rows of work into arrays of shape (samples, count). `keys` gives each row's place in the result.

        The arrays all add up, so they can be merged further. `add_derived_columns` makes final figures of them.
        """
        shape = (len(self.samples), count)
        cells = self.line * count + keys
        phase, flags = self["phase"], self["flags"]

        def total(weights: Array | None, where: Array | None = None) -> Array:
            chosen = slice(None) if where is None else where
            amounts = None if weights is None else weights[chosen]
            return np.bincount(cells[chosen], amounts, shape[0] * count).reshape(shape).astype(float)

        def measure(column: str, where: Array | None = None, unit: float = 1) -> Array:
            return total(self[column], where) / unit if column in self else np.full(shape, np.nan)

        sums: dict[str, Array] = {}

        def mark(prefix: str, column: str, flag: int, where: Array | None = None) -> None:
            flagged = flags & flag != 0
            if flagged.any():
                sums[prefix + column] = total(None, flagged if where is None else flagged & where)

        in_phase = {PHASES[number]: phase == number for number in COUNTED_PHASES}
        in_model, is_counted = np.isin(phase, MODEL_PHASES), self.is_counted()
        may_have_macs = is_counted & (phase != records.OPTIMIZER)
        for name, where in (*in_phase.items(), ("total", None)):
            sums[f"{name}_ms"] = measure("ns", where, 1e6)
            mark(_ESTIMATED, f"{name}_ms", records.SHARED, where)
            mark(_INCOMPLETE, f"{name}_ms", records.LOST_KERNELS, where)
            sums[f"{name}_flops"] = measure("flops", where)
            mark(_INCOMPLETE, f"{name}_flops", records.NO_FORMULA, is_counted if where is None else where)
            mark(_ESTIMATED, f"{name}_flops", records.ESTIMATED_FLOPS, where)
            if name != "optimizer":
                sums[f"{name}_macs"] = measure("macs", in_model if where is None else where)
                mark(_INCOMPLETE, f"{name}_macs", records.UNKNOWN_MACS, may_have_macs if where is None else where)
        if "dtype" not in self:  # Format version 1 did not count the optimizer's arithmetic.
            sums["optimizer_flops"] = np.full(shape, np.nan)
        sums["host_ms"] = measure("host_ns" if "host_ns" in self else "ns", unit=1e6)
        sums["device_ms"] = measure("device_ns", unit=1e6)
        sums["read_bytes"], sums["written_bytes"] = measure("read"), measure("written")
        mark(_ESTIMATED, "host_ms", records.SHARED)
        mark(_ESTIMATED, "device_ms", records.SHARED, phase != records.IDLE)
        mark(_INCOMPLETE, "device_ms", records.LOST_KERNELS)
        mark(_INCOMPLETE, "read_bytes", records.UNKNOWN_READ)
        mark(_INCOMPLETE, "written_bytes", records.UNKNOWN_WRITTEN)

        is_operator = (self["op"] != 0) & (phase != records.COMMUNICATION)
        sums["_operators"] = measure("calls")
        sums["_model_operators"] = measure("calls", in_model)
        sums["_operator_ms"] = measure("ns", is_operator, 1e6)
        sums["_uncounted"] = total(None, flags & records.NO_FORMULA != 0)
        sums["_unrecorded"] = total(None, flags & records.NO_ARGUMENTS != 0)
        sums["_unknown_phase_ms"] = measure("ns", self.is_of_unknown_phase(), 1e6)
        sums["_uncounted_ms"] = measure("ns", is_operator & (flags & records.NO_FORMULA != 0), 1e6)
        sums["_syncs"], sums["_fp32_macs"] = measure("syncs", in_model), measure("fp32_macs", in_model)
        sums["_model_flops"] = measure("flops", in_model)
        sums["_moved_bytes"] = measure("read", in_model) + measure("written", in_model)
        mark(_INCOMPLETE, "_moved_bytes", records.UNKNOWN_READ | records.UNKNOWN_WRITTEN, in_model)
        sums["ideal_ms"] = np.full(shape, np.nan)
        sums |= {name: total(weights) for name, weights in headroom.by_row(self, run.ceilings).items()}
        return sums


def add_derived_columns(cube: Cube, run: Run) -> Cube:
    """Turns the counts of flagged rows into marks, and adds the ratios."""
    values = cube.values
    for prefix, marks in ((_ESTIMATED, cube.estimated), (_INCOMPLETE, cube.incomplete)):
        for name in [name for name in values if name.startswith(prefix)]:
            column, flagged = name.removeprefix(prefix), values.pop(name) > 0
            marks[column] = np.asarray(flagged.any(axis=0))
            if marks is cube.incomplete:
                values[column] = np.where(flagged & (values[column] == 0), np.nan, values[column])
    if cube.samples[0].facts.time_estimated:
        cube.estimated.update(dict.fromkeys(_TIME_COLUMNS, np.ones(len(cube.keys), bool)))
    values["_model_flops"] = np.where(np.isnan(values["total_flops"]), np.nan, values["_model_flops"])
    values["_model_ms"] = values["forward_ms"] + values["backward_ms"] + values["recompute_ms"]
    values["flops_per_s"] = ratio(values["_model_flops"], values["_model_ms"] / 1000)
    values["utilization"] = values["flops_per_s"] / (headroom.peak_rate(run) or np.nan)
    values["intensity"] = ratio(values["_model_flops"], values["_moved_bytes"])
    headroom.add_derived_columns(cube)
    flops = ("forward_flops", "backward_flops", "recompute_flops")
    rates = (*flops, "forward_ms", "backward_ms")
    sources = {
        **dict.fromkeys(("flops_per_s", "utilization"), rates),
        "intensity": (*flops, "_moved_bytes"),
        "headroom_ms": ("ideal_ms", "total_ms"),
    }
    for column, names in sources.items():
        doubts = [marks[name] for marks in (cube.estimated, cube.incomplete) for name in names if name in marks]
        if doubts:
            cube.estimated[column] = np.asarray(np.any(doubts, axis=0))
    return cube


KeyMaker = Callable[[Work], tuple[list[str], Array]]


def by_op(work: Work) -> tuple[list[str], Array]:
    """Returns the operators' names, and each row's position among them.

    Time in no operator has a row too, so that the rows add up.
    """
    ops, numbers = work.op_numbers()
    in_bracket = (numbers == 0) & (work["owner"] < 0) & (work["owner"] != records.OUTSIDE)
    names = ["(between operators)", *ops[1:], *records.BRACKETS]
    used, keys = np.unique(np.where(in_bracket, len(names) + work["owner"], numbers), return_inverse=True)
    return [names[number] for number in used], keys


def phase_ms(sample: Sample) -> Array:
    """Returns a sample's milliseconds in each phase, or NaN if it has no times."""
    if "ns" not in sample.work:
        return np.full(len(PHASES), np.nan)
    return np.bincount(np.asarray(sample.work["phase"]), np.asarray(sample.work["ns"]), len(PHASES)) / 1e6


def by_phase(work: Work) -> tuple[list[str], Array]:
    """Returns the phases' names, and each row's position among them."""
    return list(PHASES), work["phase"]


def work_cube(samples: list[Sample], make_keys: KeyMaker, run: Run) -> Cube:
    """Returns a cube whose rows are chosen by `make_keys`, such as `by_op` or `by_phase`."""
    work = Work(samples)
    names, keys = make_keys(work)
    is_counted = np.bincount(keys, work.is_counted(), len(names)) > 0
    labels = [{"name": name, "_is_counted": counted} for name, counted in zip(names, is_counted.tolist(), strict=True)]
    return add_derived_columns(Cube(samples, [*names], labels, work.sums(keys, len(names), run)), run)
