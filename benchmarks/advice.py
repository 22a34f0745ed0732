"""Whether advice works: each case has a fault, and runs again with what its finding says to do.

The saving is measured without the profiler for time, and from the two profiles for memory. A promise is the figure
in the finding's last sentence, as a share of the step, of training or of the peak.
"""

import contextlib
import gc
import multiprocessing
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import lightning
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from lightning_layerprof import LayerProfiler
from tests.standin import device as standin
from tests.standin.device.build import why_unavailable
from tests.standin.device.lightning import one_device

from .measure import in_new_process, print_table


class Rows(Dataset):
    """Whole batches. Each takes `seconds` to fetch, and a worker's first takes `first_seconds` more."""

    def __init__(self, shape, count, seconds=0, first_seconds=0):
        self.shape, self.count, self.seconds, self.first_seconds = shape, count, seconds, first_seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if wait := self.seconds + self.first_seconds:
            time.sleep(wait)
        self.first_seconds = 0
        return torch.ones(self.shape)


class Training(lightning.LightningModule):
    def __init__(self, model, optimizer=torch.optim.SGD, extra=None):
        super().__init__()
        self.model, self.make_optimizer, self.extra = model, optimizer, extra

    def training_step(self, batch):
        output = self.model(batch)
        if self.extra:
            self.extra(self, output)
        return output.float().mean()

    def validation_step(self, batch):
        self.model(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=1e-6)


