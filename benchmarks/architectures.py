"""Architectures from torchvision, timm and transformers, picked by a rule that never consults the profiler.

A family is a module of torchvision's classification models, a module of timm's models, or a model type in the seq2seq,
masked or causal language model mappings of transformers. Each library's families are sorted by name and cut into 18
runs of nearly equal length (torchvision has fewer, so each is a run). From each run, the first family whose model
qualifies is picked. A run in which none does gives nothing.

An image family's model is the one with the fewest parameters for 10 classes, with ties going to the first name. Its
images are 64 pixels square, or the smallest larger multiple of 32, up to 320, at which it trains. A model type gets
the first head that it has of seq2seq, masked and causal, its default config with every setting in SHRUNK that the
config has, and sequences of 32 tokens.

A model qualifies if it has at most 30 million parameters, takes an AdamW step with a finite loss at batch 8 on the CPU,
and needs at most 1 GFLOP for a sample's forward pass and 20 MB for what a sample saves for the backward pass.

The rule takes minutes, so its result is stored below, for torchvision 0.29.1, timm 1.0.32 and transformers 5.27.1.
`python -m benchmarks.architectures` prints it again, with the reason for each family that was passed over.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

# The rule's result. The numbers are image sizes.
TORCHVISION = {
    "convnext_tiny": 64,
    "densenet121": 64,
    "efficientnet_b0": 64,
    "googlenet": 64,
    "mnasnet0_5": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_small": 64,
    "regnet_y_400mf": 64,
    "resnet18": 64,
    "shufflenet_v2_x0_5": 64,
    "squeezenet1_1": 64,
}
TIMM = {
    "test_byobnet": 64,
    "convit_tiny": 64,
    "cs3darknet_focus_s": 64,
    "densenet121": 64,
    "test_efficientnet": 64,
    "vit_tiny_patch16_dinov3_qkvb": 64,
    "ghostnet_050": 64,
    "hrnet_w18_small": 64,
    "lcnetv2_small": 64,
    "gmlp_ti16_224": 64,
    "nest_tiny": 64,
    "pvt_v2_b0": 64,
    "repghostnet_050": 64,
    "rexnet_100": 64,
    "skresnet18": 64,
    "tiny_vit_5m_224": 64,
    "visformer_tiny": 64,
    "vitamin_small_224": 64,
}
TRANSFORMERS = [
    "afmoe",
    "bert-generation",
    "convbert",
    "doge",
    "exaone",
    "gemma2",
    "glm4_moe_lite",
    "granite_swa",
    "internlm3",
    "lfm2",
    "marian",
    "mobilebert",
    "nanochat",
    "opt",
    "qwen2_moe",
    "recurrent_gemma",
    "solar_open",
    "whisper",
]

RUNS, CLASSES, TOKENS, VOCABULARY = 18, 10, 32, 1000
MAX_PARAMETERS, MAX_FLOPS, MAX_SAVED_BYTES = 30e6, 1e9, 20e6
# Each value, and the names under which configs hold it.
SHRUNK = [
    (VOCABULARY, "vocab_size decoder_vocab_size"),
    (2, "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers"),
    (128, "hidden_size embedding_size"),
    (512, "intermediate_size ffn_dim ffn_hidden_size d_ff encoder_ffn_dim decoder_ffn_dim"),
    (4, "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads"),
    (32, "head_dim d_kv"),
    (4, "num_experts num_local_experts n_routed_experts"),
    (2, "num_experts_per_tok"),
    (128, "moe_intermediate_size max_position_embeddings"),
    (0, "pad_token_id"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (False, "use_cache"),
]


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]  # Random weights, training mode, nothing downloaded.
    batch: Callable[[int], dict[str, Tensor]]  # A random CPU batch of that size, batch dimension first.
    loss: Callable[[nn.Module, dict[str, Tensor]], Tensor]


def build_torchvision(name: str, size: int) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, weights=None, num_classes=CLASSES).train()


def build_timm(name: str, size: int) -> nn.Module:
    import timm

    try:
        return timm.create_model(name, pretrained=False, num_classes=CLASSES, img_size=size).train()
    except TypeError:  # Most convolutional models take any size, and have no such argument.
        return timm.create_model(name, pretrained=False, num_classes=CLASSES).train()


def language_heads() -> dict[str, type]:
    """Return the auto class of each model type. Later entries win."""
    from transformers.models.auto import modeling_auto as auto

    return {
        **dict.fromkeys(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.AutoModelForCausalLM),
        **dict.fromkeys(auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, auto.AutoModelForMaskedLM),
        **dict.fromkeys(auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, auto.AutoModelForSeq2SeqLM),
    }


def build_transformers(name: str) -> nn.Module:
    from transformers import AutoConfig

    default = AutoConfig.for_model(name)
    settings = {default.attribute_map.get(key, key): value for value, keys in SHRUNK for key in keys.split()}
    config = AutoConfig.for_model(name, **{key: value for key, value in settings.items() if key in vars(default)})
    return language_heads()[name].from_config(config).train()


def image_batch(size: int, count: int) -> dict[str, Tensor]:
    return {"images": torch.randn(count, 3, size, size), "labels": torch.randint(CLASSES, (count,))}


def image_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    output = model(batch["images"])
    heads = output if isinstance(output, tuple) else (output,)  # Auxiliary heads train too.
    return sum(nn.functional.cross_entropy(logits, batch["labels"]) for logits in heads)


def text_batch(count: int) -> dict[str, Tensor]:
    return {key: torch.randint(3, VOCABULARY, (count, TOKENS)) for key in ("input_ids", "labels")}


def text_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss


def image_model(build: Callable[[str, int], nn.Module], name: str, size: int) -> Architecture:
    return Architecture(partial(build, name, size), partial(image_batch, size), image_loss)


def text_model(name: str) -> Architecture:
    return Architecture(partial(build_transformers, name), text_batch, text_loss)


ARCHITECTURES: dict[str, Architecture] = {
    **{f"torchvision/{name}": image_model(build_torchvision, name, size) for name, size in TORCHVISION.items()},
    **{f"timm/{name}": image_model(build_timm, name, size) for name, size in TIMM.items()},
    **{f"transformers/{name}": text_model(name) for name in TRANSFORMERS},
}


class TooLarge(Exception):
    """A model is over one of the rule's limits."""


