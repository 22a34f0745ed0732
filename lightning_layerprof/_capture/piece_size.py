"""Estimates how many events torch holds, so that a recording can be cut before it takes too much memory.

torch has no running count. It keeps about 380 bytes for each event while it records, and ten times that once it stops.
"""

from __future__ import annotations

from time import perf_counter_ns, process_time_ns

import torch
from torch import nn

from . import heap

USUAL_EVENTS = 60_000
"""A piece is cut at the next opportunity once it may have this many."""

MOST_EVENTS = 200_000
"""A sample is given up once a piece that cannot be cut may have this many."""

EVENTS_PER_NODE = 14  # What the backward pass of a step has, for each node that autograd made.
EVENTS_PER_CALL = 8  # The least that a call of a layer has.
_BYTES_PER_EVENT, _LEAST_NS_PER_EVENT = 380, 400
_LOOK_EVERY_NS = 10**7
# Reading the events of more than this would take over 1 GiB.
MOST_FORWARD_NODES = 50_000
_MOST_RNN_STEPS = 5000  # Time steps, of all layers and directions together.


def is_too_long_to_record(module: nn.Module, inputs: list[torch.Tensor]) -> bool:
    """Returns whether a layer's call would record too many events before anything could interrupt it.

    Of torch's own layers only an RNN can. Without a fused kernel, it loops over its time steps in C++.
    """
    if not isinstance(module, nn.RNNBase) or not inputs or (x := inputs[0]).dim() < 2:
        return False
    is_packed = len(inputs) > 1 and inputs[1].dtype is torch.int64
    is_plain_lstm = isinstance(module, nn.LSTM) and not is_packed and not module.proj_size
    has_onednn = x.is_cpu and x.dtype is not torch.float64 and torch.backends.mkldnn.is_available()
    if (x.is_cuda and torch.backends.cudnn.enabled) or (is_plain_lstm and (x.is_mps or has_onednn)):
        return False
    steps = len(inputs[1]) if is_packed else x.shape[-2 if module.batch_first else 0]
    return steps * module.num_layers * (1 + module.bidirectional) > _MOST_RNN_STEPS


class SizeWatch:
    """An upper estimate for one piece. Events take both time and heap, so the lesser of the two limits their number."""

    def __init__(self) -> None:
        self.events = 0
        self.bare_events = 0  # Of those, what came steadily since the last layer call, as from a loop of operators.
        self._cpu_ns, self._wall_ns = process_time_ns() - _LOOK_EVERY_NS // 2, perf_counter_ns()  # At the last look.
        self._sizes: tuple[int, int] | None = None

    def skip(self) -> None:
        """Leaves the time since the last look out of the estimate."""
        self._cpu_ns, self._sizes = process_time_ns(), None

    def look(self, is_in_python: bool) -> None:
        """Brings the estimate up to date. `is_in_python` is False inside autograd's engine and in compiled code."""
        cpu_ns, wall_ns = process_time_ns(), perf_counter_ns()
        if cpu_ns - self._cpu_ns < _LOOK_EVERY_NS:
            return
        # Many threads may compute, but only one makes events at a time.
        elapsed = min(cpu_ns - self._cpu_ns, wall_ns - self._wall_ns)
        before, self._sizes = self._sizes, (heap.process_bytes(), heap.malloc_bytes())
        self._cpu_ns, self._wall_ns = cpu_ns, wall_ns
        if before is None:
            return
        by_heap = max(0, *(now - then for now, then in zip(self._sizes, before, strict=True))) // _BYTES_PER_EVENT
        by_time = elapsed // _LEAST_NS_PER_EVENT
        self.events += min(by_heap, by_time)
        # What grew faster than events can, or at a stroke, was a tensor.
        self.bare_events += by_heap if is_in_python and by_heap <= by_time else 0
