"""Runs out of memory under a real limit, in one way and in one loop. Each way has a folder for its profile.

The limit is set once the libraries are loaded, to what the process has then and ROOM more.
"""

import contextlib
import gc
import logging
import resource
import sys

import psutil
import torch
from torch import nn

MIB = 2**20
ROOM = 700 * MIB
WIDTH = 256  # So a row of activations is 1 KiB.


class Net(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.losses, self.steps = way, [], 0
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(8)))
        # 240 MiB, so that the weights and their gradients fit, but not Adam's state.
        self.tables = nn.ParameterList(torch.ones(MIB) for _ in range(60 * (way == "adam")))

    def forward(self, x, labels=None):
        hidden = self.blocks(x[..., None].expand(-1, -1, WIDTH))
        if self.way == "undetached":
            self.losses.append(self.blocks(x[..., None].expand(-1, -1, WIDTH)).mean())
        loss = hidden.mean() + sum(table.sum() for table in self.tables)
        return {"loss": loss, "logits": hidden}


def length_of(way, step):
    """A batch has 2 sequences, so each of 8 blocks saves 2 KiB for each position."""
    return 50_000 if way == "large" or (way, step) == ("long", 6) else 1024


def batches(way):
    return ({"x": torch.ones(2, length_of(way, step)), "labels": torch.ones(2)} for step in range(100))


@contextlib.contextmanager
def limited():
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + ROOM, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def plain(way, step=contextlib.nullcontext, model=None):
    model = model or Net(way)
    optimizer = torch.optim.Adam(model.parameters())
    for number, batch in enumerate(batches(way)):
        with step():
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
        if way == "validation" and number == 5:
            model.eval()
            total = 0
            for held_out in batches(way):
                total += model(**held_out)["loss"]


def with_recorder(way):
    from lightning_layerprof import Recorder

    with limited(), Recorder(model := Net(way), dirpath=way) as recorder:
        plain(way, recorder.step, model)


def with_launcher(way):
    with limited():
        plain(way)


def with_lightning(way):
    import lightning

    from lightning_layerprof import LayerProfiler

    class Module(Net, lightning.LightningModule):
        def training_step(self, batch):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[LayerProfiler(dirpath=way)], **quiet)
    with limited():
        trainer.fit(Module(way), batches(way))


def with_hugging_face(way):
    from transformers import Trainer, TrainingArguments

    from lightning_layerprof import HFLayerProfiler

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({key: value[row] for key, value in batch.items()} for batch in batches(way) for row in (0, 1))

    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "max_steps": 90}
    evaluation = {"eval_strategy": "steps" if way == "logits" else "no", "eval_steps": 6}
    arguments = TrainingArguments(
        "out", use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no", **sizes, **evaluation
    )
    held_out = [{"x": torch.ones(1024), "labels": torch.ones(())}] * 1000
    with limited():
        callbacks = [HFLayerProfiler(dirpath=way)]
        Trainer(Net(way), arguments, None, Data(), held_out, compute_metrics=lambda _: {}, callbacks=callbacks).train()


if __name__ == "__main__":
    torch.optim.SGD([torch.ones(1)])  # It imports much, which would take a part of the room.
    logging.disable(logging.WARNING)
    loop, *ways = sys.argv[1:]
    for way in ways:
        try:
            globals()[f"with_{loop}"](way)
        except RuntimeError as error:
            if loop == "launcher":
                raise
            print(f"{way} raised {type(error).__name__}: {error}")
        gc.collect()