def limit(what: str, value: float, most: float) -> None:
    if value > most:
        raise TooLarge(f"{value:.3g} {what}")


def count_parameters(build: Callable[[], nn.Module]) -> int:
    try:
        with torch.device("meta"):
            model = build()
    except NotImplementedError:  # RegNet works out its widths with tensors, so only its parameters can be on meta.
        with nn.modules.module.register_module_parameter_registration_hook(lambda _, __, p: nn.Parameter(p.to("meta"))):
            model = build()
    return sum(parameter.numel() for parameter in model.parameters())


def qualify(architecture: Architecture) -> None:
    """Raise unless the model trains within the limits."""
    limit("parameters", count_parameters(architecture.build), MAX_PARAMETERS)
    torch.manual_seed(0)
    model, saved = architecture.build(), {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), FlopCounterMode(display=False) as flops:
        loss = architecture.loss(model, architecture.batch(8))
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    limit("FLOPs a sample", flops.get_total_flops() / 8, MAX_FLOPS)
    limit("saved bytes a sample", sum(saved.values()) / 8, MAX_SAVED_BYTES)
    if not loss.isfinite():
        raise ValueError("the loss is not finite")
    loss.backward()
    torch.optim.AdamW(model.parameters()).step()


def pick_image_model(build: Callable[[str, int], nn.Module], names: list[str]) -> tuple[str, int]:
    name = min(sorted(names), key=lambda name: count_parameters(partial(build, name, 224)))
    for size in range(64, 321, 32):
        try:
            qualify(image_model(build, name, size))
        except Exception as error:
            if isinstance(error, TooLarge) or size == 320:
                raise ValueError(f"{name} at {size}: {error}") from error
        else:
            break
    return name, size


def pick_text_model(name: str) -> str:
    qualify(text_model(name))
    return name


def first_of_each_run(families: list[str], pick: Callable) -> list:
    families, picks = sorted(families), []
    for run in range(RUNS):
        for family in families[run * len(families) // RUNS : (run + 1) * len(families) // RUNS]:
            try:
                picks.append(pick(family))
                break
            except Exception as error:
                print(f"# Passed over {family}: {error!r:.160}", flush=True)
    return picks


def apply_rule() -> None:
    import timm
    from torchvision import models

    families: dict[str, list[str]] = {}
    for name in models.list_models(module=models):
        families.setdefault(models.get_model_builder(name).__module__, []).append(name)
    picks = first_of_each_run(list(families), lambda family: pick_image_model(build_torchvision, families[family]))
    print("TORCHVISION =", dict(picks), flush=True)
    picks = first_of_each_run(
        timm.list_modules(), lambda family: pick_image_model(build_timm, timm.list_models(module=family))
    )
    print("TIMM =", dict(picks), flush=True)
    print("TRANSFORMERS =", first_of_each_run(list(language_heads()), pick_text_model))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    apply_rule()
