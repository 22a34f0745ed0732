"""Finds the edges of steps, and of their phases, in the loops of Hugging Face's Trainer."""

from __future__ import annotations

import math
from collections.abc import Sized
from functools import partial
from typing import Any

from ..._data.records import BACKWARD, CALLBACKS, CHECKPOINT, DATA, FORWARD, OPTIMIZER
from ..._events import PhaseRange
from ..._sampling.run import Run
from ..adapter import Loop
from ..fetches import time_fetches

_HOOKS_IN_STEP = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end")


class HuggingFaceLoop(Loop):
    """No hook runs before a fetch, an evaluation's batch or a checkpoint, so the Trainer's methods are wrapped.

    Args:
        trainer: The Trainer.
        run: The run that is told.
        own_callback: Our callback, whose hooks are no part of the step.
    """

    def __init__(self, trainer: Any, run: Run, own_callback: object) -> None:
        super().__init__(trainer, run)
        self._own_callback = own_callback
        self._batches = 0

    def attach(self) -> None:
        wrap, trainer = self.for_run.wrap, self.trainer
        wrap(trainer, "get_batch_samples", self._step_fetches, self._step_has_fetched)
        wrap(trainer, "training_step", self._batch_starts)
        # A subclass may evaluate in its own way, without the loop whose batches we follow.
        for name, stage in (("_evaluate", "validate"), ("_save_checkpoint", CHECKPOINT)):
            wrap(trainer, name, lambda *_, stage=stage, **__: self.stage_starts(stage), lambda _: self.run.end_stage())
        update_ends = partial(self._close_phase, PhaseRange(OPTIMIZER))
        wrap(trainer.callback_handler, "on_step_end", update_ends, self._step_has_ended)

    def attach_to_sample(self) -> None:
        trainer, wrap = self.trainer, self.for_sample.wrap
        methods = [
            (trainer, "_prepare_inputs", PhaseRange(DATA)),
            (trainer, "compute_loss", PhaseRange(FORWARD)),
            (trainer.accelerator, "backward", PhaseRange(BACKWARD)),
            (trainer.accelerator, "clip_grad_norm_", PhaseRange(OPTIMIZER)),
        ]
        methods += [
            (callback, hook, PhaseRange(CALLBACKS, callback=f"{type(callback).__name__}.{hook}"))
            for callback in trainer.callback_handler.callbacks
            for hook in _HOOKS_IN_STEP
            if callback is not self._own_callback and _overrides(callback, hook)
        ]
        for target, name, phase in methods:
            wrap(target, name, partial(self._open_phase, phase), partial(self._close_phase, phase))
        # It lasts until `on_step_end`, and so has the scheduler and the clearing of gradients.
        wrap(trainer.callback_handler, "on_pre_optimizer_step", after=partial(self._open_phase, PhaseRange(OPTIMIZER)))

    def workers(self) -> tuple[int | None, bool]:
        return self.trainer.args.dataloader_num_workers, self.trainer.args.dataloader_persistent_workers

    def evaluation_starts(self, stage: str, loader: object) -> None:
        """An evaluation or a prediction begins, over that loader."""
        try:
            length = len(loader) if isinstance(loader, Sized) else math.inf
        except TypeError:  # Its dataset has no length.
            length = math.inf
        self.stage_starts(stage, [length])
        self._batches = 0
        self.for_evaluation.wrap(self.trainer, "prediction_step", self._evaluation_batch_starts)
        self.for_evaluation.wrap(self.trainer.callback_handler, "on_prediction_step", self._evaluation_batch_ends)
        time_fetches(self.for_evaluation, self.run)

    def _step_fetches(self, *_: object, **__: object) -> None:
        self.enter_step(self.trainer.state.global_step)
        self._open_phase(PhaseRange(DATA))
        self.fetch_starts()

    def _step_has_fetched(self, _: object) -> None:
        self.fetch_ends()
        self._close_phase(PhaseRange(DATA))

    def _batch_starts(self, model: object = None, inputs: object = None, *_: object, **__: object) -> None:
        if (step := self.run.timer.step) is not None:  # A callback may have evaluated between two of its batches.
            self.enter_step(step.number)
        self.got_batch(inputs)

    def _step_has_ended(self, _: object) -> None:
        self.step_completes()
        if self.run.is_sampling:
            self.end_step_if_complete()

    def _evaluation_batch_starts(self, model: object = None, inputs: object = None, *_: object, **__: object) -> None:
        self._batches += 1
        self.run.begin_batch(self._batches - 1)
        self.got_batch(inputs)
        self._open_phase(PhaseRange(FORWARD))

    def _evaluation_batch_ends(self, *_: object, **__: object) -> None:
        self._close_phase(PhaseRange(FORWARD))
        self.evaluation_batch_ends()

    def _open_phase(self, phase: PhaseRange, /, *_: object, **__: object) -> None:
        self.open_range(phase, phase)

    def _close_phase(self, phase: PhaseRange, /, *_: object, **__: object) -> None:
        self.close_range(phase)


def _overrides(callback: object, hook: str) -> bool:
    return hasattr(callback, hook) and getattr(getattr(callback, hook), "__qualname__", "") != f"TrainerCallback.{hook}"


def steps_to_next_epoch(trainer: Any) -> int | None:
    """Returns how many steps the epoch has left, or None if that is unknown or no other epoch will follow."""
    step, epoch = trainer.state.global_step, trainer.state.epoch
    steps: int | None = round(step / epoch * math.ceil(epoch)) - step if epoch else None
    return steps if steps is not None and step + steps < trainer.state.max_steps else None
