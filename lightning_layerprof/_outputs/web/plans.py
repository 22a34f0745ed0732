"""The web view's planner. An offline page cannot ask Python, so it gets a grid of answers to look up."""

from __future__ import annotations

from typing import Any

from ..._analysis.analysis import Analysis
from ..._analysis.plan import Answer, CannotPlanError, Planner
from ..._data.records import TRAIN
from ..._data.units import duration, size
from .pieces import parts

_SIZES = sorted({round(base * 2**power) for power in range(24) for base in (1, 1.25, 1.5, 1.75)})
_LOWEST, _HIGHEST = 1 / 8, 64  # Times the sampled batch.
_STEPS = 4
_COMMAND = "layerprof plan takes any batch size, and searches more choices of layers."


def plans(analysis: Analysis) -> dict[str, Any] | None:
    """Returns predictions for a range of batch sizes and checkpointed layers, or None for any stage but training."""
    if analysis.stage != TRAIN:
        return None
    try:
        planner = Planner(analysis.whole)
        sampled = planner.sampled_batch_size or 1
        planner.predict(sampled)
        least = max(planner.other_stages.values(), default=0)
    except CannotPlanError as error:
        return {"notes": [str(error)]}
    group = planner.worthwhile()
    choices = [group[: -(-len(group) * step // _STEPS)] for step in range(_STEPS + 1)] + [planner.least_memory()]
    choices = [*map(list, dict.fromkeys(map(tuple, choices)))]
    sizes = [n for n in sorted({sampled, *_SIZES}) if _LOWEST <= n / sampled <= _HIGHEST]
    if analysis.whole.run.device != "cpu":  # Each answer then costs a replay of the allocator.
        sizes, choices = [n for n in sizes if n == sampled or not n & (n - 1)], [choices[0], *choices[1:][-2:]]
    answers: dict[int, list[Answer]] = {batch_size: [] for batch_size in sizes}
    refusals = []
    for layers in choices:
        for batch_size in sizes:
            try:
                answers[batch_size].append(planner.predict(batch_size, layers))
            except CannotPlanError as error:
                refusals.append(f"Some batch sizes are left out. {error}")
    words = {tuple(layers): planner.names.in_words(layers) for layers in choices}
    return {
        "sampled": sampled,
        "notes": [*refusals[:1], *_other_stages(planner), *planner.notes(), _COMMAND],
        # For each batch size, with the least recomputation first.
        "batches": [
            (
                batch_size,
                [_option(each, words[each.layers], least) for each in sorted(found, key=lambda a: a.recompute_ms)],
            )
            for batch_size, found in answers.items()
            if found
        ],
    }


def _other_stages(planner: Planner) -> list[str]:
    return [f"The stage {stage} needs {size(needed)}." for stage, needed in planner.other_stages.items()]


def _option(answer: Answer, checkpoint: str, least_bytes: int) -> dict[str, Any]:
    step = [] if answer.step_ms is None else [(f"~{duration(answer.step_ms)}", "step")]
    return {
        "checkpoint": checkpoint,
        "needs": max(answer.training_bytes, least_bytes),
        "tiles": [(size(answer.peak_bytes), f"peak, in {answer.breakdown.phase}"), *step],
        "kinds": parts(answer.breakdown.by_kind, size),
    }
