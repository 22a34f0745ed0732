"""What the web view's planner needs.

An offline page cannot ask Python. So it gets the step's blocks of memory for a few choices of checkpointed layers,
and `assets/prediction.js` computes from them what `Planner` does. A browser test holds the two to the same answers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._analysis.analysis import Analysis
from ..._analysis.plan import CannotPlanError, Planner, scaling
from ..._analysis.plan.planner import LARGEST_BATCH, WITHOUT_GROWTH
from ..._data.records import MEMORY_KINDS, TRAIN
from ..._data.units import duration
from .pieces import of_rank_0

_COMMAND = "With --batch-size and --memory, layerprof plan searches for the cheapest layers to checkpoint."


def plans(analysis: Analysis) -> dict[str, Any] | None:
    """Returns the planner's inputs or its refusal, or None for any stage but training."""
    if analysis.stage != TRAIN or not analysis.samples:
        return None
    title = "What will fit" + of_rank_0(analysis)
    try:
        planner = Planner(analysis.whole)
    except CannotPlanError as error:
        return {"title": title, "notes": [str(error)]}
    without_stages = _refusal(lambda: planner.other_stages)
    choices = dict.fromkeys(map(tuple, ([], planner.worthwhile(), planner.least_memory())))
    return {
        "title": title,
        "notes": [*planner.notes(), _COMMAND],
        "sampled": planner.sampled_batch_size,
        "kinds": MEMORY_KINDS,
        "budget": planner.budget.as_plain_data(),
        "stages": {} if without_stages else planner.other_stages,
        "limits": {"doubt": scaling.MOST_DOUBT, "square": scaling.MOST_BY_SQUARE, "batch": LARGEST_BATCH},
        "refusals": {
            "scaling": _refusal(lambda: planner.scaling.scale_of((planner.sampled_batch_size or 0) + 1)),
            "budget": without_stages,
            "doubt": str(CannotPlanError(scaling.IN_DOUBT)),
            "square": str(CannotPlanError(scaling.BY_SQUARE)),
            "growth": str(CannotPlanError(WITHOUT_GROWTH)),
        },
        "choices": [_choice(planner, layers) for layers in choices],
    }


def _choice(planner: Planner, layers: tuple[int, ...]) -> dict[str, Any]:
    recompute_ms = planner.predict(None, layers).recompute_ms
    return {
        "layers": planner.names.in_words(layers, limit=None),
        "recompute": duration(recompute_ms) if recompute_ms else "",
        "curve": planner.curve(layers).as_plain_data(),
    }


def _refusal(question: Callable[[], object]) -> str | None:
    try:
        question()
    except CannotPlanError as error:
        return str(error)
    return None
