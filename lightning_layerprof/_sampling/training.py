"""What an adapter tells the engine about a run as it begins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._data.records import FORWARD, Phase
from .._outputs.trackers.results import Results


@dataclass(frozen=True)
class Destination:
    """Where a run's results go. Only rank 0 has any but its rank."""

    folder: str | None = None  # Runs may share it. Each claims a file of its own there.
    boards: dict[str, Callable[[Sequence[tuple[int, Any]]], None]] = field(default_factory=dict)
    """The trainer's own TensorBoard writers, by their folder. They take steps and summaries."""
    scalar_loggers: Sequence[Callable[[dict[str, float], int], None]] = ()
    writes_csv: bool = False  # Whether the scalars also go into a CSV file of our own.
    uploads: Sequence[Callable[[str], None]] = ()  # They get the profile's text whenever it is saved.
    trackers: Sequence[Callable[[Results], None]] = ()  # They get the tables and the report as the run ends.
    rank: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class Training:
    """What is being trained, and how."""

    model: nn.Module
    optimizers: Callable[[], Sequence[Optimizer]] = tuple
    device: torch.device | None = None
    destination: Destination = field(default_factory=Destination)
    opening_phase: Phase = FORWARD  # Of a step's work outside layers, until the loop says otherwise.
    steps_done: int = 0  # More than 0 if the training goes on from a checkpoint or an earlier call.
    has_shapes_in_transforms: bool = False  # Safe only if all temporaries under torch.func fit in memory at once.
    steps_to_next_epoch: Callable[[], int | None] = lambda: None  # None if that is unknown, or if none will follow.
    is_one_shot: bool = False  # The steps are repeats of one call, and there is no run to watch.
    has_other_profiler: bool = False  # The trainer will run torch's profiler itself, so nothing is sampled.
