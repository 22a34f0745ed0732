"""The reasons why a profile allows no plan. Each says what to run instead."""

from __future__ import annotations

from ..._data.records import TRAIN, Footprint, ProfileData, Sample
from ..._data.units import size

TOLERANCE = 0.02  # A plan is within this share of a real run, or is refused.


class CannotPlanError(ValueError):
    """The profile lacks what a trustworthy answer needs."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Cannot plan: {reason}")


def usable_footprint(data: ProfileData) -> Footprint:
    """Returns the profile's footprint.

    Raises:
        CannotPlanError: If there is none, or if it does not stand for the run's training steps.
    """
    samples, footprint = [sample for sample in data.samples if sample.stage == TRAIN], data.footprint
    if not samples:
        raise CannotPlanError("no training step was sampled. Run more steps than warmup_steps.")
    if any(sample.facts.has_unseen_threads for sample in samples):
        raise CannotPlanError(
            "some layers ran on threads that torch does not record, as under nn.DataParallel, so their memory is "
            "unknown. Profile one device, or use DistributedDataParallel."
        )
    if footprint is None:
        raise CannotPlanError(_why_missing(data, samples))
    if not footprint.devices:
        raise CannotPlanError(
            "the profile is of format version 2, which did not record the batch or its largest shape, so its plans "
            "can be far too low. Profile the run again."
        )
    own = [sample for sample in samples if sample.rank == samples[0].rank and sample.model == footprint.model]
    for sample in own:
        if (peak := sample.facts.peak_bytes or 0) > (1 + TOLERANCE) * (footprint.facts.peak_bytes or 0):
            raise CannotPlanError(
                f"step {sample.step} had the highest peak, {size(peak)}, but its blocks of memory were not kept. "
                f"Profile again with that step as the first sample: warmup_steps={sample.step}."
            )
    return footprint


def _why_missing(data: ProfileData, samples: list[Sample]) -> str:
    if not any(sample.facts.peak_bytes for sample in samples):
        return "no memory events were recorded. Profile a real run on a CPU or a GPU."
    if samples[-1].model.parameters is None:
        return "a trace file does not say which tensors an operator took. Profile the run itself."
    if all(sample.facts.skipped_update for sample in samples):
        return (
            "no sampled step updated the weights, as when GradScaler skips the first updates, so the optimizer's "
            "memory is unknown. Run more steps, or raise warmup_steps."
        )
    if data.run.id is None and not data.timing.steps:
        return "the profile is of format version 1, which did not keep each block of memory. Profile the run again."
    return "the step's blocks of memory could not be followed, as in compiled code. Profile it without compiling."
