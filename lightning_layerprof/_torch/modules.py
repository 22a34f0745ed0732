"""A module's own members. The public iterators skip a shared child's other names, and take three times as long."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_WRAPPER_CHILDREN = ("_orig_mod", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrap(module: nn.Module) -> nn.Module:
    """Returns the module inside any wrappers of DDP, FSDP, Fabric, `torch.compile` or checkpointing."""
    children = module._modules
    for key in ("module",) if isinstance(module, _PARALLEL) else _WRAPPER_CHILDREN:
        if key in children and (inner := children[key]) is not None:
            return unwrap(inner)
    return module


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    """Unwraps a module that `torch.compile` returned, and returns any other as it is."""
    return unwrap(module) if "_orig_mod" in vars(module).get("_modules", ()) else module


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Returns the names and the unwrapped modules of the direct children. A shared child appears under each name."""
    return [(name, unwrap(child)) for name, child in module._modules.items() if child is not None]


def parameters_of(module: nn.Module) -> Iterable[tuple[str, torch.Tensor | None]]:
    """Returns the names and values of a module's own parameters, including those that are None."""
    return module._parameters.items()


def buffer_slots(module: nn.Module) -> Any:
    """Returns the mapping in which a module keeps its own buffers."""
    return module._buffers


def type_name(kind: type) -> str:
    """Returns the name of a module's class, as it was before FSDP2 changed it."""
    # FSDP2 swaps a module's class for one that derives from FSDPModule and the original.
    bases = kind.__bases__
    return bases[1].__name__ if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else kind.__name__
