"""One step's events, whatever recorded them. They are plain data: no live object of torch, and no callback.

Times are nanoseconds on one clock.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from ._costs import Arguments
from ._data.records import DATA, OPTIMIZER, Model, Phase, Shapes

_Detail = TypeVar("_Detail")

Interval: TypeAlias = tuple[int, int]


class Kind(enum.IntEnum):
    """What a span is. Each comment begins with the type of the span's `detail`, if it has one."""

    OP = 0  # Operands, if they were recorded.
    ALLOCATION = 1  # The span is an Allocation.
    LAYER = 2  # Call
    NODE = 3  # int: a backward node, with the thread of its forward operator if that is known.
    LAUNCH = 4  # int: a call to the device's runtime, with its correlation id.
    RANGE = 5  # Operands, if it has any. Only its children count.
    PHASE = 6  # PhaseRange
    COLLECTIVE = 7
    REGION = 8  # Code under torch.compile.
    FUSED = 9  # FusedKernel
    OWN = 10  # list[Held] or Batch, if it noted either. The profiler's own work, which is left out.
    FUNCTION = 11  # The forward pass of a custom autograd function.
    TRANSFER = 12  # A collective in flight on a worker thread.
    RELEASE = 13  # Release
    LABEL = 14  # The user's own `record_function`.


# As names of this module, because the walk tests them for every event.
(
    OP,
    ALLOCATION,
    LAYER,
    NODE,
    LAUNCH,
    RANGE,
    PHASE,
    COLLECTIVE,
    REGION,
    FUSED,
    OWN,
    FUNCTION,
    TRANSFER,
    RELEASE,
    LABEL,
) = Kind

NODE_PREFIX = "autograd::engine::evaluate_function: "
NEVER = 2**63
FOREIGN_THREAD = -1  # Of a runtime call that no recorded thread made.


class Span(Generic[_Detail]):
    """An event on the host. A reader may fill an operator's `children`; attribution nests all else by time."""

    __slots__ = ("children", "detail", "end", "inner_events", "kind", "name", "sequence", "start", "target", "thread")

    def __init__(
        self, kind: Kind, name: str, start: int, end: int, thread: int, detail: _Detail, sequence: int = -1
    ) -> None:
        self.kind = kind
        self.name = name
        self.start = start
        self.end = end
        self.thread = thread
        self.detail = detail
        self.sequence = sequence  # Autograd's counter: the number of a node, or of the next one that is made.
        self.children: Sequence[AnySpan] = ()
        self.inner_events = 0  # Of a live operator, with those that `children` leaves out.
        self.target: tuple[int, int] | None = None  # The first tensor's identity, and the address of its storage.

    def without_children(self) -> Span[_Detail]:
        """Returns a copy that keeps no other event alive."""
        return Span(self.kind, self.name, self.start, self.end, self.thread, self.detail)


AnySpan: TypeAlias = Span[Any]


class Allocation(Span[None]):
    """A block of memory is allocated or freed. A quarter of all events are these, so it has few fields."""

    __slots__ = ("address", "device", "nbytes", "total")
    kind, name, detail, sequence, inner_events, children = ALLOCATION, "[memory]", None, -1, 0, ()

    def __init__(self, time: int, thread: int, address: int, nbytes: int, device: str, total: int) -> None:
        self.start = self.end = time
        self.thread = thread
        self.address = address
        self.nbytes = nbytes  # Negative for a free.
        self.device = device
        self.total = total  # The allocator's own count afterwards. Not to be trusted on a CPU.


@dataclass(slots=True, eq=False)
class Operands:
    """An operator's arguments. Equal ones may be one object, and what follows from it is then worked out once."""

    values: Arguments


Operator: TypeAlias = Span[Operands | None]


@dataclass(slots=True)
class Call:
    """One call of a layer."""

    layer: int
    sequences: tuple[int, int] | None = None  # Autograd's counter at entry and exit.
    inputs: Shapes | None = None
    outputs: Shapes | None = None
    input_addresses: Sequence[int] = ()
    # The span is longer than the first and shorter than the second, and the differences are our wrapper's time.
    inner_ns: int = 0
    outer_ns: int = 0  # 0 if the call was not timed.


