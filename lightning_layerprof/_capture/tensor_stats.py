"""Moments of weights, outputs and gradients. They stay on the device until the step is over, so nothing waits."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from .._data.records import Columns, floats, integers
from .._torch.names import look_up
from .._torch.tensors import OWN_OPERATORS, local_part, unobserved

_CHUNK = 2**20  # Bounds the memory of our own temporaries.
_VALUES_FOR_HISTOGRAM = 256
_TENSORS_FOR_HISTOGRAM = 4


class TensorStats:
    """Collects the statistics of each layer's weights, outputs and gradients during one sample."""

    def __init__(self) -> None:
        self._private = look_up(OWN_OPERATORS)
        self._counts: dict[tuple[int, int], int] = defaultdict(int)
        self._moments: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
        self._values: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)

    def add(self, layer: int, kind: int, tensors: Iterable[torch.Tensor]) -> None:
        """Adds tensors to a layer's statistics, and skips unreadable ones. `kind` is an index into `TENSOR_KINDS`."""
        with unobserved(self._private):
            for tensor in tensors:
                local = local_part(tensor)
                if local is not None and _is_readable(local) and not self._private.is_functorch_wrapped_tensor(local):
                    self._add((layer, kind), local.detach().reshape(-1))

    def _add(self, key: tuple[int, int], flat: torch.Tensor) -> None:
        self._counts[key] += len(flat)
        precise = torch.float32 if flat.device.type == "mps" else torch.float64
        if len(self._values[key]) < _TENSORS_FOR_HISTOGRAM:
            # An odd stride does not fall in step with the usual widths.
            self._values[key].append(flat[:: len(flat) // _VALUES_FOR_HISTOGRAM | 1].to(precise, copy=True))
        for chunk in flat.split(_CHUNK):
            values = chunk.to(precise)
            finite = values.isfinite()
            kept = values.where(finite, 0)
            low, high = values.where(finite, math.inf).min(), values.where(finite, -math.inf).max()
            self._moments[key].append(torch.stack([finite.sum().to(precise), kept.sum(), kept.dot(kept), low, high]))

    def clear(self) -> None:
        """Frees the tensors that have been collected."""
        self._moments.clear()
        self._values.clear()

    def columns(self) -> Columns:
        """Reads the moments from the device, and returns a table with a row for each layer and kind."""
        rows = []
        for key, moments in self._moments.items():
            finite, sums, squares, lows, highs = zip(*(part.tolist() for part in moments), strict=True)
            count = int(sum(finite))
            figures = (sum(sums), sum(squares), min(lows), max(highs))
            rows.append((*key, count, self._counts[key] - count, *map(_representable, figures)))
        names = ("owner", "kind", "count", "nonfinite", "sum", "squares", "min", "max")
        columns = enumerate(zip(names, zip(*rows, strict=True), strict=False))
        return {name: integers(column) if index < 4 else floats(column) for index, (name, column) in columns}

    def values(self, layer: int, kind: int) -> list[float]:
        """Returns some finite values of a layer's tensors of one kind, for a histogram."""
        return [v for part in self._values.get((layer, kind), ()) for v in part.tolist() if math.isfinite(v)]


def _is_readable(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter)
    dense = plain and tensor.layout == torch.strided and not tensor.is_meta
    is_packed = str(tensor.dtype).endswith("_x2")  # Two values in a byte, which torch cannot convert.
    return dense and tensor.is_floating_point() and not is_packed and tensor.numel() > 0


def _representable(value: float) -> float:
    """Clamps infinity to the largest float, and turns NaN into 0, as JSON has neither."""
    return 0.0 if math.isnan(value) else max(-sys.float_info.max, min(sys.float_info.max, value))
