"""Chooses the layers to checkpoint.

Large layers keep few inputs, but need much room when they are recomputed, and small ones are the reverse. So the
tree is cut at several sizes, and in each cut the layers that save most for their time are taken first.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from ..._data.records import Model
from ..tables.cube import Array
from ..tables.groups import group_names
from .replay import Replay

_MOST_CUTS = 8
_MOST_GROUPS = 12
_MOST_REMOVALS = 48


class Search:
    """Looks for layers to checkpoint at one multiple of the sampled batch. `forward_ms` is each layer's cost."""

    def __init__(self, model: Model, replay: Replay, forward_ms: Array, scale: float) -> None:
        count, layer = len(model.layers), replay.calls["layer"]
        self._parents = [layer.parent for layer in model.layers]
        self._groups = group_names(model)
        self._replay = replay
        self._scale = scale
        self._cost = forward_ms + 1e-6
        savings = replay.net_savings(scale)
        self._saving = np.bincount(layer, savings, count)
        self._size = np.zeros(count)
        np.maximum.at(self._size, layer, savings)
        self._saving[[0, *layer[replay.calls["overwritten"] == 1]]] = 0

    def least_memory(self) -> list[int]:
        """Returns the layers with the least recomputation, among the ways that come close to the lowest peak."""
        peaks = [self._peak(cut) for cut in ([], *self._cuts())]
        return self.cheapest(lambda peak: peak <= min(peaks) + 0.02 * (peaks[0] - min(peaks))) or []

    def best_group(self) -> list[int]:
        """Returns a choice that is easy to say: one group of repeated layers, or the children of one layer."""
        groups: dict[str | int, list[int]] = defaultdict(list)
        for layer in np.flatnonzero(self._saving > 0).tolist():
            groups[self._groups[layer]].append(layer)
            groups[self._parents[layer]].append(layer)
        options = sorted(dict.fromkeys(map(tuple, groups.values())), key=lambda o: -self._saving[list(o)].sum())
        gains = {option: self._peak([]) - self._peak(list(option)) for option in options[:_MOST_GROUPS]}
        close = [list(option) for option, gain in gains.items() if gain >= 0.75 * max(gains.values()) > 0]
        return max(close, key=lambda option: gains[tuple(option)] / self._time(option), default=[])

    def cheapest(self, is_enough: Callable[[int], bool]) -> list[int] | None:
        """Returns the layers with the least recomputation whose peak is low enough, or None if there are none."""

        def suffices(layers: list[int]) -> bool:
            return is_enough(self._peak(layers))

        options = []
        for cut in filter(suffices, self._cuts()):
            count = bisect_left(range(len(cut)), True, key=lambda count, cut=cut: suffices(cut[:count]))  # type: ignore[misc]
            options.append(cut[:count])
        options.sort(key=self._time)
        return min((self._pruned(option, suffices) for option in options[:2]), key=self._time, default=None)

    def _peak(self, layers: list[int]) -> int:
        return self._replay.curve(layers).peak(self._scale)

    def _time(self, layers: list[int]) -> float:
        return float(self._cost[layers].sum())

    def _cuts(self) -> Iterator[list[int]]:
        """Yields a list of layers for each size limit, the best layer first. No layer in a list lies inside another."""
        sizes = np.unique(np.ceil(2 * np.log2(self._size[self._saving > 0])))[::-1]
        caps = 2 ** (sizes[np.unique(np.linspace(0, len(sizes) - 1, _MOST_CUTS).astype(int))] / 2) if len(sizes) else ()
        for cap in caps:
            is_candidate, is_covered, cut = ((self._saving > 0) & (self._size <= cap * 1.001)).tolist(), [False], []
            for layer, parent in enumerate(self._parents[1:], 1):
                is_covered.append(is_covered[parent] or is_candidate[layer])
                if is_candidate[layer] and not is_covered[parent]:
                    cut.append(layer)
            yield sorted(cut, key=lambda layer: self._cost[layer] / self._saving[layer])

    def _pruned(self, layers: list[int], suffices: Callable[[list[int]], bool]) -> list[int]:
        """Returns `layers` without those that are not needed.

        The last one taken may make others needless, and one that runs after the peak never helped.
        """
        latest, dearest = sorted(layers, reverse=True), sorted(layers, key=lambda layer: -self._cost[layer])
        for layer in dict.fromkeys([*latest[: _MOST_REMOVALS // 4], *dearest][:_MOST_REMOVALS]):
            if suffices(rest := [other for other in layers if other != layer]):
                layers = rest
        return sorted(layers)
