"""Whether `memory-drift` names real leaks within 300 steps, and stays quiet on memory that settles."""

import gc
import random
import time
import warnings

import lightning
import numpy as np
import torch
from torch import nn

from lightning_layerprof import LayerProfiler, Recorder

from .measure import in_new_process, print_table

STEPS = 300
SEEDS = 5


class Metric(nn.Module):
    def __init__(self):
        super().__init__()
        self.predictions = []


class Keeper(lightning.Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if module.way == "a callback that keeps batches":
            self.batches.append(batch)


class Model(lightning.LightningModule):
    def __init__(self, way, width, depth):
        super().__init__()
        self.way, self.outputs, self.total, self.metric = way, [], 0, Metric()
        self.layers = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))

    def training_step(self, batch):
        output, step, way = self.layers(batch), self.global_step, self.way
        loss = output.square().mean()
        fills_until = {"a list of outputs": 10**9, "warm-up": 40, "a cache that fills": 170}.get(way, 0)
        if step < fills_until or way.startswith("outputs cleared"):
            self.outputs.append(output.detach())
        elif way == "a sum of undetached losses":
            self.total += loss
        elif way == "a metric that is never reset":
            self.metric.predictions.append(output.detach().softmax(-1))
        elif way == "NumPy arrays":
            self.outputs.append(np.ones(2**16))
        elif way == "an allocator that settles":
            self.outputs = [*self.outputs[-8:], torch.ones(random.randrange(2**12, 2**19))]
        return loss

    def on_train_epoch_end(self):
        if self.way.startswith("outputs cleared"):
            self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


# Each with what its finding must say.
LEAKS = {
    "a list of outputs": "Model.outputs[...]",
    "a sum of undetached losses": "Model.total keeps the graphs",
    "a metric that is never reset": "Model.metric.predictions[...]",
    "a callback that keeps batches": "Keeper.batches[...]",
    "NumPy arrays": "not in tensors",
}
# Each with the steps of an epoch, and of the run.
HEALTHY = {
    "nothing": (300, 300),
    "warm-up": (300, 300),
    "a cache that fills": (400, 400),
    "an allocator that settles": (300, 300),
    "outputs cleared every 70 steps": (70, 350),
    "outputs cleared every 400 steps": (400, 800),
}


def train(way, seed=0):
    """Returns the messages of `memory-drift`, those of the warnings, and the profile."""
    random.seed(seed)
    gc.collect()  # An earlier run that is freed during this one would hide its growth.
    width, rows, depth = random.choice((64, 128)), random.choice((32, 64, 128)), random.choice((4, 8))
    epoch, steps = HEALTHY.get(way, (STEPS, STEPS))
    data = torch.utils.data.DataLoader(range(epoch), collate_fn=lambda _: torch.ones(rows, width))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    profiler = LayerProfiler(summary=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[profiler, Keeper()], **quiet)
        trainer.fit(Model(way, width, depth), data)
    found = [finding.message for finding in profiler.profile.findings() if finding.code == "memory-drift"]
    return (
        found,
        [str(each.message) for each in caught if "lightning_layerprof:" in str(each.message)],
        profiler.profile,
    )


def counts():
    rows = []
    for way in (*LEAKS, *HEALTHY):
        runs = [train(way, seed)[:2] for seed in range(SEEDS)]
        named = sum(any(LEAKS[way] in message for message in found) for found, _ in runs) if way in LEAKS else ""
        rows.append([way, SEEDS, sum(bool(found or warned) for found, warned in runs), named])
    return rows


def census_seconds():
    import transformers.models.llama.modeling_llama  # noqa: F401

    model = nn.Linear(2, 2)
    model.outputs = [torch.ones(4) for _ in range(100_000)]
    recorder = Recorder(model, warmup_steps=0, summary=False)
    with recorder.step():
        model(torch.ones(2))
    began = time.perf_counter()
    recorder.close()
    seconds = time.perf_counter() - began
    return max(row["tensors"] for row in recorder.profile.table("holder").rows), f"{seconds:.2f}"


def rates(_device, _rounds):
    print_table(
        "Memory that grows, at the default rate", ["Run", "Runs", "Alarms", "Holder named"], in_new_process(counts)
    )
    print_table("A census, with transformers imported", ["Tensors named", "Seconds"], [in_new_process(census_seconds)])
