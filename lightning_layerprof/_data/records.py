"""What a profile consists of. Only self costs are stored; every total is derived from them."""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias

from msgspec import Meta

if TYPE_CHECKING:
    Numbers: TypeAlias = array[Any]
else:
    Numbers = array

Columns: TypeAlias = Mapping[str, Numbers]
"""Arrays of one length, never changed once stored. A column that is absent is unknown."""

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
RAGGED = -1  # The size of a nested tensor along an axis in which its parts differ.

Finite: TypeAlias = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]

# The values of these enums are part of the file format. Their members are also names of this module, as those of
# `re.RegexFlag` are, because loops over a million events cannot afford to look each one up in its class.


class Bracket(IntEnum):
    """An owner of costs that is no layer. A layer's number is its index, so these index the tail of the same array."""

    OUTSIDE = -6
    DATA_OWNER = -5
    COMMUNICATION_OWNER = -4
    CALLBACKS_OWNER = -3
    IDLE_OWNER = -2
    UNATTRIBUTED = -1


OUTSIDE, DATA_OWNER, COMMUNICATION_OWNER, CALLBACKS_OWNER, IDLE_OWNER, UNATTRIBUTED = Bracket
BRACKETS = ("(outside layers)", "(data)", "(communication)", "(callbacks)", "(idle)", "(unattributed)")


class Phase(IntEnum):
    """The part of a step in which something happens."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    RECOMPUTE = 3
    OPTIMIZER = 4
    COMMUNICATION = 5
    CALLBACKS = 6
    OTHER = 7
    IDLE = 8


DATA, FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER, COMMUNICATION, CALLBACKS, OTHER, IDLE = Phase
PHASES = tuple(phase.name.lower() for phase in Phase)
MODEL_PHASES = (FORWARD, BACKWARD, RECOMPUTE)
COUNTED_PHASES = (*MODEL_PHASES, OPTIMIZER)  # Their operators' arithmetic and bytes are counted.
WAITING_PHASES = (COMMUNICATION, IDLE)


class MemoryKind(IntEnum):
    """What a block of memory holds. The kinds before `ACTIVATIONS` are the model's state."""

    PARAMETERS = 0
    BUFFERS = 1
    GRADIENTS = 2
    OPTIMIZER_STATE = 3
    ACTIVATIONS = 4
    TEMPORARIES = 5
    UNTRACKED = 6


PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, TEMPORARIES, UNTRACKED = MemoryKind
MEMORY_KINDS = tuple(kind.name.lower().replace("_", " ") for kind in MemoryKind)


class TensorKind(IntEnum):
    """The tensors of a layer that `tensor_stats` describes."""

    WEIGHT = 0
    OUTPUT = 1
    GRAD = 2


WEIGHT, OUTPUT, GRAD = TensorKind
TENSOR_KINDS = tuple(kind.name.lower() for kind in TensorKind)


class WorkFlag(IntEnum):
    """The bits that say why a row of work is estimated or incomplete."""

    SHARED = 1  # The time is a share of an operator that served several layers.
    NO_FORMULA = 2  # Some arithmetic was not counted.
    UNKNOWN_MACS = 4
    UNKNOWN_READ = 8
    UNKNOWN_WRITTEN = 16
    ESTIMATED_FLOPS = 32
    LOST_KERNELS = 64
    NO_ARGUMENTS = 128  # With NO_FORMULA: what a formula would need was not recorded, as a note explains.


SHARED, NO_FORMULA, UNKNOWN_MACS, UNKNOWN_READ, UNKNOWN_WRITTEN, ESTIMATED_FLOPS, LOST_KERNELS, NO_ARGUMENTS = WorkFlag


class OwnerFlag(IntEnum):
    """The bits that say why some of a layer's figures are unknown."""

    OPAQUE = 1  # It ran where no hook can see, and an ancestor has its costs.
    UNCOUNTED = 2  # Compiled code may have called it without leaving a trace.
    ON_OTHER_DEVICE = 4  # Its memory is on an accelerator other than the run's main one.


OPAQUE, UNCOUNTED, ON_OTHER_DEVICE = OwnerFlag


