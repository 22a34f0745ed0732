"""What the figures rest on, in the words that the summary and the web view share."""

from __future__ import annotations

import numpy as np

from .._data import records
from .._data.units import ESTIMATE, label, percent
from .analysis import Analysis
from .tables.cube import known, ratio, reduce

_CLOSE = 0.15  # Steps of one run differ by about as much.


def basis(analysis: Analysis) -> str:
    """Returns a few sentences on the samples behind the means, and on how well their times agree with other steps."""
    run, steps = analysis.data.run, analysis.data.steps
    device = label(run.device_name or run.device)
    if run.is_estimate:
        return f"{ESTIMATE} It is for {device}."
    samples = (
        f"Mean of {len(steps)} samples, steps {steps[0]} to {steps[-1]}"
        if len(steps) > 1
        else f"1 sample, step {steps[0]}"
    )
    texts = [f"{samples}, on {device}."]
    if len(steps) > 1 and analysis.stage == records.TRAIN and run.samples_taken > len(steps):
        texts.append(
            f"They are spread over the {run.samples_taken:,} that were taken; the rest were dropped to save space."
        )
    if extra := len({sample.step for sample in analysis.extra_samples} - {*steps}):
        texts.append(f"The means leave out {extra} more, as those steps were unusually slow or large.")
    return " ".join([*texts, _trust(analysis)]).rstrip()


def model_title(analysis: Analysis) -> str:
    model = analysis.latest.model
    outermost = [layer for layer in model.layers if layer.parent == 0]
    is_trace = model.parameters is None  # Its root is of our making.
    named = outermost[0] if is_trace and len(outermost) == 1 else model.layers[0]
    return label(named.type) + " (compiled)" * is_compiled(analysis)


def has_device_times(analysis: Analysis) -> bool:
    return analysis.total("device_ms") is not None


def is_compiled(analysis: Analysis) -> bool:
    """Returns whether any of the model ran under torch.compile."""
    sample = analysis.latest
    has_generated_kernels = (np.asarray(sample.work["flags"], dtype=int) & records.ESTIMATED_FLOPS).any()
    has_inlined_layers = (np.asarray(sample.owners["flags"], dtype=int) & records.UNCOUNTED).any()
    return bool(has_generated_kernels or has_inlined_layers or "(compiled region)" in sample.ops)


def _trust(analysis: Analysis) -> str:
    """Sets the reported step against the unsampled steps near it."""
    if analysis.total("total_ms") is None:
        return ""
    if "total_ms" in analysis.mean_step["incomplete"]:  # Their time passes for idle, so the step would still agree.
        return "The layers' times are too low, as some kernels were not recorded."
    step = analysis.step.values
    factor = known(reduce(ratio(step["total_ms"], step["latency_ms"]), "median")[0])
    if factor is None:
        return "There was no unsampled step to check the times against."
    if abs(factor - 1) <= _CLOSE:
        return f"Times are within {percent(max(abs(factor - 1), 0.01))} of those of unsampled steps."
    if factor < 1:
        return f"These times are {percent(1 - factor)} lower than in unsampled steps of the same shape."
    affected = "Idle time is" if has_device_times(analysis) else "Small layers are"
    return f"These times are {percent(factor - 1)} higher than in unsampled steps. {affected} affected most."
