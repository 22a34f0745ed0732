"""The adapter from Lightning's hooks to the engine, and the only module that imports Lightning."""

# Annotations are not postponed here: LightningCLI reads those of the options.
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import lightning.pytorch as pl

from ..._data.records import OTHER, TRAIN
from ..._profile import Profile
from ..._sampling.options import AUTO, EveryNSteps
from ..._sampling.training import Training
from ..._storage import checkpoints
from ..._storage import format as file_format
from ..._torch.dynamo import never_compiled
from ..adapter import Profiler, TrainerConnection
from ..destinations import is_a
from .handoff import Handoff
from .loggers import destination_of
from .loop import LightningLoop, steps_to_next_epoch

if TYPE_CHECKING:
    _Callback = pl.Callback
else:
    import pytorch_lightning

    class _Callback(pl.Callback, pytorch_lightning.Callback):
        """The two packages have separate classes, and each Trainer and CLI wants its own."""


class _KeyOfOne(str):
    """Equal to its text, but not to another profiler's. Lightning would refuse two before we could say what to do."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return not isinstance(other, _KeyOfOne) and str.__eq__(self, other) is True


@dataclass(eq=False, repr=False)
class LayerProfiler(Profiler, _Callback):
    """Records every operator of some steps, gives each to its layer, and times all the other steps.

    Steps are those of the logger's x axis. A Trainer needs only one: `at_steps` and `stages` add to its schedule.

    Args:
        every_n_steps: Takes one sample in each so many steps. "auto" spaces them to cost at most 1%.
        warmup_steps: How many steps run before the first sample.
        at_steps: Steps to sample as well.
        dirpath: Where the profile is saved, if not in the logger's folder.
        summary: Whether to print the summary when the run ends.

    These are the most used options. docs/api.md describes them all.

    Raises:
        TypeError, ValueError: If an option is of the wrong type, or out of range.

    Example:
        >>> profiler = LayerProfiler()
        >>> Trainer(max_epochs=1, callbacks=[profiler]).fit(model, loader)
        >>> profiler.profile.show()
    """

    every_n_steps: EveryNSteps = AUTO

    _last_resort = cast(str | None, None)  # The folder that `layerprof run` uses if there is no logger.

    def _start(self) -> None:
        super()._start()
        self._connection = TrainerConnection[LightningLoop](self._engine)
        self._handoff: Handoff = self._handoff.for_this_process() if "_handoff" in vars(self) else Handoff()
        self._encoder = file_format.Encoder()
        self._function: str | None = None  # The Trainer's: fit, validate, test or predict.
        self._is_spare = False

    @property
    def profile(self) -> Profile:
        """The samples so far: those of all ranks on rank 0 and after `fit`, and its own on any other rank."""
        self._take_handoff()
        return super().profile

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return super().state_key if self._function else _KeyOfOne(super().state_key)

    def _take_handoff(self) -> None:
        if self._engine.run is None and (data := self._handoff.take()) is not None:
            self._engine.collection.restore(data)

    def __getstate__(self) -> dict[str, Any]:
        self._take_handoff()
        # Lightning binds `log` and `log_dict` to the model, which a pickle would drag along.
        others = {key: value for key, value in vars(self).items() if key not in _UNPICKLED}
        return {"data": self._engine.collection.data, "path": self._engine.earlier_path, "others": others}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["others"])
        self._start()
        self._engine.collection.restore(state["data"])
        self._engine.earlier_path = state["path"]

    def state_dict(self) -> dict[str, Any]:
        """Returns this callback's part of a checkpoint: under 1 MB of plain text, which loads without this package."""
        with self._engine.errors.reporting("checkpoint", "put the samples into the checkpoint"):
            self._engine.save()
            file = self._engine.file
            return checkpoints.checkpoint_state(
                self._engine.collection.data, file.path if file else None, self._encoder
            )
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over the profile of the run that saved a checkpoint.

        Args:
            state_dict: What `state_dict` returned, in this release or an earlier one.
        """
        engine = self._engine
        with engine.errors.reporting("checkpoint", "read the checkpoint's samples"):
            self._take_handoff()
            (data, path), known = checkpoints.read_state(state_dict), engine.collection.data
            # Validating or testing the best checkpoint restores callbacks too, and must not lose later samples.
            is_same_run = (
                data.run.id == known.run.id if data.run.id else data.samples and data.samples[0] in known.samples
            )
            is_behind = known.samples and (is_same_run or self._function not in (None, "fit"))
            if not is_behind and not self._is_spare and engine.run is None:
                engine.resume(data, path)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._function = stage
        never_compiled(vars(LayerProfiler)["state_key"].fget)  # Hooks can be called from compiled code.
        self._is_spare = next(c for c in vars(trainer)["callbacks"] if isinstance(c, LayerProfiler)) is not self
        if self._is_spare:
            advice = "Keep one, and give it the other's steps with at_steps or stages."
            self._engine.errors.warn_once("two", f"Only the first LayerProfiler of a Trainer takes samples. {advice}")

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Only Hugging Face's Trainer has this hook."""
        raise TypeError(
            "LayerProfiler is for Lightning's Trainer. For Hugging Face's, use lightning_layerprof.HFLayerProfiler."
        )

    on_train_begin = on_prediction_step = on_init_end

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin_run(trainer, pl_module, TRAIN)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._connection.tell(LightningLoop.epoch_starts)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._connection.tell(LightningLoop.batch_starts, batch)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._connection.tell(LightningLoop.batch_ends)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._connection.tell(LightningLoop.epoch_ends)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loop = trainer.fit_loop.epoch_loop.val_loop if self._function == "fit" else trainer.validate_loop
        self._evaluation_starts(trainer, pl_module, "validate", loop)

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._evaluation_starts(trainer, pl_module, "test", trainer.test_loop)

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._evaluation_starts(trainer, pl_module, "predict", trainer.predict_loop)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._connection.tell(LightningLoop.evaluation_batch_starts, batch, batch_idx, dataloader_idx)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._connection.tell(LightningLoop.evaluation_batch_ends)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._connection.tell(LightningLoop.evaluation_ends)
        if self._function != "fit":
            self._end_run(trainer, None)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end_run(trainer, None)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # Not before: the progress bar closes, and Lightning prints its results, after our other hooks.
        self._end_run(trainer, None)
        self._engine.show_summary()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._end_run(trainer, exception)
        self._engine.show_summary()

    def _evaluation_starts(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str, loop: Any) -> None:
        self._begin_run(trainer, module, TRAIN if self._function == "fit" else stage)
        self._connection.tell(LightningLoop.evaluation_starts, stage, loop.max_batches, loop)

    def _begin_run(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        def describe() -> Training:
            self._take_handoff()
            return Training(
                module,
                lambda: trainer.optimizers,
                trainer.strategy.root_device,
                destination_of(trainer, self, self._last_resort),
                opening_phase=OTHER,
                steps_done=trainer.fit_loop.epoch_loop._batches_that_stepped or trainer.global_step,
                steps_to_next_epoch=lambda: steps_to_next_epoch(trainer),
                has_other_profiler=is_a(vars(trainer).get("profiler"), "PyTorchProfiler"),
            )

        if not self._is_spare:
            self._connection.begin(describe, stage, lambda run: LightningLoop(trainer, run, self.state_key))

    def _end_run(self, trainer: pl.Trainer, error: BaseException | None) -> None:
        if self._engine.run is not None:
            self._connection.end(error)
            with self._engine.errors.reporting("output", "hand the profile to the parent process"):
                if trainer.is_global_zero:
                    self._handoff.give(self._engine.collection.data)


_UNPICKLED = ("log", "log_dict", "_engine", "_encoder", "_connection")
