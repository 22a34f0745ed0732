"""What a sample costs, in unprofiled steps. The contenders take turns within one fit."""

import statistics
import tempfile
import time

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.profilers import PyTorchProfiler

from lightning_layerprof import LayerProfiler
from lightning_layerprof._storage import saver

from .measure import clock, print_table, spread
from .workloads import TIMED, Workload, tiny_layers

WARM_UP = 4
ROUND = 8  # Steps: ours samples the first, the peer the fifth, and the third, fourth and last two run plain.


class Training(lightning.LightningModule):
    def __init__(self, workload: Workload, fused):
        super().__init__()
        self.fused = fused
        self.net, self.loss_of = workload

    def training_step(self, batch):
        return self.loss_of(self.net)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=self.fused)


class Stopwatch(lightning.Callback):
    """From one step's end to the next one's, so no time is missed."""

    def __init__(self, device, steps, before_step=lambda: None):
        self.device, self.steps, self.before_step, self.edges = device, steps, before_step, []

    def on_train_batch_end(self, trainer, *_):
        self.before_step()
        self.edges.append(clock(self.device))

    def seconds(self, step):
        return self.edges[step] - self.edges[step - 1]


def fit(workload, device, stopwatch, callbacks=(), fused=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        kind = torch.device(device)
        lightning.Trainer(
            accelerator=kind.type,
            devices=[kind.index or 0] if kind.type == "cuda" else 1,
            max_epochs=1,
            logger=TensorBoardLogger(folder),
            callbacks=[*callbacks, stopwatch],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            **options,
        ).fit(Training(workload, fused), torch.utils.data.DataLoader(range(stopwatch.steps)))


def extra_steps(stopwatch, first, plain):
    """Two steps hold all that a sample causes: its own, and the next, in which threads finish writing."""
    typical = statistics.median(map(stopwatch.seconds, plain))
    return (stopwatch.seconds(first) + stopwatch.seconds(first + 1)) / typical - 2


def sample_cost(device, rounds):
    saver.INTERVAL_S = 0  # At every_n_steps=100, samples of the larger models are far enough apart to save each.
    rows = []
    for name, build in TIMED.items():
        peer = torch.profiler.profile(
            schedule=torch.profiler.schedule(skip_first=1, wait=ROUND - 1, warmup=0, active=1),
            on_trace_ready=lambda finished: finished.key_averages(),
            record_shapes=True,
            profile_memory=True,
            with_flops=True,
        )
        stopwatch = Stopwatch(device, WARM_UP + ROUND * (rounds + 1), peer.step)
        ours = LayerProfiler(
            None, at_steps=range(WARM_UP, stopwatch.steps, ROUND), summary=False, sample_slow_steps=False
        )
        with peer:
            fit(build(device), device, stopwatch, [ours])
        assert ours.profile.steps[-1] == stopwatch.steps - ROUND
        assert not ours.profile._data.run.skipped
        starts = range(WARM_UP + ROUND, stopwatch.steps, ROUND)  # The first round pays for starting Kineto.
        costs = [
            [extra_steps(stopwatch, start + offset, [start + i for i in (-1, 2, 6, 7)]) for start in starts]
            for offset in (0, 4)
        ]
        step_ms = 1000 * statistics.median(stopwatch.seconds(start + 2) for start in starts)
        rows.append([name, f"{step_ms:.0f} ms", *map(spread, costs), f"{lightning_window(build, device):.1f}"])
    headings = ["Workload", "Step", "LayerProfiler", "torch.profiler", "PyTorchProfiler, one window a run"]
    print_table("Cost of a sample, in unprofiled steps", headings, rows)


def lightning_window(build, device):
    """All its extra time, its report included, for each of the three steps that it records."""
    stopwatch = Stopwatch(device, 14)
    with tempfile.TemporaryDirectory() as folder:
        profiler = PyTorchProfiler(folder, "report", record_shapes=True, profile_memory=True, with_flops=True)
        fit(build(device), device, stopwatch, profiler=profiler)
        whole = clock(device) - stopwatch.edges[0]
    return (whole / statistics.median(map(stopwatch.seconds, range(8, 14))) - 13) / 3


def unsampled_step(device, rounds):
    rows = []
    for layers in (4, 5000):
        callback, spent = LayerProfiler(10**6, warmup_steps=1, summary=False), []

        class Drive(lightning.Callback):
            def on_train_batch_start(self, trainer, module, batch, index, callback=callback, spent=spent):
                loop = trainer.fit_loop.epoch_loop
                for _ in range(rounds if index == 3 else 0):
                    callback.on_train_batch_end(trainer, module, None, batch, index)
                    began = time.perf_counter()
                    for _ in range(1000):
                        loop._on_before_fetch()
                        loop._on_after_fetch()
                        callback.on_train_batch_start(trainer, module, batch, index)
                        callback.on_train_batch_end(trainer, module, None, batch, index)
                    spent.append(1000 * (time.perf_counter() - began))

        fit(tiny_layers(device, layers), device, Stopwatch(device, 5), [callback, Drive()])
        rows.append([layers, spread(spent, 1)])
    print_table("An unsampled step, in our code", ["Layers", "Microseconds"], rows)
