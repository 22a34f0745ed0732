"""What a profile consists of. Only self costs are stored; every total is derived from them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    Numbers: TypeAlias = array[Any]
else:
    Numbers = array

Columns: TypeAlias = Mapping[str, Numbers]
"""Arrays of one length, never changed once stored. A column that is absent is unknown."""

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

# An owner is a layer's index or one of these. Being negative, they index the tail of any per-owner array.
OUTSIDE, DATA_OWNER, COMMUNICATION_OWNER, CALLBACKS_OWNER, IDLE_OWNER, UNATTRIBUTED = range(-6, 0)
BRACKETS = ("(outside layers)", "(data)", "(communication)", "(callbacks)", "(idle)", "(unattributed)")

DATA, FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER, COMMUNICATION, CALLBACKS, OTHER, IDLE = range(9)
PHASES = ("data", "forward", "backward", "recompute", "optimizer", "communication", "callbacks", "other", "idle")
MODEL_PHASES = (FORWARD, BACKWARD, RECOMPUTE)

PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, TEMPORARIES, UNTRACKED = range(7)
MEMORY_KINDS = ("parameters", "buffers", "gradients", "optimizer state", "activations", "temporaries", "untracked")

WEIGHT, OUTPUT, GRAD = range(3)
TENSOR_KINDS = ("weight", "output", "grad")

# Flags of a row of work. The values are part of the file format.
SHARED = 1  # The time is a share of an operator that served several layers.
NO_FORMULA = 2  # Some arithmetic was not counted.
UNKNOWN_MACS = 4
UNKNOWN_READ = 8
UNKNOWN_WRITTEN = 16
ESTIMATED_FLOPS = 32
LOST_KERNELS = 64

# Flags of an owner.
OPAQUE = 1  # It ran where no hook can see; an ancestor has its costs.
UNCOUNTED = 2  # Compiled code may have called it without leaving a trace.


def integers(values: Iterable[int]) -> Numbers:
    return array("q", values)


def floats(values: Iterable[float]) -> Numbers:
    return array("d", values)


class Layer(NamedTuple):
    name: str
    type: str
    parent: int  # Below the layer's own index; -1 for the root.
    device: str | None = None


class Parameter(NamedTuple):
    name: str
    layer: int
    shape: tuple[int, ...] | None  # None until a lazy module has run.
    dtype: str
    nbytes: int  # On this rank, so a sharded parameter has fewer than its shape suggests.
    trainable: bool


@dataclass(frozen=True)
class Model:
    layers: tuple[Layer, ...]
    parameters: tuple[Parameter, ...] | None  # None for a trace file, which does not name them.

    @property
    def owner_names(self) -> list[str]:
        return [*(layer.name for layer in self.layers), *BRACKETS]


@dataclass(frozen=True)
class Sample:
    """One step on one rank. docs/format.md describes each column."""

    step: int
    rank: int
    model: Model
    facts: Mapping[str, float]  # Figures of the step as a whole.
    ops: tuple[str, ...]  # ops[0] is "": the time between operators.
    work: Columns  # A row per (owner, phase, op).
    owners: Columns  # A row per layer, then one per bracket.
    calls: Columns  # A row per forward call, in the order of entry.
    shapes: tuple[Shapes, ...] = ()
    parameters: Columns = field(default_factory=dict)  # A row per parameter of the model.
    peak_by_kind: Columns = field(default_factory=dict)  # A row per memory kind.
    peak_by_phase: Columns = field(default_factory=dict)  # A row per phase.
    timeline: Columns = field(default_factory=dict)
    tensors: Columns = field(default_factory=dict)  # A row per (owner, tensor kind).
    notes: tuple[str, ...] = ()


TABLES = ("work", "owners", "calls", "parameters", "peak_by_kind", "peak_by_phase", "timeline", "tensors")
LISTS = ("model", "ops", "shapes", "notes")


@dataclass(frozen=True)
class Run:
    device: str = "cpu"
    device_name: str | None = None
    peak_flops: float | None = None
    torch_version: str | None = None
    world_size: int = 1
    samples_taken: int = 0  # More than are kept, once a long run has been thinned.
    skipped: tuple[tuple[int, str], ...] = ()  # The latest steps that were due but not kept, and why.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProfileData:
    run: Run = field(default_factory=Run)
    samples: tuple[Sample, ...] = ()  # By rank, then step.

    @property
    def steps(self) -> list[int]:
        return sorted({sample.step for sample in self.samples})

    @property
    def ranks(self) -> list[int]:
        return sorted({sample.rank for sample in self.samples})

    def select(self, rank: int | None = None, step: int | None = None) -> ProfileData:
        if rank is not None and self.samples and rank not in self.ranks:
            raise ValueError(f"rank={rank!r} has no samples; the ranks are {self.ranks}")
        samples = tuple(s for s in self.samples if rank in (None, s.rank) and step in (None, s.step))
        if step is not None and not samples:
            raise ValueError(f"step={step!r} was not sampled; see Profile.steps")
        return ProfileData(self.run, samples)
