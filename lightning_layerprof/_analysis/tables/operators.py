"""The operators under each layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._data import records
from ..._data.records import PHASES, Sample
from .cube import batches
from .work import Work, measured_alike


class LayerOp(NamedTuple):
    """Holds the figures of one operator in one layer and phase, as means per sample."""

    op: str
    phase: str
    calls: float
    ms: float | None
    flops: float | None
    shared: bool  # The time is this layer's part of an operator that served several.


def operators_by_layer(samples: Sequence[Sample], groups: Mapping[str, str] | None = None) -> dict[str, list[LayerOp]]:
    """Returns the operators of each layer, or of each group if `groups` is given, the costliest first.

    The operator "" is the layer's time between operators.
    """
    sums: dict[tuple[str, int, str], list[float]] = {}
    total_weight = sum(sample.weight for sample in samples)
    for batch in batches(samples, measured_alike):
        work, owners = Work(batch), batch[0].model.owner_names
        owners = [groups.get(owner, owner) for owner in owners] if groups else owners
        ops, numbers = work.op_numbers()
        shape = (len(owners), len(PHASES), len(ops))
        cells = np.ravel_multi_index((work["owner"] % len(owners), work["phase"], numbers), shape)
        used, keys = np.unique(cells, return_inverse=True)
        measures = [work[name] if name in work else np.full(len(keys), np.nan) for name in ("calls", "ns", "flops")]
        measures += [work["flags"] & flag for flag in (records.SHARED, records.NO_FORMULA, records.LOST_KERNELS)]
        weights = np.array([sample.weight for sample in batch])[work.line]
        totals = np.array([np.bincount(keys, values * weights) for values in measures]).T / total_weight
        places = np.array(np.unravel_index(used, shape)).T.tolist()
        for (owner, phase, op), figures in zip(places, totals.tolist(), strict=True):
            key = (owners[owner], phase, ops[op])
            sums[key] = [a + b for a, b in zip(sums[key], figures, strict=True)] if key in sums else figures

    found = defaultdict(list)
    for (owner, phase, op), (calls, ns, flops, shared, no_formula, lost) in sums.items():
        if op or ns > 0:
            ms = None if ns != ns or (lost and not ns) else ns / 1e6
            counted = phase in records.MODEL_PHASES and (flops > 0 or not no_formula)
            found[owner].append(LayerOp(op, PHASES[phase], calls, ms, flops if counted else None, shared > 0))
    return {owner: sorted(ops, key=lambda op: (-(op.ms or 0), -(op.flops or 0))) for owner, ops in found.items()}


def with_rest_summed(operators: Sequence[LayerOp], count: int) -> list[LayerOp]:
    """Returns the first `count` operators and the sum of the rest for each phase, so that a short list adds up."""
    kept, rest = list(operators[:count]), operators[count:]
    for phase in dict.fromkeys(op.phase for op in rest):
        _, _, calls, ms, flops, shared = zip(*(op for op in rest if op.phase == phase), strict=True)
        time, arithmetic = (None if None in parts else sum(parts) for parts in (ms, flops))
        kept.append(LayerOp("(other operators)", phase, sum(calls), time, arithmetic, any(shared)))
    return kept
