"""Divides a run into phases, and weights each sample by the steps that it stands for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np

from .._data.records import OTHER_PARAMETERS, TRAIN, Model, ProfileData, RunPhase, Sample
from .tables.cube import Array
from .tables.whole_run import typical_steps

_NOTICED_WITHIN = 12  # Steps. A sample may show a change just before the timer does.


def phases_of(data: ProfileData) -> list[RunPhase]:
    """Returns where each phase of the training but the first began."""
    samples = [each for each in data.samples if each.stage == TRAIN and each.rank == data.samples[0].rank]
    models = {id(sample.model): sample.model for sample in samples}
    counts = {key: _trained(model) for key, model in models.items()}
    phases = list(data.run.phases)
    # The timer cannot have seen a change between two calls of `fit`.
    for before, after in pairwise(sorted(samples, key=lambda sample: sample.step)):
        if counts[id(before.model)] != counts[id(after.model)]:
            near = [phase for phase in phases if before.step < phase.step <= after.step + _NOTICED_WITHIN]
            if not near or near[0].step > after.step:
                phases = [*(phase for phase in phases if phase not in near), RunPhase(after.step, OTHER_PARAMETERS)]
    return sorted(phases)


def _trained(model: Model) -> int:
    return sum(math.prod(each.shape or ()) for each in model.parameters or () if each.trainable)


def weighted(samples: Sequence[Sample], data: ProfileData) -> tuple[Sample, ...]:
    """Returns samples of one stage of `data` with their weights, which average 1 on each rank."""
    steps = typical_steps(data.timing, samples[0].stage) if len(samples) > 1 else {}
    starts = [phase.step for phase in phases_of(data)] if steps and samples[0].stage == TRAIN else []
    if not steps or (not starts and len({sample.facts.batch_elements for sample in samples}) == 1):
        return tuple(samples)
    phase_of_step = np.searchsorted(starts, steps["step"], side="right")
    elements = steps.get("elements", np.full(len(phase_of_step), -1))
    found: list[Sample] = []
    for _, group in groupby(samples, lambda sample: sample.rank):
        own = list(group)
        phase_of_sample = np.searchsorted(starts, [sample.step for sample in own], side="right")
        sizes = np.array([sample.facts.batch_elements or -1 for sample in own])
        weights = np.full(len(own), 1e-9)
        for phase in np.unique(phase_of_step):
            chosen = phase_of_sample == phase if phase in phase_of_sample else np.ones(len(own), bool)
            weights[chosen] += _steps_for_each(sizes[chosen], elements[phase_of_step == phase])
        found += [replace(each, weight=w) for each, w in zip(own, (weights / weights.mean()).tolist(), strict=True)]
    return tuple(found)


def _steps_for_each(sampled: Array, of_steps: Array) -> Array:
    """A step whose size lies between those of two samples is shared between them, the nearer one getting more."""
    if (sampled < 0).any() or (of_steps < 0).all():
        return np.full(len(sampled), len(of_steps) / len(sampled))
    sizes, which, copies = np.unique(sampled, return_inverse=True, return_counts=True)
    positions = np.interp(of_steps[of_steps >= 0], sizes, np.arange(len(sizes)))
    lower = positions.astype(int)
    shares = np.bincount(lower, 1 - positions + lower, len(sizes) + 1) + np.bincount(
        lower + 1, positions - lower, len(sizes) + 1
    )
    steps: Array = (shares[:-1] / copies)[which]
    return steps
