"""The cube with a row for each forward call of a layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..._data import records
from ..._data.records import MODEL_PHASES, PHASES, Sample
from .cube import Array, Cube, stacked
from .layers import RowSources, shapes_at


def called_alike(sample: Sample) -> Hashable:
    """Returns a key that is equal for samples with the same model and the same sequence of calls."""
    return id(sample.model), id(sample.calls["layer"]), id(sample.calls["parent"])


def call_cube(samples: list[Sample], inclusive: bool) -> Cube:
    """Returns a cube with a row for each forward call. The samples must have the same `called_alike` key."""
    latest = max(samples, key=lambda sample: sample.step)
    parents = latest.calls["parent"]
    seen: Counter[int] = Counter()
    labels: list[dict[str, Any]] = []
    covered: list[list[int]] = []
    for call, index in enumerate(latest.calls["layer"]):
        layer, parent = latest.model.layers[index], parents[call]
        labels.append(
            {
                "name": layer.name,
                "type": layer.type,
                "call": seen[index],
                "depth": 0 if parent < 0 else labels[parent]["depth"] + 1,
                "device": layer.device,
                "input_shapes": shapes_at(latest, "inputs", call),
                "output_shapes": shapes_at(latest, "outputs", call),
            }
        )
        seen[index] += 1
        covered.append([call])
        while inclusive and parent >= 0:
            covered[parent].append(call)
            parent = parents[parent]
    sources = RowSources(covered)

    def combined(column: str) -> Array:
        return sources.combine(np.broadcast_to(stacked(samples, "calls", column), (len(samples), len(labels))))

    cube = Cube(samples, [(label["name"], label["call"]) for label in labels], labels, {})
    flags = sources.combine(np.bitwise_or.reduce(stacked(samples, "calls", "flags").astype(int)), np.bitwise_or)
    for stored, unit, scale, missing in (
        ("ns", "ms", 1e6, records.LOST_KERNELS),
        ("macs", "macs", 1, records.UNKNOWN_MACS),
    ):
        parts = {PHASES[phase]: combined(f"{PHASES[phase]}_{stored}") / scale for phase in MODEL_PHASES}
        for name, values in (*parts.items(), ("total", np.sum(list(parts.values()), axis=0))):
            column = f"{name}_{unit}"
            cube.incomplete[column] = flags & missing != 0
            cube.values[column] = np.where(cube.incomplete[column] & (values == 0), np.nan, values)
            if unit == "ms":
                cube.estimated[column] = (flags & records.SHARED != 0) | bool(latest.facts.time_estimated)
    return cube
