"""The flat list of a recording's events. Only it has kernels, device events and some of an operator's arguments."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from ..._events import RUNTIME_CALL, Kernel, TimeSource
from ..devices import Device
from ..marks import PREFIX

# These name an accelerator as their device too.
_NO_WORK = ("[memory]", "[OutOfMemory]", "Stream Sync", "Event Sync", "Context Sync", "Stream Wait Event", PREFIX)


class FlatEvents:
    """Looks things up in the flat list. It is fetched only when it is needed, as that costs much."""

    def __init__(self, results: Any, device: Device, time_source: TimeSource) -> None:
        self._results = results
        self._device = device
        self.kernels: list[Kernel] = []
        self.foreign_calls: set[int] = set()  # The correlation ids of runtime calls from unrecorded threads.
        if time_source is TimeSource.KERNELS:
            self._by_number = self._read_with_kernels()

    @cached_property
    def _by_number(self) -> dict[int, Any]:
        return {event.correlation_id(): event for event in self._results.events()}

    def _read_with_kernels(self) -> dict[int, Any]:
        on_devices = []
        on_host, any_linked, cpu = {}, False, vars(torch.autograd)["DeviceType"].CPU
        for event in self._results.events():
            name, number = event.name(), event.correlation_id()
            if event.device_type() != cpu:
                if not name.startswith(_NO_WORK) and not event.is_user_annotation():
                    on_devices.append(event)
            elif "::" in name:  # The runtime numbers its own calls, and those numbers collide with torch's.
                on_host[number] = event
            elif RUNTIME_CALL.match(name):
                # All that a recorded thread calls lies in some range, and is linked to it.
                if event.linked_correlation_id():
                    any_linked = True
                else:
                    self.foreign_calls.add(number)
        if not any_linked:
            self.foreign_calls.clear()
        followed = self._followed_ids(on_devices)
        self.kernels = [
            Kernel(event.name(), start := event.start_ns(), start + event.duration_ns(), event.correlation_id())
            for event in on_devices
            if event.device_index() in followed
        ]
        return on_host

    def _followed_ids(self, kernels: list[Any]) -> set[int]:
        """Returns the ids that the tracer has for the run's devices."""
        if not torch.version.hip:
            return {device.index for device in self._device.all}
        # ROCm's tracer numbers CPU sockets and hidden GPUs too, so its ids do not follow from torch's indices.
        # The run's devices are then those that the recorded threads gave work to.
        ours = [kernel for kernel in kernels if kernel.linked_correlation_id()]
        return {kernel.device_index() for kernel in ours or kernels}

    def lists_of(self, number: int) -> list[Any]:
        """Returns an operator's arguments, with its lists of integers."""
        return self._by_number[number].concrete_inputs() if number in self._by_number else []

    def forward_thread_of(self, number: int) -> int | None:
        """Returns the thread on which a backward node was made."""
        return (self._by_number[number].fwd_thread_id() or None) if number in self._by_number else None

    def elapsed_ns(self, number: int) -> int:
        """Returns the time between the two events that torch put on the device around a range."""
        recorded = self._by_number.get(number)
        return 0 if recorded is None else max(0, 1000 * int(getattr(recorded, self._device.elapsed_method)()))
