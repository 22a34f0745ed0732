"""Steps that would make a recording large. Run as a script, one of them trains under a limit on its memory.

It prints, as JSON, by how much the process's peak grew over that of unprofiled steps, and what was sampled.
"""

import json
import re
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import func, nn

from benchmarks.measure import print_table
from benchmarks.workloads import narrow_llama
from lightning_layerprof import Recorder

MIB = 2**20


def accumulation(micro_batches):
    model, loss = narrow_llama()

    def work():
        for _ in range(micro_batches):
            loss(model).backward()

    return model, work


def bare_operators(count, around=lambda work: work()):
    model, x = nn.Linear(4, 4), torch.zeros(8)

    def loop():
        for j in range(count // 3):  # Each pass selects, adds and copies.
            x[j % 8] += 1

    def work():
        model(torch.ones(4)).sum().backward()
        around(loop)

    return model, work


def off_the_main_thread(count):
    """`measure` trains this case on another thread, as Ray Train does."""
    return bare_operators(count)


class _Around(torch.autograd.Function):
    @staticmethod
    def forward(context, x, in_forward, in_backward):
        context.in_backward = in_backward
        in_forward()
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.in_backward()
        return gradient, None, None


def inside_a_function(count):
    return bare_operators(count, lambda loop: _Around.apply(torch.ones(1, requires_grad=True), loop, list))


def inside_backward(count):
    return bare_operators(count, lambda loop: _Around.apply(torch.ones(1, requires_grad=True), list, loop).backward())


def many_backwards(count):
    """A hundred custom backwards, each of which would fit by itself."""

    def chain(loop):
        x = torch.ones(1, requires_grad=True)
        for _ in range(100):
            x = _Around.apply(x, list, loop)
        x.sum().backward()

    return bare_operators(count // 100, chain)


def inside_an_operator(count):
    """Each time step of a GRU runs about 30 operators, all within one call from Python."""
    model, x = nn.GRU(2, 2), torch.ones(count // 30, 1, 2)
    return model, torch.no_grad()(lambda: model(x))


def long_graph(count):
    model = nn.Linear(4, 4)

    def work():
        x = model(torch.ones(4))
        for _ in range(count):
            x = x * 1.0
        x.sum().backward()

    return model, work


def per_sample_gradients(chunks):
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh())))
    x, weights = torch.randn(64, 256), dict(model.named_parameters())
    gradient = func.grad(lambda weights, example: func.functional_call(model, weights, example).square().sum())

    def work():
        for _ in range(chunks):  # Each makes 64 MiB of gradients, and as much in temporaries.
            for name, each in func.vmap(gradient, (None, 0))(weights, x).items():
                weights[name].grad = each.detach().clamp(-1, 1).mean(0)

    return model, work


_LOOPS = bare_operators, off_the_main_thread, inside_a_function, inside_backward, many_backwards, inside_an_operator
CASES = [
    *((accumulation, size) for size in (6, 64)),
    *((case, size) for case in _LOOPS for size in (90_000, 900_000)),
    *((long_graph, size) for size in (10_000, 100_000)),
    *((per_sample_gradients, size) for size in (4, 40)),
]


def highest_kib():
    """The most that this process has had. `ru_maxrss` would start from that of its parent."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(case, size, limit_mib=None):
    torch.set_num_threads(1)
    model, work = globals()[case](size)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    # Starting torch's profiler for the first time loads libraries, whatever is recorded.
    with Recorder(nn.Tanh(), warmup_steps=0, summary=False) as first, first.step():
        pass
    with Recorder(model, optimizer=optimizer, warmup_steps=1, every_n_steps=100, summary=False) as recorder:
        for step in range(2):
            if step == 1:
                before = highest_kib()
                if limit_mib:
                    limit = psutil.Process().memory_info().data + limit_mib * MIB
                    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
            with recorder.step():
                optimizer.zero_grad()
                work()
                optimizer.step()
    result = recorder.profile
    return {
        "grown_mib": (highest_kib() - before) // 1024,
        "calls": result.total("calls"),
        "macs": result.total("total_macs"),
        "skipped": [reason for _, reason in result._data.run.skipped],
    }


def growth(_device, _rounds):
    """Each case runs in a fresh process, as a process's peak never falls."""
    rows = []
    for case, size in CASES:
        command = [sys.executable, "-m", __name__, case.__name__, str(size), "3000"]
        found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        outcome = "left out" if found["skipped"] else "taken"
        rows.append([case.__name__.replace("_", " "), f"{size:,}", f"{found['grown_mib']:,} MiB", outcome])
    print_table("Growth of the process's peak in a large step", ["Step", "Size", "Growth", "Sample"], rows)


if __name__ == "__main__":
    run = partial(measure, sys.argv[1], *map(int, sys.argv[2:]))
    print(json.dumps(ThreadPoolExecutor().submit(run).result() if sys.argv[1] == "off_the_main_thread" else run()))
