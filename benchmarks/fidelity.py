"""How true the reported times are. Page faults depend on the layout of a process's heap, so several are run."""

import os
from unittest import mock

import numpy as np

from lightning_layerprof import Recorder

from .measure import clock, in_new_process, print_table, training_step
from .workloads import TIMED

PROCESSES = 8
# glibc then neither returns memory nor maps it anew, so a steady step takes no page faults.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**25 - 1)}


def fidelity(device, rounds):
    cases = [(name, name, {}) for name in TIMED] + [("ResNet-18 without page faults", "ResNet-18", KEEP_MEMORY)]
    rows = []
    for title, name, environment in cases:
        with mock.patch.dict(os.environ, environment):
            runs = [in_new_process(phase_times, name, device, rounds) for _ in range(PROCESSES)]
        plain, reported = np.transpose(runs, (1, 2, 0))
        optimizer_ms = f"{1000 * plain[2].min():.0f} to {1000 * plain[2].max():.0f} ms"
        rows.append([title, *map(ratio_and_range, reported, plain), optimizer_ms])
    headings = ["Workload", "Forward", "Backward", "Optimizer", "Optimizer without the profiler"]
    print_table("Reported time over time without the profiler", headings, rows)


def ratio_and_range(above, below):
    return f"{above.sum() / below.sum():.2f} ({min(above / below):.2f} to {max(above / below):.2f})"


def phase_times(name, device, rounds):
    """Mean seconds of forward, backward and the optimizer: timed without the profiler, and as it reports them."""
    workload = TIMED[name](device)
    step, optimizer = training_step(workload)
    plain = []
    schedule = {"every_n_steps": None, "at_steps": range(2, 3 * rounds, 3), "sample_slow_steps": False}
    with Recorder(workload.model, optimizer=optimizer, summary=False, **schedule) as recorder:
        for _ in range(rounds):
            with recorder.step():
                step()
            with recorder.step():
                began = clock(device)
                optimizer.zero_grad()
                cleared = clock(device)
                loss = workload.loss(workload.model)
                forwarded = clock(device)
                loss.backward()
                del loss
                backwarded = clock(device)
                optimizer.step()
                ended = clock(device)
            plain.append((forwarded - cleared, backwarded - forwarded, ended - backwarded + cleared - began))
            with recorder.step():
                step()
    reported = [recorder.profile.total(f"{phase}_ms") / 1000 for phase in ("forward", "backward", "optimizer")]
    return np.mean(plain, axis=0), reported