class PhaseRange(NamedTuple):
    """A stretch of the step that the loop, or checkpointing, says is in some phase."""

    phase: Phase
    layer: int | None = None  # For a recomputation, the layer that asked for it.
    callback: str = ""


@dataclass(slots=True)
class Release:
    """A block that was allocated before recording began is freed."""

    address: int
    hook_ns: int = 0


class Held(NamedTuple):
    """A storage that is known to be part of the model's state."""

    address: int
    nbytes: int
    kind: int
    owner: int
    device: str


class Kernel(NamedTuple):
    """A kernel, copy or memset."""

    name: str
    start: int
    end: int
    correlation: int


class Tick(NamedTuple):
    """Where the step's Python code was at one moment."""

    time: int
    line: str
    function: str
    held_ns: int = 0  # How long the look kept the interpreter's lock from the step.


class CompiledCall(NamedTuple):
    """A layer's call that the compiler inlined."""

    variable: str  # What the compiled function calls the object that `path` starts from.
    path: str
    type: str
    parent: int


class Share(NamedTuple):
    """What one inlined call, or the compiled function itself (-1), contributes to a kernel."""

    call: int
    weight: int
    recomputed: bool
    macs: int
    other_flops: int


class FusedKernel(NamedTuple):
    """One kernel call in compiled code, and the layers that it works for."""

    calls: tuple[CompiledCall, ...]  # Of the whole graph.
    shares: tuple[Share, ...]
    generated: bool  # Or else the call of an ordinary operator.
    callers: tuple[Call, ...] | None  # With a graph's first kernel: the running layers that have no span.


class Alias(NamedTuple):
    """What a path in the module tree leads to."""

    layer: int
    type: str
    has_row: bool  # Or else it is ignored, and `layer` is the ancestor that takes its costs.


class View(NamedTuple):
    """A tensor that an operator was given."""

    address: int  # Of its storage.
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def nbytes(self) -> int:
        """The size of its elements, as if none was repeated."""
        return math.prod(self.sizes) * self.itemsize


class BatchTensor(NamedTuple):
    """A tensor of a batch, and the storage that it lies in."""

    view: View
    offset: int  # In the storage, in elements.
    storage_bytes: int
    device: str


class Batch(NamedTuple):
    """The tensors that the loop handed to the step, or that an outermost layer was called with."""

    tensors: list[BatchTensor]
    is_certain: bool  # False for a later layer's inputs, which need not have the batch's dimension.


class Made(NamedTuple):
    """An allocation, with the shape that was asked for, if that was recorded."""

    address: int
    time: int
    shape: tuple[int, ...] | None


class Operation(NamedTuple):
    """An operator as a step in the flow of data."""

    name: str
    start: int
    end: int
    operands: Sequence[View]
    made: Sequence[Made]
    in_backward: bool
    dims: Sequence[int] = ()  # Those that it reduces or indexes, if it has such an argument.


class TimeSource(enum.Enum):
    """Where the times of a recording come from."""

    HOST = enum.auto()  # The device is the CPU.
    KERNELS = enum.auto()
    EVENTS = enum.auto()  # Pairs of the device's events stand in for kernels.
    HOST_ONLY = enum.auto()  # An accelerator that cannot be traced.
    SILENT = enum.auto()  # An accelerator whose tracer was asked, and delivered nothing.
    NONE = enum.auto()  # The meta device.
    FAKE = enum.auto()  # Fake tensors, which unlike the meta device's have their memory followed.


class RecordingCosts(NamedTuple):
    """Estimates of what a recording adds to the host's time."""

    event_ns: int = 0  # For each event that torch records.
    # Of our wrapper around one layer call, while its code is in the processor's caches.
    timed_wrapper_ns: int = 0  # The part that it measures itself.
    untimed_wrapper_ns: int = 0


@dataclass
class DeviceWork:
    """What an accelerator did during a recording."""

    kernels: list[Kernel] = field(default_factory=list)
    window: Interval | None = None  # If the device ran behind the host at the step's edges.
    earlier: list[Interval] = field(default_factory=list)  # Other steps' work that runs during this one.
    later: list[Interval] = field(default_factory=list)
    elapsed: dict[AnySpan, int] = field(default_factory=dict)  # Between a pair of events, where no kernel is traced.
    untimed: Collection[str] = ()  # Devices that hold a layer, but on which those events are not put.


