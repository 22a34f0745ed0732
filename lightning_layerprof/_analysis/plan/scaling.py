"""What a profile knows of other batch sizes, and its checks of that against the samples that it has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._data.records import TRAIN, Footprint, ProfileData, Sample, Shapes
from ..._data.units import shapes, size
from .refusals import TOLERANCE, CannotPlanError
from .replay import Curve, Powers, Replay

MOST_DOUBT = 0.015  # Of the peak. The plan takes the higher end of what is in doubt.
MOST_BY_SQUARE = 0.01
IN_DOUBT = (
    "the sampled step does not show whether some of its memory grows with the batch, which leaves {} of the peak in "
    "doubt. Profile a batch size that is nearer to the one you want, or two batch sizes in one run."
)
BY_SQUARE = (
    "memory grows faster than the batch, as when every example is compared with every other. "
    "Profile a run at the batch size that you want."
)


class _Measured(NamedTuple):
    """A sample that differs from the footprint only in its batch size."""

    step: int
    batch_size: int
    peak_bytes: int


class Scaling:
    """Replays a footprint at other batch sizes, and refuses where that cannot be trusted.

    Args:
        data: The profile.
        footprint: Its footprint.
        sampled_batch_size: The size of the footprint's batch, if the user has given it.
    """

    def __init__(self, data: ProfileData, footprint: Footprint, sampled_batch_size: int | None) -> None:
        self._footprint = footprint
        leading = {shape[0] for shape in footprint.batch if shape}
        if any(layer.is_time_first for layer in footprint.model.layers):
            leading.update(map(int, footprint.most_growth))  # The second dimension is as likely.
        self.sampled_batch_size = sampled_batch_size or (leading.pop() if len(leading) == 1 else None) or None
        # A batch may come flattened with its tokens.
        sizes = sorted(map(int, footprint.most_growth), key=lambda each: each != self.sampled_batch_size)
        self._dimension = next((each for each in sizes if each % (self.sampled_batch_size or -(2**62)) == 0), None)
        self._contradiction: str | None = None
        self.replay = Replay(footprint, self._checked_powers(data), self._dimension or 1)

    def scale_of(self, batch_size: int | None) -> float:
        """Returns a batch size as a multiple of the sampled one. None is the sampled one.

        Raises:
            CannotPlanError: If the profile says nothing of other batch sizes.
        """
        sampled, batch = self.sampled_batch_size, shapes(list(self._footprint.batch)) or "without tensors"
        if batch_size in (None, sampled):
            return 1.0
        if sampled is None or batch_size is None:
            raise CannotPlanError(f"the size of the sampled batch ({batch}) is ambiguous. Give sampled_batch_size.")
        if sampled == 1:
            raise CannotPlanError(
                f"a batch of 1 ({batch}) does not show which dimensions grow with it. Profile a batch of 2 or more."
            )
        if self._dimension is None:
            raise CannotPlanError(
                f"the sampled batch ({batch}) has no dimension of {sampled} that was followed through the step. "
                "Profile a run at the batch size that you want."
            )
        if self._contradiction:
            raise CannotPlanError(f"{self._contradiction} Profile a run at the batch size that you want.")
        return batch_size / sampled

    def check(self, curve: Curve, scale: float) -> None:
        """Raises CannotPlanError if the curve's peak at that multiple of the batch could be far off."""
        peak = curve.peak(scale)
        if curve.by_square(scale) > MOST_BY_SQUARE * peak:
            raise CannotPlanError(BY_SQUARE)
        if (doubt := curve.doubt(scale)) > MOST_DOUBT * peak:
            raise CannotPlanError(IN_DOUBT.format(size(doubt)))

    def _checked_powers(self, data: ProfileData) -> Powers:
        """Samples at other batch sizes settle what was in doubt, or show that the growth is wrong."""
        footprint = self._footprint
        if self._dimension is None:
            # Only the sampled size is planned then, and any column gives that.
            any_power = np.asarray(next(iter(footprint.most_growth.values()), [0] * len(footprint.blocks["bytes"])))
            return Powers(any_power, any_power)
        column = str(self._dimension)
        powers = Powers(np.asarray(footprint.least_growth[column]), np.asarray(footprint.most_growth[column]))
        if not (measured := list(dict.fromkeys(self._measured(data, self._dimension)))):
            return powers
        curves = [Replay(footprint, Powers(power, power), self._dimension).curve() for power in powers]

        def error(curve: Curve, sample: _Measured) -> float:
            return curve.peak_on_main_device(sample.batch_size / (self._dimension or 1)) / sample.peak_bytes - 1

        agree = [all(abs(error(curve, sample)) <= TOLERANCE for sample in measured) for curve in curves]
        if not any(agree):
            worst = max(measured, key=lambda sample: abs(error(curves[1], sample)))
            predicted = worst.peak_bytes * (1 + error(curves[1], worst))
            self._contradiction = (
                f"step {worst.step} had a batch of {worst.batch_size} and took {size(worst.peak_bytes)}, "
                f"where the plan predicts {size(predicted)}."
            )
        return powers if agree[0] == agree[1] else Powers(powers[agree[1]], powers[agree[1]])

    def _measured(self, data: ProfileData, dimension: int) -> Iterator[_Measured]:
        footprint = self._footprint
        samples = [sample for sample in data.samples if (sample.stage, sample.rank) == (TRAIN, data.ranks[0])]
        calls = {len(sample.calls["layer"]) for sample in samples if sample.step == footprint.step}
        for sample in samples:
            other = _other_size(footprint.batch, sample.batch, dimension)
            if other and sample.facts.peak_bytes and _is_same_work(sample, footprint, calls):
                yield _Measured(sample.step, other, sample.facts.peak_bytes)


def _is_same_work(sample: Sample, footprint: Footprint, calls: set[int]) -> bool:
    # The very first step lacks the optimizer's state until its end.
    is_usual = sample.step > 0 and not sample.facts.skipped_update
    return is_usual and sample.model == footprint.model and calls <= {len(sample.calls["layer"])}


def _other_size(batch: Shapes, other: Shapes, dimension: int) -> int | None:
    """Returns the size of `other`, if it is `batch` with another number in place of `dimension`."""
    if list(map(len, batch)) != list(map(len, other)):
        return None
    sizes: set[int] = set()
    for mine, theirs in zip(batch, other, strict=True):
        axis = mine[:2].index(dimension) if dimension in mine[:2] else len(mine)
        if mine[:axis] + mine[axis + 1 :] != theirs[:axis] + theirs[axis + 1 :]:
            return None
        sizes.update(theirs[axis : axis + 1])
    # Libraries take other paths for a single example.
    return sizes.pop() if len(sizes) == 1 and sizes.isdisjoint((1, dimension)) else None
