"""A layer's time, against the device's events or a planted delay."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from . import devices
from .outcome import Outcome, figure, is_close, judged, not_applicable, retried
from .training import Training, heavy_model, rows_of

_TOLERANCE = 0.15
_SAMPLES = 5
_DELAY_S = 0.04
_NO_KERNELS = "this device has only the host's times"


class _Delay(torch.autograd.Function):
    """Sleeps in forward and backward, and notes how long that really took."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, sleep: Callable[[str], None]) -> torch.Tensor:
        """Sleeps, and returns a copy of `x`."""
        context.sleep = sleep
        sleep("forward")
        return x.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Sleeps, and passes the gradient on."""
        context.sleep("backward")
        return gradients[0], None


class _Delayed(nn.Module):
    """Acts as a layer of known duration, and keeps the time of each sleep in `slept_ms`."""

    def __init__(self) -> None:
        super().__init__()
        self.slept_ms: dict[str, list[float]] = {"forward": [], "backward": []}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Returns a copy of `x` after the delay."""
        delayed: torch.Tensor = _Delay.apply(x, self._sleep)
        return delayed

    def _sleep(self, phase: str) -> None:
        began = time.perf_counter()
        time.sleep(_DELAY_S * (2 if phase == "backward" else 1))
        self.slept_ms[phase].append(1000 * (time.perf_counter() - began))


def layer_time(device: torch.device, phase: str) -> Outcome:
    """Checks a layer's time in one phase against the device's events, or else against a known delay."""
    return retried(partial(_against_events if devices.has_kernel_times(device) else _against_delay, device, phase))


def layer_time_by_events(device: torch.device) -> Outcome:
    """Checks a layer's forward time under `cuda_events=True` against the device's events."""
    if not devices.has_kernel_times(device):
        return not_applicable(_NO_KERNELS)
    return retried(partial(_against_events, device, "forward", cuda_events=True))


def kernel_coverage(device: torch.device) -> Outcome:
    """Checks that the kernel of every launch was recorded."""
    if not devices.has_kernel_times(device):
        return not_applicable(_NO_KERNELS)
    found = Training(*heavy_model(device)).record().total("kernel_coverage")
    return judged(found == 1, f"{figure(found, digits=3)} of the launches have their kernel, expected 1")


def _against_events(device: torch.device, phase: str, cuda_events: bool = False) -> Outcome:
    model, x = heavy_model(device)
    profile = Training(model, x).record(_SAMPLES, cuda_events=cuda_events)
    least, ours, most = (rows_of(profile, stat)["2"][f"{phase}_ms"] for stat in ("min", "median", "max"))
    layer, hidden = model[2], model[:2](x).detach().requires_grad_()
    output = layer(hidden)
    wanted = (hidden, *layer.parameters())
    backward = partial(torch.autograd.grad, output, wanted, torch.randn_like(output), retain_graph=True)
    run = partial(layer, hidden) if phase == "forward" else backward
    theirs = [devices.event_ms(run, device) for _ in range(_SAMPLES)]
    ranges_meet = (
        ours is not None and least <= max(theirs) * (1 + _TOLERANCE) and most >= min(theirs) * (1 - _TOLERANCE)
    )
    return _compare(ours, "by events", statistics.median(theirs), may_be_noise=ranges_meet)


def _against_delay(device: torch.device, phase: str) -> Outcome:
    delayed = _Delayed()
    model = nn.Sequential(nn.Linear(8, 8), delayed, nn.Linear(8, 8)).to(device)
    x = torch.randn(4, 8).to(device)
    passes_ms: dict[str, list[float]] = {"forward": [], "backward": []}

    def backward() -> None:
        began = time.perf_counter()
        loss = model(x).sum()
        turned = time.perf_counter()
        loss.backward()
        passes_ms["backward"].append(1000 * (time.perf_counter() - turned))
        passes_ms["forward"].append(1000 * (turned - began))

    ours = rows_of(Training(model, x, backward).record(_SAMPLES))["1"][f"{phase}_ms"]
    slept, whole_pass = (statistics.median(times[phase][-_SAMPLES:]) for times in (delayed.slept_ms, passes_ms))
    # Another program can hold the layer up outside its sleep, but not for longer than the whole pass took.
    return _compare(ours, "planted", slept, may_be_noise=ours is not None and slept <= ours <= whole_pass)


def _compare(ours: float | None, source: str, reference: float, may_be_noise: bool) -> Outcome:
    figures = f"{figure(ours, 'ms', 2)}, {source} {figure(reference, 'ms', 2)}, tolerance {_TOLERANCE:.0%}"
    return judged(is_close(ours, reference, _TOLERANCE), figures, may_be_noise=may_be_noise)
