"""Answers a user's question from the replay, the budget and the search."""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache

import numpy as np

from ..._data.records import RECOMPUTE, TRAIN, ProfileData
from ..._data.units import ESTIMATE, shapes, size
from ..analysis import Analysis
from ..tables.cube import Array
from .budget import Budget, bytes_in
from .choice import LayerNames
from .refusals import CannotPlanError, usable_footprint
from .replay import Breakdown
from .scaling import Scaling
from .search import Search

LARGEST_BATCH = 2**31 - 1
WITHOUT_GROWTH = (
    f"hardly any memory was seen to grow with the batch, so even {LARGEST_BATCH:,} would fit. "
    "Give a batch size, or profile a run at the batch size that you want."
)
_ALLOCATOR_ALLOWANCES = (1, 1.05, 1.15)  # The search goes by tensors, and tries again if the allocator needs more.


@dataclass(frozen=True)
class Answer:
    """The prediction for one batch size and one choice of checkpointed layers."""

    batch_size: int | None  # None if it is the sampled one, and that is ambiguous.
    layers: tuple[int, ...]
    peak_bytes: int
    breakdown: Breakdown
    training_bytes: int  # The peak with its margins, and with what the device needs beside tensors.
    step_ms: float | None  # Known only at the sampled batch size.
    recompute_ms: float  # At the sampled batch size.
    memory: int | None = None  # As much of the budget as the device offers.
    other_stages: dict[str, int] = field(default_factory=dict)  # What each needs, if there is a budget.
    with_checkpoints: Answer | None = None  # A larger batch, if the largest was asked for.

    @property
    def needed_bytes(self) -> int:
        """What the most demanding stage needs."""
        return max([self.training_bytes, *self.other_stages.values()])

    @property
    def fits(self) -> bool | None:
        """Whether every stage stays within the budget. None without one."""
        return None if self.memory is None else self.needed_bytes <= self.memory


