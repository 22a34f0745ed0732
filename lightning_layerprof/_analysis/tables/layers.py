"""The cubes whose rows are layers, groups of them, or types."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..._data import records
from ..._data.columns import CATALOGUE
from ..._data.records import BRACKETS, TENSOR_KINDS, Model, Run, Sample
from .cube import Array, Cube, ratio, stacked
from .groups import depths, group_names
from .work import Work, add_derived_columns

_STATE_COLUMNS = ("params", "trainable_params", "param_bytes", "grad_bytes", "optimizer_bytes")


class RowSources:
    """Records which sources, such as layers, make up each row. Every row has at least one."""

    def __init__(self, sources_by_row: Iterable[list[int]]) -> None:
        rows = list(sources_by_row)
        self._sources = np.array([source for row in rows for source in row], dtype=int)
        self._starts = np.cumsum([0, *map(len, rows)])[:-1]

    def combine(self, values: Array, operation: np.ufunc = np.add) -> Array:
        """Reduces the last axis of `values` from one entry per source to one per row."""
        if not len(self._starts):
            return values[..., :0]
        combined: Array = operation.reduceat(values[..., self._sources], self._starts, axis=-1)
        return combined


class _Rows(NamedTuple):
    """Holds the labels of a table's rows, and the layers that each row stands for."""

    labels: list[dict[str, Any]]
    first_members: list[int]
    members: RowSources
    covered: RowSources  # With everything below the members, each layer once, if inclusive.


@lru_cache(maxsize=16)
def _rows(model: Model, by: str, inclusive: bool, with_data: bool) -> _Rows:
    layers = model.layers
    names = group_names(model) if by == "group" else [layer.type if by == "type" else layer.name for layer in layers]
    members, covered = defaultdict(list), defaultdict(list)
    rows_above: list[tuple[str, ...]] = []
    for index, (layer, name) in enumerate(zip(layers, names, strict=True)):
        above = rows_above[layer.parent] if index and inclusive else ()
        rows_above.append(above if name in above else (*above, name))
        members[name].append(index)
        for row in rows_above[-1]:
            covered[row].append(index)
    dtypes = defaultdict(set)
    for parameter in model.parameters or ():
        for row in rows_above[parameter.layer]:
            dtypes[row].add(parameter.dtype)

    depth = depths(model)
    labels: list[dict[str, Any]] = [
        {
            "name": name,
            "type": _listed({layers[index].type for index in indices}),
            **({} if by == "type" else {"depth": depth[indices[0]]}),
            **({} if by == "layer" else {"count": len(indices)}),
            "device": _listed({layers[index].device for index in indices}),
            "dtype": _listed(dtypes[name]),
        }
        for name, indices in members.items()
    ]
    brackets = [[owner] for owner in range(-len(BRACKETS), 0) if with_data or owner != records.DATA_OWNER]
    blank = {key: 0 if key in ("depth", "count") else None for key in labels[0]}
    labels += [{**blank, "name": BRACKETS[owner]} for (owner,) in brackets]
    all_members = [*members.values(), *brackets]
    all_covered = [*(covered[name] for name in members), *brackets]
    return _Rows(labels, [row[0] for row in all_members], RowSources(all_members), RowSources(all_covered))


def _listed(texts: set[Any]) -> str | None:
    return ", ".join(sorted(filter(None, texts))) or None


def parameter_values(samples: list[Sample]) -> dict[str, Array]:
    """Returns the counts and the bytes of weights, gradients and optimizer state, of shape (samples, parameters)."""
    parameters = samples[0].model.parameters or ()
    counts = np.array([np.nan if p.shape is None else math.prod(p.shape) for p in parameters], dtype=float)
    values = {
        "params": counts,
        "trainable_params": np.where([p.trainable for p in parameters], counts, 0),
        "param_bytes": np.where(np.isnan(counts), np.nan, [p.nbytes for p in parameters]),
        **{name: stacked(samples, "parameters", name) for name in ("grad_bytes", "optimizer_bytes")},
    }
    return {name: np.broadcast_to(array, (len(samples), len(parameters))) for name, array in values.items()}


def _state(samples: list[Sample], owners: int) -> dict[str, Array]:
    parameters = samples[0].model.parameters
    if parameters is None:
        return {name: np.full((len(samples), owners), np.nan) for name in _STATE_COLUMNS}
    cells = (np.arange(len(samples))[:, None] * owners + np.array([p.layer for p in parameters], dtype=int)).ravel()
    state = {}
    for name, values in parameter_values(samples).items():
        unknown = np.isnan(values).ravel()
        for column, weights in ((name, np.where(unknown, 0, values.ravel())), (f"_incomplete {name}", unknown)):
            state[column] = np.bincount(cells, weights, len(samples) * owners).reshape(-1, owners).astype(float)
    return state


