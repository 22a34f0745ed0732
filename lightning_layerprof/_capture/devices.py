"""All that differs between devices. Each answers through its own module of torch, such as `torch.cuda`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, supported_activities

from .._events import TimeSource

_UNTIMED = ("mps", "xpu", "mtia", "hpu", "xla")  # Any other but CUDA is a backend from outside torch.


class Allocator(NamedTuple):
    """An allocator's bytes. The peaks are the highest since the process began, or since the user last reset them."""

    allocated: int
    reserved: int
    peak: int
    reserved_peak: int


class Device:
    """The device of a run, with the others of its type that hold a part of the model."""

    def __init__(self, main: torch.device, others: Iterable[torch.device] = ()) -> None:
        self.is_accelerator = main.type not in ("cpu", "meta")
        self._module: Any = getattr(torch, main.type, None) if self.is_accelerator else None
        if main.index is None and hasattr(self._module, "current_device"):
            main = torch.device(main.type, self._module.current_device())
        self.main = main if self.is_accelerator else torch.device(main.type)
        self.all = {self.main, *(other for other in others if other.type == main.type)}
        self.reports_memory = main.type == "cpu" or hasattr(self._module, "memory_stats_as_nested_dict")
        self.elapsed_method = "cuda_elapsed_us" if main.type == "cuda" else "privateuse1_elapsed_us"

    @property
    def name(self) -> str | None:
        """The maker's name of an accelerator."""
        return str(self._module.get_device_name(self.main)) if hasattr(self._module, "get_device_name") else None

    def time_source(self, avoided: Collection[TimeSource]) -> TimeSource:
        """Returns the best way to time it, of those that are not avoided."""
        if not self.is_accelerator:
            return TimeSource.HOST if self.main.type == "cpu" else TimeSource.NONE
        activity = ProfilerActivity.CUDA if self.main.type == "cuda" else ProfilerActivity.PrivateUse1
        sources = [TimeSource.KERNELS] * (activity in supported_activities()) + [TimeSource.EVENTS]
        usable = (source for source in sources if source not in avoided and self.main.type not in _UNTIMED)
        return next(usable, TimeSource.HOST_ONLY)

    def not_current(self) -> set[torch.device]:
        """Returns the devices that events cannot time. torch puts them on the current one, wherever the work is."""
        current = self._module.current_device() if hasattr(self._module, "current_device") else self.main.index
        return {device for device in self.all if device.index != current}

    def is_capturing_graph(self) -> bool:
        """Returns whether a CUDA graph is being captured, during which nothing of ours may touch the device."""
        module = self._module
        return (
            hasattr(module, "is_current_stream_capturing")
            and module.is_initialized()
            and module.is_current_stream_capturing()
        )

    def capacity_bytes(self) -> int | None:
        """Returns all the memory that an accelerator offers, which is a little less than its nominal size."""
        return min(self._module.mem_get_info(each)[1] for each in self.all) if self._tells_capacity else None

    def room_bytes(self) -> int | None:
        """Returns what an accelerator has to spare at the highest peak so far."""
        capacity, allocator = self.capacity_bytes(), self.allocator()
        return capacity and allocator and max(0, capacity - (self.foreign_bytes() or 0) - allocator.peak)

    @property
    def _tells_capacity(self) -> bool:
        return self.reports_memory and hasattr(self._module, "mem_get_info")

    def synchronize(self) -> None:
        """Waits for all queued work, unless a graph is being captured."""
        for device in self.all if hasattr(self._module, "synchronize") and not self.is_capturing_graph() else ():
            self._module.synchronize(*[device] * (device.type != "mps"))

    def allocator(self) -> Allocator | None:
        """Returns the figures of an accelerator's allocator, without waiting for the device."""
        if not (self.is_accelerator and self.reports_memory):
            return None
        if not (figures := self._module.memory_stats_as_nested_dict(self.main)):
            return None
        allocated, reserved = figures["allocated_bytes"]["all"], figures["reserved_bytes"]["all"]
        return Allocator(allocated["current"], reserved["current"], allocated["peak"], reserved["peak"])

    def largest_cached_block(self, at_most: int) -> int:
        """The most that one large tensor can get without reserving more. `at_most` if the allocator does not tell."""
        try:
            segments = self._module.memory_snapshot()
            # The driver's handle, by which a snapshot names a stream. Its public name differs by backend.
            stream = self._module.current_stream(self.main)._as_parameter_.value or 0
        except (AttributeError, RuntimeError):  # cudaMallocAsync raises.
            return at_most
        free = (
            block["size"]
            for segment in segments
            # A block serves only the stream that it was made for. Other pools belong to CUDA graphs.
            if (segment["device"], segment["stream"]) == (self.main.index, stream)
            and not any(segment["segment_pool_id"])
            for block in segment["blocks"]
            if segment["segment_type"] == "large" and block["state"] == "inactive"
        )
        return min(at_most, max(free, default=0))

    def foreign_bytes(self) -> int | None:
        """Returns what is in use outside torch's allocator: the context, libraries and other processes."""
        allocator = self.allocator()
        if allocator is None or not self._tells_capacity:
            return None
        free, total = self._module.mem_get_info(self.main)
        return max(0, int(total - free - allocator.reserved))
