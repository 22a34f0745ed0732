"""Weights that are no `nn.Parameter`: those that a quantized layer has packed, and a frozen graph's constants."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from .._data.records import Parameter
from .._torch.names import PACKED_ATTRIBUTES
from .._torch.tensors import bytes_of

_PACKAGE = "torch.ao.nn."


@lru_cache(maxsize=1024)
def may_hide_weights(kind: type) -> bool:
    """Returns whether a module class is quantized or scripted, and so may have weights that are no parameters."""
    return any(base.__module__.startswith(_PACKAGE) or base.__name__ == "ScriptModule" for base in kind.__mro__)


def hidden_weights(module: nn.Module, name: str, layer: int) -> list[Parameter]:
    """Describes a module's packed or frozen weights. It unpacks them, so it must not run while the profiler records."""
    prefix = f"{name}." if name else ""
    try:
        is_half = any(getattr(part, "dtype", None) is torch.float16 for part in (module, *module.children()))
        return [_describe(prefix + key, layer, tensor, is_half) for key, tensor in _tensors(module)]
    except Exception:  # A back end that cannot unpack. The weights are then unknown, which is not the same as none.
        return [Parameter(f"{prefix}weight", layer, None, "", 0, False)]


def _describe(name: str, layer: int, tensor: torch.Tensor, is_half: bool) -> Parameter:
    dtype, nbytes = tensor.dtype, bytes_of(tensor)
    if tensor.is_quantized:
        nbytes = tensor.untyped_storage().nbytes()  # Two 4-bit numbers share a byte.
    elif is_half and tensor.ndim > 1:
        dtype, nbytes = torch.float16, 2 * tensor.numel()  # Unpacking has widened them.
    return Parameter(name, layer, tuple(tensor.shape), str(dtype).removeprefix("torch."), nbytes, False)


def _tensors(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if not type(module).__module__.startswith("torch.jit"):
        if callable(getattr(module, "get_weight", None)):  # Recurrent layers.
            yield from _named(module.get_weight() | module.get_bias())
        elif callable(getattr(module, "weight", None)):
            bias = getattr(module, "bias", None)
            yield from _named({"weight": module.weight(), "bias": bias() if callable(bias) else None})
    elif "training" in vars(module) or not hasattr(module, "training"):  # Freezing takes it out of the script.
        for number, node in enumerate(module.graph.findAllNodes("prim::ConstantMKLDNNTensor")):
            yield f"reordered{number}", node.t("value").to_dense()
        for number, node in enumerate(module.graph.findAllNodes("prim::Constant")):
            if str(node.output().type()).startswith(("Tensor", "List[Tensor]", "__torch__.torch.classes.")):
                yield from _named({f"constant{number}": node.output().toIValue()})
    else:
        packed = ((key, getattr(module, key, None)) for key in PACKED_ATTRIBUTES)
        yield from _named({key: value for key, value in packed if isinstance(value, torch.ScriptObject)})


def _named(values: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in values.items():
        if isinstance(value, torch.ScriptObject):
            raise ValueError("TorchScript does not say what it has packed")
        if isinstance(value, list):
            yield from _named({f"{key}.{number}": item for number, item in enumerate(value)})
        elif isinstance(value, torch.Tensor) and value.ndim:
            yield key, value
