"""Generated models, crossed with every loop and way of delivering a batch. A plan is within 2%, or is refused."""

import os
import random

import lightning
import pytest
import torch
import transformers
from torch import nn

from lightning_layerprof import HFLayerProfiler, LayerProfiler, Recorder, load, profile
from tests.launching import accelerate_forgets
from tests.support import succeeds, trainer_with

SEEDS = int(os.environ.get("LAYERPROF_SEEDS", "12"))
OPTIONS = {"every_n_steps": None, "at_steps": [1], "summary": False}
STEPS = 2

# Each takes and returns batch x tokens x width, and `layer` is a Linear of that width.
BLOCKS = {
    "plain": lambda layer, x: layer(x).tanh(),
    "flattened": lambda layer, x: layer(x.flatten(0, 1)).relu().view_as(x),
    "time first": lambda layer, x: layer(x.transpose(0, 1).contiguous()).sigmoid().transpose(0, 1),
    "heads": lambda layer, x: layer(x).reshape(len(x) * 2, x.shape[1], -1).softmax(-1).reshape(x.shape),
    "attention": lambda layer, x: (layer(x) @ x.transpose(1, 2)).softmax(-1) @ x,
    "pooled over the batch": lambda layer, x: x * layer(x.mean(0).repeat(8, 1, 1)).tanh().sum(0),
    "pooled over tokens": lambda layer, x: x * layer(x.mean(1).repeat(8, 1, 1)).tanh().sum(0)[:, None],
    "state of zeros": lambda layer, x: x + layer(torch.zeros(len(x), *x.shape[1:])).tanh(),
    "table of positions": lambda layer, x: x + layer(torch.ones(8, *x.shape[1:])).tanh().sum(0),
    "expanded token": lambda layer, x: torch.cat([layer.bias.expand(len(x), 1, -1), layer(x)], 1).tanh()[:, 1:],
    "doubled batch": lambda layer, x: sum(layer(torch.cat([x, x.flip(1)])).tanh().chunk(2)),
    "shuffled": lambda layer, x: layer(x[torch.randperm(len(x))]).tanh(),
    "step by step": lambda layer, x: torch.stack([layer(token).tanh() for token in x.unbind(1)], 1),
    "example by example": lambda layer, x: torch.stack([layer(example).tanh() for example in x]),
}


class Generated(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        # The batch often has the size of another dimension.
        self.tokens, self.width, self.sampled = (draw.choice(sizes) for sizes in ((8, 16), (16, 32), (6, 8, 16, 32)))
        self.kinds = [list(BLOCKS)[seed % len(BLOCKS)], *draw.choices(list(BLOCKS)[:-1], k=2)]
        self.layers = nn.ModuleList(nn.Linear(self.width, self.width) for _ in self.kinds)

    def forward(self, x):
        for kind, layer in zip(self.kinds, self.layers, strict=True):
            x = BLOCKS[kind](layer, x)
        return {"loss": x.square().mean()}

    def is_ambiguous(self):
        """A loop may be over the examples or not, and a table of 8 rows may be for a batch of 8 or not."""
        has_table = any(kind.startswith(("pooled", "table")) for kind in self.kinds)
        return "example by example" in self.kinds or (has_table and self.sampled == 8)

    def examples(self, count):
        return torch.randn(count, self.tokens, self.width)


def from_loader(model, size):
    return torch.utils.data.DataLoader(model.examples(STEPS * size), batch_size=size)


def ready_made(model, size):
    return [model.examples(size) for _ in range(STEPS)]


def slices(model, size):
    return model.examples(8 * size).split(size)[:STEPS]


def in_recorder(model, batches, prepare=lambda batch: batch):
    optimizer = torch.optim.Adam(model.parameters())
    with Recorder(model, optimizer=optimizer, **OPTIONS) as recorder:
        for batch in batches:
            with recorder.step():
                optimizer.zero_grad()
                model(prepare(batch))["loss"].backward()
                optimizer.step()
    return recorder.profile


def in_lightning(model, batches):
    class Training(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer_with(callback := LayerProfiler(**OPTIONS)).fit(Training(), iter(batches))
    return callback.profile


def in_hugging_face(model, size):
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=size, max_steps=STEPS, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data, callback = [{"x": x} for x in model.examples(4 * size)], HFLayerProfiler(**OPTIONS)
    with accelerate_forgets():
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    return callback.profile


LOOPS = {
    "Recorder, loader": lambda model, size: in_recorder(model, from_loader(model, size)),
    "Recorder, ready-made": lambda model, size: in_recorder(model, ready_made(model, size)),
    "Recorder, slices": lambda model, size: in_recorder(model, slices(model, size)),
    "Recorder, made in the step": lambda model, size: in_recorder(model, [size] * STEPS, model.examples),
    "Recorder, prepared in the step": lambda model, size: in_recorder(
        model, slices(model, size), lambda x: (x + 1) / 2
    ),
    "Lightning, loader": lambda model, size: in_lightning(model, from_loader(model, size)),
    "Lightning, ready-made": lambda model, size: in_lightning(model, ready_made(model, size)),
    "Lightning, slices": lambda model, size: in_lightning(model, slices(model, size)),
    "Hugging Face": in_hugging_face,
    "profile()": lambda model, size: profile(model, model.examples(size), backward=True, repeat=1),
}


def error_of_plan(run, seed):
    """Returns None for a refusal."""
    size = 3 * (sampled := Generated(seed).sampled) + 1
    try:
        planned = run(Generated(seed), sampled).plan(batch_size=size).peak_bytes
    except ValueError as refusal:
        if "Cannot plan" not in str(refusal):
            raise
        return None
    return planned / run(Generated(seed), size).total("peak_bytes") - 1


@pytest.mark.parametrize("loop", LOOPS)
def test_a_plan_is_right_or_refused(loop):
    first = list(LOOPS).index(loop) * SEEDS
    errors = {seed: error_of_plan(LOOPS[loop], seed) for seed in range(first, first + SEEDS)}
    assert {seed: (error, Generated(seed).kinds) for seed, error in errors.items() if abs(error or 0) > 0.02} == {}
    assert [seed for seed, error in errors.items() if error is None and not Generated(seed).is_ambiguous()] == []


def test_under_layerprof_run(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import sys, torch
from torch import nn
model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
optimizer = torch.optim.Adam(model.parameters())
for batch in [torch.randn(int(sys.argv[1]), 16, 16) for _ in range(5)]:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
""")
    for size in (16, 49):
        succeeds("-m", "lightning_layerprof", "run", "--dirpath", size, script, size)
    assert load("16").plan(batch_size=49).peak_bytes == pytest.approx(load("49").total("peak_bytes"), rel=0.02)