class StepFlag(IntEnum):
    """The bits that describe a timed step."""

    SAMPLED = 1
    SLOW = 2
    EXPECTED_SLOW = 4  # It warmed up, compiled or began an epoch.
    KEPT_EXTRA = 8  # Thinning would have dropped it, so it is no part of an unbiased statistic.
    EPOCHS_FIRST = 16


SAMPLED, SLOW, EXPECTED_SLOW, KEPT_EXTRA, EPOCHS_FIRST = StepFlag


class PlaceKind(IntEnum):
    """The kinds of place in the user's code that time is charged to."""

    LINE = 0
    CALLBACK = 1


LINE, CALLBACK = PlaceKind

TRAIN = "train"
STAGES = (TRAIN, "validate", "test", "predict")
CHECKPOINT, PROFILER, REST = "checkpoint", "profiler", "other"  # What else a run's wall time goes to.

# What `Run.switched_on` may have.
NO_WORKERS, PERSISTENT_WORKERS, GC_FREEZE, EXPANDABLE = "no workers", "persistent_workers", "gc.freeze", "expandable"

PRODUCT_DTYPES = ("", "float32", "bfloat16", "float16", "float64", "float8", "int8", "complex64", "complex128", "other")


def integers(values: Iterable[int]) -> Numbers:
    return array("q", values)


def floats(values: Iterable[float]) -> Numbers:
    return array("d", values)


def columns_of(names: Sequence[str], rows: Sequence[Sequence[int]]) -> dict[str, Numbers]:
    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    return {name: integers(column) for name, column in zip(names, columns, strict=True)}


def batch_length(batch: Shapes) -> int:
    """Returns a number that grows with the size of each example in a batch, and not with how many there are."""
    return math.prod([size for shape in batch for size in shape[1:] if size > 0])


def batch_elements(batch: Shapes) -> int:
    """Returns the elements of all of a batch's tensors. A ragged axis counts as 1."""
    return sum(abs(math.prod(shape)) for shape in batch)


class Layer(NamedTuple):
    name: str
    type: str
    parent: int  # Below the layer's own index; -1 for the root.
    device: str | None = None
    is_time_first: bool = False  # It has `batch_first=False`.


class Parameter(NamedTuple):
    name: str
    layer: int
    shape: tuple[int, ...] | None  # None until a lazy module has run.
    dtype: str
    nbytes: int  # On this rank, so a sharded parameter has fewer than its shape suggests.
    trainable: bool


@dataclass(frozen=True)
class Model:
    """The tree of layers, in which a parent comes before its children, and their parameters."""

    layers: tuple[Layer, ...]
    parameters: tuple[Parameter, ...] | None  # None for a trace file, which does not name them.

    @property
    def owner_names(self) -> list[str]:
        return [*(layer.name for layer in self.layers), *BRACKETS]


@dataclass(frozen=True)
class Facts:
    """Figures of a sampled step as a whole. None is unknown."""

    wall_ns: int | None = None
    unprofiled_ns: int | None = None  # Of the unsampled steps just before it.
    cpu_percent: Finite | None = None
    rss_bytes: int | None = None
    peak_bytes: int | None = None
    peak_phase: int | None = None
    activation_bytes: int | None = None
    reserved_bytes: int | None = None  # The most that an accelerator's allocator has held.
    foreign_bytes: int | None = None  # In use on that device outside torch's allocator.
    overlap_ns: int | None = None
    hidden_communication_ns: int | None = None
    launches: int | None = None
    lost_launches: int | None = None
    data_measured: bool = False
    time_estimated: bool = False
    operators_merged: bool = False
    skipped_update: bool = False  # The gradients were computed, but no optimizer stepped.
    has_unseen_threads: bool = False  # Some layers ran on threads that torch does not record.
    batch_elements: int | None = None  # Of all the step's micro-batches, as the timer counts them.
    padding: Finite | None = None  # The share of zeros in the batch's attention mask.
    machine_ns: int | None = None  # What a small fixed workload took just after the step.


