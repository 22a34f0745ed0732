"""The device that an estimate is for, and how it differs from the one that the fake tensors can be on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.optim import Optimizer

from ..._torch.patches import Patches

CONTEXT_BYTES = 2**30  # A generous figure for CUDA's context with the workspaces of cuBLAS and cuDNN.
_ON_CPU = (
    "The figures are for a CPU. A GPU has other kernels for attention, dropout and the optimizer, so estimate for "
    'the device "cuda" if you will train on one.'
)
_ON_ACCELERATOR = "The workspaces of the device's libraries, such as cuDNN's, are not seen."
_IMITATED = (
    "There is no GPU here, so the step ran on a CPU's fake tensors, with attention, dropout and the optimizer chosen "
    "as CUDA would. cuDNN's workspaces and recurrent layers would differ, and so would autocast, which keeps softmax "
    "and normalization in float32 on a GPU."
)


class Target(NamedTuple):
    """The device that was asked for, and the one that the fake tensors are on."""

    name: str
    runs_on: torch.device

    @property
    def is_imitated(self) -> bool:
        """Whether a CPU's tensors stand in for CUDA's."""
        return self.name != str(self.runs_on)

    @property
    def note(self) -> str:
        """What a reader must know of the device."""
        return _IMITATED if self.is_imitated else _ON_CPU if self.name == "cpu" else _ON_ACCELERATOR


def target_of(model: nn.Module, device: str | torch.device | None) -> Target:
    """Returns the target for `estimate`'s argument.

    Raises:
        ValueError: If there is no such device.
    """
    if device is None:
        own = next((each.device for each in (*model.parameters(), *model.buffers()) if not each.is_meta), None)
        device = own or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        wanted = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is no device, such as 'cuda' or 'cpu'") from error
    if wanted.type == "cpu":
        return Target("cpu", torch.device("cpu"))
    module = getattr(torch, wanted.type, None)
    is_there = hasattr(module, "is_available") and module.is_available()  # type: ignore[union-attr]
    if not is_there and wanted.type != "cuda":
        raise ValueError(f"Cannot estimate for {wanted.type}, which this machine does not have. Use 'cuda' or 'cpu'.")
    wanted = torch.device(wanted.type, wanted.index or 0)
    return Target(str(wanted), wanted if is_there else torch.device("cpu"))


def imitate_cuda(patches: Patches) -> None:
    """Has attention and dropout keep for backward what CUDA's kernels keep."""
    attention, dropout = functional.scaled_dot_product_attention, functional.dropout

    # With dropout, a CPU stores all attention weights. A GPU's fused kernels draw the same mask again in backward.
    def fused_attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **kwargs: Any
    ) -> Any:
        return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)

    # A CPU keeps a mask of floats, and a GPU one of bytes.
    def fused_dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        is_fused = training and not inplace and 0 < p < 1
        return torch.native_dropout(input, p, True)[0] if is_fused else dropout(input, p, training, inplace)

    patches.replace(functional, "scaled_dot_product_attention", fused_attention)
    patches.replace(functional, "dropout", fused_dropout)


def choose_as_on_cuda(optimizers: Sequence[Optimizer]) -> None:
    """Switches on `foreach` where it is left open. torch does that on a GPU, but not for fake tensors."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if group.get("foreach", False) is None and not group.get("fused") and not group.get("differentiable"):
            group["foreach"] = type(group["lr"]) is float
