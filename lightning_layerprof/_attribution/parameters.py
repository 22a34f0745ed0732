"""Finds the layer for work that is done on parameters: accumulating gradients, and the optimizer."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import cached_property

from .._costs import Tensor
from .._data.records import OPTIMIZER, OUTSIDE
from .._events import OP, AnySpan, Operator, Recording
from .sites import Cell, Site, Sites


class ParameterWork:
    """Chooses the sites for one piece's work on parameters."""

    def __init__(self, recording: Recording, sites: Sites) -> None:
        self._recording = recording
        self._sites = sites
        self.pool = Site(OUTSIDE, sites.scope)  # For the optimizer's work on many parameters at once.

    def accumulator_site(self, node: AnySpan, producer: Site) -> Site:
        """Returns the site for an AccumulateGrad node.

        The node at `producer` ran just before, and made the gradient.
        """
        inner = next((child for child in node.children if child.name.endswith("AccumulateGrad")), None)
        gradient = _first_tensor(inner) if inner else None
        if inner is None or gradient is None:
            return producer
        # The gradient is either taken over as it is, or added to the one that is there.
        addition = next((child for child in inner.children if child.kind == OP and child.name == "aten::add_"), None)
        kept = _first_tensor(addition) if addition else gradient
        owner = self._recording.live.gradient_owners.get(kept) if kept else None
        if owner is None:
            candidates = self._layers_by_shape.get(gradient[0], ())
            if producer.owner in candidates:
                return producer
            below = [layer for layer in candidates if self._is_below(layer, producer.owner)]
            if len(below) != 1:
                return producer
            owner = below[0]
        return producer if owner == producer.owner else self._sites.of(owner)

    def optimizer_site(self, op: Operator, previous: Site) -> Site:
        """Returns the site for an optimizer's operator. One that works on a temporary stays at `previous`."""
        if op.name.startswith(("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")):
            return self.pool
        if op.target is not None:
            owners = self._recording.live.state_owners
            owner = owners.get(op.target[0], owners.get(op.target[1]))
            if owner is not None:
                return self._sites.of(owner)
        return previous

    def shared_cells(self) -> list[Cell]:
        """Returns the pool's cells, set up to be divided by the parameters' sizes."""
        sizes = self._recording.live.optimized or self._trainable_sizes() or {OUTSIDE: 1}
        for cell in self.pool.cells.values():
            self._sites.scope.labels = cell.labels
            cell.shares = [(self._sites.of(owner).cell(OPTIMIZER, cell.op), size) for owner, size in sizes.items()]
        self._sites.scope.labels = ()
        return list(self.pool.cells.values())

    def _trainable_sizes(self) -> Counter[int]:
        """Returns each layer's trainable elements, for a piece cut before we saw what the optimizer updated."""
        sizes: Counter[int] = Counter()
        for parameter in () if self._recording.is_last else self._recording.model.parameters or ():
            sizes[parameter.layer] += math.prod(parameter.shape or ()) * parameter.trainable
        return +sizes

    def _is_below(self, layer: int, ancestor: int) -> bool:
        while layer > ancestor and layer >= 0:
            layer = self._recording.model.layers[layer].parent
        return layer == ancestor or ancestor == OUTSIDE

    @cached_property
    def _layers_by_shape(self) -> dict[tuple[int, ...] | None, set[int]]:
        layers = defaultdict(set)
        for parameter in self._recording.model.parameters or ():
            if parameter.trainable:
                layers[parameter.shape].add(parameter.layer)
        return layers


def _first_tensor(span: Operator) -> tuple[tuple[int, ...], int | None] | None:
    """Returns the shape and storage address of an operator's first argument. A trace file has no address."""
    first = span.detail.values[0] if span.detail and span.detail.values else None
    return (tuple(first), span.target and span.target[1]) if isinstance(first, Tensor) else None
