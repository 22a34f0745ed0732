"""The cubes whose rows are the user's lines of code, callbacks, or labelled ranges."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from ..._data import records
from ..._data.records import COUNTED_PHASES, MODEL_PHASES, PHASES, Sample
from .cube import Cube

_MEASURES = {
    "ms": ("ns", 1e6, COUNTED_PHASES),
    "macs": ("macs", 1, MODEL_PHASES),
    "flops": ("flops", 1, COUNTED_PHASES),
}
_LACKING = {"ms": records.LOST_KERNELS, "macs": records.UNKNOWN_MACS, "flops": records.NO_FORMULA}


def _rows(sample: Sample, table: str) -> list[dict[str, int]]:
    columns = getattr(sample, table)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _cube(samples: list[Sample], labels: dict[Hashable, dict[str, Any]], sums: dict[str, dict[Any, float]]) -> Cube:
    """Builds a cube from each column's sums, which are keyed by a sample's position and a row's key."""
    values = {
        column: np.array([[found[line, key] for key in labels] for line in range(len(samples))], dtype=float)
        for column, found in sums.items()
    }
    return Cube(samples, list(labels), list(labels.values()), values)


def place_cube(kind: int, samples: list[Sample], owner: int | None = None) -> Cube:
    """Returns a cube of the time in each line of code or callback, as `kind` says, in one owner or in all."""
    ms: dict[Any, float] = defaultdict(float)
    by_layer: dict[str, Counter[str]] = defaultdict(Counter)
    functions: dict[str, set[str]] = defaultdict(set)
    for line, sample in enumerate(samples):
        names = sample.model.owner_names
        for row in _rows(sample, "places"):
            if row["kind"] == kind and owner in (None, row["owner"]):
                key = sample.texts[row["name"]]
                functions[key].add(sample.texts[row["function"]])
                ms[line, key] += row["ns"] / 1e6
                by_layer[key][names[row["owner"]]] += row["ns"]
    # A comprehension or a lambda shares its line with the function around it. Names such as <lambda> sort first.
    labels: dict[Hashable, dict[str, Any]] = {
        key: {"name": key, "function": max(functions[key]), "layer": layers.most_common(1)[0][0]}
        for key, layers in by_layer.items()
    }
    cube = _cube(samples, labels, {"total_ms": ms})
    cube.estimated["total_ms"] = np.full(len(labels), kind == records.LINE)
    return cube


def _label_cube(samples: list[Sample]) -> Cube:
    columns = [f"{name}_{unit}" for unit, (*_, phases) in _MEASURES.items() for name in _names(phases)]
    sums: dict[str, dict[Any, float]] = {column: defaultdict(float) for column in ("calls", *columns)}
    lacking: dict[str, set[str]] = defaultdict(set)
    for line, sample in enumerate(samples):
        for row in _rows(sample, "labels"):
            key, phase = sample.texts[row["name"]], row["phase"]
            sums["calls"][line, key] += row["calls"]
            for unit, (stored, scale, phases) in _MEASURES.items():
                for name in _names((phase,)) if phase in phases else ["total"] * (unit == "ms"):
                    sums[f"{name}_{unit}"][line, key] += row.get(stored, np.nan) / scale
                    lacking[f"{name}_{unit}"] |= {key} if row["flags"] & _LACKING[unit] else set()
    cube = _cube(samples, {key: {"name": key} for _, key in sums["calls"]}, sums)
    for column, keys in lacking.items():
        cube.incomplete[column] = marks = np.array([key in keys for key in cube.keys])
        cube.values[column][marks & (cube.values[column] == 0)] = np.nan
    return cube


def _names(phases: tuple[int, ...]) -> list[str]:
    return [*(PHASES[phase] for phase in phases), "total"]


def costliest(kind: int, samples: list[Sample], owner: int | None = None) -> tuple[dict[str, Any], float] | None:
    """Returns the line or callback with the most time, in one owner or in any, and its mean milliseconds."""
    cube = place_cube(kind, samples, owner)
    ms = cube.reduced("total_ms")
    return (cube.labels[int(ms.argmax())], float(ms.max())) if cube.keys else None


BUILDERS: dict[str, Callable[[list[Sample]], Cube]] = {"line": partial(place_cube, records.LINE), "label": _label_cube}
