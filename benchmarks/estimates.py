"""Estimates on fake tensors, against runs that are really made."""

import resource
import time
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import nn

from lightning_layerprof import Recorder, estimate
from lightning_layerprof._torch.checkpointing import checkpoint_layers

from .architectures import ARCHITECTURES
from .measure import in_new_process, print_table

BATCH = 8
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


class Setting(NamedTuple):
    optimizer: object = torch.optim.AdamW
    autocast: object = None
    change: object = None


def freeze_first_half(model):
    parameters = list(model.parameters())
    for parameter in parameters[: len(parameters) // 2]:
        parameter.requires_grad_(False)
    return model


def with_lora(model):
    import peft

    linear = [name for name, layer in model.named_modules() if type(layer) is nn.Linear]
    targets = linear or [name for name, layer in model.named_modules() if type(layer) is nn.Conv2d][-1:]
    return peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=targets), model)


def checkpointed(model):
    """The blocks of the longest list of layers that have layers in them."""
    if hasattr(model, "gradient_checkpointing_enable") and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model
    lists = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Sequential | nn.ModuleList)]
    blocks = (
        [f"{name}.{key}" for key, block in each.named_children() if any(block.children())] for name, each in lists
    )
    checkpoint_layers(model, max(blocks, key=len, default=[]))
    return model


# Each architecture gets AdamW, and then the next of the others in turn.
OTHERS = {
    "SGD": Setting(partial(torch.optim.SGD, lr=1e-5, momentum=0.9)),
    "autocast": Setting(autocast=torch.bfloat16),
    "half frozen": Setting(change=freeze_first_half),
    "LoRA": Setting(change=with_lora),
    "checkpointing": Setting(change=checkpointed),
}


def real_run(model, batch, loss, setting):
    optimizer = setting.optimizer([weight for weight in model.parameters() if weight.requires_grad])
    device = next(model.parameters()).device
    with Recorder(model, optimizer=optimizer, every_n_steps=1, warmup_steps=1, summary=False) as recorder:
        for _ in range(2):
            with recorder.step():
                optimizer.zero_grad()
                with torch.autocast(device.type, setting.autocast, enabled=setting.autocast is not None):
                    value = loss(model, batch)
                value.backward()
                optimizer.step()
    return recorder.profile


def compare(architecture, setting, device):
    """The estimate's error in the peak, and whether the MACs are equal."""
    torch.manual_seed(0)
    model = (setting.change or (lambda model: model))(architecture.build()).to(device)
    batch = {name: tensor.to(device) for name, tensor in architecture.batch(BATCH).items()}
    try:
        guess = estimate(
            model, (batch,), call=architecture.loss, optimizer=setting.optimizer, autocast=setting.autocast
        )
    except ValueError as refusal:
        return None, str(refusal)[:160]
    real = real_run(model, batch, architecture.loss, setting)
    macs = "equal" if guess.total("total_macs") == real.total("total_macs") else "DIFFERENT"
    return guess.total("peak_bytes") / real.total("peak_bytes") - 1, macs


def accuracy(device, _rounds):
    errors = {name: [] for name in ("AdamW", *OTHERS)}

    def rows():
        for (name, architecture), other in zip(ARCHITECTURES.items(), cycle(OTHERS), strict=False):
            for title in ("AdamW", other):
                error, macs = compare(architecture, OTHERS.get(title, Setting()), device)
                errors[title].append(error)
                yield name, title, "refused" if error is None else f"{error:+.2%}", macs

    print_table(
        f"Estimated against real peak, at a batch of {BATCH}", ["Architecture", "Setting", "Peak", "MACs"], rows()
    )
    errors["all"] = [error for each in errors.values() for error in each]

    def counts(found):
        sizes = [abs(error) for error in found if error is not None]
        within = [sum(low < size <= high for size in sizes) for low, high in ((-1, 0.01), (0.01, 0.03), (0.03, 99))]
        return len(found), *within, len(found) - len(sizes)

    headings = ["Setting", "Runs", "Within 1%", "Within 3%", "Further off", "Refused"]
    print_table("In sum", headings, [(title, *counts(found)) for title, found in errors.items()])


def llama_8b():
    import transformers

    began = time.perf_counter()
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **LLAMA_8B)).bfloat16()
    tokens = torch.zeros(1, 4096, dtype=torch.long)
    result = estimate(model, {"input_ids": tokens, "labels": tokens}, device="cuda")
    seconds, process_gib = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"{result.total('params') / 1e9:.2f} G",
        f"{result.total('peak_bytes') / 2**30:.1f} GiB",
        f"{seconds:.1f}",
        f"{process_gib:.2f} GiB",
    )


def speed(_device, _rounds):
    headings = ["Parameters", "Estimated peak", "Seconds", "Highest size of the process"]
    print_table("Building and estimating a Llama on 4,096 tokens", headings, [in_new_process(llama_8b)])
