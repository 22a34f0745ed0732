import gc
import os
import subprocess
import sys
import time
from collections import OrderedDict
from pathlib import Path

import lightning
import torch
from torch import nn

from lightning_layerprof import LayerProfiler, Recorder

ROOT = Path(__file__).parent.parent
# On a busy machine any step may be slow, and its sample would then be kept apart.
EVERY_STEP = {"every_n_steps": 1, "warmup_steps": 0, "summary": False, "sample_slow_steps": False}
HOSTILE_NAMES = [
    "a|b",
    "<b>",
    "[/x]",
    "_x_",
    "=1+1",
    "层",
    "$a_b$",
    "</script><img src=x onerror=alert(1)>",
    "a\x1b[31m",
    "\\%#{",
]


def rows(profile, by="layer", **options):
    return {row["name"]: row for row in profile.table(by, **options).rows}


def own(profile, by="layer", **options):
    return rows(profile, by, inclusive=False, **options)


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def hostile_model():
    return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in HOSTILE_NAMES))


def record(model, loss, samples=1, optimizer=None, warmup=1, **options):
    """Trains in a plain loop, and samples every step after the warm-up."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-4)
    with Recorder(model, optimizer=optimizer, **EVERY_STEP | {"warmup_steps": warmup} | options) as recorder:
        for _ in range(warmup + samples):
            with recorder.step():
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
    return recorder.profile


class FakeClock:
    """Moves only when told to."""

    def __init__(self):
        self.ms = 0

    def __call__(self):
        return self.ms * 1_000_000

    def spend(self, ms):
        self.ms += ms


class Apply(nn.Module):
    """A layer that calls a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Sleep(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds() if callable(self.seconds) else self.seconds)
        return x


class Net(lightning.LightningModule):
    """On a batch of 4: `first` has 512 MACs, and `last` 128."""

    def __init__(self, middle=None):
        super().__init__()
        self.first = nn.Linear(8, 16)
        self.middle = nn.ReLU() if middle is None else middle
        self.last = nn.Linear(16, 2)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))

    def training_step(self, batch, batch_idx):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def loader(batches=8):
    data = torch.randn(4 * batches, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(data, batch_size=4)


def trainer_with(*callbacks, package=lightning, **options):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "num_sanity_val_steps": 0}
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return package.Trainer(callbacks=list(callbacks), **defaults | quiet | options)


def every_step(**options):
    return LayerProfiler(**EVERY_STEP | options)


def fit(model, data=None, callbacks=(), validation=None, **options):
    """Samples every step."""
    callback = every_step()
    trainer_with(callback, *callbacks, **options).fit(model, loader() if data is None else data, validation)
    return callback.profile


def attachments(in_a_run=False):
    """All that we ever attach to torch. A run's one callback that times the garbage collector is left out."""
    from torch.optim import optimizer
    from torch.utils.checkpoint import _CheckpointFrame

    profiler = torch.autograd.profiler
    return (
        nn.Module.__call__,
        _CheckpointFrame.__init__,
        torch._dynamo.eval_frame._maybe_set_eval_frame,
        *(vars(kind).copy() for kind in (profiler.profile, profiler.record_function)),
        len(optimizer._global_optimizer_post_hooks),
        len(nn.modules.module._global_forward_hooks),
        len(gc.callbacks) - in_a_run,
        gc.isenabled(),
        torch.autograd._profiler_enabled(),
    )


def run_python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False, **options)


def succeeds(*arguments, **options):
    done = run_python(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class InBackward(torch.autograd.Function):
    """Passes a tensor on, and calls a function in its backward."""

    @staticmethod
    def forward(context, x, function):
        context.function = function
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.function()
        return gradient, None


def loop_while_recorded():
    """Runs bare operators until torch's profiler is off on this thread. Fails after about 3 million events."""
    x = torch.zeros(8)
    for _ in range(200_000):
        if not torch.autograd._profiler_enabled():
            return
        x[3] += 1
    raise AssertionError("the recording went on")
