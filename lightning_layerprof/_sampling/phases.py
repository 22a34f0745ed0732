"""Notices when a training enters a new phase, as when a backbone is unfrozen."""

from __future__ import annotations

from operator import attrgetter

from .training import Training

_LOOK_EVERY = 12  # Steps. Each look goes through all parameters, and most alternating schemes come round in 12.
_requires_grad = attrgetter("requires_grad")


class PhaseWatch:
    """Compares which parameters are trained, and by which optimizers, with what it saw last."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._seen: int | None = None

    def has_changed(self, step: int, is_epochs_first: bool) -> bool:
        """Returns whether the training differs from the last look. It looks only on some steps."""
        if step % _LOOK_EVERY and not is_epochs_first and self._seen is not None:
            return False
        optimizers = self._training.optimizers()
        trained = [
            (id(optimizer), *map(_requires_grad, group["params"]))
            for optimizer in optimizers
            for group in optimizer.param_groups
        ]
        before, self._seen = self._seen, hash(tuple(trained))
        return before is not None and before != self._seen
