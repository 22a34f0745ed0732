"""The step's memory peak, against the allocator's own."""

from __future__ import annotations

import gc

import torch

from .outcome import Outcome, figure, is_close, judged, not_applicable
from .training import Training, heavy_model

_TOLERANCE = 0.01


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
