"""Each layer's MACs, against figures worked by hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .outcome import Outcome, figure, judged, not_applicable
from .training import Training, rows_of

_COLUMNS = ("forward_macs", "backward_macs", "recompute_macs")
_BATCH = 4
# A Linear has batch x inputs x outputs in forward, and as much for each gradient. The first needs none for its input.
_LINEARS = {"0": (512, 512, 0), "1": (2048, 4096, 0), "3": (256, 512, 0)}


def plain(device: torch.device) -> Outcome:
    """Checks the MACs of Linear layers in one forward and backward pass."""
    return _of_linears(device, lambda model, x: model(x).sum().backward(), _LINEARS)


def accumulation(device: torch.device) -> Outcome:
    """Checks the MACs of a step that accumulates the gradients of four passes."""

    def backward(model: nn.Sequential, x: torch.Tensor) -> None:
        for _ in range(4):
            model(x).sum().backward()

    return _of_linears(device, backward, {"0": (2048, 2048, 0), "1": (8192, 16384, 0), "3": (1024, 2048, 0)})


def checkpointing(device: torch.device, reentrant: bool) -> Outcome:
    """Checks the MACs, recomputation included, under activation checkpointing."""

    def backward(model: nn.Sequential, x: torch.Tensor) -> None:
        hidden = checkpoint(lambda h: model[2](model[1](h)), model[0](x), use_reentrant=reentrant)
        model[3](hidden).sum().backward()

    return _of_linears(device, backward, _LINEARS | {"1": (2048, 4096, 2048)})


def autocast(device: torch.device) -> Outcome:
    """Checks that autocast leaves the MACs as they are."""

    def backward(model: nn.Sequential, x: torch.Tensor) -> None:
        with torch.autocast(device.type):
            output = model(x)
        output.float().sum().backward()

    if not torch.amp.autocast_mode.is_autocast_available(device.type):
        return not_applicable(f"torch has no autocast on {device.type}")
    return _of_linears(device, backward, _LINEARS)


def convolution(device: torch.device) -> Outcome:
    """Checks the MACs of a plain and a grouped convolution."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=4)).to(device)
    # Batch x output pixels x output channels x inputs of each: 4 x 64 x 8 x 27, and 4 x 36 x 8 x 18.
    by_hand = {"0": (55_296, 55_296, 0), "1": (20_736, 41_472, 0)}
    return _compare(Training(model, torch.randn(_BATCH, 3, 10, 10).to(device)), by_hand)


class _Attention(nn.Module):
    """Runs self-attention without projections, as a layer of its own."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the attention of `x` to itself."""
        return nn.functional.scaled_dot_product_attention(x, x, x)


def attention(device: torch.device) -> Outcome:
    """Checks the MACs of `scaled_dot_product_attention`."""
    model = nn.Sequential(nn.Linear(64, 64), _Attention()).to(device)
    # Two products of batch x heads x 16 x 16 tokens x 64 features.
    return _compare(Training(model, torch.randn(_BATCH, 2, 16, 64).to(device)), {"1": (262_144, 524_288, 0)})


def _of_linears(
    device: torch.device,
    backward: Callable[[nn.Sequential, torch.Tensor], object],
    by_hand: Mapping[str, tuple[int, int, int]],
) -> Outcome:
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
    x = torch.randn(_BATCH, 8).to(device)
    return _compare(Training(model, x, lambda: backward(model, x)), by_hand)


def _compare(training: Training, by_hand: Mapping[str, tuple[int, int, int]]) -> Outcome:
    rows = rows_of(training.record())
    for layer, counts in by_hand.items():
        for column, count in zip(_COLUMNS, counts, strict=True):
            if (ours := rows[layer][column]) != count:
                return judged(False, f"{figure(ours)}, by hand {figure(count)}, in {column} of layer {layer}")
    ours = sum(rows[layer][column] for layer in by_hand for column in _COLUMNS)
    return judged(True, f"{figure(ours)}, by hand {figure(sum(map(sum, by_hand.values())))}")