class Function(nn.Module):
    """A layer that calls a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Setup(NamedTuple):
    module: Training
    data: DataLoader
    trainer: dict = {}  # noqa: RUF012
    validation: DataLoader | None = None


def mlp(width=512, layers=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))


def batches(shape=(256, 512), count=120, seconds=0, first_seconds=0, **options):
    return DataLoader(Rows(shape, count, seconds, first_seconds), None, **options)


def slow_dataset(is_fixed):
    return Setup(Training(mlp()), batches(seconds=0.2, count=200, num_workers=12 if is_fixed else 4))


def short_epochs(is_fixed):
    data = batches(count=6, first_seconds=0.15, num_workers=1, persistent_workers=is_fixed)
    return Setup(Training(mlp()), data, {"max_epochs": 20})


def collector(is_fixed):
    objects = [[number] for number in range(6_000_000)]
    if is_fixed:
        gc.freeze()
    return Setup(
        Training(mlp(), extra=lambda module, _: objects and module.global_step % 40 == 30 and gc.collect()),
        batches(count=200),
    )


def stall(is_fixed):
    def upload(module, _):
        if 60 <= module.global_step < 64 and not is_fixed:
            time.sleep(0.5)

    return Setup(Training(mlp(), extra=upload), batches())


def hook_in_each_step(is_fixed):
    def add_hook(module, _):
        if not is_fixed or not module.global_step:
            module.model[0].register_forward_hook(lambda _, __, output: output.detach().exp().std() and None)

    return Setup(Training(mlp(), extra=add_hook), batches(count=200))


def python_loop(is_fixed):
    def count_positive(_, output):
        values = output.detach()
        return (values > 0).sum() if is_fixed else sum(value > 0 for row in values.tolist() * 8 for value in row)

    return Setup(Training(mlp(), extra=count_positive), batches())


def python_in_a_layer(is_fixed):
    scale = Function(lambda x: x * (x.detach().max() if is_fixed else max(max(row) for row in x.tolist() * 8)))
    return Setup(Training(nn.Sequential(mlp(), scale)), batches())


def slow_callback(is_fixed):
    class Histogram(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step % (20 if is_fixed else 1) == 0:
                module.model[0][0].weight.detach().flatten().sort()

    return Setup(Training(mlp()), batches(), {"callbacks": [Histogram()]})


def tiny_operators(is_fixed):
    return Setup(Training(mlp(16, 150)), batches((4 * 8**is_fixed, 16), 160 // 8**is_fixed))


def odd_layer(is_fixed):
    model = mlp(layers=6)
    if not is_fixed:
        model[2][0].register_forward_pre_hook(lambda *_: sum(range(1_500_000)) and None)
    return Setup(Training(model), batches())


def unfused_optimizer(is_fixed):
    return Setup(Training(mlp(1024), lambda *a, **k: torch.optim.AdamW(*a, fused=is_fixed, **k)), batches((2, 1024)))


def other_precision(is_fixed):
    """float16 is slower than float32 on most CPUs."""
    return Setup(
        Training(
            mlp(256)
            .to(torch.float32 if is_fixed else torch.float16)
            .insert(0, Function(lambda x: x if is_fixed else x.half()))
        ),
        batches((64, 256), 40),
    )


def much_validation(is_fixed):
    return Setup(Training(mlp()), batches(), {"val_check_interval": 120 if is_fixed else 10}, batches(count=40))


def large_activations(is_fixed):
    blocks = nn.Sequential(*(mlp(128) for _ in range(8)))
    for block in blocks if is_fixed else ():
        block.forward = lambda x, forward=block.forward: checkpoint(forward, x, use_reentrant=False)
    return Setup(Training(blocks), batches((4096, 128), 6))


def large_optimizer(is_fixed):
    return Setup(Training(mlp(1024, 8), torch.optim.Adafactor if is_fixed else torch.optim.Adam), batches((2, 1024), 6))


def on_standin(kernel_ns):
    """Options for the simulated GPU of the tests, on which each kernel takes so long."""
    standin.install()
    standin.plant(kernel_ns=kernel_ns, ns_per_mac=0)
    return one_device()


def item_in_a_layer(is_fixed):
    """Without the wait, the host prepares the next block while the device works on this one."""

    def rescale(x):
        largest = x.detach().abs().max()
        scaled = x / (largest if is_fixed else largest.item())
        time.sleep(0.004)
        return scaled

    model = nn.Sequential(*(nn.Sequential(mlp(16, 1), Function(rescale)) for _ in range(8)))
    return Setup(Training(model.requires_grad_(False).append(nn.Linear(16, 1))), batches((4, 16)), on_standin(800_000))


def logging_in_the_step(is_fixed):
    def log(module, _):
        if not is_fixed or module.global_step % 20 == 10:
            time.sleep(0.04)

    return Setup(Training(mlp(16), extra=log), batches((4, 16)), on_standin(500_000))


def uneven_batches(is_fixed):
    """Of 1,280 rows in each step, the second rank gets four fifths, or half."""

    class Uneven(Training):
        def training_step(self, batch):
            return super().training_step(batch[: 640 if is_fixed else (256, 1024)[self.global_rank]])

    options = {"devices": 2, "strategy": "ddp_fork", "use_distributed_sampler": False}
    return Setup(Uneven(mlp()), batches((1024, 512)), options)


class Case(NamedTuple):
    code: str
    change: str
    setup: Callable[[bool], Setup]


CASES = (
    Case("input-bound", "12 workers in place of 4", slow_dataset),
    Case("input-bound", "persistent_workers=True", short_epochs),
    Case("slow-steps", "gc.freeze()", collector),
    Case("slow-steps", "remove the wait at the line named", stall),
    Case("time-drift", "add the hook once", hook_in_each_step),
    Case("outside-layers", "tensor operations for a Python loop", python_loop),
    Case("headroom", "tensor operations at the line named", python_in_a_layer),
    Case("callbacks", "run it every 20th step", slow_callback),
    Case("overhead-bound", "8 times the batch", tiny_operators),
    Case("slow-layer", "remove its hook", odd_layer),
    Case("optimizer-time", "fused=True", unfused_optimizer),
    Case("fp32-products", "plain fp32", other_precision),
    Case("validation-time", "validate a twelfth as often", much_validation),
    Case("host-sync", "no .item(), on the simulated GPU", item_in_a_layer),
    Case("device-idle", "log every 20th step, on the simulated GPU", logging_in_the_step),
    Case("straggler", "equal batches on two CPU ranks", uneven_batches),
    Case("activation-memory", "checkpoint the blocks", large_activations),
    Case("optimizer-memory", "Adafactor", large_optimizer),
)


def train(case, is_fixed, is_profiled, device):
    """Returns the seconds of the run, and with the profiler also the case's finding and the peak."""
    module, data, options, validation = case.setup(is_fixed)
    profiler = LayerProfiler(every_n_steps=20, summary=False)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [*options.get("callbacks", ()), *[profiler] * is_profiled]
    options = {"max_epochs": 1, "num_sanity_val_steps": 0, **quiet, **options, "callbacks": callbacks}
    torch.optim.SGD([torch.ones(1)])  # It imports much.
    trainer = lightning.Trainer(**{"accelerator": device, "devices": 1, **options})
    began = time.perf_counter()
    trainer.fit(module, data, validation)
    if not is_profiled:
        return time.perf_counter() - began
    messages = [finding.message for finding in profiler.profile.findings() if finding.code == case.code]
    return next(iter(messages), None), profiler.profile.total("peak_bytes", stat="max")


def quietly(*arguments):
    multiprocessing.set_start_method(None, force=True)  # This process was spawned, and its workers would be too.
    with contextlib.redirect_stderr(None):
        return train(*arguments)


def promised_share(message):
    return float(re.findall(r"([\d.]+)%", message)[-1]) / 100


def savings(device, _rounds):
    def row(case):
        if "simulated" in case.change and (reason := why_unavailable()):
            return [case.code, case.change, reason, "", ""]
        message, before = in_new_process(quietly, case, False, True, device)
        if message is None:
            return [case.code, case.change, "no finding", "", ""]
        if case.code.endswith("memory"):
            after = in_new_process(quietly, case, True, True, device)[1]
        else:
            before, after = (in_new_process(quietly, case, is_fixed, False, device) for is_fixed in (False, True))
        promised, saved = promised_share(message), 1 - after / before
        return [case.code, case.change, f"{promised:.0%}", f"{saved:.0%}", f"{saved / promised:.2f}"]

    print_table("Advice, applied", ["Finding", "Change", "Promised", "Saved", "Saved over promised"], map(row, CASES))
