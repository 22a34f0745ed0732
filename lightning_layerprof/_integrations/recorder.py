"""The profiler for a plain PyTorch or Fabric loop."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._data.columns import check_choice
from .._data.records import STAGES, TRAIN, ProfileData, Run
from .._sampling.engine import Engine
from .._sampling.options import check_model
from .._sampling.training import Destination, Training
from .._torch import signals
from .._torch.guard import CallbackGuard
from .._torch.patches import Patches
from .adapter import Profiler
from .destinations import rank_and_world_size
from .fetches import time_fetches
from .model_inputs import watch_inputs


@dataclass(eq=False, repr=False)
class Recorder(Profiler):
    """Samples the steps of any training loop.

    Leaving the outer block, or `close()`, saves the profile and prints the summary. Failing that, it happens when the
    recorder is dropped or the program ends.

    Args:
        model: The module whose layers get the costs.
        optimizer: One optimizer or a list. Others are found as they step.

    The other options are those of `LayerProfiler`.

    Raises:
        TypeError, ValueError: If an argument is of the wrong type, or out of range.

    Example:
        >>> with Recorder(model, optimizer=optimizer, dirpath="logs") as recorder:
        ...     for batch in loader:
        ...         with recorder.step():
        ...             optimizer.zero_grad()
        ...             model(batch).sum().backward()
        ...             optimizer.step()
    """

    model: InitVar[nn.Module]
    optimizer: InitVar[Optimizer | Sequence[Optimizer] | None] = field(default=None, kw_only=True)

    def __post_init__(self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None) -> None:
        check_model(model)
        given = [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not all(isinstance(each, Optimizer) for each in given):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {optimizer!r}")
        super().__post_init__()
        self._model = model
        # Fabric hands out a wrapper, and the optimizer inside is the one that steps.
        self._optimizers: list[Any] = [getattr(each, "optimizer", each) for each in given]
        guard = CallbackGuard(self._engine.recover)
        self._patches = Patches(guard), Patches(guard)  # For the fetches, and for the model's inputs.
        self._steps = self._batches = 0
        self._stage = TRAIN
        self._block: weakref.ref[_StepBlock] | None = None
        self._closer: weakref.finalize[..., Recorder] | None = None

    def step(self, stage: str = TRAIN) -> _StepBlock:
        """Wraps one whole step: forward, backward and the optimizer, with all its micro-batches.

        Args:
            stage: With validate, test or predict, the block is one batch of that stage.
        """
        if stage not in STAGES:
            check_choice("stage", stage, STAGES)
        return _StepBlock(self, stage)

    def reset(self) -> None:
        """Forgets all samples. Steps count from 0 again, and the warm-up starts anew."""
        self._check_between_steps("Recorder.reset() cannot be called inside a step() block")
        if self._closer is not None and self._closer.detach():
            _end_run(self._engine, self._patches, failed=False)
        self._closer, self._steps = None, 0
        self._engine.collection.restore(ProfileData(Run(id=self._engine.collection.run.id)))

    def close(self) -> None:
        """Saves the profile and prints the summary. `profile` stays, and more steps may follow."""
        self._check_between_steps("Recorder.close() cannot be called inside a step() block")
        self._close(failed=False)

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, kind: type[BaseException] | None = None, error: BaseException | None = None, *_: object) -> None:
        run, is_reported = self._engine.run, self._engine.collection.run.out_of_memory is not None
        if run is not None and error is not None and error.__traceback__ is not None and not is_reported:
            run.discard_step(error)  # It may have run out of memory between steps.
        self._close(failed=kind is not None)

    def _close(self, failed: bool) -> None:
        if self._closer is not None and self._closer.alive:
            _finish(self._engine, self._patches, os.getpid(), failed)
            self._closer.detach()
        self._closer = self._block = None

    def _check_between_steps(self, message: str) -> None:
        # A signal can end a block before it has had its turn to say so.
        if self._block is not None and self._block() is not None and sys.exc_info()[0] is None:
            raise RuntimeError(message)

    def _begin_step(self, block: _StepBlock, stage: str) -> None:
        self._block = weakref.ref(block)
        if self._closer is None:
            self._begin_run(stage)
        if (run := self._engine.run) is None:
            return
        if stage != self._stage:
            run.end_stage()
            self._stage, self._batches = stage, 0
            if stage != TRAIN:
                run.begin_stage(stage, is_continuous=False)
        if stage == TRAIN:
            self._steps += 1
            run.begin_step(self._steps - 1)
        else:
            self._batches += 1
            run.begin_batch(self._batches - 1)

    def _begin_run(self, stage: str) -> None:
        engine, (rank, world_size) = self._engine, rank_and_world_size()
        destination = Destination(
            None if self.dirpath is None else os.fspath(self.dirpath), rank=rank, world_size=world_size
        )
        training = Training(self._model, self._optimizers.copy, None, destination, steps_done=self._steps)
        self._closer, self._stage = weakref.finalize(self, _finish, engine, self._patches, os.getpid()), TRAIN
        if (run := engine.begin_run(training, stage, keeps_schedule=self._steps > 0)) is not None:
            with engine.errors.reporting("profiler", "take a sample"):
                time_fetches(self._patches[0], run, engine.collection)
                watch_inputs(self._patches[1], self._model, run)


class _StepBlock(contextlib.ContextDecorator):
    """Not a generator, whose edges would leave a signal room to skip the end of the step."""

    def __init__(self, recorder: Recorder, stage: str) -> None:
        self._recorder = recorder
        self._stage = stage

    @signals.deferring
    def __enter__(self) -> None:
        self._recorder._check_between_steps("Recorder.step() blocks cannot be nested")
        try:
            self._recorder._begin_step(self, self._stage)
            if signals.pending:
                signals.deliver()
        except BaseException as error:
            self.__exit__(type(error), error)
            raise

    @signals.deferring
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        self._recorder._block = None
        try:
            if (run := self._recorder._engine.run) is not None:
                run.end_step() if kind is None else run.discard_step(error)
        finally:
            if signals.pending:
                signals.deliver()


def _end_run(engine: Engine, patches: Sequence[Patches], failed: bool) -> None:
    for each in patches:
        each.undo()
    engine.end_run(failed)


def _finish(engine: Engine, patches: Sequence[Patches], process: int, failed: bool = False) -> None:
    if os.getpid() == process:  # Not in a forked worker of a DataLoader.
        _end_run(engine, patches, failed)
        engine.show_summary()
