"""Computes and caches the tables and totals of a profile."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._data import records
from .._data.columns import CATALOGUE, SHARE_SUFFIX, check_choice
from .._data.records import BRACKETS, PHASES, STAGES, Model, ProfileData, Sample
from .._data.units import ESTIMATE
from .tables import headroom, places, whole_run, work
from .tables.calls import call_cube, called_alike
from .tables.cube import STATS, Array, Cube, in_batches, ratio, stacked
from .tables.grid import Grid, Row, plain_number, rows_of
from .tables.groups import group_names
from .tables.holders import holder_grid
from .tables.layers import layer_cube, owner_values, parameter_values
from .weights import weighted

KINDS = ("layer", "group", "type", "op", "call", "parameter", "phase", "step", "stage", "line", "label", "holder")
_TREES = ("layer", "group", "type", "call")

# Public columns of the whole step that are stored as facts, and the factor between the two.
_FACTS = {
    "peak_bytes": ("peak_bytes", 1),
    "activation_bytes": ("activation_bytes", 1),
    "rss_bytes": ("rss_bytes", 1),
    "cpu_percent": ("cpu_percent", 1),
    "padding": ("padding", 1),
    "latency_ms": ("unprofiled_ns", 1e6),
    "overlap_ms": ("overlap_ns", 1e6),
    "hidden_communication_ms": ("hidden_communication_ns", 1e6),
}
_OF_PHASES = {"data_ms": records.DATA, "communication_ms": records.COMMUNICATION, "idle_ms": records.IDLE}
TOTALS = tuple(
    name
    for name, column in CATALOGUE.items()
    if column.reduction != "none"
    or name in (*_FACTS, *_OF_PHASES, "flops_per_s", "utilization", "intensity", "kernel_coverage", "formula_coverage")
    or name in ("overhead", "items_per_s", "tokens_per_s")
)


class Analysis:
    """Computes and caches the figures of one stage of a profile, optionally for just one rank or step."""

    def __init__(
        self, data: ProfileData, stage: str | None = None, rank: int | None = None, step: int | None = None
    ) -> None:
        if stage is not None:
            check_choice("stage", stage, STAGES)
        self.whole = data  # With every stage, and the slow samples.
        self.stage = stage or next(iter(data.stages), records.TRAIN)
        selected = data.select(rank, step, self.stage)
        self.data = replace(selected, samples=weighted(selected.samples, data))
        self.samples = self.data.samples
        self._step = step
        self._cubes: dict[tuple[str, bool], Cube] = {}
        self._own: dict[Hashable, dict[str, Array]] = {}

    @cached_property
    def latest(self) -> Sample:
        """Returns the sample of the last step, from the lowest rank that has one."""
        return max(self.samples, key=lambda sample: (sample.step, -sample.rank))

    @property
    def extra_samples(self) -> list[Sample]:
        """Returns the samples of this stage and these ranks that were taken off the schedule. No mean has them."""
        ranks = self.data.ranks if self._step is None else ()
        return [
            each for each in self.whole.samples if each.is_extra and each.stage == self.stage and each.rank in ranks
        ]

    @cached_property
    def with_operators(self) -> Sequence[Sample]:
        """Returns the samples that keep each operator apart. In a very large job only those of rank 0 do."""
        return [sample for sample in self.samples if not sample.facts.operators_merged] or self.samples

    @cached_property
    def parents(self) -> dict[str, str]:
        """Maps the name of every layer in any sample to the name of its parent."""
        return {layer.name: model.layers[layer.parent].name for model in self._models for layer in model.layers[1:]}

    @cached_property
    def groups(self) -> dict[str, str]:
        """Maps each layer's name to the name of its group, such as `layers.*.mlp`."""
        pairs = (pair for model in self._models for pair in zip(model.layers, group_names(model), strict=True))
        return {layer.name: group for layer, group in pairs}

    @cached_property
    def _models(self) -> list[Model]:
        """Returns the models of all samples, with the latest one last."""
        return [*{id(sample.model): sample.model for sample in self.samples}.values(), self.latest.model]

    def cube(self, by: str, inclusive: bool = False) -> Cube:
        """Returns the figures of every sample, before any reduction. `by` says what a row is."""
        key = (by, inclusive and by in _TREES)
        if key not in self._cubes:
            alike = called_alike if by == "call" else work.measured_alike
            samples = self.with_operators if by == "op" else self.samples
            self._cubes[key] = in_batches(samples, alike, partial(self._build, *key))
        return self._cubes[key]

    def table(self, by: str = "layer", inclusive: bool = False, stat: str = "mean") -> Grid:
        """Returns the rows for `Profile.table`, reduced over the steps with `stat`."""
        check_choice("by", by, KINDS)
        check_choice("inclusive", inclusive, (True, False))
        check_choice("stat", stat, STATS)
        if by == "stage":
            return whole_run.stage_grid(self.whole)
        if by == "holder":
            return holder_grid(self.whole.run.census)
        if by == "step":
            return whole_run.step_grid(self.whole, self.stage, self._step)
        if not self.samples:
            return Grid(by, tuple(CATALOGUE), (), dict.fromkeys(TOTALS), caption="No step was sampled.")
        columns, rows = rows_of(self.cube(by, inclusive), stat)
        totals = {column: self._whole(by, column, stat) for column in columns if CATALOGUE[column].reduction != "none"}
        inclusive = inclusive and by in _TREES
        steps = len(self.data.steps)
        caption = f"{stat.capitalize()} of {steps} sample{'s' * (steps != 1)}"
        caption = ESTIMATE.removesuffix(".") if self.data.run.is_estimate else caption
        caption += "; a row includes the layers below it." if inclusive else "."
        if by == "line":
            rows = tuple(sorted(rows, key=lambda row: -(row["total_ms"] or 0)))
        if by == "label":
            caption += " A row includes the ranges inside it, and the backward work of what it computed."
        if "utilization" in columns and headroom.is_peak_measured(self.data.run):
            caption += " Utilization is relative to the measured top speed."
        grid = Grid(by, columns, rows, totals, inclusive, caption)
        return grid.having("params_share") if by == "parameter" and "params" in columns else grid

    def total(self, column: str, stat: str = "mean") -> float | None:
        """Returns one figure of the whole step, or None if it is unknown."""
        check_choice("column", column, TOTALS)
        check_choice("stat", stat, STATS)
        if column == "overhead":
            return whole_run.overhead(self.whole.timing)
        if column in ("items_per_s", "tokens_per_s"):
            return self._throughput(column.removesuffix("_per_s"))
        return plain_number(float(self.step.reduced(column, stat)[0]), column) if self.samples else None

    def costliest(self, by: str, column: str, count: int, columns: Sequence[str] | None = None) -> list[Row]:
        """Returns the `count` rows with the highest mean of `column`, and their shares. Own costs make those add up."""
        cube = self.cube(by)
        values = np.nan_to_num(cube.reduced(column))
        order = np.argsort(-values, kind="stable")[: count + len(BRACKETS)].tolist()
        chosen = [index for index in order if values[index] and cube.keys[index] not in BRACKETS][:count]
        grid = Grid(by, *rows_of(cube.part(chosen, columns), "mean"), {column: self.total(column)})
        return list(grid.having(column + SHARE_SUFFIX).rows)

    def of_rank(self, rank: int) -> Analysis:
        """Returns the analysis of one rank, or this one if that rank has no samples."""
        return Analysis(self.whole, self.stage, rank) if rank in self.data.ranks else self

    def of_stage(self, stage: str) -> Analysis:
        """Returns the analysis of a stage of the same profile."""
        return self if stage == self.stage else Analysis(self.whole, stage)

    def fact(self, name: str) -> Array:
        """Returns one field of `Sample.facts`, with a value per sample."""
        return np.array([getattr(sample.facts, name) for sample in self.samples], dtype=float)

    @property
    def step(self) -> Cube:
        """Returns the whole step, as a cube with one row."""
        return self.cube("whole step")

    @cached_property
    def mean_step(self) -> Row:
        """Returns the mean figures of the whole step, as one row."""
        return rows_of(self.step, "mean")[1][0]

    def _throughput(self, unit: str) -> float | None:
        layers = self.latest.model.layers if self.samples else ()
        # Without an embedding, a matrix of integers is no text. Time-first batches do not lead with their examples.
        is_meant = (
            any("Embedding" in each.type for each in layers)
            if unit == "tokens"
            else not any(each.is_time_first for each in layers)
        )
        return whole_run.per_second(self.whole.timing, self.stage, unit) if is_meant else None

    def _whole(self, by: str, column: str, stat: str) -> float | None:
        """Returns the total that a row's share is taken of."""
        if stat == "std":
            return None  # A spread is no part of another.
        if (by, column) == ("op", "calls"):
            return float(self.step.reduced("_operators", stat)[0])
        return self.total(column, stat)

    def _build(self, by: str, inclusive: bool, samples: list[Sample]) -> Cube:
        run = self.data.run
        if by == "call":
            return call_cube(samples, inclusive)
        if by in _TREES:
            return layer_cube(samples, self._own_values(samples), by, inclusive, run)
        if by == "parameter":
            return _parameter_cube(samples)
        if by in places.BUILDERS:
            return places.BUILDERS[by](samples)
        if by == "whole step":
            return self._step_cube(samples)
        cube = work.work_cube(samples, work.by_op if by == "op" else work.by_phase, run)
        return _with_op_columns(cube) if by == "op" else _with_phase_columns(cube, samples)

    def _own_values(self, samples: list[Sample]) -> dict[str, Array]:
        key = work.measured_alike(samples[0])
        if key not in self._own:
            self._own[key] = owner_values(samples, self.data.run)
        return self._own[key]

    def _step_cube(self, samples: list[Sample]) -> Cube:
        def fact(name: str) -> Array:
            return np.array([[getattr(sample.facts, name)] for sample in samples], dtype=float)

        values = {name: array.sum(axis=1, keepdims=True) for name, array in self._own_values(samples).items()}
        values["calls"] = np.array([[len(sample.calls["layer"])] for sample in samples], dtype=float)
        values |= {column: fact(name) / unit for column, (name, unit) in _FACTS.items()}
        values["_launches"] = fact("launches")
        values["kernel_coverage"] = 1 - ratio(fact("lost_launches"), values["_launches"])
        values["formula_coverage"] = 1 - ratio(values["_uncounted_ms"], values["_operator_ms"])
        by_phase = np.array([work.phase_ms(sample) for sample in samples])
        values |= {column: by_phase[:, [phase]] for column, phase in _OF_PHASES.items()}
        values["data_ms"][fact("data_measured") != 1] = np.nan
        cube = Cube(samples, ["(step)"], [{"name": "(step)"}], values)
        work.add_derived_columns(cube, self.data.run)
        if not samples[0].facts.time_estimated:
            # The shares of an estimate add up to something that was measured.
            cube.estimated = {name: marks for name, marks in cube.estimated.items() if not name.endswith("_ms")}
        return cube


