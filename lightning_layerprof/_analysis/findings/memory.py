"""Rules about memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..._data.units import duration, percent, size
from ..plan import CannotPlanError, Planner
from .rules import NOTICEABLE_BYTES, Evidence, Hit, rule


@rule("activation-memory")
def _activation_memory(run: Evidence) -> Iterator[Hit]:
    held = run.peak.by_kind.get("activations", 0) if run.peak else 0
    if run.peak is None or held < max(0.6 * run.peak.nbytes, NOTICEABLE_BYTES):
        return
    evidence = f"Activations are {percent(held / run.peak.nbytes)} of the peak."
    try:
        planner = Planner(run.analysis.whole)
        sampled, planned = planner.predict(None), planner.predict(None, planner.worthwhile())
    except CannotPlanError:
        group = run.largest(run.own("activation_bytes", "group"), "group")
        how = "a smaller batch" if run.total("recompute_ms") > 0 else "checkpointing the blocks around it"
        yield Hit(group, f"{evidence} {run.named(group)} holds the most, so try {how}.", 0.1)
        return
    saved = sampled.peak_bytes - planned.peak_bytes
    if (share := saved / sampled.peak_bytes) >= 0.1:
        names, cost = (
            planner.names,
            f", which adds {duration(planned.recompute_ms)} to a step" * bool(planned.recompute_ms),
        )
        advice = f"Try checkpointing {names.in_words(planned.layers)}{cost}."
        group = next(iter(names.groups(planned.layers)))
        yield Hit(group, f"{evidence} {advice} That saves {size(saved)}, {percent(share)} of the peak.", share)


@rule("optimizer-memory")
def _optimizer_memory(run: Evidence) -> Iterator[Hit]:
    held = run.peak.by_kind.get("optimizer state", 0) if run.peak else 0
    # Adam's state is near half of the peak at any small batch. It is in the way only where the batch hardly counts.
    dwarfs_the_batch = not held < 10 * run.total("activation_bytes")
    if run.peak is not None and dwarfs_the_batch and held >= max(0.4 * run.peak.nbytes, NOTICEABLE_BYTES):
        layer, share = run.largest(run.own("optimizer_bytes", "group"), "group"), held / run.peak.nbytes
        evidence = f"Optimizer state is {percent(share)} of the peak, and {run.named(layer)} has the most."
        advice = "Try an optimizer with less state, such as Adafactor or an 8-bit one."
        yield Hit(layer, f"{evidence} {advice} That saves at most {size(held)}.", share)


@rule("no-gradient")
def _no_gradient(run: Evidence) -> Iterator[Hit]:
    cube = run.analysis.cube("parameter")
    # Until something has a gradient, there was no backward pass.
    if not cube.labels or not np.nansum(gradients := cube.reduced("grad_bytes", "max")):
        return
    unused: dict[str, float] = defaultdict(float)
    for row, gradient, nbytes in zip(cube.labels, gradients, cube.reduced("param_bytes", "max"), strict=True):
        if row["trainable"] and gradient == 0 and nbytes > 0:
            unused[row["layer"]] += nbytes
    if unused:
        layer = max(unused, key=unused.__getitem__)
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        evidence = f"Trainable parameters of {run.named(layer)}{others} got no gradient in any sample."
        advice = "Unless they train on other steps, they never learn: look for a detach or an unused branch."
        yield Hit(layer, f"{evidence} {advice}", 0.25)  # More likely a bug than a cost.
