"""What has been learned so far: the samples of every rank and stage, the timer's log, and the facts of the run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from .._data.records import STAGES, TRAIN, ProfileData, Sample
from .history import MAX_NUMBERS, MIN_SAMPLES, MIN_SAMPLES_OF_RANK, History
from .step_log import StepLog

_MAX_SKIPPED = 100
_SIDE_SHARE = 8  # Extra samples and other stages each get this part of the room that training has.


class _Series(NamedTuple):
    rank: int
    stage: int
    is_extra: bool

    @classmethod
    def of(cls, sample: Sample) -> _Series:
        return cls(sample.rank, STAGES.index(sample.stage), sample.is_extra)

    @property
    def is_main(self) -> bool:
        return STAGES[self.stage] == TRAIN and not self.is_extra


class Collection:
    """The results of a profile while its runs go on. `data` is their frozen form."""

    def __init__(self) -> None:
        self.own_rank = 0
        self.restore(ProfileData())

    def restore(self, data: ProfileData) -> None:
        """Replaces everything by a saved profile."""
        self.run = data.run
        self.footprint = data.footprint
        self.log = StepLog(data.timing)
        self._histories: dict[_Series, History] = {}
        by_series = defaultdict(list)
        for sample in data.samples:
            by_series[_Series.of(sample)].append(sample)
        for series, samples in by_series.items():
            self._history(series).restore(samples, data.run.samples_taken if series.is_main else 0)

    @property
    def data(self) -> ProfileData:
        """The profile as it is now."""
        samples = tuple(sample for series in sorted(self._histories) for sample in self._histories[series].samples)
        taken = max((history.taken for series, history in self._histories.items() if series.is_main), default=0)
        return ProfileData(replace(self.run, samples_taken=taken), samples, self.log.timing, self.footprint)

    def latest(self, stage: str) -> Sample | None:
        """Returns this rank's last scheduled sample of a stage."""
        history = self._histories.get(_Series(self.own_rank, STAGES.index(stage), False))
        return history.samples[-1] if history and history.samples else None

    def add(self, sample: Sample) -> None:
        """Keeps a sample of any rank."""
        self._history(_Series.of(sample)).add(sample, like=self.latest(TRAIN))

    def join(self, rank: int, world_size: int) -> None:
        """Takes in which rank this process is, and of how many."""
        self.own_rank = rank
        self.describe(world_size=world_size)

    def describe(self, **fields: Any) -> None:
        """Sets fields of `run`."""
        self.run = replace(self.run, **fields)

    def skip(self, step: int, reason: str) -> None:
        """Notes why a step that was due has no sample."""
        self.describe(skipped=(*self.run.skipped, (step, reason))[-_MAX_SKIPPED:])

    def note(self, text: str) -> None:
        """Adds a note on the run, unless it is there."""
        if text not in self.run.notes:
            self.describe(notes=(*self.run.notes, text))

    def switch_on(self, setting: str) -> None:
        """Notes a setting that findings must not advise."""
        if setting not in self.run.switched_on:
            self.describe(switched_on=(*self.run.switched_on, setting))

    def rewind(self, step: int) -> None:
        """Forgets `step` and the later ones, as training goes on from there."""
        for series, history in list(self._histories.items()):
            earlier = [sample for sample in history.samples if sample.step < step or sample.stage != TRAIN]
            is_ours = series.rank < self.run.world_size and self.own_rank in (0, series.rank)
            if not earlier or not is_ours:
                del self._histories[series]
            elif len(earlier) < len(history.samples):
                history.restore(earlier, history.taken * len(earlier) // len(history.samples))
        self.log.rewind(step)
        if self.footprint is not None and self.footprint.step >= step:
            self.footprint = None
        if not step:
            self.describe(out_of_memory=None, census=None, leak=None, switched_on=())
        self.describe(phases=tuple(phase for phase in self.run.phases if phase.step < step))
        self.describe(skipped=tuple(skipped for skipped in self.run.skipped if skipped[0] < step))

    def _history(self, series: _Series) -> History:
        if series not in self._histories:
            # All the other ranks together get as much room as this one.
            parts = 1 if series.rank == self.own_rank else max(1, self.run.world_size - 1)
            parts *= 1 if series.is_main else _SIDE_SHARE
            has_means = series.rank == self.own_rank and not series.is_extra
            self._histories[series] = History(MAX_NUMBERS // parts, MIN_SAMPLES if has_means else MIN_SAMPLES_OF_RANK)
        return self._histories[series]
