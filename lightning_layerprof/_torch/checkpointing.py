"""Puts layers under `torch.utils.checkpoint`, and leaves the module tree as it is."""

from __future__ import annotations

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .modules import children_of, unwrap


def checkpoint_layers(model: nn.Module, names: Sequence[str]) -> None:
    """Replaces the `forward` of each named layer with a checkpointed one. An unknown name raises before any change."""
    for layer in [_find(model, name) for name in names]:
        if not isinstance(layer.forward, CheckpointedForward):
            layer.forward = CheckpointedForward(layer)


def _find(model: nn.Module, name: str) -> nn.Module:
    layer = unwrap(model)
    for key in name.split("."):
        children = dict(children_of(layer))
        if key not in children:
            raise ValueError(f"{type(model).__name__} has no layer {name!r}. Pass the model that was profiled.")
        layer = children[key]
    return layer


class CheckpointedForward:
    """Stands in for one layer's `forward`. It is copied and pickled with the layer, which a closure would not be."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._replaced = vars(layer).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Returns the original `forward`.

        `inspect.signature` follows this name, and libraries choose arguments by it.
        """
        forward: Callable[..., Any] = self._replaced or type(self._layer).forward.__get__(self._layer)
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        if caches := [value for value in (*args, *kwargs.values()) if _is_cache(value)]:
            if not self._layer.training:
                return forward(*args, **kwargs)
            if any(self._has_entries(cache, kwargs) for cache in caches):
                warnings.warn(
                    "lightning_layerprof: A layer that is given cached keys is not checkpointed, "
                    "so the peak may be higher than planned.",
                    stacklevel=2,
                )
                return forward(*args, **kwargs)
            # A second run would append the same keys again.
            args = tuple(None if _is_cache(value) else value for value in args)
            kwargs = {name: None if _is_cache(value) else value for name, value in kwargs.items()}
        # The caller may go on filling a list that it passed, as DenseNet does.
        as_passed = [_snapshot(value) for value in args], {name: _snapshot(value) for name, value in kwargs.items()}
        pending, before = [(args, kwargs)], _Buffers(self._layer)

        def run(*_tensors: torch.Tensor) -> Any:
            if pending:
                first_args, first_kwargs = pending.pop()
                return forward(*first_args, **first_kwargs)
            with before.put_back():
                return forward(*map(_snapshot, as_passed[0]), **{k: _snapshot(v) for k, v in as_passed[1].items()})

        # It finds the devices whose random state it must keep from its positional tensors.
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        return checkpoint(run, *tensors, use_reentrant=False)

    def _has_entries(self, cache: Any, kwargs: dict[str, Any]) -> bool:
        if kwargs.get("key_value_states") is not None:
            cache = getattr(cache, "cross_attention_cache", cache)
        numbers = [getattr(module, "layer_idx", None) for module in self._layer.modules()]
        return any(cache.get_seq_length(number) for number in {n for n in numbers if isinstance(n, int)} or {0})


class _Buffers:
    """Lets a second run start from the buffers that the first one found, and leave no trace in them."""

    def __init__(self, layer: nn.Module) -> None:
        self._slots = [
            (module, name, buffer.clone())
            for module in layer.modules()
            if module.training
            for name, buffer in module.named_buffers(recurse=False)
            # Masks and tables of indices are large, and stay as they are.
            if not nn.parameter.is_lazy(buffer) and (buffer.is_floating_point() or buffer.numel() == 1)
        ]

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """Gives the layer copies of the saved buffers for the block, and its current ones again afterwards."""
        current = [getattr(module, name) for module, name, _ in self._slots]
        try:
            for module, name, before in self._slots:
                setattr(module, name, before.clone())
            yield
        finally:
            for (module, name, _), buffer in zip(self._slots, current, strict=True):
                setattr(module, name, buffer)


def _snapshot(value: object) -> object:
    return copy.copy(value) if type(value) in (list, dict) else value


def _is_cache(value: object) -> bool:
    """Returns whether a value is a Hugging Face cache of keys and values, which a model makes even in training."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))
