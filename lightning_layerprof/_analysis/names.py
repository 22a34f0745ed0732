"""The names of layers and groups as people read them. Programs get the full names, never these."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .._data.records import Model
from .._data.units import label
from .analysis import Analysis
from .tables.groups import NUMBERED, group_names, own_names

_LISTED_NUMBERS = 3


class DisplayName(NamedTuple):
    """Holds the name of a layer or group as it is shown to people."""

    path: str  # As `named_modules` has it, or a pattern of such names. It has no type qualifier.
    own: str  # Within its parent.
    parent: str | None = None  # The full name of the layer or group above.


_DISPLAY_NAMES: WeakKeyDictionary[Analysis, dict[str, DisplayName]] = WeakKeyDictionary()


def readable_name(analysis: Analysis, name: str) -> str:
    """Returns the name of a layer, a group or a row in brackets for a message or a table. It is safe to print."""
    return display_name(analysis, name).path


def display_name(analysis: Analysis, name: str) -> DisplayName:
    """Returns the display name for a full name. One that is no layer or group is only made safe to print."""
    return _display_names(analysis).get(name) or DisplayName(label(name), label(name))


def adds_to_name(kind: str | None, path: str) -> bool:
    """Returns whether the type `kind` says more than the name does.

    In a trace a layer is named after its type.
    """
    last = path.rpartition(".")[2]
    return bool(kind) and kind not in (last, last.rpartition("_")[0])


def _display_names(analysis: Analysis) -> dict[str, DisplayName]:
    if analysis not in _DISPLAY_NAMES:
        models = {id(sample.model): sample.model for sample in (*analysis.samples, analysis.latest)}
        _DISPLAY_NAMES[analysis] = {
            name: text for model in models.values() for name, text in display_names_of(model).items()
        }
    return _DISPLAY_NAMES[analysis]


def display_names_of(model: Model) -> dict[str, DisplayName]:
    """Returns the display name of each layer and group, by its full name."""
    layers, groups, own = model.layers, group_names(model), own_names(model)
    folded = _folded_parts(model, groups, own)
    found = {"": DisplayName(label(""), label(""))}
    for index, layer in enumerate(layers[1:], 1):
        parent = layer.parent
        for name, above, part in (
            (layer.name, layers[parent].name, label(own[index])),
            (groups[index], groups[parent], label(folded[groups[index]])),
        ):
            found[name] = DisplayName(f"{found[above].path}.{part}" if parent else part, part, above)
    return found


def _folded_parts(model: Model, groups: list[str], own: list[str]) -> dict[str, str]:
    """Returns the last part of each group's name. Where only a type tells two apart, their numbers do so instead."""
    members = defaultdict(list)
    for index in range(1, len(groups)):
        members[groups[index]].append(index)
    above = {group: groups[model.layers[indices[0]].parent] for group, indices in members.items()}
    parts = {}
    for group, (first, *_) in members.items():
        numbered = NUMBERED.fullmatch(own[first])
        is_folded = numbered and group != f"{above[group]}.{own[first]}".removeprefix(".")
        parts[group] = f"{numbered[1]}*" if numbered and is_folded else own[first]

    def clashing() -> list[str]:
        counts = Counter((above[group], part) for group, part in parts.items())
        return [group for group, part in parts.items() if counts[above[group], part] > 1]

    for group in clashing():
        numbers = sorted({int(own[index].rpartition("_")[2]) for index in members[group]})
        parts[group] = parts[group].removesuffix("*") + _spelled_out(numbers)
    for group in clashing():
        parts[group] += f"({model.layers[members[group][0]].type})"
    return parts


def _spelled_out(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"[{numbers[0]}-{numbers[-1]}]"
    return f"[{','.join(map(str, numbers[:_LISTED_NUMBERS]))}{',+' * (len(numbers) > _LISTED_NUMBERS)}]"
