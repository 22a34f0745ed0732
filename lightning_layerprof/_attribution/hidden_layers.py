"""Finds the layers that ran where no call of theirs could be seen, such as inside TorchScript or compiled code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._data.records import BRACKETS, ON_OTHER_DEVICE, OPAQUE, UNCOUNTED
from .._events import Recording
from .sites import Cell
from .walk import Walk

_FUSED_LAYERS = frozenset(("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention"))


class Visibility(NamedTuple):
    """What can be known of each owner."""

    flags: list[int]
    shown_as: list[int]  # The owner whose row takes its costs.


class HiddenLayers:
    """Collects, piece by piece, the layers that run their children out of sight."""

    def __init__(self) -> None:
        self._fused: set[int] = set()
        self._mapped: set[int] = set()  # The layers that called compiled code, by whether we saw into it.
        self._unmapped: set[int] = set()

    @property
    def saw_compiled_code(self) -> bool:
        """Whether any piece ran code under torch.compile."""
        return bool(self._mapped or self._unmapped)

    def add(self, walk: Walk, cells: list[Cell]) -> None:
        """Takes in a piece that has been walked, and its cells."""
        self._fused |= {cell.site.owner for cell in cells if cell.op in _FUSED_LAYERS and cell.site.owner >= 0}
        self._mapped |= walk.compiled.mapped
        self._unmapped |= walk.compiled.unmapped

    def find(self, recording: Recording, called_layers: Iterable[int]) -> Visibility:
        """Returns each owner's flags and row, given the latest piece and the layers whose calls were seen."""
        layers, live = recording.model.layers, recording.live
        visible = ("cpu", "meta", None, recording.device)
        flags = [ON_OTHER_DEVICE * (recording.has_memory and layer.device not in visible) for layer in layers]
        flags += [0] * len(BRACKETS)
        shown_as = [*range(len(layers)), *range(-len(BRACKETS), 0)]
        closed, inlining = {*self._unmapped, *live.scripted, *self._fused}, set(self._mapped)
        elsewhere = range(len(layers)) if live.is_data_parallel else live.on_other_threads
        if not closed and not inlining and not elsewhere:
            return Visibility(flags, shown_as)
        called = set(called_layers)
        for index in reversed(range(1, len(layers))):
            if index in called:
                called.add(layers[index].parent)
        for index, layer in enumerate(layers):
            if layer.parent in closed or (index and index in elsewhere):
                closed.add(index)
                if index not in called:
                    flags[index] |= OPAQUE
                    shown_as[index] = shown_as[layer.parent]
            elif layer.parent in inlining:
                inlining.add(index)
                flags[index] |= 0 if index in called else UNCOUNTED
        return Visibility(flags, shown_as)

    def notes(self, recording: Recording) -> Iterator[str]:
        """Yields the reasons why some layers are opaque."""
        if recording.live.scripted:
            yield "The layers inside TorchScript or an exported graph are unknown, and their parent has their cost."
        if self._fused:
            yield "torch ran a fused transformer layer, so its submodules are unknown, and it has their cost."
        if self._unmapped:
            yield (
                "Compiled code has no map to its layers, so they are unknown and the compiled module has the cost: "
                f"{recording.live.why_unmapped}."
            )
