"""The loop and the models that several checks share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .._integrations.recorder import Recorder
from .._profile import Profile
from . import devices

_WIDTHS = (64, 128, 256, 512, 1024, 2048, 4096)
_LONG_ENOUGH_MS = 2.0


class Training:
    """Trains a model with Adam. `backward` computes one step's gradients, by default in one pass over `x`."""

    def __init__(self, model: nn.Module, x: torch.Tensor, backward: Callable[[], object] | None = None) -> None:
        self.model = model
        self._backward = backward or (lambda: model(x).square().mean().backward())
        self._optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def step(self) -> None:
        """Runs one training step."""
        self._optimizer.zero_grad()
        self._backward()
        self._optimizer.step()

    def recorder(self, **options: Any) -> Recorder:
        """Returns a `Recorder` for this model that prints no summary."""
        return Recorder(self.model, optimizer=self._optimizer, summary=False, **options)

    def step_under(self, recorder: Recorder) -> None:
        """Runs one training step inside `recorder.step()`."""
        with recorder.step():
            self.step()

    def record(self, samples: int = 1, **options: Any) -> Profile:
        """Runs one step to warm up and then the samples, and returns their profile."""
        with self.recorder(every_n_steps=1, warmup_steps=1, **options) as recorder:
            for _ in range(1 + samples):
                self.step_under(recorder)
        return recorder.profile


def rows_of(profile: Profile, stat: str = "median") -> dict[str, dict[str, Any]]:
    """Returns the row of each layer's own costs, by its name."""
    return {row["name"]: row for row in profile.table(inclusive=False, stat=stat).rows}


def heavy_model(device: torch.device) -> tuple[nn.Sequential, torch.Tensor]:
    """Returns a model and its input, wide enough for the products to outweigh their launches on this device."""
    for width in _WIDTHS:
        first, x = nn.Linear(width, width).to(device), torch.randn(2 * width, width).to(device)
        if min(devices.wall_ms(partial(first, x), device) for _ in range(3)) >= _LONG_ENOUGH_MS:
            break
    return nn.Sequential(first, nn.ReLU(), nn.Linear(width, 2 * width)).to(device), x