@dataclass(frozen=True)
class Sample:
    """One step on one rank. docs/format.md describes each column."""

    step: int
    rank: int
    model: Model
    facts: Facts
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
    stage: str = TRAIN
    is_extra: bool = False  # Taken off the schedule, for a stall or a larger batch, and so no part of any mean.
    batch: Shapes = ()
    texts: tuple[str, ...] = ()  # What `places` and `labels` refer to.
    places: Columns = field(default_factory=dict)  # A row per (line of code or callback, owner).
    labels: Columns = field(default_factory=dict)  # A row per (the user's range, phase).
    weight: float = 1  # In a mean. An analysis works it out from the steps that the sample stands for; it is not saved.


TABLES = tuple("work owners calls parameters peak_by_kind peak_by_phase timeline tensors places labels".split())
LISTS = ("model", "ops", "shapes", "notes", "batch", "texts")


@dataclass(frozen=True)
class SeenBatch:
    """The shapes of a batch that the timer saw, and the step that had it."""

    step: int
    shapes: Shapes


@dataclass(frozen=True)
class Timing:
    """What the step timer knows of the whole run."""

    steps: Columns = field(default_factory=dict)  # A row per step, until thinning sets in.
    stride: Annotated[int, Meta(ge=1)] = 1  # Thinning has kept one step in so many.
    stage_ns: Mapping[str, int] = field(default_factory=dict)
    stage_steps: Mapping[str, int] = field(default_factory=dict)
    # By stage, as `batch_length` has it: of all steps, and of the sampled ones.
    longest_batch: Mapping[str, SeenBatch] = field(default_factory=dict)
    longest_sampled_batch: Mapping[str, SeenBatch] = field(default_factory=dict)
    timer_ns: int = 0  # The part of the profiler's time that went to timing every step.


@dataclass(frozen=True)
class Footprint:
    """Every block of memory in the training sample with the highest peak. Times are positions among its moments."""

    step: int
    model: Model
    facts: Facts
    batch: Shapes
    moments: Annotated[int, Meta(ge=1, le=10**8)]  # How many allocations and frees the step had.
    blocks: Columns
    calls: Columns
    inputs: Columns  # A row per (call, block that it was given).
    phases: Columns  # A row per stretch of one phase.
    # The power of the batch size that each block grows with, at least and at most. There is a column for each number
    # that the batch size may be, and none in a footprint of format version 2.
    least_growth: Columns = field(default_factory=dict)
    most_growth: Columns = field(default_factory=dict)
    devices: tuple[str, ...] = ()  # What the blocks' `device` column refers to.
    uncounted_bytes: int = 0  # Tensors that grow with the batch, but that are older than the step and in no block.


# On one thread of a CPU, torch hands a 1x1 convolution to oneDNN only from this batch size on, and that makes copies
# which the sampled step did not. A footprint has those blocks too, with these numbers in place of the powers 0 and 1.
LARGE_BATCH = 16
FIXED_AT_LARGE_BATCH, GROWING_AT_LARGE_BATCH = 3, 4
FOOTPRINT_TABLES = ("blocks", "calls", "inputs", "phases", "least_growth", "most_growth")


@dataclass(frozen=True)
class Ceilings:
    """The best that the device was measured to do."""

    flops_per_s: Mapping[str, Finite]  # Of matrix products, by dtype.
    bytes_per_s: Finite


VARIABLE, UNKNOWN_HOLDER = "variable", "unknown"  # The kinds of holder that are not among MEMORY_KINDS.
MOST_GRAPH_NODES = 100_000  # A census follows a holder's graphs no further.


@dataclass(frozen=True)
class Holder:
    """Something that keeps tensors alive, such as a variable or the optimizer."""

    name: str
    kind: str
    nbytes: int
    tensors: int = 0  # Tensors that share their storage count as one.
    place: str = ""  # For a local variable, the line that its function was at.
    graph_bytes: int = 0  # The part that autograd has saved in graphs which the holder keeps alive.
    graph_nodes: int = 0
    growth: Finite | None = None  # Bytes a step, since the census before.

    @property
    def key(self) -> tuple[str, str]:
        """Identifies it from one census to the next, between which its function may move to another line."""
        return self.name, self.place.rpartition(":")[0]

    @property
    def title(self) -> str:
        """Its name, with the place of a local variable."""
        return f"{self.name} at {self.place}" if self.place else self.name


