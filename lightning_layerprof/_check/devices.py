"""The device under test, reached through torch alone so that the measures stay independent of the profiler's."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable

import torch


def choose(name: str | None) -> torch.device:
    """Returns the named device, or else the best one present."""
    if name is None:
        best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        name = "cpu" if best is None else best.type
    try:
        probe = torch.ones(1, device=name)
        probe.item()
    except Exception as error:  # Each backend has its own kind.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"cannot compute on --device {name}: {reason}") from error
    return probe.device


def name_of(device: torch.device) -> str:
    """Returns the device's product name, or the machine's architecture if torch has none."""
    module = torch.get_device_module(device)
    return str(module.get_device_name(device)) if hasattr(module, "get_device_name") else platform.machine()


def has_kernel_times(device: torch.device) -> bool:
    """Returns whether a profile on this device has the kernels' times, and not just the host's."""
    return device.type not in ("cpu", "mps", "xpu", "mtia", "hpu", "xla")


def synchronize(device: torch.device) -> None:
    """Waits until the device has finished its queued work."""
    if device.type == "mps":
        torch.mps.synchronize()
    else:
        torch.get_device_module(device).synchronize(device)


def wall_ms(function: Callable[[], object], device: torch.device) -> float:
    """Returns the wall time of one call, including the work that it queued on the device."""
    synchronize(device)
    began = time.perf_counter()
    function()
    synchronize(device)
    return 1000 * (time.perf_counter() - began)


def event_ms(function: Callable[[], object], device: torch.device, runs: int = 5) -> float:
    """Returns the device's time for one run.

    A first run keeps it busy, so that it need not wait for the others' launches.
    """
    module = torch.get_device_module(device)
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    with module.device(device):
        function()
        start.record()
        for _ in range(runs):
            function()
        end.record()
        end.synchronize()
    return float(start.elapsed_time(end)) / runs
