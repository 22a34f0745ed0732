"""The publisher: sends each sample to rank 0, to TensorBoard, to loggers and trackers, and into the saved profile."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from .._analysis.analysis import Analysis
from .._analysis.findings import findings
from .._data.records import TRAIN, ProfileData, Sample
from .._outputs.exports.scalars import ScalarsFile
from .._outputs.tensorboard.event_file import EventFile
from .._outputs.tensorboard.log import TensorBoardLog, TensorValues
from .._outputs.terminal import console, summary
from .._outputs.trackers.results import Results
from .._ranks.exchange import Exchange, next_run_name
from .._storage.collection import Collection
from .._storage.run_file import RunFile
from .._storage.saver import Saver
from .._torch.names import MissingNameError, look_up, note_on_failure
from .errors import ErrorReporter
from .training import Destination

_PATIENCE_S = 10.0
_PATIENCE_AFTER_FAILURE_S = 1.0


class Publisher:
    """Saves and logs the results of one run. Only rank 0 writes, and the other ranks send it their samples.

    Args:
        collection: The results so far.
        destination: Where they go.
        file: The run's own file in the destination's folder, if there is one.
        errors: Gets what fails. Each output can fail alone.
        now: The clock, in nanoseconds.
    """

    def __init__(
        self,
        collection: Collection,
        destination: Destination,
        file: RunFile | None,
        errors: ErrorReporter,
        now: Callable[[], int],
    ) -> None:
        self._collection, self._destination, self._file = collection, destination, file
        self._writing = partial(errors.reporting, "output", "write the profile or its logs")
        self._tracking = partial(errors.reporting, "trackers", "log to a tracker")
        self._exchanging = partial(errors.reporting, "ranks", "exchange samples between ranks")
        self._is_main = destination.rank == 0
        self._log = TensorBoardLog()
        self._writers, self._scalar_loggers = [*destination.boards.values()], [*destination.scalar_loggers]
        self._saver = Saver(self._write_profile, now)
        self._saved_at: str | None = None
        self._exchange: Exchange | None = None
        collection.join(destination.rank, destination.world_size)
        if file is not None:
            with self._writing():
                self._open_folder(file)
        if destination.world_size > 1:
            name = next_run_name()
            with self._exchanging():
                try:
                    store = look_up("ranks").get_default_store()
                    self._exchange = Exchange(store, name, destination.rank, destination.world_size)
                except MissingNameError as error:
                    collection.note(note_on_failure("ranks", error))
        self.decides_for_other_ranks = self._is_main and self._exchange is not None
        self.is_save_due = self._saver.is_due

    def rewind(self, step: int) -> None:
        """Forgets the steps from `step` on, which a resumed run does again. Their file is kept beside the new one."""
        if self._file is not None and any(s.stage == TRAIN and s.step >= step for s in self._collection.data.samples):
            with self._writing():
                self._file.keep_copy()
        self._collection.rewind(step)

    def announce(self, step: int, verdict: bool) -> None:
        """Tells the other ranks whether the budget allows a sample of a step that is soon due."""
        with self._exchanging():
            if self._exchange is not None:
                self._exchange.announce(step, verdict)

    def agree(self, step: int, own_verdict: bool) -> bool:
        """Returns what rank 0 has announced for a step, or else this rank's own verdict."""
        with self._exchanging():
            if self._exchange is not None and (verdict := self._exchange.verdict_on(step)) is not None:
                return verdict
        return own_verdict

    def publish(self, sample: Sample, tensor_values: TensorValues | None) -> None:
        """Sends a new sample, which is in the collection already, wherever it belongs."""
        if not self._is_main:
            with self._exchanging():
                if self._exchange is not None:
                    self._exchange.send(sample)
            return
        self._receive()
        data = self._collection.data
        if self._file is not None:
            self._saver.offer(data)
            if self._exchange is not None:
                self._saver.offer(data)  # Once more later, when the others have sent this step.
        if sample.stage == TRAIN and not sample.is_extra and (self._writers or self._scalar_loggers):
            entry = self._log.entry(Analysis(ProfileData(data.run, (sample,))), tensor_values)
            self._write_summaries([*self._log.step_curve(data.timing), (sample.step, entry.summary)])
            for log in self._scalar_loggers:
                with self._tracking():
                    log(entry.scalars, sample.step)

    def save(self, from_every_rank: bool = False) -> None:
        """Takes what the other ranks have sent, and writes the profile."""
        self._receive(from_every_rank)
        if self._file is not None:
            self._saver.save(self._collection.data)

    def finish(self, failed: bool) -> None:
        """Saves the last samples, and gives the trackers their tables. After a failure, ranks wait only briefly."""
        with self._exchanging():
            if self._exchange is not None:
                self._exchange.finish(_PATIENCE_AFTER_FAILURE_S if failed else _PATIENCE_S)
        self.save(from_every_rank=True)
        self._exchange = None
        if self._collection.latest(TRAIN) is not None:
            self._write_summaries(self._log.step_curve(self._collection.log.timing))
        results = Results(self._collection.data)
        for send in self._destination.trackers if results.data.samples else ():
            with self._tracking():
                send(results)

    def show_summary(self, stage: str) -> None:
        """Prints the summary of a stage. Any rank but 0 prints only its own trouble."""
        data = self._collection.data
        analysis = Analysis(data, stage if stage in data.stages else None)
        if not self._is_main:
            own = [
                *(f.message for f in findings(analysis) if f.code in ("out-of-memory", "memory-drift")),
                *data.run.notes,
            ]
            if own:
                console.emit(summary.lines([f"Rank {self._destination.rank}: {text}" for text in own]))
        else:
            console.emit(summary.Summary(analysis, self._saved_at))

    def _open_folder(self, file: RunFile) -> None:
        folder = file.claim(self._collection.data)
        # TensorBoard follows only one growing event file in a folder, so there we share the trainer's.
        if all(os.path.abspath(board) != os.path.abspath(folder) for board in self._destination.boards):
            self._writers.append(EventFile(folder).add_summaries)
        if self._destination.writes_csv:
            self._scalar_loggers.append(ScalarsFile(folder).add)

    def _write_profile(self, data: ProfileData) -> None:
        assert self._file is not None
        self._saved_at = None
        with self._writing():
            text = self._file.write(data)
            self._saved_at = self._file.path
            for upload in self._destination.uploads:
                with self._tracking():
                    upload(text)

    def _write_summaries(self, summaries: list[tuple[int, Any]]) -> None:
        for write in self._writers if summaries else ():
            with self._writing():
                write(summaries)

    def _receive(self, everyone: bool = False) -> None:
        with self._exchanging():
            for sample in self._exchange.receive(everyone) if self._exchange is not None and self._is_main else ():
                self._collection.add(sample)
