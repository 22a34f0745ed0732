"""Follows autograd's graphs to what they have saved, and finds the layers of a step's nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch

_PREFIX = "_raw_saved_"
_MOST_HOPS = 4  # From a node to its weight, through a transposition and a cast.


@cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(_PREFIX))


def _is_custom(kind: type) -> bool:
    return issubclass(kind, torch.autograd.function.BackwardCFunction)


def saved_by(node: Any) -> Iterator[object]:
    """Yields what a node keeps for its backward pass: tensors, and whatever a hook has packed them into.

    The public `_saved_*` attributes would unpack them, which recomputes a checkpointed region.
    """
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # The backward pass has freed it.
            continue
        for each in saved if type(saved) is tuple else (saved,):
            if (data := getattr(each, "data", None)) is not None:
                yield data
                if type(data) is not torch.Tensor:  # A checkpoint keeps its inputs in the function that unpacks.
                    yield getattr(each, "unpack_hook", None)
    if _is_custom(kind):
        yield vars(node)


class StepGraph:
    """Collects the nodes of the step that was running, and says which layer saved each storage.

    A node that takes a weight belongs to that weight's layer. Any other was made between two such nodes, and so inside
    the innermost layer that contains both.

    Args:
        layer_of: The layer of each parameter that only one layer has, by the parameter's id.
        parents: Each layer's parent.
    """

    def __init__(self, layer_of: Mapping[int, int], parents: Sequence[int]) -> None:
        self._layer_of, self._parents = layer_of, parents
        self._nodes: list[tuple[int, int | None, list[torch.Tensor]]] = []

    def add(self, node: Any, sequence: int, saved: list[torch.Tensor]) -> None:
        """Takes in a node, with its number and the tensors that it has saved."""
        layers = (self._layer_of.get(id(weight)) for weight in (*saved, *_leaves_of(node)))
        self._nodes.append((sequence, next((layer for layer in layers if layer is not None), None), saved))

    def hand_out(self, last_layer: int, count: Callable[[torch.Tensor, int], object]) -> None:
        """Calls `count` with each saved tensor and its layer. `last_layer` is the one that was running at the end."""
        nodes = sorted(self._nodes, key=lambda each: each[0])
        waiting: list[torch.Tensor] = []
        between: list[tuple[torch.Tensor, int]] = []
        previous = 0
        for _, layer, saved in (*nodes, (0, last_layer, [])):
            if layer is None:
                waiting += saved
                continue
            for tensor in saved:
                count(tensor, layer)
            around = self._common_ancestor(previous, layer)
            between += [(tensor, around) for tensor in waiting]
            previous, waiting = layer, []
        for tensor, layer in between:
            count(tensor, layer)

    def _common_ancestor(self, first: int, second: int) -> int:
        while first != second:
            first, second = min(first, second), self._parents[max(first, second)]
        return first


def _leaves_of(node: Any) -> Iterator[object]:
    for source, _ in node.next_functions:
        for _ in range(_MOST_HOPS):
            if source is None or len(inputs := source.next_functions) != 1:
                break
            source = inputs[0][0]
        if source is not None and type(source).__name__ == "AccumulateGrad":
            yield source.variable
