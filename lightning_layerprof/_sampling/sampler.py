"""Takes the samples of one run, and notes what they show of the device and what went wrong with them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.optim import Optimizer

from .._analysis.names import display_names_of
from .._analysis.tables.groups import group_names
from .._attribution.footprint import HIGHER, FootprintBuilder
from .._capture import heap, piece_size
from .._capture.capture import Settings
from .._capture.ceilings import ceilings_of
from .._capture.census import FailedStep, take_census
from .._capture.compile_watch import CompileWatch
from .._capture.inventory import Inventory
from .._capture.reasons import TOO_LARGE, Abandoned
from .._data.peaks import peak_flops_of
from .._data.records import ACTIVATIONS, PHASES, PRODUCT_DTYPES, TRAIN, Census, OutOfMemory, Sample, Shapes
from .._events import TimeSource
from .._storage.collection import Collection
from .._torch.tensors import OWN_OPERATORS
from . import out_of_memory
from .errors import ErrorReporter
from .options import Options
from .policy import Reason
from .step_sample import UNSCALING, StepSample
from .timer import Step
from .training import Training

_GIVE_UP_AFTER = 3  # Samples in a row that failed or were too large.
_SILENT_TRACER = {
    TimeSource.KERNELS: "No kernel was traced, most likely because another tool, such as Nsight, is tracing. "
    "That sample's device time is unknown, and later samples are timed with CUDA events.",
    TimeSource.EVENTS: "The device's events gave no times, so later samples have the host's times alone.",
}


class Sampler:
    """Opens and finishes samples, and carries what each has shown over to the next.

    Args:
        training: What is being trained.
        options: The user's options.
        collection: Gets the footprint, the notes and the facts of the device.
        errors: Gets the warnings.
        compile_watch: Knows why compiled code may lack a map to its layers.
        now: The clock.
    """

    def __init__(
        self,
        training: Training,
        options: Options,
        collection: Collection,
        errors: ErrorReporter,
        compile_watch: CompileWatch,
        now: Callable[[], int],
    ) -> None:
        self._training, self._options, self._collection = training, options, collection
        self._errors, self._compile_watch, self._now = errors, compile_watch, now
        self._failures = 0
        self._avoided = {TimeSource.KERNELS} if options.cuda_events else set()
        self._seen_optimizers: list[weakref.ref[Optimizer]] = []
        self._familiar_ns: dict[str, int] = {}  # By stage: the last sample's CPU time, if it fitted into one piece.
        self._missed_peak = False  # The highest peak so far is in a sample that has no footprint.
        self.device = Inventory(training.model, ()).device(training.device)
        self.traced_kernels = False

    @property
    def has_given_up(self) -> bool:
        """Whether so many samples in a row have failed that no more are tried."""
        return self._failures >= _GIVE_UP_AFTER

    def open(self, step: Step, reason: Reason) -> StepSample:
        """Returns a sample whose capture is ready to start."""
        options, footprint = self._options, self._collection.footprint
        settings = Settings(
            ignore=options.ignore,
            tensor_stats=options.tensor_stats,
            max_events=options.max_events,
            avoided_time_sources=self._avoided,
            why_unmapped=self._compile_watch.why_unmapped,
            has_shapes_in_transforms=self._training.has_shapes_in_transforms,
            familiar_ns=0 if reason is Reason.LARGER else self._familiar_ns.get(step.stage, 0),
        )
        expects_peak = footprint is None or not footprint.devices or reason is Reason.LARGER or self._missed_peak
        peak = 0 if footprint is None or expects_peak else footprint.facts.peak_bytes or 0
        footprints = FootprintBuilder(peak, expects_peak) if step.stage == TRAIN else None
        opened = StepSample(self._training, self._optimizers(), settings, reason, footprints, self._now)
        self.device = opened.capture.device
        return opened

    def finish(self, step: Step, opened: StepSample) -> Sample | None:
        """Returns the step's sample, or None if there is none. Raises any error of ours that the capture met."""
        sample, capture = opened.finish(step.number, self._collection.own_rank, step.stage), opened.capture
        if sample is None:
            self.report_abandoned(step, capture.why_abandoned or Abandoned.FAILED)
            if capture.error is not None:
                raise capture.error
            return None
        self._failures, self.traced_kernels = 0, capture.time_source is TimeSource.KERNELS
        self._seen_optimizers = [weakref.ref(optimizer) for optimizer in capture.model_state.optimizers.values()]
        self._familiar_ns[step.stage] = capture.cpu_ns if capture.events <= piece_size.USUAL_EVENTS else 0
        if capture.time_source in _SILENT_TRACER and "ns" not in sample.work:
            self._avoided.add(capture.time_source)
            self._errors.warn_once("tracer", _SILENT_TRACER[capture.time_source])
        if sample.facts.lost_launches:
            message = f"Some kernels of step {step.number} were not traced, so its times are too low."
            self._errors.warn_once("kernels", message)
        if sample.facts.skipped_update and UNSCALING in sample.ops:
            self._collection.note(f"GradScaler skipped the update of step {step.number}, so it has no optimizer work.")
        if step.stage == TRAIN:
            with self._errors.reporting("plan", "prepare for plans"):
                self._keep_footprint(sample, opened)
        return sample

    def describe_device(self, sample: Sample, opened: StepSample) -> None:
        """Stores what is known of the device. Call it once the step's memory is free again."""
        device, name = self.device, self.device.name
        every = self._options.every_n_steps
        self._collection.describe(
            device=str(device.main),
            device_name=name,
            capacity_bytes=device.capacity_bytes(),
            peak_flops=self._options.peak_flops or peak_flops_of(name),
            torch_version=str(torch.__version__),
            every_n_steps=every if isinstance(every, int) else None,
        )
        if opened.capture.time_source is not TimeSource.NONE:
            opened.capture.attachments.run_or_disable(OWN_OPERATORS, self._measure_ceilings, sample)

    def census(self, step: int | None, on_host: bool = False, failed: FailedStep | None = None) -> Census:
        """Returns the holders of the device's memory, or of the host's, at this moment."""
        model, allocator = self._training.model, None if on_host else self.device.allocator()
        inventory = Inventory(model, self._options.ignore)
        device, total = (
            (self.device.main, allocator.allocated) if allocator else (torch.device("cpu"), heap.process_bytes())
        )
        layers = []
        if failed is not None:
            described = inventory.describe({}, str(device))
            names = display_names_of(described)
            layers = [
                (names[group].path, layer.parent)
                for group, layer in zip(group_names(described), described.layers, strict=True)
            ]
        return Census(
            step, str(device), take_census(model, inventory, self._optimizers(), device, total, layers, failed)
        )

    def report_out_of_memory(
        self, error: BaseException, step: Step | None, opened: StepSample | None, first_node: int, usual_batch: Shapes
    ) -> None:
        """Stores where the error came, and what held the memory.

        Args:
            error: The error, with its frames.
            step: The step that it has ended, if any.
            opened: That step's sample, if it has one.
            first_node: Autograd's counter as the step began.
            usual_batch: The shapes of the steps before it.
        """
        inventory = Inventory(self._training.model, self._options.ignore)
        phase, layer, inputs, was_evaluating = out_of_memory.whereabouts(error, inventory)
        stage, number, allocator = step.stage if step else TRAIN, step.number if step else None, self.device.allocator()
        is_early = step is None and not self._collection.log.stage_steps  # The launcher has not found the steps yet.
        census = None
        with self._errors.reporting("census", "count the live tensors"):
            failed = FailedStep(error, first_node if step or is_early else None, layer or 0)
            census = self.census(number, out_of_memory.is_of_host(error), failed)
        names = inventory.describe({}, str(self.device.main)).owner_names
        report = OutOfMemory(
            number,
            stage,
            phase,
            None if layer is None else names[layer],
            (step and step.batch) or inputs,
            *out_of_memory.summed(census),
            allocated=allocator and allocator.allocated,
            reserved=allocator and allocator.reserved,
            requested=out_of_memory.requested_bytes(error),
            usual_batch=usual_batch if stage == TRAIN else (),
            was_evaluating=was_evaluating or not getattr(self._training.model, "training", True),
        )
        self._collection.describe(out_of_memory=report, census=census)
        # Backward leaves no frame of a layer, but a recording knows its last operator. Reading that needs memory.
        if layer is None and step and opened and opened.finish(step.number, self._collection.own_rank, stage):
            owner, its_phase = opened.attribution.progress.last_operator or (0, None)
            if its_phase is not None and PHASES[its_phase] == phase:
                self._collection.describe(out_of_memory=replace(report, layer=names[owner]))

    def report_abandoned(self, step: Step, reason: Abandoned) -> None:
        """Notes that a step gave no sample, and warns where the user can do something about it."""
        self._collection.skip(step.number, reason.value if step.stage == TRAIN else f"{reason.value} ({step.stage})")
        if reason is Abandoned.OTHER_PROFILER:
            self._errors.warn_once(reason.name, "Another profiler is active, so no samples are taken while it runs.")
        elif reason in TOO_LARGE:
            self.count_failure()
            limit = f"it has over max_events={self._options.max_events:,} events"
            why = limit if reason is Abandoned.TOO_MANY_EVENTS else reason.value
            self._errors.warn_once(reason.name, f"Step {step.number} ran as usual, but was not recorded: {why}.")

    def count_failure(self) -> None:
        """Takes in a sample that has failed."""
        self._failures += 1
        if self._failures == _GIVE_UP_AFTER:
            self._collection.note(f"Sampling stopped after {_GIVE_UP_AFTER} failures in a row.")

    def _optimizers(self) -> list[Optimizer]:
        seen = [optimizer for reference in self._seen_optimizers if (optimizer := reference()) is not None]
        return list({id(optimizer): optimizer for optimizer in (*self._training.optimizers(), *seen)}.values())

    def _keep_footprint(self, sample: Sample, opened: StepSample) -> None:
        known = self._collection.footprint
        is_current = known is not None and bool(known.devices) and known.model == sample.model
        peak = (known.facts.peak_bytes or 0) if known is not None and is_current else 0
        if (sample.facts.peak_bytes or 0) > HIGHER * peak and not sample.facts.skipped_update:
            footprint = opened.footprint(sample)
            self._collection.footprint, self._missed_peak = footprint or known, footprint is None

    def _measure_ceilings(self, sample: Sample) -> None:
        known, allocator = self._collection.run.ceilings, self.device.allocator()
        dtypes = {PRODUCT_DTYPES[number] for number in set(sample.work["dtype"])}
        dtypes.update(known.flops_per_s if known else ())
        activations = sum(sample.peak_by_kind.get("bytes", ())[ACTIVATIONS:])
        room = allocator.peak - allocator.allocated if allocator else activations
        self._collection.describe(ceilings=ceilings_of(self.device, dtypes, room) or known)
