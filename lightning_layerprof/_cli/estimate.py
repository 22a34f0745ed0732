"""`layerprof estimate`."""

from __future__ import annotations

import argparse
import warnings
from functools import partial
from typing import TYPE_CHECKING

from .._analysis.plan import CannotPlanError, Planner
from .._analysis.plan.budget import bytes_in
from .._outputs.terminal import console, estimate

if TYPE_CHECKING:
    import torch

    from .._profile import Profile

HELP = "work out whether a model of transformers will fit, without its weights or a GPU"
_DTYPES = ("float32", "bfloat16", "float16")
_OPTIMIZERS: dict[str, tuple[str, dict[str, object]]] = {
    "adamw": ("AdamW", {}),
    "adamw-fused": ("AdamW", {"fused": True}),
    "adam": ("Adam", {}),
    "sgd": ("SGD", {}),
    "sgd-momentum": ("SGD", {"momentum": 0.9}),
}
_USUAL_RANK = 16


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def add_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the arguments of `layerprof estimate`."""
    command.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, a folder, or a config.json")
    command.add_argument("--batch-size", type=_count, required=True, metavar="N", help="sequences in a batch")
    command.add_argument("--length", type=_count, required=True, metavar="N", help="tokens in a sequence")
    command.add_argument("--dtype", choices=_DTYPES, help="the dtype of the weights; default: the configuration's")
    command.add_argument("--autocast", choices=_DTYPES[1:], help="the dtype for mixed precision; default: none")
    command.add_argument("--optimizer", type=str.lower, choices=_OPTIMIZERS, default="adamw", help="default: adamw")
    command.add_argument("--lora", type=_count, metavar="RANK", help="train only LoRA adapters, on all linear layers")
    command.add_argument("--memory", metavar="SIZE", help="the memory to fit into, such as 24GiB")
    command.add_argument("--device", help="cuda works without a GPU; default: cuda if there is one, or else cpu")


def run(options: argparse.Namespace) -> int:
    """Prints the answer, what would change it, and the summary of the estimate. Returns the exit code."""
    import torch

    from .._integrations.estimate.api import estimate as estimate_step
    from .._integrations.estimate.from_config import TextModel

    memory = None if options.memory is None else bytes_in(options.memory)
    text_model, (name, settings) = TextModel(options.model), _OPTIMIZERS[options.optimizer]
    dtype = getattr(torch, options.dtype) if options.dtype else text_model.dtype

    def variant(dtype: torch.dtype = dtype, lora: int | None = options.lora, size: int = options.batch_size) -> Profile:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The libraries warn of weights that are on the meta device.
            return estimate_step(
                text_model.build(dtype, lora),
                text_model.batch(size, options.length),
                optimizer=partial(getattr(torch.optim, name), **settings),
                autocast=options.autocast and getattr(torch, options.autocast),
                device=options.device,
            )

    result = variant()
    planner = Planner(result._data, options.batch_size)
    answers = {"as given": planner.predict(None, (), memory)}
    checkpointed = planner.predict(None, planner.worthwhile(), memory)
    if memory is not None and not checkpointed.fits and (fitted := planner.answer(options.batch_size, memory)).fits:
        checkpointed = fitted  # The most economical choice saves too little, and another one is enough.
    if layers := checkpointed.layers:
        answers[f"checkpointing {planner.names.in_words(layers)}"] = checkpointed
    others = {"weights in bfloat16": partial(variant, dtype=torch.bfloat16)} if dtype is torch.float32 else {}
    others |= {} if options.lora else {f"LoRA of rank {_USUAL_RANK}": partial(variant, lora=_USUAL_RANK)}
    remarks = []
    for title, other in others.items():
        try:
            answers[title] = Planner(other()._data, options.batch_size).predict(None, (), memory)
        except (ImportError, ValueError) as error:
            remarks.append(f"There is no figure for {title}. {error}")
    largest = ""
    if memory is not None and any(answer.fits for answer in list(answers.values())[: 1 + bool(layers)]):
        try:
            # A batch of 1 does not show which dimensions grow with it.
            scalable = planner if options.batch_size > 1 else Planner(variant(size=3)._data, 3)
            largest = estimate.about_largest(scalable, scalable.answer(memory=memory))
        except CannotPlanError as error:
            largest = f"The largest batch is unknown. {error}"
    if options.length > (most := getattr(text_model.config, "max_position_embeddings", options.length)):
        remarks.append(f"The model is made for at most {most:,} tokens.")
    weights, device = str(dtype).removeprefix("torch."), result._data.run.device
    setting = f"{options.length:,} tokens, {weights} weights and {name} on {device}"
    console.emit(estimate.render(answers, setting, [largest, *remarks], planner.budget.notes(memory) if memory else ()))
    result.show()
    return 0
