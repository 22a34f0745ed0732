"""Finds the steps of a plain, Fabric or Accelerate loop from those of its optimizers."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from ..._sampling.engine import Engine
from ..._sampling.options import Options
from ..._sampling.out_of_memory import is_out_of_memory
from ..._sampling.training import Destination, Training
from ..._storage.files import join
from ..._torch.guard import CallbackGuard
from ..._torch.names import CORE, look_up
from ..._torch.patches import FinishedCall, Patches
from ..destinations import rank_and_world_size
from .models import find_model
from .routine import Routine
from .steps import Steps

_WATCHED_STEPS = 2  # After the first, which often compiles.
_FIRST_STEP = _WATCHED_STEPS + 1  # That can be sampled.
_MOST_RUNS = 10  # Each costs a sample, and meta-learning makes a new optimizer in every step.
_MOST_UPDATES_IN_STEP = 64  # Of one optimizer. After more, the leader is taken to have stopped.


class PlainLoop:
    """A step ends when the leader has stepped. That is the optimizer that joined last, such as a GAN's second.

    A new leader means a new routine. If the old one takes no part in it, as in the next fold, it is a new training.

    Args:
        options: The user's options.
        on_found: Called once a training has been found.
    """

    def __init__(self, options: Options, on_found: Callable[[], None]) -> None:
        at_steps = [max(step, _FIRST_STEP) for step in options.at_steps]
        self._options = replace(options, warmup_steps=max(options.warmup_steps, _FIRST_STEP), at_steps=at_steps)
        self._on_found = on_found
        self._engine = self._new_engine()
        self._errors = self._engine.errors
        self._patches = Patches(CallbackGuard(self._give_up))  # They stay for good.
        self._wrapped: weakref.WeakSet[type] = weakref.WeakSet()
        self._earlier: tuple[Engine, weakref.ref[Optimizer]] | None = None  # With its leader. Its summary waits.
        self._made: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # In this step.
        self._taking_part: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._leader: weakref.ref[Optimizer] | None = None
        self._routine: Routine | None = None
        self._steps: Steps | None = None
        self._thread: int | None = None
        self._trainings = self._runs = 0
        self._is_updating = self._is_over = False
        self.why_idle = "no optimizer stepped outside a backward pass and outside fully compiled code"
        # The scaler may skip the update, and the step has ended all the same.
        scaler_steps = lambda _, *others, **named: self._update_starts(*others, **named)  # noqa: E731
        self._patches.wrap(torch.amp.GradScaler, "step", scaler_steps, self._update_ends)
        atexit.register(self.finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """Takes in a new optimizer, and wraps its `step` before a scheduler takes hold of that."""
        self._made.add(optimizer)
        if type(optimizer) not in self._wrapped:
            self._wrapped.add(type(optimizer))
            self._patches.wrap(type(optimizer), "step", self._update_starts, self._update_ends)

    def finish(self) -> None:
        """Stops following, saves the profile and prints its summary."""
        if self._is_over:
            return
        self._is_over, error = True, getattr(sys, "last_value", None)  # What the script has died of.
        with self._errors.reporting("profiler", "finish the profile"):
            had_run = self._steps is not None
            self._end_routine(error)
            if not had_run and error is not None and is_out_of_memory(error):
                self._report_early(error)
            self._engine.compile_watch.close()
            self._show_earlier()

    def _new_engine(self) -> Engine:
        engine = Engine(self._options)
        engine.prints_to_stderr = True
        engine.compile_watch.keep_watching()  # What the first steps compile must know its layers too.
        return engine

    @cached_property
    def _graph_task(self) -> Callable[[], int]:
        current: Callable[[], int] = look_up(CORE).current_graph_task_id
        return current

    def _update_starts(self, optimizer: Any = None, *_: object, **__: object) -> Optimizer | None:
        """Returns the optimizer, if this update is one that counts."""
        if self._is_over or self._is_updating or self._thread not in (None, threading.get_ident()):
            return None
        if self._graph_task() != -1:  # Inside a backward pass no recording can start or stop.
            return None
        while optimizer not in self._made and hasattr(optimizer, "optimizer"):  # A wrapper of Fabric or Accelerate.
            optimizer = optimizer.optimizer
        if optimizer not in self._made:
            return None
        if self._thread is None:
            self._thread = threading.get_ident()
            # A process that multiprocessing has forked ends without `atexit`.
            if multiprocessing.parent_process() is not None:
                multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
        if self._steps is not None:
            self._steps.update_starts()
        self._is_updating = True
        return cast(Optimizer, optimizer)

    def _update_ends(self, call: FinishedCall) -> None:
        if (optimizer := call.token) is None:
            return
        self._is_updating = False
        if call.error is not None:
            if self._engine.run is not None:
                self._engine.run.discard_step(call.error)
            return
        count = self._updates[optimizer] = self._updates.get(optimizer, _MOST_UPDATES_IN_STEP) + 1
        if count > _MOST_UPDATES_IN_STEP:  # Also if it is new.
            self._follow(optimizer)
            return
        self._taking_part.add(optimizer)
        if self._leader is not None and optimizer is self._leader():
            self._step_ends()

    def _follow(self, leader: Optimizer) -> None:
        self._end_routine(None)
        self._taking_part.clear()
        self._count_anew()
        self._leader = weakref.ref(leader, self._leader_is_gone)
        self._routine = Routine(self._engine.now)
        self.why_idle = f"the newest optimizer stepped fewer than {_FIRST_STEP + 1} times"

    def _leader_is_gone(self, _: object) -> None:
        """The script has let go of its optimizer, so we let go of its model."""
        with self._errors.reporting("profiler", "finish the profile"):
            if not self._is_over:
                self._end_routine(None)

    def _count_anew(self) -> None:
        for optimizer in list(self._updates):
            self._updates[optimizer] = 0

    def _step_ends(self) -> None:
        self._count_anew()
        if self._steps is not None:
            self._steps.step_ends()
        elif self._routine is not None:
            self._routine.step_ends()
            if self._routine.steps == _WATCHED_STEPS:
                self._begin_run(self._routine)

    def _begin_run(self, routine: Routine) -> None:
        routine.stop()
        self._routine = None
        self._runs += 1
        if self._runs > _MOST_RUNS:
            advice = "Recorder can mark the steps of such a loop."
            self._errors.warn_once("runs", f"Sampling stopped, as the script keeps making new optimizers. {advice}")
            self.finish()
        elif training := self._next_training(routine.called, list(self._taking_part)):
            run = self._engine.begin_run(training)
            self._steps = Steps(self._engine, run, training.model, routine, _FIRST_STEP) if run else None

    def _report_early(self, error: BaseException) -> None:
        """Memory most often runs out in the first steps."""
        if (training := self._next_training([], list(self._made))) and (run := self._engine.begin_run(training)):
            run.discard_step(error)
            self._engine.end_run(failed=True)
            self._engine.show_summary()

    def _next_training(self, called: list[nn.Module], optimizers: list[Optimizer]) -> Training | None:
        if (model := find_model(called, optimizers)) is None:
            self.why_idle = "the steps called no torch.nn.Module with parameters, and updated none"
            return None
        if self._earlier is not None and self._earlier[1]() in optimizers:
            # Its steps were only parts of steps, so this run takes its place.
            self._engine.file, self._earlier, self._trainings = self._earlier[0].file, None, self._trainings - 1
        self._show_earlier()
        self._on_found()
        self._trainings += 1
        folder = os.fspath(self._options.dirpath or "")
        folder = folder if self._trainings == 1 else join(folder, f"training_{self._trainings}")
        rank, world_size = rank_and_world_size()
        destination = Destination(folder, rank=rank, world_size=world_size)
        return Training(model, partial(list, weakref.WeakSet(optimizers)), None, destination)

    def _end_routine(self, error: BaseException | None) -> None:
        steps, routine, self._steps, self._routine = self._steps, self._routine, None, None
        if routine is not None:
            routine.stop()
        if steps is not None and self._leader is not None:
            steps.close(error)
            self._earlier, self._engine = (self._engine, self._leader), self._new_engine()

    def _show_earlier(self) -> None:
        earlier, self._earlier = self._earlier, None
        if earlier is not None:
            earlier[0].show_summary()

    def _give_up(self, error: Exception) -> None:
        with contextlib.suppress(Exception):
            self.finish()
        self.why_idle = "the profiler failed"
        self._errors.report("profiler", "follow the loop", error)

    def _forked(self) -> None:
        """A DataLoader's worker is not the training. A rank that is forked before the first step is."""
        self._is_over |= self._thread is not None
        if self._steps is not None:
            self._steps.leave()
