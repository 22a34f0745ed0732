"""The operator that explains a group's own cost, where its name and type do not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .._data.units import label
from .analysis import Analysis
from .tables.operators import LayerOp, operators_by_layer

_MAIN_SHARE = 0.4  # Of the group's own time.
_AS_LINEAR = ("mm", "addmm")  # What a compiled Linear runs.


def main_operators(analysis: Analysis) -> dict[str, str]:
    """Maps each group to the operator that dominates its own time, unless the layer's type already implies it."""
    types = {row["name"]: row["type"] for row in analysis.cube("group").labels}
    parents = {analysis.groups[parent] for parent in analysis.parents.values()}
    found = {}
    for group, operators in operators_by_layer(analysis.with_operators, analysis.groups).items():
        name = _main(operators).removeprefix("aten::")
        if name and (group in parents or not _is_implied(name, types.get(group))):
            found[group] = label(name)
    return found


def _main(operators: Sequence[LayerOp]) -> str:
    """Returns the operator that dominates the time, or "" if none does.

    Backward runs other operators than those that the user wrote, so forward decides if the time is the model's.
    """
    times: dict[str, Counter[str]] = {"all": Counter(), "forward": Counter(), "backward": Counter()}
    for op in operators:
        for phase in times.keys() & {"all", op.phase}:
            times[phase].update({op.op: round(1e6 * (op.ms or 0))})
    is_of_model = times["forward"].total() + times["backward"].total() >= times["all"].total() / 2
    deciding = times["forward"] if times["forward"] and is_of_model else times["all"]
    name, ns = deciding.most_common(1)[0]
    return name if ns and ns >= _MAIN_SHARE * deciding.total() else ""


def _is_implied(operator: str, layer_type: str | None) -> bool:
    """Returns whether a layer's type already names the operator, as `BatchNorm2d` does `batch_norm`."""
    word = "linear" if operator in _AS_LINEAR else operator.rpartition("::")[2].replace("_", "").lower()
    return layer_type is not None and (word in layer_type.lower() or layer_type.lower() in word)
