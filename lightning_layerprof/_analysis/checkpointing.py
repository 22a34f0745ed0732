"""Predicts the memory peak if blocks were run under activation checkpointing.

While a layer runs, forward or backward, every checkpointed block that came before it holds only what is at its edges.
The layer's own block has been recomputed, and later blocks are not yet, or no longer, in memory. So each layer's
highest memory use drops by the savings of the blocks before it, and the new peak is the highest that remains.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .._data import records
from .._data.records import ProfileData, Sample
from .analysis import Analysis
from .groups import group_names


class Advice(NamedTuple):
    group: str
    blocks: list[str]  # By bytes saved per millisecond recomputed, best first.
    saved_bytes: float  # Off the peak, with all of them checkpointed.
    recompute_ms: float


class _Forward(NamedTuple):
    """By layer."""

    first_call: list[int]
    last_call_inside: list[int]
    kept_bytes: list[int]


def best_advice(analysis: Analysis) -> Advice | None:
    sample = max(analysis.samples, key=lambda s: (s.facts.get("peak_bytes", 0), s.step))
    if "activation" not in sample.owners or "pressure" not in sample.owners or "kept_bytes" not in sample.calls:
        return None
    layers = sample.model.layers
    figures = Analysis(ProfileData(samples=(sample,))).cube("layer", inclusive=True).values
    forward = _forward_order(sample)
    passes = np.maximum(np.nan_to_num(figures["calls"][0, : len(layers)]), 1)
    saved = np.nan_to_num(figures["activation_bytes"][0, : len(layers)]) - forward.kept_bytes
    forward_ms = np.nan_to_num(figures["forward_ms"][0, : len(layers)])

    groups = defaultdict(list)
    for index, name in enumerate(group_names(sample.model)):
        if index and saved[index] > 0 and forward.first_call[index] >= 0 and not figures["recompute_ms"][0, index]:
            groups[name].append(index)
    # A model without repeated blocks can still be checkpointed child by child.
    parents = {layer.parent for layer in layers}
    for indices in list(groups.values()):
        for index in indices:
            if index in parents and len(indices) == 1:
                groups[f"{layers[layers[index].parent].name}.*".lstrip(".") + " "].append(index)

    options = []
    for name, indices in groups.items():
        gain = sample.facts["peak_bytes"] - _predicted_peak(sample, forward, {i: saved[i] for i in indices})
        indices.sort(key=lambda index: -saved[index] * passes[index] / max(forward_ms[index], 1e-6))
        options.append(Advice(name.strip(), [layers[i].name for i in indices], gain, float(forward_ms[indices].sum())))
    most = max((option.saved_bytes for option in options), default=0)
    close = [option for option in options if option.saved_bytes >= 0.75 * most > 0]
    return max(close, key=lambda option: option.saved_bytes / max(option.recompute_ms, 1e-6), default=None)


def _forward_order(sample: Sample) -> _Forward:
    count = len(sample.model.layers)
    order = _Forward([-1] * count, [-1] * count, [0] * count)
    ends = list(range(len(sample.calls["layer"])))
    for call in reversed(ends[:]):
        layer, parent = sample.calls["layer"][call], sample.calls["parent"][call]
        if parent >= 0:
            ends[parent] = max(ends[parent], ends[call])
        order.first_call[layer], order.last_call_inside[layer] = call, ends[call]
        order.kept_bytes[layer] = sample.calls["kept_bytes"][call]
    return order


def _predicted_peak(sample: Sample, forward: _Forward, savings: dict[int, float]) -> float:
    blocks = sorted(savings, key=forward.last_call_inside.__getitem__)
    ends = [forward.last_call_inside[block] for block in blocks]
    saved_before = np.cumsum([0, *(savings[block] for block in blocks)])
    count = len(sample.model.layers)
    # A layer around the blocks mostly allocates after them, as a loss does.
    around = np.zeros(count, bool)
    for block in blocks:
        while (block := sample.model.layers[block].parent) >= 0 and not around[block]:
            around[block] = True
    position = np.where(around, np.array(forward.last_call_inside) + 1, forward.first_call)
    pressure = np.asarray(sample.owners["pressure"])
    in_layers = pressure[:count] - saved_before[np.searchsorted(ends, position)]
    floor = sample.facts.get("peak_without_activations", 0)
    return float(max(in_layers.max(), pressure[records.OUTSIDE] - saved_before[-1], floor))
