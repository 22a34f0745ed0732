"""One run of a loop, from its first step to its last. Adapters tell it what the loop does."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Concatenate, ParamSpec

import torch

from .._capture.capture import Capture
from .._capture.compile_watch import CompileWatch
from .._capture.heap import without_garbage_collection
from .._capture.machine import QueueClock, reserve
from .._capture.reasons import Abandoned
from .._data import records
from .._data.records import EPOCHS_FIRST, EXPECTED_SLOW, PROFILER, SAMPLED, SLOW, TRAIN, Sample
from .._storage.collection import Collection
from .._torch import signals
from .._torch.guard import CallbackGuard
from .._torch.names import MissingNameError, look_up
from .._torch.nested import shapes_of, tensors_in
from .errors import ErrorReporter
from .memory_monitor import MemoryMonitor
from .options import Options
from .out_of_memory import is_out_of_memory
from .policy import Reason, SamplingPolicy
from .publisher import Publisher
from .run_watch import RunWatch
from .sampler import Sampler
from .step_sample import StepSample
from .timer import Step, StepTimer
from .training import Training

_P = ParamSpec("_P")
_FROZEN_BY_PYTHON = 1000  # Objects. Some versions freeze a few hundred as they start.
_VERDICT_AHEAD = 2  # Steps. Rank 0 decides so early that the others need not wait for it.


def _guarded(method: Callable[Concatenate[Run, _P], None]) -> Callable[Concatenate[Run, _P], None]:
    """Turns a method's errors into warnings, and delivers the signals that have waited for it."""

    @functools.wraps(method)
    @signals.deferring
    def guarded(run: Run, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            if not run.has_ended:
                method(run, *args, **kwargs)
        except Exception as error:
            run.recover(error)
        finally:
            if run.recording is None:
                signals.uninstall()
            if signals.pending:
                signals.deliver()

    return guarded


class Run:
    """Times every step of a run and samples those that the policy picks. Errors in the profiler become warnings.

    `Engine.begin_run` makes it, from the engine's own parts.
    """

    def __init__(
        self,
        training: Training,
        options: Options,
        collection: Collection,
        policy: SamplingPolicy,
        publisher: Publisher,
        compile_watch: CompileWatch,
        errors: ErrorReporter,
        now: Callable[[], int],
    ) -> None:
        self.now = now
        self.has_ended = False
        self._training, self._options, self._collection = training, options, collection
        self._policy, self._publisher, self._compile_watch, self._errors = policy, publisher, compile_watch, errors
        self._sampler = Sampler(training, options, collection, errors, compile_watch, now)
        self._memory = MemoryMonitor(training, self._sampler, collection, errors, now, self._may_take_census)
        self._queue_clock, self._reserve = QueueClock(), reserve()
        self.timer = StepTimer(collection.log, now, lambda: self._memory.read(), self._queue_clock)
        self._watch = RunWatch(training, collection, self.timer, self._memory)
        self._next_node: Callable[[], int] = int
        with contextlib.suppress(MissingNameError):
            self._next_node = look_up("census").get_sequence_nr
        self._first_node = 0  # Autograd's counter as the current step began.
        self._sample: StepSample | None = None  # Of the timer's current step.
        self._interrupted: list[StepSample | None] = []  # One for each of the timer's running stages.
        self._thread = threading.get_ident()
        self._on_collection = CallbackGuard(self.recover)(self.timer.on_collection, may_raise=False)
        gc.callbacks.append(self._on_collection)
        self._spent_before_ns = 0  # On the profiler's account, as the current sample began.

    @property
    def recording(self) -> Capture | None:
        """The capture of the current step, while it is recording."""
        return self._sample.capture if self._sample is not None and self._sample.capture.is_recording else None

    @property
    def is_sampling(self) -> bool:
        """Whether the current step was picked for a sample, even if that has been abandoned since."""
        return self._sample is not None

    @property
    def is_step_running(self) -> bool:
        """Whether a step has begun, and has neither ended nor been interrupted."""
        return self.timer.step is not None and self.timer.step.is_running

    @_guarded
    def begin_step(self, number: int, is_epochs_first: bool = False, may_sample: bool = True) -> None:
        """A training step begins. If another stage has interrupted a step, that one goes on instead."""
        timer, policy = self.timer, self._policy
        if timer.step is not None and not timer.step.is_running:
            self._run(timer.step)
            return
        if policy.first_step is None:
            policy.first_step = number
            self._publisher.rewind(number)
        flags = EXPECTED_SLOW * (policy.is_warming_up(number) or is_epochs_first) | EPOCHS_FIRST * is_epochs_first
        step = self._new_step(TRAIN, number, flags)
        if self._watch.step_begins(number, is_epochs_first):
            policy.phase_began(number)
        if self._publisher.decides_for_other_ranks and policy.is_due(number + _VERDICT_AHEAD):
            self._publisher.announce(number + _VERDICT_AHEAD, self._is_affordable())
        reason = None
        if may_sample and policy.is_due(number):
            is_optional = policy.is_optional(TRAIN, number)
            reason = Reason.DUE if not is_optional or self._publisher.agree(number, self._is_affordable()) else None
        if may_sample and reason is None:
            extra = policy.reason_off_schedule(number, timer.slow_steps.is_stalled, self._watch.has_level_moved)
            reason = extra if extra and self._allows(step, extra) else None
        self._run(step, reason)

    @_guarded
    def begin_stage(self, name: str, lengths: Sequence[float] = (), is_continuous: bool = True) -> None:
        """A stage other than training begins, or the saving of a checkpoint. It may interrupt a step.

        Args:
            name: The stage, or CHECKPOINT.
            lengths: Those of its loaders, as far as they are known.
            is_continuous: Whether the time between its batches is its own.
        """
        self._pause()
        self.timer.begin_stage(name, lengths, is_continuous)
        self._interrupted.append(self._sample)
        self._sample = None

    @_guarded
    def end_stage(self) -> None:
        """The innermost such stage ends."""
        if self._interrupted:
            self._drop_step()
            self._sample = self._interrupted.pop()
            self.timer.end_stage()

    @_guarded
    def begin_batch(self, batch: int, loader: int = 0, may_sample: bool = True) -> None:
        """A batch of the innermost stage begins. It is a step of that stage."""
        stage, lengths, *_ = self.timer.stages[-1]
        step = self._new_step(stage, self.timer.log.stage_steps[stage], EXPECTED_SLOW * (batch == 0))
        is_due = may_sample and self._policy.is_due_in(stage, loader, batch, lengths)
        is_taken = is_due and (not self._policy.is_optional(stage, batch) or self._is_affordable())
        self._run(step, Reason.DUE if is_taken else None)

    @_guarded
    def got_batch(self, batch: object, is_whole: bool = True, counts: bool = True) -> None:
        """The step has a batch, or a micro-batch. A sample starts here if it is larger than any that was sampled.

        Args:
            batch: Its tensors, in any nesting.
            is_whole: False if these are only the inputs of a call, which the capture then sees for itself.
            counts: False if another call of the step may be given the same examples.
        """
        step = self.timer.step
        if step is None or not step.is_running or threading.get_ident() != self._thread:
            return
        shapes = shapes_of(tensors := tensors_in(batch))
        has_tokens = bool(shapes) and len(shapes[0]) == 2 and tensors[0].dtype in (torch.int64, torch.int32)
        self.timer.note_batch(step, shapes, has_tokens, counts)
        if self._sample is None and self._policy.is_larger(step.stage, shapes) and self._allows(step, Reason.LARGER):
            self.timer.pause_step(step, step.stage)
            self._run(step, Reason.LARGER)
        if self._sample is not None:
            self._sample.capture.note_batch(batch, is_whole)

    def saw_loader(self, workers: int | None, is_persistent: bool) -> None:
        """The loop has begun a pass over a DataLoader with these settings."""
        if not self.timer.stages and (workers == 0 or is_persistent):
            self._collection.switch_on(records.PERSISTENT_WORKERS if is_persistent else records.NO_WORKERS)

    def waited(self, ns: int, is_epochs_first: bool = False, loader: object = None) -> None:
        """The loop has waited for data, inside a step or before it. `loader` identifies one pass over a loader."""
        if threading.get_ident() == self._thread:
            self.timer.note_wait(ns, is_epochs_first, loader)

    @_guarded
    def end_step(self, at: int | None = None, unprofiled_ns: int | None = None) -> None:
        """The step has run to its end.

        Args:
            at: When it ended, if that was not just now.
            unprofiled_ns: How long such a step takes without the profiler, if the caller knows better than the timer.
        """
        if (step := self.timer.step) is None:
            return
        if (opened := self._sample) is None:
            self.timer.end_step(step, at)
        else:
            with without_garbage_collection():
                self._finish_sample(step, opened, unprofiled_ns)
        if step.stage == TRAIN and not self._training.is_one_shot:
            self._watch.step_ended(step, opened is not None and opened.reason.is_extra)
        if self.timer.unsampled.slowdown is not None:
            self._report_slowdown(self.timer.unsampled.slowdown)
        self.timer.count_as_timing()
        if self._publisher.is_save_due():
            self._publisher.save()
        self.timer.charge_between_steps()

    @_guarded
    def discard_step(self, error: BaseException | None = None) -> None:
        """The step did not run to its end, because of `error` or because there was no batch for it."""
        if error is not None and is_out_of_memory(error):
            self._reserve = None
            signals.install()
            step, usual_batch = self.timer.step, self.timer.unsampled.usual_batch
            self.timer.charge(PROFILER)
            self._sampler.report_out_of_memory(error, step, self._sample, self._first_node, usual_batch)
        self._drop_step()
        self.timer.charge_between_steps()

    @_guarded
    def end(self, failed: bool = False) -> None:
        """Drops whatever is unfinished, takes the last census unless the run `failed`, and lets go of the model."""
        self._reserve = None
        signals.install()
        try:
            self._drop_step()
            while self._interrupted:
                self._sample = self._interrupted.pop()
                self.timer.end_stage()
                self._drop_step()
            self._note_settings()
            if not failed and self._collection.latest(TRAIN) is not None and not self._training.is_one_shot:
                self.timer.charge(PROFILER)
                with self._errors.reporting("census", "count the live tensors"):
                    self._memory.finish()
            self.timer.charge_between_steps()
        finally:
            self.has_ended = True
            del self._sampler, self._training, self._watch, self._memory
            self._queue_clock.close()
            gc.callbacks.remove(self._on_collection)

    def on_compile(self) -> None:
        """Dynamo is about to trace a frame. Everything comes off first, so that it traces what it would without us."""
        try:
            if self.timer.step is not None:
                self.timer.step.flags |= EXPECTED_SLOW
            if self._sample is not None:
                self._sample.capture.abandon(Abandoned.COMPILED)
        except Exception as error:
            self.recover(error)

    def recover(self, error: Exception) -> None:
        """Drops the current step after an error of ours, and warns."""
        if not self.has_ended:
            self._sampler.count_failure()
            with contextlib.suppress(Exception):
                self._drop_step()
            self.timer.charge_between_steps()
        self._errors.report("profiler", "take a sample", error)

    def _note_settings(self) -> None:
        if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
            self._collection.switch_on(records.GC_FREEZE)
        if any("expandable_segments:True" in os.environ.get(f"PYTORCH_{it}ALLOC_CONF", "") for it in ("", "CUDA_")):
            self._collection.switch_on(records.EXPANDABLE)

    def _may_take_census(self) -> bool:
        """The automatic budget makes up for a census by later samples. One that the user has set comes first."""
        return self._options.max_overhead is None or self._is_affordable()

    def _is_affordable(self) -> bool:
        return self._policy.is_affordable(self.timer.accounts())

    def _allows(self, step: Step, reason: Reason) -> bool:
        return self._policy.allows(step.stage, reason, self.timer.accounts())

    def _new_step(self, stage: str, number: int, flags: int) -> Step:
        self._drop_step()
        self._compile_watch.keep_watching()
        self._first_node = self._next_node()
        return self.timer.new_step(stage, number, flags)

    def _run(self, step: Step, reason: Reason | None = None) -> None:
        """Starts the step's time, and its recording if it has a sample or there is a reason for one."""
        timer = self.timer
        timer.count_as_timing()
        if reason is not None and self._training.has_other_profiler:
            self._sampler.report_abandoned(step, Abandoned.OTHER_PROFILER)
        elif self._sample is not None or (reason is not None and not self._sampler.has_given_up):
            signals.install()
            timer.charge(step.stage)
            self._sampler.device.synchronize()  # What is still queued is not our cost.
            timer.unsampled.sample_begins(timer.charge(PROFILER))
            with without_garbage_collection():
                if self._sample is None and reason is not None:
                    self._spent_before_ns = timer.log.stage_ns[PROFILER]
                    self._sample = self._sampler.open(step, reason)
                    self._policy.sample_began(step.stage, reason)
                if self._sample is not None:
                    self._sample.capture.start(self._training.opening_phase)
        timer.run_step(step)

    def _pause(self) -> None:
        if (step := self.timer.step) is not None and step.is_running:
            self.timer.pause_step(step, PROFILER)
            if self._sample is not None:
                signals.install()
                with without_garbage_collection():
                    self._sample.capture.pause()

    def _finish_sample(self, step: Step, opened: StepSample, unprofiled_ns: int | None) -> None:
        timer, capture = self.timer, opened.capture
        signals.install()
        timer.pause_step(step, PROFILER)
        sample = self._sampler.finish(step, opened)
        ours = capture.ns_between_pieces
        if sample is not None and "ns" in sample.work:
            # The sample is the step as it would have been without us. The recording's edges are charged to us already.
            ours += max(0, min(capture.wall_ns, step.ns - step.ahead_ns - ours) - sum(sample.work["ns"]))
        else:
            step.flags |= EXPECTED_SLOW
        timer.move(ours, step.stage, PROFILER)
        step.ns, step.flags = step.ns - ours, step.flags | SAMPLED * (sample is not None)
        usual_ns = timer.unsampled.typical_ns(step.longest_batch) if step.stage == TRAIN else None
        timer.end_step(step, was_recorded=True)
        if sample is not None:
            facts = replace(sample.facts, unprofiled_ns=unprofiled_ns or usual_ns, batch_elements=step.elements or None)
            self._keep(replace(sample, facts=facts), step, opened)
        self._drop_step()
        timer.charge(PROFILER)
        needs_retry = sample is not None and sample.facts.skipped_update and self._collection.footprint is None
        cost_ns = timer.log.stage_ns[PROFILER] - self._spent_before_ns
        self._policy.sample_ended(step.stage, step.number, step.longest_batch if sample else (), cost_ns, needs_retry)

    def _keep(self, sample: Sample, step: Step, opened: StepSample) -> None:
        collection, options = self._collection, self._options
        was_slow = bool(step.flags & SLOW) and options.sample_slow_steps and step.number not in options.at_steps
        if (opened.reason.is_extra or was_slow) and collection.latest(step.stage) is not None:
            sample = replace(sample, is_extra=True)
        began = self.now()
        self._sampler.describe_device(sample, opened)
        setup_ns = self.now() - began  # The next sample will not have to do that again.
        self._spent_before_ns += setup_ns
        collection.describe(setup_ns=collection.run.setup_ns + setup_ns)
        collection.add(sample)
        self._publisher.publish(sample, opened.capture.stats.values if opened.capture.stats else None)

    def _report_slowdown(self, factor: float) -> None:
        self.timer.unsampled.slowdown = None
        if self._sampler.traced_kernels:
            message = f"Steps take {factor - 1:.0%} longer than any before the first sample. Try cuda_events=True."
            self._collection.note(message)
            self._errors.warn_once("slower", message)

    def _drop_step(self) -> None:
        self.timer.step = None
        if (opened := self._sample) is not None:
            signals.install()
            self._sample = None
            opened.release()
