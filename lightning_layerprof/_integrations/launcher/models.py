"""Finds a script's model, from the modules that its steps call and the parameters that they update."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

from torch import fx, nn
from torch.optim import Optimizer

from ..._torch.modules import parameters_of, unwrap

_LIBRARIES = ("torch", "lightning", "lightning_fabric", "accelerate", "lightning_layerprof")


def has_parameters(module: nn.Module) -> bool:
    """Returns whether a module or any module below it has a parameter."""
    return next(module.parameters(), None) is not None


def find_model(called: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> nn.Module | None:
    """Returns the smallest module that holds all the called modules and updated parameters, or None if there are none.

    Several models, such as a GAN's, are put into one `ModuleDict` under their variables' names.

    A call is not enough to go by: compiled code shows none, and neither does a model's `forward` if called directly.
    """
    updated = {id(tensor) for each in optimizers for group in each.param_groups for tensor in group["params"]}
    called = [unwrap(module) for module in called if has_parameters(module)]
    alive = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    holders = [module for module in alive if not _is_dynamos(module)]
    owners = [module for module in holders if any(id(tensor) in updated for _, tensor in parameters_of(module))]
    wanted = {id(module) for module in (*called, *owners)}
    candidates = [(module, {id(inner) for inner in nn.Module.modules(module)}) for module in (*called, *alive)]
    roots = []
    while wanted:
        root, inside = max(candidates, key=lambda pair: (len(pair[1] & wanted), -len(pair[1])))
        roots.append(root)
        wanted -= inside
    if len(roots) < 2:
        return next(iter(roots), None)
    names, together = _variable_names(), nn.ModuleDict()
    for number, root in enumerate(roots):
        name = names.get(id(root), type(root).__name__)
        together._modules[f"{name}_{number}" if name in together else name] = root
    return together


def _is_dynamos(module: nn.Module) -> bool:
    """Returns whether a module is a graph or wrapper of Dynamo's. A compiled optimizer's holds the parameters too."""
    return isinstance(module, fx.GraphModule) or type(module).__module__.startswith("torch._dynamo")


def _variable_names() -> dict[int, str]:
    """Maps a module's id to the name of the script's variable that holds it. The innermost function wins."""
    names: dict[int, str] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            for name, value in _variables(frame):
                if issubclass(type(value), nn.Module) and isinstance(value, nn.Module) and name.isidentifier():
                    names.setdefault(id(unwrap(value)), name)
        frame = frame.f_back
    return names


def _variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    # Before Python 3.13 this refills the very dict that `locals()` gave the script.
    values = {} if "locals" in frame.f_code.co_names else frame.f_locals
    yield from (pair for pair in list(values.items()) if pair[0] != "self")
    yield from getattr(values.get("self"), "__dict__", {}).items()
    if isinstance(values, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        values.clear()  # Before Python 3.13 it is a copy, which would hold this step's tensors for good.
    yield from list(frame.f_globals.items())
