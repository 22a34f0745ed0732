"""Folds the names of repeated blocks: `layers.0.mlp` and `layers.1.mlp` are `layers.*.mlp`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from functools import lru_cache

from ..._data.records import Model

NUMBERED = re.compile(r"(|.*_)(\d+)")


@lru_cache(maxsize=8)
def group_names(model: Model) -> list[str]:
    """Returns the name of each layer's group, in the order of `model.layers`.

    A trace numbers each class through the whole model, so a block's only `Attention_7` folds with its cousins.
    """
    layers, own, parts = model.layers, own_names(model), _folded_siblings(model)
    levels = defaultdict(list)
    for index, depth in enumerate(depths(model)):
        levels[depth].append(index)
    names = [""] * len(layers)
    for depth in range(1, len(levels)):
        cousins = defaultdict(list)
        for index in levels[depth]:
            if (numbered := NUMBERED.fullmatch(own[index])) and numbered[1]:
                cousins[names[layers[index].parent], numbered[1]].append(index)
        for (_, stem), indices in cousins.items():
            are_alike = len({layers[index].type for index in indices}) == 1
            if are_alike and len({own[index] for index in indices}) == len(indices) > 1:
                in_block = Counter(layers[index].parent for index in indices)
                for index in indices:
                    if in_block[layers[index].parent] == 1:
                        parts[index] = f"{stem}*"
        for index in levels[depth]:
            names[index] = _below(names[layers[index].parent], parts[index])
    return names


@lru_cache(maxsize=8)
def group_aliases(model: Model) -> dict[str, set[str]]:
    """Returns the other names that select a group: those in which only siblings are folded."""
    aliases: list[str] = []
    found = defaultdict(set)
    for layer, part, name in zip(model.layers, _folded_siblings(model), group_names(model), strict=True):
        aliases.append(_below(aliases[layer.parent], part) if aliases else part)
        if aliases[-1] != name:
            found[name].add(aliases[-1])
    return dict(found)


def own_names(model: Model) -> list[str]:
    """Returns each layer's name within its parent."""
    above = [model.layers[layer.parent].name if index else "" for index, layer in enumerate(model.layers)]
    return [
        layer.name.removeprefix(f"{parent}.") if parent else layer.name
        for layer, parent in zip(model.layers, above, strict=True)
    ]


def _folded_siblings(model: Model) -> list[str]:
    """Returns each layer's own name, with `*` for its number if it folds with its siblings.

    Numbered siblings fold if they are of one type, and for layers without children, of one size.
    """
    shapes = defaultdict(list)
    for parameter in model.parameters or ():
        shapes[parameter.layer].append(parameter.shape)
    parents = {layer.parent for layer in model.layers}
    parts, kinds = own_names(model), []
    for index, layer in enumerate(model.layers):
        numbered = NUMBERED.fullmatch(parts[index])
        size = None if index in parents else tuple(shapes[index])
        kinds.append(numbered and (layer.parent, numbered[1], layer.type, size))
    repeats = Counter(kinds)
    types = defaultdict(set)
    for parent, stem, layer_type, _ in filter(None, repeats):
        types[parent, stem].add(layer_type)
    for index, kind in enumerate(kinds):
        if kind and repeats[kind] > 1:
            parts[index] = f"{kind[1]}*" if len(types[kind[:2]]) == 1 else f"{kind[1]}*:{kind[2]}"
    return parts


def _below(above: str, part: str) -> str:
    return f"{above}.{part}" if above else part


def depths(model: Model) -> list[int]:
    """Returns the depth of each layer, with 0 for the root."""
    found: list[int] = []
    for layer in model.layers:
        found.append(found[layer.parent] + 1 if found else 0)
    return found
