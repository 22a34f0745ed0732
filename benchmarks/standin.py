"""How true a step reads on the stand-in accelerator of the tests, where the host only just keeps up or not at all."""

import statistics

import torch

from lightning_layerprof import Recorder
from tests.standin import device as standin
from tests.standin.device.build import why_unavailable

from .measure import in_new_process, print_table, spread, timed, training_step
from .workloads import HOST_BOUND, tiny_layers

WORKLOADS = {"400 tiny layers": tiny_layers, **HOST_BOUND}
SHORT_KERNEL_NS = 1000


def launch_bound(_device, rounds):
    if reason := why_unavailable():
        print(f"\nNo figures of launch-bound steps: {reason}.")
        return
    rows = [row for name in WORKLOADS for row in in_new_process(rows_of, name, rounds)]
    headings = ["Workload", "Kernels", "Step without the profiler", "Recorded over that", "Reported over that"]
    print_table("A launch-bound step on the stand-in", headings, rows)


def rows_of(name, rounds):
    """With short kernels, and with kernels that together take as long as the host does."""
    standin.install()
    torch.manual_seed(0)
    workload = WORKLOADS[name]("standin")
    short, busy_share = step_lengths(workload, SHORT_KERNEL_NS, rounds)
    filling, _ = step_lengths(workload, round(SHORT_KERNEL_NS / busy_share), rounds)
    return [name, *short], [name, *filling]


def step_lengths(workload, kernel_ns, rounds):
    """Each sample is compared with the unsampled step just before it, as a machine's speed drifts."""
    standin.plant(kernel_ns=kernel_ns, ns_per_mac=0)
    step, optimizer = training_step(workload)
    lengths_ms = []
    schedule = {"every_n_steps": None, "at_steps": range(2, 3 * rounds, 3), "sample_slow_steps": False}
    with Recorder(workload.model, optimizer=optimizer, summary=False, **schedule) as recorder:
        for _ in range(3 * rounds):
            with recorder.step():
                lengths_ms.append(1000 * timed(lambda: (step(), torch.standin.synchronize())))
    result = recorder.profile
    plain = statistics.median(lengths_ms[sampled - 1] for sampled in result.steps)
    recorded = [lengths_ms[sampled] / lengths_ms[sampled - 1] for sampled in result.steps]
    reported = [result.total("total_ms", step=sampled) / lengths_ms[sampled - 1] for sampled in result.steps]
    cells = f"{kernel_ns / 1000:.0f} µs", f"{plain:.0f} ms", spread(recorded), spread(reported)
    return cells, result.total("device_ms") / plain