def owner_values(samples: list[Sample], run: Run) -> dict[str, Array]:
    """Returns the summable own figures of each owner (a layer or a row in brackets), of shape (samples, owners)."""
    owners = len(samples[0].model.layers) + len(BRACKETS)
    work = Work(samples)
    values = work.sums(work["owner"] % owners, owners, run) | _state(samples, owners)
    for name in ("activation", "allocated", "held_at_peak"):
        values[f"{name}_bytes"] = per_owner(samples, name)
    return values


def per_owner(samples: list[Sample], column: str) -> Array:
    """Returns one column of the samples' `owners` table, of shape (samples, owners)."""
    return np.broadcast_to(stacked(samples, "owners", column), (len(samples), len(samples[0].owners["flags"])))


def layer_cube(samples: list[Sample], own: dict[str, Array], by: str, inclusive: bool, run: Run) -> Cube:
    """Returns a cube with a row for each layer, group or type. `own` is the result of `owner_values`."""
    latest = max(samples, key=lambda sample: sample.step)
    owners = len(latest.owners["flags"])
    rows = _rows(latest.model, by, inclusive, any(sample.facts.data_measured for sample in samples))
    values = {name: rows.covered.combine(array) for name, array in own.items()}
    calls = np.array([np.bincount(np.asarray(s.calls["layer"], dtype=int), minlength=owners) for s in samples])
    values["calls"] = rows.members.combine(calls.astype(float))
    values["peak_bytes"] = rows.members.combine(
        per_owner(samples, "peak_inclusive" if inclusive else "peak"), np.maximum
    )

    flags = per_owner(samples, "flags").astype(int)
    if flags.any():
        opaque = rows.members.combine(flags & records.OPAQUE, np.minimum) > 0
        partly_opaque = (rows.members.combine(flags & records.OPAQUE) > 0) & ~opaque
        for name in [name for name in values if not name.endswith(_STATE_COLUMNS)]:
            values[name] = np.where(opaque, np.nan, values[name])
        for name in [name for name in values if name in CATALOGUE and name not in _STATE_COLUMNS]:
            values[f"_incomplete {name}"] = values.get(f"_incomplete {name}", 0) + partly_opaque
        values["_incomplete calls"] = rows.members.combine(flags & (records.OPAQUE | records.UNCOUNTED))
        elsewhere = rows.covered.combine(flags & records.ON_OTHER_DEVICE)
        for name in ("activation_bytes", "allocated_bytes", "held_at_peak_bytes", "peak_bytes"):
            values[f"_incomplete {name}"] = values[f"_incomplete {name}"] + elsewhere

    labels = [dict(label) for label in rows.labels]
    if by != "type":
        _add_shapes(labels, rows.first_members, latest)
    if any(sample.tensors for sample in samples):
        values |= _tensor_values(samples, rows.members, owners)
    cube = Cube(samples, [label["name"] for label in labels], labels, values)
    return add_derived_columns(cube, run)


def shapes_at(sample: Sample, side: str, call: int | None) -> list[tuple[int, ...]] | None:
    """Returns the shapes of a call's "inputs" or "outputs", or None if they were not recorded."""
    position = -1 if call is None else sample.calls[side][call]
    return None if position < 0 else list(sample.shapes[position])


def _add_shapes(labels: list[dict[str, Any]], layers: list[int], sample: Sample) -> None:
    first_call = {layer: call for call, layer in reversed(list(enumerate(sample.calls["layer"])))}
    for label, layer in zip(labels, layers, strict=True):
        label["input_shapes"] = shapes_at(sample, "inputs", first_call.get(layer))
        label["output_shapes"] = shapes_at(sample, "outputs", first_call.get(layer))


def _tensor_values(samples: list[Sample], members: RowSources, owners: int) -> dict[str, Array]:
    def gathered(column: str, absent: float, operation: np.ufunc) -> Array:
        dense = np.full((len(TENSOR_KINDS), len(samples), owners), absent)
        for line, sample in enumerate(samples):
            if table := sample.tensors:
                dense[np.asarray(table["kind"]), line, np.asarray(table["owner"])] = np.asarray(table[column])
        return members.combine(dense, operation)

    with np.errstate(over="ignore", invalid="ignore"):
        count, nonfinite, total, squares = (gathered(c, 0.0, np.add) for c in ("count", "nonfinite", "sum", "squares"))
        statistics = {
            "rms": np.sqrt(ratio(squares, count)),
            "min": np.where(count > 0, gathered("min", np.inf, np.minimum), np.nan),
            "max": np.where(count > 0, gathered("max", -np.inf, np.maximum), np.nan),
            "mean": ratio(total, count),
            "nonfinite": np.where(count + nonfinite > 0, nonfinite, np.nan),
        }
    return {
        f"{kind}_{name}": np.where(np.isfinite(values[index]), values[index], np.nan)
        for index, kind in enumerate(TENSOR_KINDS)
        for name, values in statistics.items()
    }
