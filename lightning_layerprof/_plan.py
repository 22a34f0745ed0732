"""The public `Plan`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ._analysis.plan import Answer, Planner
from ._data.units import size
from ._outputs.terminal import console
from ._outputs.terminal.plan import render

if TYPE_CHECKING:
    from torch import nn

_Model = TypeVar("_Model", bound="nn.Module")


class Plan:
    """A prediction for one batch size and one choice of checkpointed layers. `Profile.plan` makes it.

    Example:
        >>> plan = load("lightning_logs").plan(batch_size=64, memory="24GiB")
        >>> if plan.fits:
        ...     plan.apply(model)
    """

    def __init__(self, planner: Planner, answer: Answer, is_largest: bool, given_memory: int | None) -> None:
        self._planner = planner
        self._answer = answer
        self._render = partial(render, planner, answer, is_largest, given_memory)

    @property
    def batch_size(self) -> int | None:
        """The size of one forward pass on one rank. None if none was asked for and the sampled one is ambiguous."""
        return self._answer.batch_size

    @property
    def checkpoint(self) -> tuple[str, ...]:
        """The names of the layers to checkpoint."""
        return self._planner.names.full(self._answer.layers)

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of the training step's tensors, on the fullest device."""
        return self._answer.peak_bytes

    @property
    def step_ms(self) -> float | None:
        """The sampled step's time plus the recomputation. None at any other batch size, where it is not predicted."""
        return self._answer.step_ms

    @property
    def fits(self) -> bool | None:
        """Whether every stage stays within the budget, with a margin for error. None without a budget."""
        return self._answer.fits

    def show(self) -> None:
        """Prints the verdict, and the peak by kind and phase."""
        console.emit(self._render())

    def apply(self, model: _Model) -> _Model:
        """Checkpoints the plan's layers in `model`, in place, and returns it. The batch size is yours to set.

        Args:
            model: The model that was profiled, or another of its kind.

        Raises:
            ValueError: If the model lacks one of the layers. Nothing is changed then.
        """
        from ._torch.checkpointing import checkpoint_layers

        checkpoint_layers(model, self.checkpoint)
        return model

    def __repr__(self) -> str:
        fits = "" if self.fits is None else f", fits={self.fits}"
        return (
            f"<Plan: batch_size={self.batch_size}, {len(self.checkpoint)} checkpointed, {size(self.peak_bytes)}{fits}>"
        )

    def _repr_html_(self) -> str:
        return console.as_html(self._render())
