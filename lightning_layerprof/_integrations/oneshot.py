"""`profile`: one model, one input, no training loop."""

from __future__ import annotations

import inspect
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .._capture.devices import Device
from .._capture.probes import transforms
from .._data.records import ProfileData, Timing
from .._outputs.terminal.console import progress_when_slow
from .._profile import Profile
from .._sampling.engine import Engine
from .._sampling.options import MAX_EVENTS, Options, check_count, check_flag, check_model
from .._sampling.training import Training
from .._torch.nested import tensors_in
from .._torch.tensors import map_tensors
from .restoring import left_as_found

# With shapes, a recording keeps all temporaries of torch.func alive. Up to this size that is worth their FLOPs.
_SMALL_BYTES = 256 * 2**20


def profile(
    model: nn.Module,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    loss_fn: Callable[[Any], torch.Tensor] | None = None,
    call: Callable[..., Any] | None = None,
    train: bool | None = None,
    warmup: int = 1,
    repeat: int = 3,
    ignore: Sequence[str | type[nn.Module]] = (),
    tensor_stats: bool = False,
    cuda_events: bool = False,
    peak_flops: float | None = None,
    compiled_layers: bool = True,
    max_events: int = MAX_EVENTS,
) -> Profile:
    """Profiles a model on one input, and leaves its mode, buffers, gradients and the random generators as they were.

    Args:
        model: Any module, on any device. On the meta device you get counts without running anything.
        inputs: A tensor, a tuple of arguments, a dict of keyword arguments, or a shape such as `(1, 3, 224, 224)`.
        kwargs: Keyword arguments for the model.
        backward: Runs the backward pass too. Without it the model runs under `no_grad`.
        loss_fn: Turns the output into the loss. By default that is the output's `loss`, or else its sum.
        call: Called as `call(model, *inputs, **kwargs)` in place of the model.
        train: True for training mode, False for evaluation mode, None to keep the model's.
        warmup: Runs before anything is measured.
        repeat: Samples to take. Each comes with one run without the profiler, for `total("latency_ms")`.

    The other options are those of `LayerProfiler`.

    Raises:
        TypeError, ValueError: If an argument is of the wrong type, or out of range.

    Example:
        >>> profile(model, (4, 8), backward=True).total("total_macs")
    """
    check_model(model)
    check_flag("backward", backward)
    if train is not None:
        check_flag("train", train)
    warmup, repeat = check_count("warmup", warmup, 0), check_count("repeat", repeat, 1)
    check_call(kwargs, loss_fn=loss_fn, call=call)
    if loss_fn is not None and not backward:
        raise ValueError("loss_fn needs backward=True")
    options = Options(
        every_n_steps=1,
        warmup_steps=0,
        sample_slow_steps=False,
        ignore=ignore,
        tensor_stats=tensor_stats,
        cuda_events=cuda_events,
        peak_flops=peak_flops,
        compiled_layers=compiled_layers,
        max_events=max_events,
    )
    arguments = arguments_for(model, inputs, kwargs or {})
    device = _device(model, arguments)

    def run(args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        output = model(*args, **keywords) if call is None else call(model, *args, **keywords)
        if backward:
            loss = default_loss(output) if loss_fn is None else loss_fn(output)
            del output
            if loss is None:
                raise TypeError("loss_fn must return the loss, but it returned None")
            torch.autograd.backward(loss)

    def fresh_arguments() -> Any:
        """The model may change its inputs in place, and each backward pass starts without gradients."""
        model.zero_grad(set_to_none=True)
        copies: dict[int, torch.Tensor] = {}  # Attention takes another path if its inputs are one tensor.

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            leaf = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            made = leaf if tensor.is_leaf else leaf.clone()
            if type(made) is torch.Tensor:
                vars(made).update(vars(tensor))
            return copies.setdefault(id(tensor), made)

        return map_tensors(copy, arguments)

    def timed_run() -> int:
        prepared = fresh_arguments()
        Device(device).synchronize()
        began = time.perf_counter_ns()
        run(*prepared)
        Device(device).synchronize()
        return time.perf_counter_ns() - began

    def sample(training: Training, warmup: int, repeat: int) -> ProfileData:
        engine = Engine(options, strict=True)
        steps = engine.begin_run(training)
        assert steps is not None
        try:
            for step in progress_when_slow(range(-warmup, repeat)):
                unprofiled_ns = None if device.type == "meta" else timed_run()
                if step >= 0:
                    prepared = fresh_arguments()
                    steps.begin_step(step)
                    steps.got_batch(prepared)
                    run(*prepared)
                    steps.end_step(unprofiled_ns=unprofiled_ns)
        finally:
            engine.end_run()
        return engine.collection.data

    if device.type == "meta":
        warmup, repeat = 0, 1
    with left_as_found(model, device, train, backward):
        if _is_shape(inputs) and any(parameter.is_complex() for parameter in model.parameters()):
            try:  # Only a run can tell: a complex Linear needs complex numbers, and a spectral convolution real ones.
                timed_run()
            except RuntimeError:
                arguments = (arguments[0][0] + 0j,), arguments[1]
        data = sample(Training(model, device=device, is_one_shot=True), warmup, repeat)
        if any(transforms.NOTE in each.notes for each in data.samples) and _allocated(data) <= _SMALL_BYTES:
            data = sample(Training(model, device=device, is_one_shot=True, has_shapes_in_transforms=True), 0, repeat)
    return Profile(replace(data, timing=Timing()))  # These were no steps of a run.


def _allocated(data: ProfileData) -> int:
    return max(sum(sample.owners.get("allocated", ())) for sample in data.samples)


def check_call(kwargs: object, **functions: object) -> None:
    """Raises TypeError unless `kwargs` is a dict and each of `functions` can be called, or they are None."""
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")


def arguments_for(model: nn.Module, inputs: Any, kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the model's arguments and keyword arguments, from `inputs` in any of the forms that `profile` takes."""
    if isinstance(inputs, Mapping):
        return (), {**inputs, **kwargs}
    if _is_shape(inputs):
        return (_made_up_input(model, inputs),), dict(kwargs)
    return inputs if type(inputs) is tuple else () if inputs is None else (inputs,), dict(kwargs)


def _is_shape(inputs: object) -> bool:
    return isinstance(inputs, tuple | list) and bool(inputs) and all(type(size) is int for size in inputs)


def _made_up_input(model: nn.Module, shape: Sequence[int]) -> torch.Tensor:
    if min(shape) < 1:
        raise ValueError(f"inputs looks like a shape, but {tuple(shape)} has a size below 1")
    device = _device(model, ())
    first = next((module for module in model.modules() if _has_weights(module)), None)
    if isinstance(first, nn.Embedding | nn.EmbeddingBag) or type(first).__name__ in ("Embedding", "EmbeddingBag"):
        return torch.zeros(tuple(shape), dtype=torch.long, device=device)
    dtypes = (p.dtype.to_real() for p in model.parameters() if p.is_floating_point() or p.is_complex())
    dtype = next(dtypes, torch.get_default_dtype())
    if device.type == "meta":
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)


def _has_weights(module: nn.Module) -> bool:
    return bool(list(module.parameters(recurse=False))) or inspect.ismethod(getattr(module, "weight", None))  # Packed.


def _device(model: nn.Module, arguments: object) -> torch.device:
    devices = [tensor.device for tensor in (*model.parameters(), *model.buffers(), *tensors_in(arguments))]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def default_loss(output: Any) -> torch.Tensor:
    """Returns the output's `loss`, or else the sum of all its tensors."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    sums = [_sum(tensor) for tensor in _all_tensors(output if own is None else own, set()) if tensor.requires_grad]
    if not sums:
        raise ValueError(
            "There is no backward pass, as no output needs a gradient. Is the model frozen? Or pass loss_fn."
        )
    return sum(sums[1:], sums[0])


def _sum(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0) if tensor.layout is torch.strided else tensor.values()
    return tensor.sum().real


def _all_tensors(value: object, above: set[int]) -> Iterator[torch.Tensor]:
    """Unlike `tensors_in`, however many they are and however deep they lie."""
    items: Iterable[object] = ()
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, tuple | list | set | deque):
        items = value
    elif isinstance(value, SimpleNamespace):
        items = vars(value).values()
    elif is_dataclass(value):
        items = [getattr(value, field.name, None) for field in fields(value)]
    for item in () if id(value) in above else items:
        yield from _all_tensors(item, above | {id(value)})
