"""Whether `layerprof compare --threshold` passes the same code, and whether it catches and names real slowdowns.

Each run is a process of its own. Every run of the same code serves as a baseline for every other run of its model.

With LAYERPROF_GATE_RUNS set to a folder, the profiles are kept there, and those that it has already are used again.
"""

import contextlib
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import psutil
import torch
from torch import nn

from lightning_layerprof import Recorder, load
from lightning_layerprof._analysis.comparison import judge

from .measure import in_new_process, print_table, training_step
from .workloads import Workload

SAMPLES, EVERY_N_STEPS = 15, 80
PLANTED_SHARE = 0.3
THRESHOLDS = (5, 10)
SAME, ONE_LAYER, ALL_LAYERS = "the same code", "one layer slower", "all layers slower"
ORDER = (SAME, ONE_LAYER, SAME, ALL_LAYERS) * 3  # For each model, on a quiet machine and beside a neighbour.
RESULTS = ("passed", "failed", "unknown", "unclear")
BURSTS = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0.05, 0.5)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0, 0.1))
"""


def _transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(96, 4, 256, 0.0) for _ in range(2))), (64, 4, 96)


def _convnet():
    widths = itertools.pairwise((3, 16, 32, 32))
    blocks = (nn.Sequential(nn.Conv2d(a, b, 3), nn.BatchNorm2d(b), nn.ReLU()) for a, b in widths)
    return nn.Sequential(*blocks), (8, 3, 32, 32)


def _perceptron():
    return nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(256, 256), nn.GELU()))), (256, 256)


MODELS = (_transformer, _convnet, _perceptron)


def _workload(build, device):
    model, shape = build()
    inputs = torch.randn(shape, device=device)
    return Workload(model.to(device), lambda model: model(inputs).square().mean())


def _step_seconds(build, device):
    """In CPU time, so that the planted share does not depend on what else is running."""
    step, _ = training_step(_workload(build, device))
    times = []
    for _ in range(30):
        began = time.thread_time()
        step()
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.thread_time() - began)
    return statistics.median(times)


def _spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def _slow_down(layer, waste, seconds):
    """Its FLOPs stay the same, so only the time can tell."""
    forward = layer.forward

    def slow(*args, **kwargs):
        waste(seconds)
        return forward(*args, **kwargs)

    layer.forward = slow


@contextlib.contextmanager
def _busy_neighbour():
    """Another process that computes in bursts, on our own core where the system lets us choose."""
    with contextlib.ExitStack() as stack:
        process = psutil.Process()
        if hasattr(process, "cpu_affinity"):
            cores = process.cpu_affinity()
            stack.callback(process.cpu_affinity, cores)
            process.cpu_affinity(cores[:1])
        neighbour = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", BURSTS]))
        stack.callback(neighbour.kill)
        yield


def _slow_layers(model, change, number):
    # Attention uses its projection's weights and never calls it.
    leaves = [name for name, layer in model.named_modules() if not any(layer.children()) and "out_proj" not in name]
    return {SAME: [], ONE_LAYER: [random.Random(number).choice(leaves)], ALL_LAYERS: leaves}[change]


def _record(path, build, change, number, is_busy, device):
    workload = _workload(build, device)
    names, seconds = _slow_layers(workload.model, change, number), PLANTED_SHARE * _step_seconds(build, device)
    waste = time.sleep if change == ONE_LAYER and number % 3 == 0 else _spin
    for name in names:
        _slow_down(workload.model.get_submodule(name), waste, seconds / len(names))
    step, optimizer = training_step(workload)
    recorder = Recorder(workload.model, optimizer=optimizer, every_n_steps=EVERY_N_STEPS, summary=False)
    with _busy_neighbour() if is_busy else contextlib.nullcontext(), recorder:
        for _ in range(SAMPLES * EVERY_N_STEPS):
            with recorder.step():
                step()
    recorder.profile.save(path)


def _runs(folder, build, device):
    """Yields each run's profile, its change, its slow layers, and whether a neighbour was busy."""
    for (number, change), is_busy in itertools.product(enumerate(ORDER), (False, True)):
        path = folder / f"{build.__name__[1:]}-{number}-{'busy' if is_busy else 'quiet'}.json"
        if not path.exists():
            in_new_process(_record, path, build, change, number, is_busy, device)
        yield load(path), change, _slow_layers(build()[0], change, number), is_busy


def gate(device, _rounds):
    counts = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        for build in MODELS:
            runs = list(_runs(Path(os.environ.get("LAYERPROF_GATE_RUNS", scratch)), build, device))
            for (baseline, before, _, was_busy), (run, change, slow, is_busy) in itertools.permutations(runs, 2):
                if before != SAME:
                    continue
                comparison = run.compare(baseline)._grid
                for threshold in THRESHOLDS:
                    (verdict,) = judge(comparison, threshold, None)
                    is_named = change == ONE_LAYER and any(fnmatchcase(slow[0], name) for name in verdict.names)
                    for busy in (("neither run", "one run", "both runs")[was_busy + is_busy], "all"):
                        counts[threshold, change, busy].update({"pairs": 1, verdict.result: 1, "named": int(is_named)})
    columns = ("pairs", *RESULTS, "named")
    print_table(
        f"The gate, with {SAMPLES} samples in {SAMPLES * EVERY_N_STEPS} steps. A slowdown adds {PLANTED_SHARE:.0%}",
        ["Threshold", "New run", "Busy neighbour during", *columns],
        [[*case, *(counts[case][column] for column in columns)] for case in sorted(counts)],
    )
