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
_MOST_TO_READ = 250_000  # Events.
_MOST_RNN_CELLS = 40_000  # Each has about 50 events.
_FORWARD_EVENTS_PER_NODE, _FEW_NODES = 5, 100


def is_too_long_to_record(module: nn.Module, inputs: list[torch.Tensor]) -> bool:
    """Returns whether a layer's call may record nearly 1 GiB before anything can interrupt it.

    Of torch's own layers only an RNN can. Off a GPU, it may loop over its time steps in C++.
    """
    if not isinstance(module, nn.RNNBase) or not inputs or inputs[0].is_cuda or inputs[0].dim() < 2:
        return False
    is_packed = len(inputs) > 1 and inputs[1].dtype is torch.int64
    steps = len(inputs[1]) if is_packed else inputs[0].shape[-2 if module.batch_first else 0]
    return steps * module.num_layers * (1 + module.bidirectional) > _MOST_RNN_CELLS


class SizeWatch:
    """An upper estimate for one piece. Events take both time and heap, so the lesser of the two limits their number."""

    def __init__(self) -> None:
        self.events = 0
        self.bare_events = 0  # Of those, what came steadily since the last layer call, as from a loop of operators.
        self._steady_bytes = self._most_steady_bytes = 0  # The same by malloc's count alone, and more strictly.
        self._cpu_ns, self._wall_ns = process_time_ns() - _LOOK_EVERY_NS // 2, perf_counter_ns()  # At the last look.
        self._sizes: tuple[int, int] | None = None

    def layer_begins(self) -> None:
        """Takes in a call of a layer, before which the piece could have been cut."""
        self.bare_events = self._steady_bytes = 0

    def is_too_large_to_read(self, nodes: int) -> bool:
        """Returns whether stopping torch's profiler would take over 1 GiB. `nodes` is how many autograd has made.

        What operators save for backward fills the heap as their events do, so the heap counts only with few nodes.
        """
        by_heap = self._most_steady_bytes // _BYTES_PER_EVENT if nodes < _FEW_NODES else 0
        return max(nodes * _FORWARD_EVENTS_PER_NODE, by_heap) > _MOST_TO_READ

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
        in_process, in_malloc = (now - then for now, then in zip(self._sizes, before, strict=True))
        by_heap, by_time = max(0, in_process, in_malloc) // _BYTES_PER_EVENT, elapsed // _LEAST_NS_PER_EVENT
        self.events += min(by_heap, by_time)
        # What grew faster than events can, or at a stroke, was a tensor.
        if is_in_python and by_heap <= by_time:
            self.bare_events += by_heap
            self._steady_bytes += in_malloc if 3 * by_heap <= 2 * by_time else 0
            self._most_steady_bytes = max(self._most_steady_bytes, self._steady_bytes)
