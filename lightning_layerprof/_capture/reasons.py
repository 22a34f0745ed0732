"""Why a sample can be given up."""

from __future__ import annotations

import enum


class Abandoned(enum.Enum):
    """A reason to give a sample up. Its value completes the sentence "Step 3 left out: ..."."""

    COMPILED = "it compiled"
    OTHER_PROFILER = "another profiler was active"
    TOO_MANY_EVENTS = "it had too many events"
    LARGE_BACKWARD = "its backward pass is too large to record within 1 GiB"
    UNCUTTABLE = "one call had too many operators to record within 1 GiB"
    GRAPH_CAPTURE = "a CUDA graph was being captured"
    SWAPPED = "it swapped tensors"
    NESTED_TRANSFORM = "it ran a torch.func transform where the recording cannot pause"
    FORKED = "it forked a process"
    FAILED = "the profiler failed"


TOO_LARGE = (Abandoned.TOO_MANY_EVENTS, Abandoned.LARGE_BACKWARD, Abandoned.UNCUTTABLE)
