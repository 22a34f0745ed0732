"""What a run needs beyond its predicted tensors, so that "fits" is never false."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from ..._data.records import ACTIVATIONS, TRAIN, Footprint, ProfileData, SeenBatch, Shapes, batch_length
from ..._data.units import percent, shapes, size
from .refusals import CannotPlanError
from .replay import Curve

_UNITS = {"b": 1} | {f"{p}{i}b": base**n for n, p in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))}
_ERROR, _ERROR_WITH_CHECKPOINTS = 0.015, 0.03
_ERROR_OF_ESTIMATE = 0.03
_ALLOCATOR_ERROR = 0.03  # The real allocator's cache has a longer history than its model's.
_LONGEST_ALLOWED = 1.12  # Times the sampled length. The allowance for that is a quarter more memory.
_SAME_CARD = 1.1  # A budget up to this multiple of the device's capacity is its nominal size, such as 24GiB for 23.6.


def bytes_in(memory: float | str) -> int:
    """Returns the bytes of a number, or of text such as "24GiB". Raises ValueError for anything else."""
    amount: object = memory
    if isinstance(memory, str) and (parts := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", memory.lower())):
        amount = float(parts[1]) * _UNITS.get(parts[2] or "b", math.nan)
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not 1 <= amount < math.inf:
        raise ValueError(f"memory={memory!r} is no size: give bytes, or text such as '24GiB' or '24 GB'")
    return int(amount)


class Budget:
    """Turns a predicted peak into the memory that a device must offer.

    Raises:
        CannotPlanError: If training had a batch that is much longer than the footprint's.
    """

    def __init__(self, data: ProfileData, footprint: Footprint) -> None:
        self._data, self._footprint = data, footprint
        self._on_cpu = data.run.device == "cpu"
        self._foreign = footprint.facts.foreign_bytes or 0
        blocks = footprint.blocks
        lives = zip(blocks["bytes"], blocks["kind"], blocks["born"], blocks["died"], blocks["device"], strict=True)
        states = [0] * len(footprint.devices)
        for nbytes, kind, born, died, device in lives:
            states[device] += nbytes * (kind < ACTIVATIONS and (born, died) == (-1, footprint.moments))
        self._state = min(states)
        others = [sample for sample in data.samples if sample.stage == TRAIN and sample.rank != data.ranks[0]]
        highest = max((sample.facts.peak_bytes or 0 for sample in others), default=0)
        self._on_other_ranks = max(1.0, highest / (footprint.facts.peak_bytes or 1))
        self._for_longer_batch = self._allowance(TRAIN, footprint.batch)

    def usable(self, memory: int) -> int:
        """Returns how much of a budget there is to use. A card offers a little less than its nominal size."""
        capacity = self._data.run.capacity_bytes or math.inf
        return int(capacity) if capacity < memory <= _SAME_CARD * capacity else memory

    def for_tensors(self, peak: int, scale: float, is_checkpointed: bool) -> int:
        """Returns a predicted peak with its margins, but without what the allocator wastes."""
        error = self._error(is_checkpointed, scale != 1)
        changing = max(0, peak - self._state) + self._footprint.uncounted_bytes * scale
        tensors = min(peak, self._state) + changing * (1 + error) * self._for_longer_batch
        return math.ceil(tensors * self._on_other_ranks) + self._foreign

    def for_training(self, curve: Curve, scale: float, is_checkpointed: bool, memory: int | None) -> int:
        """Returns what training needs of its fullest device. Near `memory`, an allocator gives its cache back."""
        peak = curve.peak(scale)
        needed = self.for_tensors(peak, scale, is_checkpointed)
        if self._on_cpu or needed > (memory or math.inf):
            return needed
        beside = needed - peak + math.ceil(_ALLOCATOR_ERROR * max(0, peak - self._state))
        return beside + curve.reserved(scale, None if memory is None else memory - beside)

    def for_other_stages(self, sampled: Curve) -> dict[str, int]:
        """Returns what each other stage needs at its own batch size. `sampled` is the curve of the sampled training.

        Raises:
            CannotPlanError: If a stage ran, but its memory is unknown.
        """
        data, needs = self._data, {}
        ran = [stage for stage, steps in data.timing.stage_steps.items() if steps]
        for stage in dict.fromkeys([*ran, *data.stages]).keys() - {TRAIN}:
            samples = [sample for sample in data.samples if sample.stage == stage and sample.facts.peak_bytes]
            if not samples:
                raise CannotPlanError(
                    f"the stage {stage} ran but was not sampled, so its memory is unknown. Include it in `stages`, "
                    "and let it run at least once after the first training sample."
                )
            highest = max(samples, key=lambda sample: sample.facts.peak_bytes or 0)
            peak, allowance = highest.facts.peak_bytes or 0, self._allowance(stage, highest.batch)
            waste = 1 if self._on_cpu else sampled.reserved(1, None) / max(sampled.peak(1), 1)
            needs[stage] = math.ceil(peak + max(0, peak - self._state) * (allowance * waste - 1)) + self._foreign
        return needs

    def as_plain_data(self) -> dict[str, Any]:
        """Returns the terms of `usable`, `for_tensors` and `for_training`, for the web view's copy of them."""
        return {
            "capacity": self._data.run.capacity_bytes,
            "same_card": _SAME_CARD,
            "state": self._state,
            "uncounted": self._footprint.uncounted_bytes,
            "foreign": self._foreign,
            "for_longer_batch": self._for_longer_batch,
            "on_other_ranks": self._on_other_ranks,
            "error": {
                "sampled": self._error(False, False),
                "scaled": self._error(False, True),
                "checkpointed": self._error(True, True),
                "allocator": None if self._on_cpu else _ALLOCATOR_ERROR,
            },
        }

    def notes(self, memory: int | None) -> Iterator[str]:
        """Yields what a reader should know of how budgets are judged."""
        facts, capacity = self._footprint.facts, self._data.run.capacity_bytes
        if memory and capacity and memory > capacity:
            how = (
                "so the plan uses what it offers"
                if self.usable(memory) < memory
                else "so the plan is for a larger device"
            )
            yield f"The budget of {size(memory)} is more than the {size(capacity)} that this device offers, {how}."
        if self._on_cpu:
            rest = f" The process took {size(facts.rss_bytes)} in all after that step." if facts.rss_bytes else ""
            yield f"What is needed is the peak of the tensors and a safety margin.{rest}"
        else:
            foreign = "an unknown amount" if facts.foreign_bytes is None else size(facts.foreign_bytes)
            what = (
                "for CUDA itself and its libraries" if self._data.run.is_estimate else "that was in use outside torch"
            )
            yield (
                "What is needed is the peak of the tensors, a safety margin, the extra that CUDA's allocator is "
                f"expected to reserve, and {foreign} {what}."
            )
        if len(self._footprint.devices) > 1:
            devices = ", ".join(self._footprint.devices)
            yield f"The budget is for each of {devices}, and the figures are for the one that uses the most."
        if others := [stage for stage in self._data.stages if stage != TRAIN]:
            yield f"It covers {' and '.join(others)} at the batch size that was sampled there."
        if self._on_other_ranks > 1.005:
            yield f"Another rank's peak was {percent(self._on_other_ranks - 1)} higher, which a budget allows for."
        if self._for_longer_batch > 1:
            yield f"{percent(self._for_longer_batch - 1)} was added, as a batch was longer than any sampled one."

    def _error(self, is_checkpointed: bool, is_scaled: bool) -> float:
        error = _ERROR_WITH_CHECKPOINTS if is_checkpointed else _ERROR * is_scaled
        return error + _ERROR_OF_ESTIMATE * self._data.run.is_estimate

    def _allowance(self, stage: str, measured: Shapes) -> float:
        """Returns the factor for batches longer than the measured one. Attention grows with the square of a length."""
        timing, pairs = self._data.timing, []
        if stage in timing.longest_batch and stage in timing.longest_sampled_batch:
            pairs.append((timing.longest_batch[stage], timing.longest_sampled_batch[stage].shapes))
        # A longer batch may have had a lower peak only because it had fewer examples.
        for sample in self._data.samples:
            if sample.stage == stage and sample.batch and measured and sample.batch[0][:1] < measured[0][:1]:
                pairs.append((SeenBatch(sample.step, sample.batch), measured))
        ratio, longer, sampled = max(
            ((_length_ratio(longer.shapes, sampled), longer, sampled) for longer, sampled in pairs),
            key=itemgetter(0),
            default=(1.0, None, ()),
        )
        if ratio > _LONGEST_ALLOWED and longer is not None:
            advice = f", such as with at_steps=[{longer.step}]" * (stage == TRAIN)
            raise CannotPlanError(
                f"{'step' if stage == TRAIN else f'{stage} batch'} {longer.step} had a longer batch "
                f"({shapes(list(longer.shapes))}) than the sampled one ({shapes(list(sampled))}). "
                f"Profile a full batch of that length{advice}."
            )
        return max(1.0, ratio) ** 2


def _length_ratio(longer: Shapes, other: Shapes) -> float:
    pairs = zip(longer, other, strict=False)
    return max((batch_length((its,)) / batch_length((ours,)) for its, ours in pairs), default=1.0)
