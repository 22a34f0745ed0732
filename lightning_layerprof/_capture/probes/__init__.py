"""The optional parts of a recording. Each can fail alone, and the sample then carries a note of what it lacks."""

from __future__ import annotations

from collections.abc import Callable

from . import (
    backward_passes,
    compiled_layers,
    custom_operators,
    graph_capture,
    other_profilers,
    recomputation,
    swaps,
    transforms,
    user_ranges,
)
from .context import Context

__all__ = ["PROBES", "Context", "other_profilers", "user_ranges"]

PROBES: dict[str, Callable[[Context], None]] = {
    probe.FEATURE: probe.attach
    for probe in (
        other_profilers,
        recomputation,
        user_ranges,
        backward_passes,
        custom_operators,
        compiled_layers,
        transforms,
        swaps,
        graph_capture,
    )
}
"""By the feature of `_torch.names` that each relies on."""
