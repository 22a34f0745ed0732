"""Finds the edges of steps in Lightning's loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from ..._attribution.lightning_actions import phase_of_action
from ..._data.records import CHECKPOINT
from ..._events import OWN
from ..._sampling.run import Run
from ..._torch.patches import FinishedCall, Patches
from ..adapter import Loop


class LightningLoop(Loop):
    """No hook runs before a batch is fetched, around other callbacks, or around saving a checkpoint.

    So the fetch and the saving are wrapped for the whole run. For the rest, while a step is sampled, we listen to the
    actions that the Trainer announces to its own profiler.

    Args:
        trainer: The Trainer.
        run: The run that is told.
        own_name: The name under which the Trainer announces our callback's hooks.
    """

    def __init__(self, trainer: Any, run: Run, own_name: str) -> None:
        super().__init__(trainer, run)
        self._own_actions = f"[Callback]{own_name}."
        self._in_batch = self._ran_batch = self._is_evaluating = False

    def attach(self) -> None:
        saving_starts, saving_ends = lambda *_, **__: self.stage_starts(CHECKPOINT), lambda _: self.run.end_stage()
        self.for_run.wrap(self.trainer, "save_checkpoint", saving_starts, saving_ends)
        self._time_fetches(self.for_run, self.trainer.fit_loop.epoch_loop, "_on_before_fetch", "_on_after_fetch")

    def attach_to_sample(self) -> None:
        self.for_sample.wrap(self.trainer.profiler, "start", after=self._action_starts)
        self.for_sample.wrap(self.trainer.profiler, "stop", after=self._action_stops)

    def workers(self) -> tuple[int | None, bool]:
        loader = self.trainer.train_dataloader
        return (loader.num_workers, loader.persistent_workers) if isinstance(loader, DataLoader) else (None, False)

    def epoch_ends(self, error: BaseException | None = None) -> None:
        try:
            super().epoch_ends(error)
        finally:
            self._in_batch = self._ran_batch = False

    def batch_starts(self, batch: object) -> None:
        """A training micro-batch begins."""
        self._enter_step()
        self._in_batch = self._ran_batch = True
        self.got_batch(batch)

    def batch_ends(self) -> None:
        """It has ended, and with it the step unless gradients are being accumulated."""
        self._in_batch = False
        if not self.trainer.fit_loop.epoch_loop._should_accumulate():
            self.step_completes()
            # It goes on until the callbacks after us have had this hook too, unless we cannot tell when that is.
            if self.run.is_sampling and self.run.recording is None:
                self.end_step_if_complete()

    def end_step(self, at: int | None) -> None:
        ran_batch, self._ran_batch = self._ran_batch, False
        if ran_batch:
            self.run.end_step(at)
        else:
            self.run.discard_step()  # The loader gave None.

    def evaluation_starts(self, stage: str, lengths: Sequence[float], loop: Any) -> None:
        """A validation, test or prediction begins, in that loop of the Trainer."""
        self.stage_starts(stage, lengths)
        self._is_evaluating = True
        fetcher = getattr(loop, "_data_fetcher", None)
        self._time_fetches(self.for_evaluation, fetcher, "_start_profiler", "_stop_profiler")

    def evaluation_batch_starts(self, batch: object, index: int, loader: int) -> None:
        """One of its batches begins."""
        if not self.trainer.sanity_checking:
            self.run.begin_batch(index, loader)
            self.got_batch(batch)

    def evaluation_ends(self, error: BaseException | None = None) -> None:
        self._is_evaluating = False
        super().evaluation_ends(error)

    def fetch_starts(self) -> None:
        if not self._in_batch and not self._is_evaluating:
            self._enter_step()
        super().fetch_starts()

    def _enter_step(self) -> None:
        self.enter_step(self.trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _time_fetches(self, patches: Patches, target: object, start: str, stop: str) -> None:
        if hasattr(target, start) and hasattr(target, stop):  # Or else the wait for data is unknown.
            patches.wrap(target, start, before=self.fetch_starts)
            patches.wrap(target, stop, after=self.fetch_ends)

    def _action_starts(self, call: FinishedCall) -> None:
        action = _action_of(call)
        if action.startswith(self._own_actions):
            self.open_range(action, None, OWN)
        elif phase := phase_of_action(action):
            self.open_range(action, phase)

    def _action_stops(self, call: FinishedCall) -> None:
        self.close_range(action := _action_of(call))
        if action.startswith("[LightningModule]") and action.endswith(".on_train_batch_end"):
            self.end_step_if_complete()


def _action_of(call: FinishedCall) -> str:
    return str(call.args[0] if call.args else call.kwargs["action_name"])


def steps_to_next_epoch(trainer: Any) -> int | None:
    """Returns how many steps the epoch has left, or None if that is unknown or no other epoch will follow."""
    batches = trainer.num_training_batches - trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if not math.isfinite(batches) or trainer.current_epoch + 1 == trainer.max_epochs:
        return None
    steps: int = math.ceil(batches / trainer.accumulate_grad_batches)
    return None if 0 <= trainer.max_steps <= trainer.global_step + steps else steps
