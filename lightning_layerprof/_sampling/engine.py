"""What a profiler keeps from one run to the next: its options, its results, and their file."""

from __future__ import annotations

import contextlib
import sys
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable

from torch import nn

from .._capture.compile_watch import CompileWatch
from .._data.records import TRAIN, ProfileData
from .._storage.collection import Collection
from .._storage.run_file import RunFile
from .._torch import signals
from .errors import ErrorReporter
from .options import Options
from .policy import SamplingPolicy
from .publisher import Publisher
from .run import Run
from .training import Training


class Engine:
    """The part of a profiler that is the same for every loop. An adapter begins and ends its runs.

    Runs of one model add to one profile, such as a test after a fit. Training from step 0 again, or another model,
    starts a new profile in a file of its own.

    Args:
        options: The user's options.
        strict: Whether our errors are raised, instead of becoming warnings.
        now: The clock of every part, in nanoseconds.
    """

    def __init__(self, options: Options, strict: bool = False, now: Callable[[], int] = time.perf_counter_ns) -> None:
        self.options = options
        self.now = now
        self.collection = Collection()
        self.errors = ErrorReporter(strict)
        self.compile_watch = CompileWatch(self._on_compile, options.compiled_layers)
        self.run: Run | None = None
        self.file: RunFile | None = None  # Where the profile was last saved.
        self.earlier_path: str | None = None  # Where a checkpoint says that its run saved the profile.
        self.prints_to_stderr = False
        self._policy = SamplingPolicy(options)
        self._publisher: Publisher | None = None  # Of the last run, until its summary has been shown.
        self._stage = TRAIN  # The one that the run is about.
        self._steps_before: Counter[str] = Counter()
        self._model: tuple[weakref.ref[nn.Module], object] | None = None  # With its structure.

    @signals.deferring
    def begin_run(self, training: Training, stage: str = TRAIN, keeps_schedule: bool = False) -> Run | None:
        """Returns the new run, or None after an error of ours.

        Args:
            training: What is being trained.
            stage: What the run is about. Training may have other stages inside it.
            keeps_schedule: Whether the steps go on from the last run's, without a new warm-up.
        """
        try:
            signals.install()  # A signal can still interrupt this.
            with self.errors.reporting("profiler", "take a sample"):
                self._begin_run(training, stage, keeps_schedule)
        finally:
            signals.uninstall()
            signals.deliver()
        return self.run

    def resume(self, data: ProfileData, path: str | None) -> None:
        """Has the next run go on with a checkpoint's profile. `path` is the file that may have more of it."""
        self.collection.restore(data)
        self.file, self.earlier_path, self._model = None, path, None

    def count_unseen_steps(self, count: int) -> None:
        """Records that this many steps ran before profiling began. They count as warm-up."""
        self._policy.first_step = 0
        self._steps_before[TRAIN] -= count

    def end_run(self, failed: bool = False) -> None:
        """Ends the run, if there is one, and saves and sends its results. After a failure, ranks wait only briefly."""
        run, self.run = self.run, None
        if run is None or self._publisher is None:
            return
        try:
            run.end(failed)
        finally:
            self.compile_watch.close()
        with self.errors.reporting("profiler", "finish the profile"):
            self.collection.describe(why_no_sample=None if self.collection.data.samples else self._why_no_sample())
            self._publisher.finish(failed)

    def save(self) -> None:
        """Brings the saved profile up to date, as a checkpoint is about to refer to it."""
        if self._publisher is not None and self.run is not None:
            self._publisher.save()

    def show_summary(self) -> None:
        """Prints the summary of the last run, once."""
        publisher, self._publisher = self._publisher, None
        if publisher is not None and self.options.summary:
            stream = sys.stderr if self.prints_to_stderr else sys.stdout
            with self.errors.reporting("profiler", "print the summary"), contextlib.redirect_stdout(stream):
                publisher.show_summary(self._stage)

    def recover(self, error: Exception) -> None:
        """Takes an error of an adapter: drops the current step, and warns."""
        if self.run is not None:
            self.run.recover(error)
        else:
            self.errors.report("profiler", "take a sample", error)

    def _begin_run(self, training: Training, stage: str, keeps_schedule: bool) -> None:
        collection, destination = self.collection, training.destination
        starts_over = stage == TRAIN and not training.steps_done and collection.log.stage_steps[TRAIN] > 0
        if (not self._is_same_model(training.model) and not keeps_schedule) or starts_over:
            collection.restore(ProfileData())
            self.file = self.earlier_path = None
        if not keeps_schedule:
            self._policy = SamplingPolicy(self.options)
            collection.describe(notes=() if stage == TRAIN else collection.run.notes)
        is_new = collection.run.id is None
        collection.describe(id=collection.run.id or uuid.uuid4().hex)
        if destination.folder is not None and destination.rank == 0:
            with self.errors.reporting("output", "write the profile or its logs"):
                self._open_file(destination.folder, is_new)
        else:
            self.file = None
        if not keeps_schedule:
            self._steps_before = Counter(collection.log.stage_steps)
        self._stage, self._publisher = stage, Publisher(collection, destination, self.file, self.errors, self.now)
        parts = collection, self._policy, self._publisher, self.compile_watch, self.errors
        self.run = Run(training, self.options, *parts, self.now)
        self.compile_watch.keep_watching()

    def _open_file(self, folder: str, is_new: bool) -> None:
        """A resumed run reads its own profile, which has more than a checkpoint can hold, and goes on in that file."""
        if self.file is not None and self.file.shared_folder == folder:
            return
        was_saved_here, run_id = self.file is not None, self.collection.run.id
        self.file = RunFile(folder)
        if not is_new and not was_saved_here and run_id and (saved := self.file.resume(run_id, self.earlier_path)):
            self.collection.restore(saved)

    def _is_same_model(self, model: nn.Module) -> bool:
        """A copy of a model, such as one that was loaded from its checkpoint, is the same model."""
        structure = [(name, type(module).__name__, module.extra_repr()) for name, module in model.named_modules()]
        earlier, self._model = self._model, (weakref.ref(model), hash(tuple(structure)))
        return earlier is None or earlier[0]() is model or earlier[1] == self._model[1]

    def _why_no_sample(self) -> str:
        stage, first_due = self._stage, self._policy.first_due
        count = self.collection.log.stage_steps[stage] - self._steps_before[stage]
        ran = f"the run had {count} step{'s' * (count != 1)}"
        if stage not in self.options.stages:
            return f"{stage} is not among the stages to sample"
        if stage == TRAIN and first_due is not None and first_due < (self._policy.first_step or 0) + count:
            return f"{ran}, and none of those that were due ran to its end without an interruption"
        return ran if first_due is None else f"{ran} and the first is due at step {first_due}"

    def _on_compile(self) -> None:
        if self.run is not None:
            self.run.on_compile()