@dataclass
class LiveModel:
    """What only a live step tells of its model."""

    aliases: Mapping[str, Alias] = field(default_factory=dict)
    why_unmapped: str = "a trace file holds none"  # Why compiled code may lack a map to its layers.
    on_other_threads: Collection[int] = ()  # Layers that were called where the profiler does not record.
    is_data_parallel: bool = False  # nn.DataParallel ran copies of the model on threads of its own.
    other_devices: Sequence[str] = ()  # The accelerators that hold a layer, besides the recording's own.
    scripted: Sequence[int] = ()  # Layers whose children run inside TorchScript, or are inlined in a graph.
    packed: Mapping[int, Shapes] = field(default_factory=dict)  # The weights that a quantized layer has packed.
    state_owners: Mapping[int, int] = field(default_factory=dict)  # By a tensor's identity or address.
    gradient_owners: Mapping[tuple[tuple[int, ...], int | None], int] = field(default_factory=dict)  # Shape, address.
    optimized: Mapping[int, int] = field(default_factory=dict)  # Elements that the optimizer updated, by layer.


@dataclass
class Recording:
    """The events of a step, or of one piece of a step that was recorded in several."""

    model: Model
    window: Span[PhaseRange]  # All of the step's own thread.
    spans: list[AnySpan]  # Of all threads, in any order.
    device: str = "cpu"
    time_source: TimeSource = TimeSource.HOST
    has_memory: bool = True
    has_arguments: bool = True  # False if the operators' shapes, or their other arguments, were not recorded.
    has_lost_operators: bool = False  # Some could not be read from a trace, and any step may lack them.
    has_all_operators: bool = False  # Also those below an operator that is counted whole, with their operands.
    costs: RecordingCosts = field(default_factory=RecordingCosts)
    device_work: DeviceWork = field(default_factory=DeviceWork)
    transfers: list[Interval] = field(default_factory=list)
    ticks: list[Tick] = field(default_factory=list)
    live: LiveModel = field(default_factory=LiveModel)
    is_last: bool = True  # Of its step's pieces.
    # A range that is open when a piece is cut goes on in the next piece. It contains the moment `cut_at` in the first,
    # and `resumed_at` in the second.
    resumed_at: int = -NEVER
    cut_at: int = NEVER


RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]")
_COLLECTIVES = (
    "c10d::",
    "_c10d_functional",
    "c10d_functional::",
    "nccl:",
    "record_param_comms",
    "FSDP::",
    "torch.distributed.ddp.reducer::",
    "torch::distributed::reducer::",
)
# Other libraries' collectives, but not those that are fused with arithmetic.
COLLECTIVE_NAME = re.compile(
    r"(?!.*(fuse|matmul|gemm|norm)).*(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce)", re.I
)
_REGIONS = ("Torch-Compiled Region", "## Call CompiledFxGraph", "CompiledFunctionBackward")
_OPERATOR = re.compile(r"\w+::\w+$")
_LIBRARY_RANGES = re.compile(
    r"\[pl\]|ProfilerStep|(Distributed|FullySharded)?DataParallel\.|Redistribute$|detach$|TorchDynamo|triton_"
    r"|.* \(dynamo_timed\)$"
)


@lru_cache(maxsize=8192)
def classify(name: str, is_annotation: bool = False) -> tuple[Kind, PhaseRange | None]:
    """The kind and detail of a host event. An annotation is a range that Python code opened."""
    if name.startswith(NODE_PREFIX):
        return NODE, None
    if name.startswith(_COLLECTIVES) or (_OPERATOR.match(name) and COLLECTIVE_NAME.match(name)):
        return COLLECTIVE, None
    if name.startswith(("gloo:", "mpi:")):
        return TRANSFER, None
    if name.startswith(("Optimizer.step#", "Optimizer.zero_grad#")):
        return PHASE, PhaseRange(OPTIMIZER)
    if name.startswith("enumerate(DataLoader)#"):
        return PHASE, PhaseRange(DATA)
    if name.startswith(_REGIONS):
        return REGION, None
    if is_annotation:
        return (RANGE if _LIBRARY_RANGES.match(name) else LABEL), None
    return (OP if _OPERATOR.match(name) else RANGE), None
