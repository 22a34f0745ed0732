"""The adapter from Hugging Face's Trainer to the engine, and the only module that imports transformers."""

import functools
import os
from dataclasses import dataclass
from typing import Any

from transformers import Trainer, TrainerCallback

from ..._data.records import OTHER, TRAIN
from ..._sampling.options import AUTO, EveryNSteps, options_of
from ..._sampling.training import Training
from ..._torch.guard import CallbackGuard
from ..._torch.patches import FinishedCall, Patches
from ..adapter import Profiler, TrainerConnection
from . import checkpoints
from .loop import HuggingFaceLoop, steps_to_next_epoch
from .reporting import destination_of, private_folder

_WRONG_TRAINER = (
    "HFLayerProfiler is for Hugging Face's Trainer. For Lightning's, use lightning_layerprof.LayerProfiler."
)


@dataclass(eq=False, repr=False)
class HFLayerProfiler(Profiler, TrainerCallback):  # type: ignore[misc]
    """`LayerProfiler` for Hugging Face's Trainer, with the same options.

    A step is one optimizer step with its micro-batches, numbered by the `global_step` at which it begins.

    Raises:
        TypeError, ValueError: If an option is of the wrong type, or out of range.

    Example:
        >>> profiler = HFLayerProfiler()
        >>> Trainer(model, args, train_dataset=data, callbacks=[profiler]).train()
        >>> profiler.profile.show()
    """

    every_n_steps: EveryNSteps = AUTO

    def _start(self) -> None:
        super()._start()
        _wrap_the_trainers_loops()
        self._connection = TrainerConnection[HuggingFaceLoop](self._engine)
        self._while_training = Patches(CallbackGuard(self._engine.recover))
        self._trainer: Any = None  # While it trains.
        self._resumed_from: object = None
        self._has_begun_again = False

    def __getstate__(self) -> dict[str, Any]:
        return {"data": self._engine.collection.data, "options": vars(options_of(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state["options"])
        self._start()
        self._engine.collection.restore(state["data"])

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._trainer is None:
            why = "Use only one for each Trainer. If you override train(), call super().train()."
            self._engine.errors.warn_once("idle", f"This HFLayerProfiler takes no samples. {why}")
        self._has_begun_again = (
            self._engine.run is not None
        )  # As auto_find_batch_size does after running out of memory.
        self._connection.end()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        # Not before: the callbacks after us open their writers and runs in `on_train_begin`.
        if self._trainer is not None:
            self._begin_run(self._trainer, TRAIN)
            self._connection.tell(HuggingFaceLoop.epoch_starts)
            if self._has_begun_again:
                size = self._trainer._train_batch_size
                self._engine.collection.note(
                    f"Memory ran out, and auto_find_batch_size began again with a batch of {size}."
                )

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._connection.tell(HuggingFaceLoop.epoch_ends)

    def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        collection = self._engine.collection
        with self._engine.errors.reporting("checkpoint", "link the checkpoint to the profile"):
            if self._engine.run is not None and state.is_world_process_zero:
                folder = checkpoints.folder_of(args.output_dir, state.global_step)
                collection.describe(checkpoints=checkpoints.with_checkpoint(collection.run.checkpoints, folder))
                self._engine.save()

    def setup(self, *_: Any, **__: Any) -> None:
        """Only Lightning's Trainer has this hook."""
        raise TypeError(_WRONG_TRAINER)

    state_key = "HFLayerProfiler"  # Lightning reads it before `setup`.

    def on_exception(self, *_: Any, **__: Any) -> None:
        """Lightning calls this after `setup` has raised."""

    def _training_starts(self, trainer: Any, resume_from_checkpoint: object = None, *_: Any, **__: Any) -> None:
        self._trainer, self._resumed_from = trainer, resume_from_checkpoint
        with self._engine.errors.reporting("profiler", "take a sample"):
            # Before any callback closes its writer or its run.
            self._while_training.wrap(trainer.callback_handler, "on_train_end", lambda *_: self._connection.end())

    def _training_ends(self, error: BaseException | None) -> None:
        self._connection.end(error)
        self._while_training.undo()
        self._trainer = None
        self._engine.show_summary()

    def _evaluation_starts(
        self, trainer: Any, dataloader: object = None, description: str = "", *_: Any, **__: Any
    ) -> None:
        stage = "predict" if description == "Prediction" else "validate"
        self._begin_run(trainer, stage if self._trainer is None else TRAIN)
        self._connection.tell(HuggingFaceLoop.evaluation_starts, stage, dataloader)

    def _evaluation_ends(self, error: BaseException | None) -> None:
        self._connection.tell(HuggingFaceLoop.evaluation_ends, error)
        if self._trainer is None:
            self._connection.end()
            self._engine.show_summary()

    def _begin_run(self, trainer: Any, stage: str) -> None:
        def optimizers() -> list[Any]:
            # Accelerate hands out a wrapper, and the optimizer inside is the one that steps.
            return [getattr(each, "optimizer", each) for each in [trainer.optimizer] if each is not None]

        def describe() -> Training:
            destination, steps_done = destination_of(trainer, self), trainer.state.global_step
            if stage == TRAIN and steps_done and destination.folder is not None:
                self._resume(
                    checkpoints.folder_of(trainer.args.output_dir, steps_done, self._resumed_from), destination.folder
                )
            return Training(
                trainer.model,
                optimizers,
                trainer.args.device,
                destination,
                OTHER,
                steps_done,
                steps_to_next_epoch=lambda: steps_to_next_epoch(trainer),
            )

        self._connection.begin(describe, stage, lambda run: HuggingFaceLoop(trainer, run, self))

    def _resume(self, checkpoint: str, folder: str) -> None:
        with self._engine.errors.reporting("checkpoint", "read the checkpoint's samples"):
            beside = private_folder(os.path.dirname(os.path.abspath(checkpoint)))
            if found := checkpoints.profile_of(checkpoint, [folder, beside]):
                self._engine.resume(*found)


@functools.cache
def _wrap_the_trainers_loops() -> None:
    """No hook is given the Trainer, and none tells of an exception or of an evaluation's start.

    A callback can also be added without hearing of it, so this is done to the class, for good. A Trainer without
    our callback passes straight through.
    """
    patches, kind = Patches(), HFLayerProfiler
    for name, starts, ends in (
        ("train", kind._training_starts, kind._training_ends),
        ("evaluation_loop", kind._evaluation_starts, kind._evaluation_ends),
    ):
        patches.wrap(Trainer, name, functools.partial(_before, starts), functools.partial(_after, ends))


def _before(starts: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> HFLayerProfiler | None:
    profiler = next((each for each in trainer.callback_handler.callbacks if isinstance(each, HFLayerProfiler)), None)
    if profiler is not None:
        starts(profiler, trainer, *args, **kwargs)
    return profiler


def _after(ends: Any, call: FinishedCall) -> None:
    if call.token is not None:
        ends(call.token, call.error)
