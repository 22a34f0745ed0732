"""Plans from one batch size, against runs that are really made at the others."""

import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from lightning_layerprof import Recorder

from .architectures import ARCHITECTURES
from .measure import print_table, timed
from .workloads import tiny_layers

SAMPLED, OTHERS = 8, (4, 16, 32)
_TEXT = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 4}


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, int, str], torch.Tensor]  # Of a model, on a batch of some size, on a device.
    blocks: str
    accumulate: int = 1
    autocast: bool = False
    ddp: bool = False


def on_images(side):
    def loss(model, size, device):
        labels = torch.zeros(size, dtype=torch.long, device=device)
        return functional.cross_entropy(model(torch.randn(size, 3, side, side, device=device)), labels)

    return loss


def on_tokens(model, size, device):
    tokens = torch.randint(3, 1000, (size, 64), device=device)
    return model(input_ids=tokens, labels=tokens).loss


def vision(name, **settings):
    import torchvision

    return torchvision.models.get_model(name, **settings)


def from_timm(name, **settings):
    import timm

    return timm.create_model(name, **settings)


def text(family, head, **settings):
    import transformers

    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(vocab_size=1000, **settings))


def lora():
    import peft

    model = text("GPT2", "LMHeadModel", n_embd=128, n_layer=4, n_head=4, n_positions=64)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 1000)
        self.layers = nn.ModuleList(kind(128, 128, batch_first=True) for _ in range(3))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden, _ = layer(hidden)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())


def on_sequences(model, size, device):
    return model(torch.randint(1000, (size, 32), device=device))


RESNET = Case(lambda: vision("resnet18"), on_images(64), "layer?.?")
LLAMA = Case(lambda: text("Llama", "ForCausalLM", **_TEXT), on_tokens, "model.layers.*")
BERT = Case(lambda: text("Bert", "ForMaskedLM", **_TEXT), on_tokens, "bert.encoder.layer.*")
_EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 8, **_TEXT}
_T5 = {"d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
CASES = {
    "ResNet-18": RESNET,
    "MobileNetV3": Case(lambda: vision("mobilenet_v3_small"), on_images(96), "features.*"),
    "DenseNet-121": Case(lambda: vision("densenet121"), on_images(32), "features.denseblock?.*"),
    "ConvNeXt-A": Case(lambda: from_timm("convnext_atto"), on_images(64), "stages.?.blocks.*"),
    "ViT-Ti": Case(lambda: from_timm("vit_tiny_patch16_224", img_size=96, depth=6), on_images(96), "blocks.*"),
    "Swin": Case(
        lambda: from_timm("swin_tiny_patch4_window7_224", img_size=56, depths=(2, 2), num_heads=(3, 6)),
        on_images(56),
        "layers.?.blocks.*",
    ),
    "BERT": BERT,
    "Llama": LLAMA,
    "T5": Case(lambda: text("T5", "ForConditionalGeneration", **_T5), on_tokens, "*coder.block.*"),
    "GPT-2 with LoRA": Case(lora, on_tokens, "*.transformer.h.*"),
    "LSTM": Case(lambda: Recurrent(nn.LSTM), on_sequences, "layers.*"),
    "GRU": Case(lambda: Recurrent(nn.GRU), on_sequences, "layers.*"),
    "Mixtral": Case(lambda: text("Mixtral", "ForCausalLM", **_EXPERTS), on_tokens, "model.layers.*"),
    "Llama, 2 micro-batches": LLAMA._replace(accumulate=2),
    "BERT, autocast": BERT._replace(autocast=True),
    "ResNet-18, DDP": RESNET._replace(ddp=True),
}


def run(case, size, device, plan=None):
    """The profile of a real run."""
    torch.manual_seed(0)
    model = case.build().to(device).train()
    if plan is not None:
        plan.apply(model)
    model = nn.parallel.DistributedDataParallel(model) if case.ddp else model
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-5)

    def step():
        optimizer.zero_grad()
        for _ in range(case.accumulate):
            with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=case.autocast):
                loss = case.loss(model, size, device)
            loss.backward()
        optimizer.step()

    with Recorder(model, optimizer=optimizer, every_n_steps=1, warmup_steps=1, summary=False) as recorder:
        for _ in range(2):
            with recorder.step():
                step()
    return recorder.profile


