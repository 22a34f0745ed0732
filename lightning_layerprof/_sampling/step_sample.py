"""One sample in the making: the capture of a step, and the attribution of its pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch.optim import Optimizer

from .._attribution.footprint import FootprintBuilder
from .._attribution.step import StepAttribution
from .._capture.capture import Capture, Settings
from .._capture.piece import Snapshot
from .._data.records import BACKWARD, Footprint, Sample
from .policy import Reason
from .training import Training

UNSCALING = "aten::_amp_foreach_non_finite_check_and_unscale_"  # GradScaler runs it.


class StepSample:
    """Passes each piece from the capture to the attribution, and to the footprint if the sample may get one.

    Args:
        training: What is being trained.
        optimizers: Those that are known.
        settings: How to record.
        reason: Why the step is sampled.
        footprints: Keeps what a plan needs, or None if this sample is not for plans.
        now: The clock.
    """

    def __init__(
        self,
        training: Training,
        optimizers: Sequence[Optimizer],
        settings: Settings,
        reason: Reason,
        footprints: FootprintBuilder | None,
        now: Callable[[], int],
    ) -> None:
        self.reason = reason
        self.attribution = StepAttribution()
        self.capture = Capture(training.model, optimizers, training.device, settings, self._add, now)
        self._footprints = footprints
        self._last: Snapshot | None = None

    def finish(self, step: int, rank: int, stage: str) -> Sample | None:
        """Ends the recording, and returns the sample. That is None if the capture was abandoned."""
        self._last = self.capture.finish()
        if self.capture.why_abandoned is not None:
            return None
        if self._last is not None:
            self.attribution.add(self._last.recording)
        sample, state = self.capture.completed(self.attribution.sample(step, rank)), self.capture.model_state
        wanted_update = BACKWARD in sample.work["phase"] and (bool(state.optimizers) or UNSCALING in sample.ops)
        facts = replace(sample.facts, skipped_update=wanted_update and not state.has_updated)
        return replace(sample, stage=stage, facts=facts)

    def footprint(self, sample: Sample) -> Footprint | None:
        """Returns the footprint of the finished sample, or None if its blocks cannot be followed."""
        memory, read_flow = self.attribution.memory, self._last.read_flow if self._last else list
        if self._footprints is None or memory.closed is None or not self.attribution.shows_blocks:
            return None
        return self._footprints.finish(sample, memory.closed, read_flow, memory.writer.devices)

    def release(self) -> None:
        """Frees all that the sample holds, whatever its state."""
        self._last = self._footprints = None
        self.capture.release()

    def _add(self, piece: Snapshot) -> None:
        self.attribution.add(piece.recording)
        if self._footprints is not None and self.attribution.shows_blocks:
            self._footprints.add(self.attribution.memory.closed, piece.read_flow)
