"""How the ranks differ."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._data import records
from .._data.records import ProfileData, Sample

_MIN_LAG = 0.2  # Of a typical rank's own work.
_MIN_LAG_MS = 2.0
_MIN_STEPS = 3


class Straggler(NamedTuple):
    """Describes a rank that is consistently behind, and the layer in which it loses most."""

    rank: int
    lag_ms: float
    layer: str
    layer_lag_ms: float


class RankSpread(NamedTuple):
    """Holds how long each rank works in a step, and the straggler if there is one."""

    busy_ms: dict[int, float]  # Collectives make all steps equally long, so this leaves out waiting.
    has_enough_samples: bool  # To tell a straggler from chance.
    straggler: Straggler | None = None


def _busy_by_owner(sample: Sample) -> dict[str, float]:
    names = sample.model.owner_names
    working = ~np.isin(np.asarray(sample.work["phase"]), records.WAITING_PHASES)
    ns = np.bincount(np.asarray(sample.work["owner"]) % len(names), np.asarray(sample.work["ns"]) * working, len(names))
    return dict(zip(names, (ns / 1e6).tolist(), strict=True))


def rank_spread(data: ProfileData) -> RankSpread | None:
    """Compares the working time of the ranks. Returns None unless at least two have timed samples."""
    by_rank: dict[int, list[Sample]] = {}
    for sample in data.samples:
        if "ns" in sample.work:
            by_rank.setdefault(sample.rank, []).append(sample)
    if len(by_rank) < 2:
        return None
    models = {id(sample.model): sample.model for sample in data.samples}
    names = list(dict.fromkeys(name for model in models.values() for name in model.owner_names))
    figures = {
        rank: np.array([[busy.get(name, 0) for name in names] for busy in map(_busy_by_owner, samples)])
        for rank, samples in by_rank.items()
    }
    busy_ms = {rank: float(np.median(values.sum(axis=1))) for rank, values in figures.items()}
    slowest = max(busy_ms, key=busy_ms.__getitem__)
    typical = float(np.median([ms for rank, ms in busy_ms.items() if rank != slowest]))
    lag = busy_ms[slowest] - typical
    # One slow step is chance. A straggler is behind in three of four.
    mostly_behind = np.percentile(figures[slowest].sum(axis=1), 25) > typical + lag / 2
    enough = len(data.steps) >= _MIN_STEPS and len(by_rank[slowest]) > 1
    if not enough or lag < max(_MIN_LAG * typical, _MIN_LAG_MS) or not mostly_behind:
        return RankSpread(busy_ms, enough)
    others = np.median([np.median(values, axis=0) for rank, values in figures.items() if rank != slowest], axis=0)
    lags = np.median(figures[slowest], axis=0) - others
    return RankSpread(busy_ms, enough, Straggler(slowest, lag, names[int(lags.argmax())], float(lags.max())))