def compare(case, device):
    profile = run(case, SAMPLED, device)
    plain = [profile.plan(batch_size=size) for size in OTHERS]
    checkpointed = [profile.plan(batch_size=size, checkpoint=[case.blocks]) for size in (SAMPLED, OTHERS[-1])]
    # Halfway between the two, so that the search has to choose.
    searched = profile.plan(
        batch_size=OTHERS[-1], memory=(budget := (plain[-1].peak_bytes + checkpointed[-1].peak_bytes) / 2)
    )
    peaks = []
    for plan in (*plain, *checkpointed, searched):
        peak = run(case, plan.batch_size, device, plan).total("peak_bytes")
        peaks.append(plan.peak_bytes / peak - 1)
    verdict = "no fit" if not searched.fits else "fits" if peak <= budget else "FALSE FIT"
    return *(f"{error:+.1%}" for error in peaks), verdict


def accuracy(device, _rounds):
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        title = f"Predicted against real peak, planned from a batch of {SAMPLED}"
        sizes = (*OTHERS, f"{SAMPLED}, blocks checkpointed", f"{OTHERS[-1]}, blocks", f"{OTHERS[-1]}, to a budget")
        rows = ((name, *compare(case, device)) for name, case in CASES.items())
        print_table(title, ["Model", *sizes, "Budget"], rows)
        torch.distributed.destroy_process_group()


def on_ready_made_batches(architecture, size, device):
    """The profile of a real run, whose batch is on the device before each step begins."""
    torch.manual_seed(0)
    model = architecture.build().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with Recorder(model, optimizer=optimizer, every_n_steps=1, warmup_steps=1, summary=False) as recorder:
        for _ in range(2):
            batch = {name: tensor.to(device) for name, tensor in architecture.batch(size).items()}
            with recorder.step():
                optimizer.zero_grad()
                architecture.loss(model, batch).backward()
                optimizer.step()
    return recorder.profile


def largest_batch(architecture, device):
    """Asks what fits in a budget that makes room for about 32, and then runs that batch."""
    profile = on_ready_made_batches(architecture, SAMPLED, device)
    try:
        budget = 1.02 * profile.plan(batch_size=OTHERS[-1]).peak_bytes
        plan = profile.plan(memory=budget)
    except ValueError as refusal:
        return "", "", f"refused: {refusal}"
    peak = on_ready_made_batches(architecture, plan.batch_size, device).total("peak_bytes")
    return plan.batch_size, f"{plan.peak_bytes / peak - 1:+.1%}", "fits" if peak <= budget else "FALSE FIT"


def breadth(device, _rounds):
    rows = ((name, *largest_batch(architecture, device)) for name, architecture in ARCHITECTURES.items())
    title = f"The largest batch in a budget, planned from a batch of {SAMPLED}"
    print_table(title, ["Architecture", "Batch", "Predicted against real peak", "Verdict"], rows)


def speed(device, _rounds):
    model = nn.Sequential(*(tiny_layers(device, 10).model for _ in range(91)))
    case = Case(lambda: model, lambda model, size, device: model(torch.randn(size, 32, device=device)).sum(), "*")
    profile = run(case, 512, device)
    budget = 0.6 * profile.total("peak_bytes")
    questions = [{"batch_size": 64}, {"memory": budget}, {"memory": budget, "batch_size": 512}]
    rows = [(" and ".join(given), f"{timed(lambda given=given: profile.plan(**given)):.2f}") for given in questions]
    print_table("Planning for 1,000 layers", ["Given", "Seconds"], rows)
