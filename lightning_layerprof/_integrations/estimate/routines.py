"""One training step of a model, as a plain loop or as Lightning would run it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..oneshot import default_loss

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
Autocast = Callable[[], AbstractContextManager[Any]]


class Routine(NamedTuple):
    """The optimizers of a model, and a function that runs one step."""

    optimizers: list[Optimizer]
    step: Callable[[Arguments], None]


def is_lightning_module(model: nn.Module) -> bool:
    """Returns whether the model has a training step of its own, without importing Lightning."""
    kind = next((base for base in type(model).__mro__ if base.__name__ == "LightningModule"), None)
    return kind is not None and getattr(type(model), "training_step") is not getattr(kind, "training_step")  # noqa: B009


def _optimizer_of(model: nn.Module, make: MakeOptimizer) -> Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("Cannot estimate: the model has no trainable parameter.")
    if not isinstance(optimizer := make(trained), Optimizer):
        raise TypeError(f"optimizer must return a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return optimizer


def plain_routine(
    model: nn.Module,
    make_optimizer: MakeOptimizer | None,
    autocast: Autocast,
    loss_fn: Callable[[Any], torch.Tensor] | None,
    call: Callable[..., Any] | None,
) -> Routine:
    """Returns a step that clears the gradients, runs forward and backward, and updates the weights."""
    optimizer = _optimizer_of(model, make_optimizer or torch.optim.AdamW)

    def step(arguments: Arguments) -> None:
        args, kwargs = arguments
        optimizer.zero_grad()
        with autocast():
            output = model(*args, **kwargs) if call is None else call(model, *args, **kwargs)
            loss = default_loss(output) if loss_fn is None else loss_fn(output)
        del output
        torch.autograd.backward(loss)
        optimizer.step()

    return Routine([optimizer], step)


def lightning_routine(
    module: Any, make_optimizer: MakeOptimizer | None, autocast: Autocast, device: torch.device
) -> Routine:
    """Returns a step through the module's `training_step`. The caller must restore the module's attributes."""
    optimizers: list[Optimizer] = []
    # Enough of a Trainer to set up a schedule, whose length changes no figure.
    counts = dict.fromkeys(("estimated_stepping_batches", "max_steps", "max_epochs", "num_training_batches"), 1000)
    position = {"current_epoch": 0, "global_step": 0, "global_rank": 0, "local_rank": 0, "world_size": 1}
    trainer = SimpleNamespace(optimizers=optimizers, logger=None, loggers=[], model=module, **counts, **position)
    vars(module).update(
        _trainer=trainer,
        _device=device,
        log=_nothing,
        log_dict=_nothing,
        lr_schedulers=_nothing,
        optimizers=lambda *_, **__: optimizers[0] if len(optimizers) == 1 else optimizers,
        manual_backward=lambda loss, *args, **kwargs: loss.backward(*args, **kwargs),
    )
    optimizers += (
        [_optimizer_of(module, make_optimizer)] if make_optimizer else _optimizers_in(module.configure_optimizers())
    )
    takes_index = len(inspect.signature(module.training_step).parameters) > 1

    def step(arguments: Arguments) -> None:
        with autocast():
            output = module.training_step(*arguments[0], *[0] * takes_index)
        if module.automatic_optimization:
            loss = output["loss"] if isinstance(output, Mapping) else output
            optimizers[0].zero_grad()  # Lightning keeps the last step's gradients until now.
            loss.backward()
            optimizers[0].step()

    return Routine(optimizers, step)


def _nothing(*_: object, **__: object) -> None:
    return None


def _optimizers_in(configured: object) -> list[Optimizer]:
    if isinstance(configured, Mapping):
        return _optimizers_in(configured.get("optimizer"))
    if isinstance(configured, list | tuple):
        return [optimizer for item in configured for optimizer in _optimizers_in(item)]
    return [configured] if isinstance(configured, Optimizer) else []