@dataclass(frozen=True)
class Census:
    """The live tensors of one device at one moment. Its holders add up to the memory in use."""

    step: int | None  # None after the run's last step.
    device: str
    holders: tuple[Holder, ...]  # Largest first.

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        return sum(holder.nbytes for holder in self.holders)


@dataclass(frozen=True)
class Leak:
    """Memory that kept growing from one step to another."""

    holder: Holder | None  # None if the growth is not in tensors or their graphs.
    device: str
    first_step: int
    last_step: int
    bytes_per_step: Finite
    full_at: int | None = None  # About the step at which memory will run out.


OTHER_PARAMETERS = "other parameters are trained"  # The cause of a phase that both the timer and the samples can show.


class RunPhase(NamedTuple):
    """The start of a stretch of training that is unlike the one before."""

    step: int
    cause: str


@dataclass(frozen=True)
class OutOfMemory:
    """Where a run ran out of memory, and what held the memory then. The run's census is of that moment."""

    step: int | None
    stage: str
    phase: str | None
    layer: str | None
    batch: Shapes
    by_kind: Mapping[str, int]
    holders: Mapping[str, int]  # Those that hold most, largest first.
    allocated: int | None = None
    reserved: int | None = None
    requested: int | None = None  # The allocation that failed.
    usual_batch: Shapes = ()
    was_evaluating: bool = False  # The model was in evaluation mode.


@dataclass(frozen=True)
class Run:
    """What is known of a run apart from its steps."""

    id: str | None = None  # Tells this run's profile from another's. A resumed run keeps it.
    device: str = "cpu"
    device_name: str | None = None
    capacity_bytes: int | None = None  # Of the accelerator.
    peak_flops: Finite | None = None
    torch_version: str | None = None
    world_size: int = 1
    samples_taken: int = 0  # In training. More than are kept, once a long run has been thinned.
    skipped: tuple[tuple[int, str], ...] = ()  # The latest steps that were due but not kept, and why.
    notes: tuple[str, ...] = ()
    why_no_sample: str | None = None  # The end of the sentence "No sample, as ...".
    checkpoints: tuple[str, ...] = ()  # Fingerprints of the latest that a Hugging Face Trainer saved.
    every_n_steps: int | None = None  # None if it is automatic, too.
    ceilings: Ceilings | None = None
    setup_ns: int = 0  # The part of our time that more samples would not add to: measuring the ceilings.
    out_of_memory: OutOfMemory | None = None
    phases: tuple[RunPhase, ...] = ()  # All but the first.
    census: Census | None = None  # The latest.
    leak: Leak | None = None
    switched_on: tuple[str, ...] = ()  # Settings that a finding would otherwise advise.
    is_estimate: bool = False  # Nothing ran: the step was worked out on fake tensors.


@dataclass(frozen=True)
class ProfileData:
    """All that a profile stores."""

    run: Run = field(default_factory=Run)
    samples: tuple[Sample, ...] = ()  # By rank, then stage, then step.
    timing: Timing = field(default_factory=Timing)
    footprint: Footprint | None = None

    @property
    def steps(self) -> list[int]:
        return sorted({sample.step for sample in self.samples})

    @property
    def ranks(self) -> list[int]:
        return sorted({sample.rank for sample in self.samples})

    @property
    def stages(self) -> list[str]:
        sampled = {sample.stage for sample in self.samples}
        return [stage for stage in STAGES if stage in sampled]

    def select(self, rank: int | None = None, step: int | None = None, stage: str | None = None) -> ProfileData:
        """One stage, by default the first. Extra samples are left out, unless `step` names one or they are all."""
        if rank is not None and self.samples and rank not in self.ranks:
            raise ValueError(f"rank={rank!r} has no samples; the ranks are {self.ranks}")
        stage = stage or next(iter(self.stages), TRAIN)
        samples = [s for s in self.samples if s.stage == stage and rank in (None, s.rank) and step in (None, s.step)]
        if step is not None and not samples:
            raise ValueError(f"step={step!r} was not sampled; see Profile.steps")
        scheduled = [sample for sample in samples if not sample.is_extra]
        return replace(self, samples=tuple(scheduled if scheduled and step is None else samples))
