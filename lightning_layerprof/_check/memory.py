"""The step's memory peak, against the allocator's own and against an estimate."""

from __future__ import annotations

import gc

import torch
from torch import nn

from .._data.records import UNTRACKED
from .._integrations.estimate.api import estimate
from .outcome import Outcome, figure, is_close, judged, not_applicable
from .training import Training, heavy_model

_TOLERANCE, _TOLERANCE_OF_ESTIMATE = 0.01, 0.03


def peak(device: torch.device) -> Outcome:
    """Checks the profile's memory peak against `max_memory_allocated`."""
    allocator = torch.get_device_module(device)
    if not hasattr(allocator, "max_memory_allocated"):
        return not_applicable("this device's allocator keeps no peak")
    training = Training(*heavy_model(device))
    gc.collect()  # What earlier checks left behind must not go between the two measures.
    ours = training.record().total("peak_bytes")
    allocator.reset_peak_memory_stats(device)
    training.step()
    theirs = allocator.max_memory_allocated(device)
    figures = f"{figure(ours, 'B')}, by the allocator {figure(theirs, 'B')}, tolerance {_TOLERANCE:.0%}"
    return judged(is_close(ours, theirs, _TOLERANCE), figures)


def estimated_peak(device: torch.device) -> Outcome:
    """Checks an estimate on fake tensors against a real step of a small transformer."""
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(2))
    model, x = nn.Sequential(*layers).to(device), torch.randn(32, 128, 256).to(device)
    guess = estimate(model, x, optimizer=torch.optim.Adam, loss_fn=lambda output: output.square().mean())
    recorded = Training(model, x).record()
    if (real := recorded.total("peak_bytes")) is None:
        return not_applicable("this device does not report its memory")
    # The allowance for the context covers these, as they are the workspaces of libraries.
    real -= recorded._data.samples[0].peak_by_kind["bytes"][UNTRACKED]
    ours = guess.total("peak_bytes")
    figures = f"{figure(ours, 'B')}, in a real step {figure(real, 'B')}, tolerance {_TOLERANCE_OF_ESTIMATE:.0%}"
    return judged(is_close(ours, real, _TOLERANCE_OF_ESTIMATE), figures)
