"""Shows a run the inputs of the model in every step, where no trainer hands it the batch."""

from __future__ import annotations

import threading

from torch import nn

from .._sampling.run import Run
from .._torch.modules import children_of, unwrap
from .._torch.patches import Patches


def watch_inputs(patches: Patches, model: nn.Module, run: Run) -> None:
    """Wraps the call of the model's class, so that nothing is stored on the model.

    The patches are lifted while the model runs, as its layers may be of the same class. They must hold nothing else.
    """
    outermost, thread = _callable_parts(unwrap(model)), threading.get_ident()
    watched = {id(module) for module in outermost}

    def starts(module: nn.Module, /, *args: object, **kwargs: object) -> bool:
        if is_watched := id(module) in watched and threading.get_ident() == thread:
            run.got_batch((args, kwargs), is_whole=False, counts=len(outermost) == 1)
            patches.lift()
        return is_watched

    for kind in {type(module) for module in outermost}:
        patches.wrap(kind, "__call__", starts, lambda call: patches.put_back() if call.token else None)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """A container without a `forward`, such as the ModuleDict of a GAN, stands for its children."""
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [part for _, child in children_of(module) for part in _callable_parts(child)]