class Planner:
    """Makes the plans of one profile. Every output that quotes a plan gets it from here.

    Args:
        data: The profile.
        sampled_batch_size: The size of the sampled batch, if its shapes do not tell it.

    Raises:
        CannotPlanError: From the constructor or any prediction, if the answer could not be trusted.
    """

    def __init__(self, data: ProfileData, sampled_batch_size: int | None = None) -> None:
        self._data, self.is_estimate = data, data.run.is_estimate
        self.footprint = footprint = usable_footprint(data)
        self.budget = Budget(data, footprint)
        self.scaling = Scaling(data, footprint, _count("sampled_batch_size", sampled_batch_size))
        self.sampled_batch_size = self.scaling.sampled_batch_size
        self.names = LayerNames(footprint)
        self.curve = lru_cache(maxsize=2)(self.scaling.replay.curve)

    def answer(
        self, batch_size: int | None = None, memory: float | str | None = None, checkpoint: Iterable[str] = ()
    ) -> Answer:
        """Answers `Profile.plan`, whose arguments these are."""
        batch_size = _count("batch_size", batch_size)
        budget = None if memory is None else self.budget.usable(bytes_in(memory))
        layers = self.names.find([checkpoint] if isinstance(checkpoint, str) else checkpoint)
        if budget is None or (layers and batch_size):
            return self.predict(batch_size, layers, budget)
        if batch_size:
            return self._fitted(batch_size, budget)
        largest = self._largest(budget, layers)
        return largest if layers else replace(largest, with_checkpoints=self._largest_with_checkpoints(largest, budget))

    def predict(self, batch_size: int | None, layers: Sequence[int] = (), memory: int | None = None) -> Answer:
        """Returns the prediction for that batch size, or for the sampled one, with those layers checkpointed."""
        scale, curve = self.scaling.scale_of(batch_size), self.curve(tuple(layers))
        self.scaling.check(curve, scale)
        recompute_ms, sampled_ms = float(self._forward_ms[list(layers)].sum()), self._sampled.total("total_ms")
        return Answer(
            batch_size or self.sampled_batch_size,
            tuple(layers),
            curve.peak(scale),
            curve.breakdown(scale),
            self.budget.for_training(curve, scale, bool(layers), memory),
            sampled_ms + recompute_ms if scale == 1 and sampled_ms is not None else None,
            recompute_ms,
            memory,
            {} if memory is None else self.other_stages,
        )

    @cached_property
    def other_stages(self) -> dict[str, int]:
        """The memory that each stage but training needs."""
        return self.budget.for_other_stages(self.curve(()))

    def least_memory(self, batch_size: int | None = None) -> list[int]:
        """Returns the layers whose checkpointing gives the lowest peak."""
        return self._search(batch_size).least_memory()

    def worthwhile(self) -> list[int]:
        """Returns what to advise without a budget: the repeated layers that save most for their time."""
        return self._search(None).best_group()

    def obstacle(self, answer: Answer) -> str:
        """Returns a sentence on what keeps an answer from fitting."""
        memory = answer.memory or 0
        for stage, needed in sorted(answer.other_stages.items(), key=lambda item: -item[1]):
            if needed > memory:
                return f"The stage {stage} is in the way: it needs {size(needed)}. Try a smaller batch there."
        if (fixed := self.curve(()).fixed_peak()) > memory:
            return f"Parameters, optimizer state and the like take {size(fixed)}, which does not shrink with the batch."
        kind, nbytes = max(answer.breakdown.by_kind.items(), key=operator.itemgetter(1))
        return f"The largest part is {kind}, with {size(nbytes)}, and the peak is in {answer.breakdown.phase}."

    def notes(self, memory: int | None = None) -> Iterator[str]:
        """Yields what a reader should know of these plans. `memory` is the budget as it was given."""
        seen = {sample.batch for sample in self._data.samples if sample.stage == TRAIN}
        if longest := self._data.timing.longest_batch.get(TRAIN):
            seen.add(longest.shapes)
        if len(seen) > 1:
            yield (
                f"The batch's shapes vary, and this plan is for the lengths in {shapes(list(self.footprint.batch))}. "
                "A larger batch is often padded to more than that, so profile your longest examples."
            )
        if RECOMPUTE in self.footprint.phases["phase"]:
            yield "The profiled run already checkpoints some layers, and this plan assumes that it still does."
        if self._data.run.is_estimate:
            yield from (ESTIMATE, *self._data.run.notes)
        yield from self.budget.notes(memory)

    @cached_property
    def _sampled(self) -> Analysis:
        """Of the samples that had the footprint's batch."""
        scheduled, batch = self._data.select().samples, self.footprint.batch
        alike = tuple(sample for sample in scheduled if sample.batch == batch)
        alike = alike or tuple(sample for sample in self._data.samples if sample.step == self.footprint.step)[:1]
        return Analysis(ProfileData(self._data.run, alike or scheduled))

    @cached_property
    def _forward_ms(self) -> Array:
        return self._by_layer("forward_ms")

    @cached_property
    def _costs(self) -> Array:
        """What it costs to run each layer again. An estimate has only FLOPs to go by."""
        return self._by_layer("forward_flops") / 1e6 if self._data.run.is_estimate else self._forward_ms

    def _by_layer(self, column: str) -> Array:
        cube = self._sampled.cube("layer", inclusive=True)
        by_name = dict(zip(cube.keys, np.nan_to_num(cube.reduced(column)).tolist(), strict=True))
        return np.array([by_name.get(layer.name, 0.0) for layer in self.footprint.model.layers])

    def _search(self, batch_size: int | None) -> Search:
        scale = self.scaling.scale_of(batch_size)
        return Search(self.footprint.model, self.scaling.replay, self._costs, scale)

    def _fitted(self, batch_size: int, memory: int) -> Answer:
        """Returns the plan with the least recomputation that fits, or else the one with the lowest peak."""
        answer = self.predict(batch_size, (), memory)
        if answer.training_bytes <= memory:
            return answer
        search, scale = self._search(batch_size), self.scaling.scale_of(batch_size)
        for allowance in _ALLOCATOR_ALLOWANCES:
            room = memory / allowance
            layers = search.cheapest(lambda peak, room=room: self.budget.for_tensors(peak, scale, True) <= room)  # type: ignore[misc]
            if layers is None:
                break
            if (answer := self.predict(batch_size, layers, memory)).training_bytes <= memory:
                return answer
        return self.predict(batch_size, search.least_memory(), memory)

    def _largest(self, memory: int, layers: Sequence[int]) -> Answer:
        curve = self.curve(tuple(layers))

        def is_too_large(batch_size: int) -> bool:
            return self.budget.for_training(curve, self.scaling.scale_of(batch_size), bool(layers), memory) > memory

        sizes = range(1, LARGEST_BATCH + 1)
        if any(needed > memory for needed in self.other_stages.values()):
            return self.predict(1, layers, memory)
        if not is_too_large(sizes[-1]):
            raise CannotPlanError(WITHOUT_GROWTH)
        return self.predict(bisect_left(sizes, True, key=is_too_large) or 1, layers, memory)

    def _largest_with_checkpoints(self, plain: Answer, memory: int) -> Answer | None:
        """Asks of each size what a user who gave that size would be told, so that the two answers never disagree."""
        fitted, most = (
            cache(lambda batch_size: self._fitted(batch_size, memory)),
            (plain.batch_size or 0) * bool(plain.fits),
        )
        try:
            if not fitted(most + 1).fits:
                return None
            guess = self._largest(memory, self.least_memory(most + 1)).batch_size or 0
            most, step = guess if guess > most and fitted(guess).fits else most + 1, 1
            while fitted(most + step).fits:
                most, step = most + step, 2 * step
            return fitted(most + bisect_left(range(most + 1, most + step), True, key=lambda n: not fitted(n).fits))
        except CannotPlanError:
            return None


def _count(name: str, value: int | None) -> int | None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < 1):
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return None if value is None else int(value)
