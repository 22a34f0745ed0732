"""Figures by sample and row, and their reduction over ranks and steps."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..._data.columns import CATALOGUE
from ..._data.records import Sample

Array: TypeAlias = NDArray[Any]

# Of each ratio, the column that it is divided by. Its mean is the ratio of the means, so it agrees with them.
_DENOMINATORS = {
    "flops_per_s": "_model_ms",
    "utilization": "_model_ms",
    "intensity": "_moved_bytes",
    "formula_coverage": "_operator_ms",
    "kernel_coverage": "_launches",
}


def _sum(values: Array) -> Array:
    return np.where(np.isnan(values).all(axis=0), np.nan, np.nansum(values, axis=0))


def _percentile(values: Array, q: float) -> Array:
    # nanpercentile loops over the rows in Python, so it gets only those that need it.
    result: Array = np.percentile(values, q, axis=0)
    mixed = np.isnan(result) & ~np.isnan(values).all(axis=0)
    if mixed.any():
        result[mixed] = np.nanpercentile(values[:, mixed], q, axis=0)
    return result


STATS: dict[str, Callable[[Array], Any]] = {
    "mean": partial(np.nanmean, axis=0),
    "median": partial(_percentile, q=50),
    "p95": partial(_percentile, q=95),
    "min": partial(np.nanmin, axis=0),
    "max": partial(np.nanmax, axis=0),
    "std": lambda values: np.nanstd(values - np.nanmin(values, axis=0), axis=0, ddof=1),
    "sum": _sum,
}


def reduce(values: Array, stat: str) -> Array:
    """Reduces the first axis with `stat`. NaN means unknown: it is skipped, and results only if nothing is known."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    if len(values) == 1 and stat != "std":
        return np.asarray(values[0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return np.asarray(STATS[stat](values))


def ratio(above: Array, below: Array) -> Array:
    """Divides elementwise, and gives NaN where `below` is not positive."""
    result: Array = np.divide(above, below, out=np.full(np.shape(above), np.nan), where=np.asarray(below) > 0)
    return result


def known(value: Any) -> float | None:
    """Returns `value` as a float, or None if it is None or NaN."""
    return None if value is None or value != value else float(value)


@dataclass
class Cube:
    """Holds a table's figures for every sample, before they are reduced over ranks and steps.

    A key identifies a row of the table. `values` maps each column's name to an array of shape (samples, keys). Names
    with a leading _ stay internal.
    """

    samples: Sequence[Sample]
    keys: list[Hashable]
    labels: list[dict[str, Any]]  # Of each key: the columns that are not figures.
    values: dict[str, Array]
    estimated: dict[str, Array] = field(default_factory=dict)  # A truth value per key.
    incomplete: dict[str, Array] = field(default_factory=dict)

    def by_step(self, column: str) -> Array:
        """Returns a column as an array of shape (steps, keys), in step order and with the ranks averaged."""
        return self._over_ranks(self.values[column])

    def reduced(self, column: str, stat: str = "mean") -> Array:
        """Returns a column with one value per key: averaged over the ranks, and then reduced over the steps."""
        values = self.values[column]
        if column in _DENOMINATORS and stat in ("mean", "sum") and len(values) > 1:
            weights = np.where(np.isnan(values), np.nan, self.values[_DENOMINATORS[column]])
            return ratio(self._mean(values * weights), self._mean(weights))
        return self._mean(values) if stat == "mean" else reduce(self._over_ranks(values), stat)

    def _mean(self, values: Array) -> Array:
        by_step, weights = self._over_ranks(values), np.array([[sample.weight] for sample in self.samples], dtype=float)
        if (weights == 1).all():
            return reduce(by_step, "mean")
        weights = np.where(np.isnan(by_step), 0, self._over_ranks(weights))
        lowest = reduce(by_step, "min")  # Taken out first, so that equal values keep their value exactly.
        mean: Array = lowest + ratio(np.nansum((by_step - lowest) * weights, axis=0), weights.sum(axis=0))
        return mean

    def part(self, positions: Sequence[int], columns: Container[str] | None = None) -> Cube:
        """Returns a cube with only the keys at `positions`, and only `columns` if given. Those must not be ratios."""
        chosen = np.array(positions, dtype=int)
        values, estimated, incomplete = (
            {name: array[..., chosen] for name, array in arrays.items() if columns is None or name in columns}
            for arrays in (self.values, self.estimated, self.incomplete)
        )
        keys, labels = [self.keys[i] for i in positions], [self.labels[i] for i in positions]
        return Cube(self.samples, keys, labels, values, estimated, incomplete)

    def _over_ranks(self, values: Array) -> Array:
        if len(values) == 1:
            return values
        if len(self._lines_by_rank) == 1:
            return values[self._lines_by_rank[0]]
        present = ~np.isnan(values)
        sums, counts = (
            sum((part[lines] for lines in self._lines_by_rank), np.zeros(1))
            for part in (np.where(present, values, 0), present)
        )
        return ratio(sums, counts)

    @cached_property
    def _lines_by_rank(self) -> list[Array]:
        """Returns, for each rank, the position of its sample nearest to each step.

        Ranks keep different steps, and each must weigh the same.
        """
        steps, ranks = np.array([(sample.step, sample.rank) for sample in self.samples], dtype=np.int64).T
        distinct, found = np.unique(steps), []
        for rank in np.unique(ranks):
            lines = np.flatnonzero(ranks == rank)
            lines = lines[np.argsort(steps[lines], kind="stable")]
            found.append(lines[np.searchsorted((steps[lines][:-1] + steps[lines][1:]) / 2, distinct)])
        return found


def stacked(samples: Sequence[Sample], table: str, column: str) -> Array:
    """Returns one column of a table that has the same rows in every sample, with NaN where a sample lacks it."""
    found = [getattr(sample, table).get(column) for sample in samples]
    width = max((len(values) for values in found if values is not None), default=1)
    return np.array([np.full(width, np.nan) if values is None else np.asarray(values) for values in found], dtype=float)


def batches(samples: Sequence[Sample], alike: Callable[[Sample], Hashable]) -> list[list[Sample]]:
    """Groups the samples by the key that `alike` gives them."""
    found: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        found.setdefault(alike(sample), []).append(sample)
    return list(found.values())


def in_batches(
    samples: Sequence[Sample], alike: Callable[[Sample], Hashable], build: Callable[[list[Sample]], Cube]
) -> Cube:
    """Builds a cube for each set of samples with one structure, and joins them. A row that a sample lacks costs 0."""
    cubes = [build(batch) for batch in batches(samples, alike)]
    if len(cubes) == 1:
        return cubes[0]
    # The latest structure gives the order and the labels.
    labels: dict[Hashable, dict[str, Any]] = {}
    for cube in sorted(cubes, key=lambda cube: -max(sample.step for sample in cube.samples)):
        for key, label in zip(cube.keys, cube.labels, strict=True):
            labels.setdefault(key, label)
    position = {key: index for index, key in enumerate(labels)}
    joined = Cube([sample for cube in cubes for sample in cube.samples], list(labels), list(labels.values()), {})
    line = 0
    for cube in cubes:
        lines, columns = slice(line, line + len(cube.samples)), [position[key] for key in cube.keys]
        line = lines.stop
        for name, values in cube.values.items():
            if name not in joined.values:
                joined.values[name] = np.full((len(joined.samples), len(labels)), np.nan)
            is_cost = name not in CATALOGUE or CATALOGUE[name].reduction != "none"
            if is_cost and not np.isnan(values).all():
                joined.values[name][lines] = 0
            joined.values[name][lines, columns] = values
        for mine, theirs in ((joined.estimated, cube.estimated), (joined.incomplete, cube.incomplete)):
            for name, marks in theirs.items():
                mine.setdefault(name, np.zeros(len(labels), bool))[columns] |= marks
    return joined
