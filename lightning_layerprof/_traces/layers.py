"""The layers of a trace file, from its module ranges."""

from __future__ import annotations

from collections import defaultdict

from .._data.records import Layer, Model
from .._events import LAYER, AnySpan, Call

_TORCH = "nn.Module: "  # Then the class and a number for each instance: "Conv2d_3".
_LIGHTNING = "[pl][module]"  # Then "torch.nn.modules.linear.Linear: head.0".


class TraceLayers:
    """Rebuilds a model's layers from torch's or Lightning's module ranges. It is falsy if the trace has none."""

    def __init__(self, names: set[str]) -> None:
        # Lightning's ranges have the real names, so they win where a trace has both.
        present = (prefix for prefix in (_LIGHTNING, _TORCH) if any(name.startswith(prefix) for name in names))
        self._prefix = next(present, None)
        self._layers = [Layer("", "Module", -1)]
        self._known: dict[str, int] = {"": 0}

    def __bool__(self) -> bool:
        return self._prefix is not None

    def is_layer(self, name: str) -> bool:
        """Returns whether an event's name is that of a module range."""
        return self._prefix is not None and name.startswith(self._prefix)

    def name_calls(self, spans: list[AnySpan]) -> Model:
        """Gives each layer's span its call, and returns the model that they make up."""
        running: dict[int, list[AnySpan]] = defaultdict(list)
        for span in sorted((span for span in spans if span.kind == LAYER), key=lambda span: (span.start, -span.end)):
            callers = running[span.thread]
            while callers and callers[-1].end <= span.start:
                callers.pop()
            label, parent = span.name.removeprefix(self._prefix or ""), callers[-1].detail.layer if callers else 0
            span.detail = Call(self._of_torch(label, parent) if self._prefix == _TORCH else self._of_lightning(label))
            callers.append(span)
        return Model(tuple(self._layers), None)

    def _of_torch(self, label: str, parent: int) -> int:
        if label not in self._known:
            name = f"{self._layers[parent].name}.{label}" if parent else label
            self._add(label, Layer(name, label.rpartition("_")[0], parent))
        return self._known[label]

    def _of_lightning(self, label: str) -> int:
        kind, _, name = label.partition(": ")
        index = self._by_name(name)
        self._layers[index] = self._layers[index]._replace(type=kind.rpartition(".")[2])
        return index

    def _by_name(self, name: str) -> int:
        if name not in self._known:
            self._add(name, Layer(name, "Module", self._by_name(name.rpartition(".")[0])))
        return self._known[name]

    def _add(self, key: str, layer: Layer) -> None:
        self._known[key] = len(self._layers)
        self._layers.append(layer)