def _with_op_columns(cube: Cube) -> Cube:
    cube.values["calls"] = cube.values["_operators"]
    counts = (cube.values[name].sum(axis=0) for name in ("_uncounted", "_unrecorded"))
    for label, uncounted, unrecorded in zip(cube.labels, *counts, strict=True):
        is_open = (unrecorded or label["name"].startswith("(")) and uncounted == unrecorded
        label["has_formula"] = None if is_open else not uncounted
    return cube


def _with_phase_columns(cube: Cube, samples: list[Sample]) -> Cube:
    peaks = np.broadcast_to(stacked(samples, "peak_by_phase", "bytes"), (len(samples), len(PHASES)))
    cube.values["peak_bytes"] = np.where(peaks > 0, peaks, np.nan)  # A phase that allocated nothing was not observed.
    if any(sample.facts.data_measured for sample in samples):
        return cube
    return cube.part([phase for phase in range(len(PHASES)) if phase != records.DATA])


def _parameter_cube(samples: list[Sample]) -> Cube:
    model = samples[0].model
    labels: list[dict[str, Any]] = [
        {
            "name": parameter.name,
            "type": model.layers[parameter.layer].type,
            "layer": model.layers[parameter.layer].name,
            "dtype": parameter.dtype,
            "shape": parameter.shape,
            "trainable": parameter.trainable,
        }
        for parameter in model.parameters or ()
    ]
    return Cube(samples, [label["name"] for label in labels], labels, parameter_values(samples))
