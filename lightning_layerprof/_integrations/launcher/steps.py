"""Tells a run of the steps, evaluations and checkpoints of a plain loop whose routine is known."""

from __future__ import annotations

import threading
import traceback
import warnings
from collections.abc import Callable

import torch
from torch import nn

from ..._data.records import CHECKPOINT
from ..._sampling.engine import Engine
from ..._sampling.run import Run
from ..._torch.guard import CallbackGuard
from ..._torch.modules import unwrap
from ..._torch.names import CORE, look_up
from ..._torch.patches import FinishedCall, Patches
from ..fetches import time_fetches
from .models import has_parameters
from .routine import CallMode, Routine

_AtEnd = Callable[[BaseException | None], object]
"""What to do once a call has ended. It gets the call's error, if any."""


class Steps:
    """A step begins where the last one ended. If an evaluation comes first, it begins again at the model's next call.

    Only the classes of the outermost modules are watched, so a layer's call costs nothing and no module is changed.

    Args:
        engine: The engine, whose run has begun.
        run: That run.
        model: The model that was found.
        routine: What the steps so far have done.
        number: That of the step that begins now.
    """

    def __init__(self, engine: Engine, run: Run, model: nn.Module, routine: Routine, number: int) -> None:
        self._engine, self._run = engine, run
        self._number = number
        self._graph_task = look_up(CORE).current_graph_task_id
        self._usual = routine.usual
        self._unprofiled_ns: int | None = routine.last_step_ns  # For the first step, as the timer has seen no other.
        self._thread = threading.get_ident()
        self._patches = Patches(CallbackGuard(run.recover))
        self._is_busy = self._has_trained = False
        self._batches: int | None = None  # Of the evaluation in progress.
        self._last_evaluated: CallMode | None = None
        # With one model, its call in eval mode before the step's own is an evaluation even if each step has one.
        trained = {mode.module for mode in self._usual if mode.has_grad}
        self._sole_evaluation = CallMode(min(trained), False, False) if len(trained) == 1 else None
        # Beside it may be a teacher, a loss module or a critic, which an evaluation need not call.
        learners = [unwrap(module) for module in routine.outermost if id(module) in trained]
        main = max(learners, key=_trainable_parameters, default=model)
        self._evaluated = {id(unwrap(model)), id(main)}
        engine.count_unseen_steps(number)
        time_fetches(self._patches, run, engine.collection)
        for kind in {type(module) for module in routine.outermost}:
            self._patches.wrap(kind, "__call__", self._module_called, self._call_ends)
        self._patches.wrap(torch, "save", self._saving_starts, self._call_ends)
        run.begin_step(number)

    def update_starts(self) -> None:
        """An optimizer is about to step, so any evaluation is over."""
        if self._batches is not None and self._last_evaluated is not None and self._last_evaluated.has_grad:
            self._usual.add(self._last_evaluated)  # The script has not gone back to training mode.
        self._end_evaluation()

    def step_ends(self) -> None:
        """The optimizer that ends each step has stepped, and the next step begins."""
        # Dynamo has a range open there, which would end in the next recording and write to this one's freed memory.
        cuts_range = self._run.recording is not None and _is_in_compiled_function()
        if cuts_range:
            warnings.filterwarnings("ignore", "Torch-Compiled Region", UserWarning, "lightning_layerprof")
        self._run.end_step(unprofiled_ns=self._unprofiled_ns)
        self._number, self._has_trained, self._unprofiled_ns = self._number + 1, False, None
        self._run.begin_step(self._number, may_sample=not cuts_range)

    def close(self, error: BaseException | None) -> None:
        """Ends the run. `error` is what the script has died of, if anything."""
        try:
            self._run.discard_step(error)
        finally:
            self._engine.end_run(failed=error is not None)
            self.leave()

    def leave(self) -> None:
        """Stops watching, and leaves the run as it is."""
        self._thread = 0  # Someone may have kept what we take back.
        self._patches.undo()

    def _module_called(self, module: nn.Module, /, *args: object, **kwargs: object) -> _AtEnd | None:
        if self._is_busy or threading.get_ident() != self._thread:
            return None
        mode, run = CallMode.of(module), self._run
        if mode in self._usual and (self._has_trained or mode != self._sole_evaluation):
            if self._batches is not None:
                self._end_evaluation()
                if not self._has_trained:  # Or else the evaluation has cut a step in two, which is left out.
                    run.begin_step(self._number)
            self._has_trained |= mode.has_grad
            run.got_batch((args, kwargs), is_whole=False)
            return self._busy_until(lambda error: error and run.discard_step(error))
        if (mode.has_grad and mode.is_training) or not has_parameters(module) or self._graph_task() != -1:
            return None
        if self._batches is None:
            run.discard_step()
            run.begin_stage("validate", is_continuous=False)
            self._batches = 0
        # What a copy of the model does, or a part of it, is not the model's batch.
        run.begin_batch(self._batches, may_sample=id(unwrap(module)) in self._evaluated)
        if id(unwrap(module)) in self._evaluated:
            run.got_batch((args, kwargs), is_whole=False)
        self._batches, self._last_evaluated = self._batches + 1, mode
        return self._busy_until(lambda error: run.discard_step(error) if error else run.end_step())

    def _saving_starts(self, /, *_: object, **__: object) -> _AtEnd | None:
        if self._is_busy or threading.get_ident() != self._thread:
            return None
        run = self._run
        interrupts_step = run.timer.step is not None
        run.begin_stage(CHECKPOINT)

        def go_on(_: BaseException | None) -> None:
            run.end_stage()
            if interrupts_step:
                run.begin_step(self._number)

        return self._busy_until(go_on)

    def _busy_until(self, action: _AtEnd) -> _AtEnd:
        self._is_busy = True
        return action

    def _call_ends(self, call: FinishedCall) -> None:
        if call.token is not None:
            self._is_busy = False
            call.token(call.error)

    def _end_evaluation(self) -> None:
        if self._batches is not None:
            self._batches = None
            self._run.end_stage()


def _trainable_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def _is_in_compiled_function() -> bool:
    """Between two of its graphs."""
    return any(frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" for frame, _ in traceback.walk_stack(None))
