"""The public `estimate`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._attribution.footprint import FootprintBuilder
from ..._attribution.step import StepAttribution
from ..._capture.fake import FakeStep, FakeTensors, UnknownValuesError, on_fake_tensors
from ..._capture.inventory import Inventory
from ..._data.records import ProfileData, Run
from ..._data.units import label
from ..._profile import Profile
from ..._sampling.options import Options, check_model
from ..._sampling.out_of_memory import whereabouts
from ..._torch.modules import unwrap
from ..._torch.patches import Patches
from ..._torch.tensors import map_tensors
from ..oneshot import arguments_for, check_call
from ..restoring import same_random_state
from . import devices
from .routines import Arguments, MakeOptimizer, Routine, is_lightning_module, lightning_routine, plain_routine


def estimate(
    model: nn.Module,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    optimizer: MakeOptimizer | None = None,
    autocast: torch.dtype | None = None,
    loss_fn: Callable[[Any], torch.Tensor] | None = None,
    call: Callable[..., Any] | None = None,
    device: str | torch.device | None = None,
    ignore: Sequence[str | type[nn.Module]] = (),
) -> Profile:
    """Works out the memory and FLOPs of a training step without running it, and leaves the model as it was.

    The step runs on fake tensors, so the model may be on the meta device and far larger than this machine. Times are
    unknown. Use a batch of 2 or more if you want to plan other batch sizes from the result.

    Args:
        model: Any module. A LightningModule uses its own `training_step`.
        inputs: A tensor, a tuple of arguments, a dict of keyword arguments, or a shape such as `(8, 3, 224, 224)`.
            For a LightningModule it is one batch.
        kwargs: Keyword arguments for the model.
        optimizer: Called with the trainable parameters, as `torch.optim.AdamW` or a `functools.partial` of it can be.
            By default it is a LightningModule's own, and otherwise AdamW.
        autocast: The dtype for autocast, or None for no autocast.
        loss_fn: Turns the output into the loss. By default that is the output's `loss`, or else its sum.
        call: Called as `call(model, *inputs, **kwargs)` in place of the model.
        device: The device to estimate for. By default it is the model's, and for a model on the meta device it is
            the GPU if there is one. `"cuda"` works without a GPU.
        ignore: Name globs, class names or classes of layers to fold into their parent.

    Raises:
        TypeError: If an argument is of the wrong type.
        ValueError: If the step cannot be estimated, as when its shapes depend on values. The message names the layer.

    Example:
        >>> with torch.device("meta"):
        ...     model = torch.nn.Linear(50_000, 50_000)
        >>> estimate(model, (8, 50_000), device="cuda").plan(memory="80GiB").show()
    """
    check_model(model)
    check_call(kwargs, loss_fn=loss_fn, call=call, optimizer=optimizer)
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}")
    ignore, target = Options(ignore=ignore).ignore, devices.target_of(model, device)
    is_lightning = is_lightning_module(unwrap(model)) and call is None and loss_fn is None
    arguments: Arguments = ((inputs,), {}) if is_lightning else arguments_for(model, inputs, kwargs or {})
    casting = partial(torch.autocast, target.runs_on.type, autocast, enabled=autocast is not None)
    tensors = FakeTensors(target.runs_on)
    with contextlib.closing(tensors), _surroundings(tensors, target), on_fake_tensors(model, tensors):
        if not model.training:
            model.train()
        if is_lightning:
            routine = lightning_routine(unwrap(model), optimizer, casting, target.runs_on)
        else:
            routine = plain_routine(model, optimizer, casting, loss_fn, call)
        if target.name != "cpu":
            devices.choose_as_on_cuda(routine.optimizers)
        for _ in range(2):  # The first step makes the optimizer's state.
            step = FakeStep(model, routine.optimizers, tensors, target.name, ignore)
            _run(step, routine, map_tensors(_once_each(tensors.copy_of), arguments), tensors)
        return Profile(_profile_of(step, target))


def _once_each(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """A tensor that is given twice, as both tokens and labels, stays one tensor."""
    results: dict[int, torch.Tensor] = {}
    return lambda tensor: results.setdefault(id(tensor), function(tensor))


@contextlib.contextmanager
def _surroundings(tensors: FakeTensors, target: devices.Target) -> Iterator[None]:
    patches, log = Patches(), logging.getLogger("torch._subclasses.fake_tensor")
    with contextlib.ExitStack() as stack:
        stack.callback(patches.undo)
        stack.enter_context(same_random_state(target.runs_on))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        torch.default_generator.manual_seed(0)
        patches.replace(log, "disabled", True)  # It logs each error before it raises it.
        for name in ("tolist", "numpy"):  # These read values without an operator.
            patches.wrap(torch.Tensor, name, lambda tensor, *_, **__: tensors.check_known(tensor))
        if target.is_imitated:
            devices.imitate_cuda(patches)
        yield


def _run(step: FakeStep, routine: Routine, arguments: Arguments, tensors: FakeTensors) -> None:
    try:
        with step.recording(arguments):
            routine.step(arguments)
    except Exception as error:
        where = _where(error, step.inventory)
        if isinstance(error, UnknownValuesError):
            raise ValueError(
                f"Cannot estimate: what {where} does depends on the values of a tensor, and fake tensors have none. "
                "Profile a real run with a small batch instead, and plan from that."
            ) from error
        if isinstance(error, tensors.private.UnsupportedOperatorException):
            raise ValueError(
                f"Cannot estimate: {where} calls {error.func}, which has no rule for fake tensors."
            ) from error
        raise ValueError(f"Cannot estimate: {where} raised {type(error).__name__}: {error}") from error


def _where(error: Exception, inventory: Inventory) -> str:
    phase, layer, *_ = whereabouts(error, inventory)
    if layer is None:
        return f"the {phase}" if phase == "optimizer" else "the backward pass" if phase == "backward" else "the step"
    name, kind, *_ = inventory.describe({}, "").layers[layer]
    return f"{label(name)} ({label(kind)})" if name else f"the model ({label(kind)})"


def _profile_of(step: FakeStep, target: devices.Target) -> ProfileData:
    attribution, recording = StepAttribution(), step.events()
    attribution.add(recording)
    sample = attribution.sample(0, 0)
    facts = replace(sample.facts, foreign_bytes=None if target.name == "cpu" else devices.CONTEXT_BYTES)
    sample = replace(sample, facts=facts, batch=step.batch, parameters=step.state.by_parameter(backward_ran=True))
    memory = attribution.memory
    assert memory.closed is not None
    footprint = FootprintBuilder(0, True).finish(sample, memory.closed, lambda: step.operations, memory.writer.devices)
    notes = [target.note]
    if step.random_choices:
        names = ", ".join(label(recording.model.layers[layer].name) for layer in sorted(step.random_choices)[:3])
        notes.append(f"What {names} does depends on a random number, so another step may need more or less.")
    run = Run(
        device=target.name, torch_version=str(torch.__version__), samples_taken=1, notes=tuple(notes), is_estimate=True
    )
    return ProfileData(run, (sample,), footprint=footprint)
