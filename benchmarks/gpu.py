"""What the profiler costs on a real GPU, and how true its figures are there."""

import statistics

import torch

from lightning_layerprof import Recorder

from .measure import in_new_process, print_table, spread, timed, training_step
from .workloads import FULL_SIZE, HOST_BOUND

WORKLOADS = FULL_SIZE | HOST_BOUND
BLOCK = 4  # Steps that are timed together, so that the host can run ahead of the GPU as it does in training.


def on_a_gpu(device, rounds):
    if torch.device(device).type != "cuda":
        print("\nNo figures of a GPU: pass --device cuda.")
        return
    # The time before the first sample can be measured only once in a process.
    results = {name: in_new_process(measure, name, device, rounds) for name in WORKLOADS}
    for title, columns in next(iter(results.values())).items():
        rows = [[name, *tables[title].values()] for name, tables in results.items()]
        print_table(title, ["Workload", *columns], rows)


def measure(name, device, rounds):
    """Returns one workload's cells, by table and column."""
    workload = WORKLOADS[name](device)
    step, optimizer = training_step(workload, fused=True)

    def block(run):
        return timed(lambda: [run() for _ in range(BLOCK)], device) / BLOCK

    def watched_step():
        with recorder.step():
            step()

    block(step)
    torch.cuda.reset_peak_memory_stats(device)
    before = statistics.median(block(step) for _ in range(rounds))
    peak = torch.cuda.max_memory_allocated(device)
    phases_ms = phase_times(workload, optimizer, rounds)
    schedule = {"every_n_steps": None, "at_steps": range(1, 2 * BLOCK * (rounds + 1), 2 * BLOCK)}
    with Recorder(workload.model, optimizer=optimizer, summary=False, sample_slow_steps=False, **schedule) as recorder:
        # Each pair has a block with one sample, and then a block with none.
        (first, _), *later = [(block(watched_step), block(watched_step)) for _ in range(rounds + 1)]
    after = statistics.median(block(step) for _ in range(rounds))
    total = recorder.profile.total
    return {
        "Cost on a GPU": {
            "Step": f"{1000 * before:.1f} ms",
            "First sample": f"{BLOCK * (first - before):.2f} s",
            "Later samples, in steps": spread([BLOCK * (sampled / plain - 1) for sampled, plain in later], 1),
            "Step after over before": f"{after / before:.3f}",
        },
        "Reported over real, on a GPU": {
            "Step": f"{total('total_ms') / (1000 * before):.2f}",
            **{phase.title(): f"{total(f'{phase}_ms') / ms:.2f}" for phase, ms in phases_ms.items()},
            "Peak": f"{total('peak_bytes') / peak:.4f}",
            "Idle share": f"{total('idle_ms') / total('total_ms'):.0%}",
            "Kernels found": total("kernel_coverage", stat="min"),
        },
    }


def phase_times(workload, optimizer, rounds):
    """Returns the median milliseconds of each phase between CUDA events, which includes any wait for a launch."""
    steps = [[torch.cuda.Event(enable_timing=True) for _ in range(4)] for _ in range(rounds)]
    for began, forwarded, backwarded, ended in steps:
        optimizer.zero_grad()
        began.record()
        loss = workload.loss(workload.model)
        forwarded.record()
        loss.backward()
        del loss
        backwarded.record()
        optimizer.step()
        ended.record()
    torch.cuda.synchronize()
    return {
        phase: statistics.median(events[at].elapsed_time(events[at + 1]) for events in steps)
        for at, phase in enumerate(("forward", "backward", "optimizer"))
    }
