"""Looks into tensors, and runs operators of our own unseen."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .names import MissingNameError, look_up

_T = TypeVar("_T")
PLAIN_TENSORS = (torch.Tensor, nn.Parameter)
OWN_OPERATORS = "own operators"


def local_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns this rank's shard of a DTensor, None for a lazy module's uninitialized tensor, or else the tensor."""
    if type(tensor) in PLAIN_TENSORS:
        return tensor
    return None if nn.parameter.is_lazy(tensor) else getattr(tensor, "_local_tensor", tensor)


def identity_of(tensor: torch.Tensor) -> int:
    """Returns what torch's profiler reports as an operand's `impl_ptr`, or -1.

    Without it, the address of the tensor's storage must do.
    """
    return getattr(tensor, "_cdata", -1)


def bytes_of(tensor: torch.Tensor) -> int:
    """Returns the bytes of a tensor's elements on this rank, with the indices of a sparse one."""
    local = local_part(tensor)
    if local is None:
        return 0
    if local.is_sparse:  # The public `values()` refuses a gradient that is not coalesced.
        return bytes_of(local._values()) + bytes_of(local._indices())
    return local.numel() * local.element_size()


@contextlib.contextmanager
def unobserved(private: Any) -> Iterator[None]:
    """Hides the block's operators from autograd and from modes, such as that of selective checkpointing."""
    with torch.no_grad(), private.disable_current_modes(), private.DisableTorchFunction():
        yield


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: _T) -> _T:
    """Applies `function` to each tensor in a nested structure. A dataclass is copied if a tensor in it is replaced."""
    try:
        trees = look_up("copied inputs")
    except MissingNameError:
        return nested
    copies: dict[int, Any] = {}

    def on_tree(tree: Any) -> Any:
        old, layout = trees.tree_flatten(tree)
        new = [on_leaf(leaf) for leaf in old]
        return trees.tree_unflatten(new, layout) if any(map(operator.is_not, old, new)) else tree

    def on_leaf(leaf: Any) -> Any:
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type | nn.Module):
            return function(leaf) if isinstance(leaf, torch.Tensor) else leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = leaf
            for field in dataclasses.fields(leaf):
                old = getattr(leaf, field.name, None)
                if (new := on_tree(old)) is not old:
                    copies[id(leaf)] = copy.copy(copies[id(leaf)])
                    object.__setattr__(copies[id(leaf)], field.name, new)
        return copies[id(leaf)]

    leaves, layout = trees.tree_flatten(nested)
    mapped: _T = trees.tree_unflatten([on_leaf(leaf) for leaf in leaves], layout)
    return mapped
