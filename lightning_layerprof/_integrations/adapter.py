"""What the adapters share: the profiler object that users hold, and the following of a trainer's loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from .._events import PHASE, Kind
from .._profile import Profile
from .._sampling.engine import Engine
from .._sampling.options import Options, options_of
from .._sampling.run import Run
from .._sampling.training import Training
from .._torch.guard import CallbackGuard
from .._torch.patches import Patches


class Loop:
    """Finds the edges of steps in a trainer's loop, and tells a run of them. A subclass knows the trainer's methods.

    Args:
        trainer: The trainer.
        run: The run that is told.
    """

    def __init__(self, trainer: Any, run: Run) -> None:
        self.trainer, self.run = trainer, run
        guard = CallbackGuard(run.recover)
        self.for_run, self.for_evaluation, self.for_sample = Patches(guard), Patches(guard), Patches(guard)
        self._open_ranges: dict[object, str] = {}
        self._is_epochs_first = False
        self._completed_at: int | None = None
        self._fetch_began = 0

    def attach(self) -> None:
        """Wraps what must be seen in every step, with `for_run`."""
        raise NotImplementedError

    def attach_to_sample(self) -> None:
        """Wraps what shows the phases of a sampled step, with `for_sample`."""
        raise NotImplementedError

    def close(self, error: BaseException | None) -> None:
        """The run is over, perhaps because of an error."""
        try:
            self.epoch_ends(error)
        finally:
            self.for_evaluation.undo()
            self.for_run.undo()

    def epoch_starts(self) -> None:
        """The next step is an epoch's first, which may be slow."""
        self._is_epochs_first = True
        self.run.saw_loader(*self.workers())

    def workers(self) -> tuple[int | None, bool]:
        """Returns the number of the training loader's workers, if it is known, and whether they are persistent."""
        raise NotImplementedError

    def epoch_ends(self, error: BaseException | None = None) -> None:
        """Ends the current step if it is complete, and discards it if not."""
        try:
            self.end_step_if_complete()
            self.run.discard_step(error)
        finally:
            self.stop_following_phases()

    def enter_step(self, number: int) -> None:
        """The loop is working on a step: a new one, or one that a validation had interrupted."""
        self.end_step_if_complete(is_followed_by_next=True)
        if not self.run.is_step_running:
            self.run.begin_step(number, self._is_epochs_first)
            self._is_epochs_first = False
            self.follow_phases()

    def got_batch(self, batch: object) -> None:
        """The step has a micro-batch, which may start a sample."""
        self.run.got_batch(batch)
        self.follow_phases()

    def step_completes(self) -> None:
        """Marks a provisional end of the step. If another step follows directly, this one lasts until that begins."""
        self._completed_at = self.run.now()

    def end_step_if_complete(self, is_followed_by_next: bool = False) -> None:
        """Ends a complete step: now if the next one follows, and otherwise when it completed."""
        if self._completed_at is not None:
            at, self._completed_at = None if is_followed_by_next else self._completed_at, None
            self.stop_following_phases()
            self.end_step(at)

    def end_step(self, at: int | None) -> None:
        """Tells the run that the step ended then, or now."""
        self.run.end_step(at)

    def stage_starts(self, name: str, lengths: Sequence[float] = ()) -> None:
        """Another stage begins, or the saving of a checkpoint."""
        self.end_step_if_complete()
        self.stop_following_phases()
        self.run.begin_stage(name, lengths)

    def evaluation_batch_ends(self) -> None:
        """A batch of another stage has ended."""
        self.stop_following_phases()
        self.run.end_step()

    def evaluation_ends(self, error: BaseException | None = None) -> None:
        """That stage has ended, perhaps because of an error."""
        self.stop_following_phases()
        self.for_evaluation.undo()
        self.run.discard_step(error)
        self.run.end_stage()

    def fetch_starts(self) -> None:
        """The loop begins to wait for data."""
        self._fetch_began = self.run.now()

    def fetch_ends(self, _: object = None) -> None:
        """The data has come."""
        self.run.waited(self.run.now() - self._fetch_began)

    def follow_phases(self) -> None:
        """Attaches to the trainer's phases if the step is being recorded, unless that is done."""
        if not self.for_sample and (capture := self.run.recording) is not None:
            self.attach_to_sample()
            capture.attachments.adopt(self.for_sample)

    def stop_following_phases(self) -> None:
        """Undoes `follow_phases`."""
        if self.for_sample:
            self.for_sample.undo()
        self._open_ranges.clear()

    def open_range(self, name: object, detail: object, kind: Kind = PHASE) -> None:
        """Opens a range in the recording, if there is one and it has no open range of that name."""
        if name not in self._open_ranges and (capture := self.run.recording) is not None:
            self._open_ranges[name] = capture.marks.open(kind, detail)

    def close_range(self, name: object) -> None:
        """Closes that range, if it is open."""
        if (key := self._open_ranges.pop(name, None)) and (capture := self.run.recording) is not None:
            capture.marks.close(key)


_Loop = TypeVar("_Loop", bound=Loop)


class Profiler(Options):
    """The base of every profiler that users make."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._start()

    def _start(self) -> None:
        """Makes the parts that are not pickled."""
        self._engine = Engine(options_of(self))

    @property
    def profile(self) -> Profile:
        """The samples so far: those of all ranks on rank 0, and its own on any other rank."""
        return Profile(self._engine.collection.data)


class TrainerConnection(Generic[_Loop]):
    """Begins and ends the runs of a trainer's callback, and keeps the errors of its loop out of the training."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.loop: _Loop | None = None

    def begin(self, describe: Callable[[], Training], stage: str, make_loop: Callable[[Run], _Loop]) -> None:
        """Begins a run about that stage, unless one is going on."""
        try:
            if self._engine.run is None and (run := self._engine.begin_run(describe(), stage)) is not None:
                self.loop = make_loop(run)
                self.loop.attach()
        except Exception as error:
            self._engine.recover(error)

    def tell(self, event: Callable[..., None], *arguments: Any) -> None:
        """Calls a method of the loop, if a run is going on."""
        if self.loop is not None:
            try:
                event(self.loop, *arguments)
            except Exception as error:
                self._engine.recover(error)

    def end(self, error: BaseException | None = None) -> None:
        """Ends the run, if one is going on. `error` is what has stopped it."""
        self.tell(lambda loop: loop.close(error))
        self.loop = None
        self._engine.end_run(failed=error is not None)
