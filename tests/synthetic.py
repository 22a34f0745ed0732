"""Builds small traces in torch.profiler's format. Times are microseconds."""

import json
from dataclasses import replace
from itertools import count
from pathlib import Path

from lightning_layerprof import Profile, load
from lightning_layerprof._attribution.step import StepAttribution
from lightning_layerprof._data.records import DATA, PHASES, ProfileData, integers

MAIN, BACKWARD_THREAD = 10, 20


class Trace:
    def __init__(self):
        self.events = []
        self._correlations = count(1)

    def span(self, name, start, end, category="cpu_op", thread=MAIN, **args):
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": 1,
                "tid": thread,
                "ts": start,
                "dur": end - start,
                "args": args,
            }
        )

    def step(self, number, start, end):
        self.span(f"ProfilerStep#{number}", start, end, "user_annotation")

    def layer(self, name, start, end, thread=MAIN):
        self.span(f"nn.Module: {name}", start, end, "python_function", thread)

    def op(self, name, start, end, shapes=(), sequence=None, thread=MAIN, dtype="float"):
        args = {"Input Dims": list(shapes), "Input type": [dtype] * len(shapes)}
        self.span(name, start, end, thread=thread, **args | ({} if sequence is None else {"Sequence number": sequence}))

    def node(self, name, start, end, sequence, forward_thread=1, thread=BACKWARD_THREAD):
        args = {"Sequence number": sequence, "Fwd thread id": forward_thread}
        self.span(f"autograd::engine::evaluate_function: {name}", start, end, thread=thread, **args)

    def launch(self, at, *kernels, thread=MAIN, call="cudaLaunchKernel", name="kernel", stream=7, category="kernel"):
        """Each kernel is a start and an end. With none, the launch has lost its kernel."""
        correlation = next(self._correlations)
        if at is not None:
            self.span(call, at, at + 1, "cuda_runtime", thread, correlation=correlation)
        for start, end in kernels:
            self.span(name, start, end, category, stream, correlation=correlation, device=0, stream=stream)

    def memory(self, at, address, nbytes, total):
        args = {"Addr": address, "Bytes": nbytes, "Total Allocated": total, "Device Type": 1, "Device Id": 0}
        self.events.append(
            {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "pid": 1, "tid": MAIN, "ts": at, "args": args}
        )

    def load(self, device="NVIDIA A100-SXM4-80GB"):
        Path("trace.json").write_text(
            json.dumps({"traceEvents": self.events, "deviceProperties": [{"id": 0, "name": device}]})
        )
        return load("trace.json")


def timed_profile(steps):
    """A CPU profile in which each step is a dict from a layer, such as "Linear_0", to its milliseconds."""
    trace, now = Trace(), 0
    for number, layers in enumerate(steps):
        began = now
        for name, ms in layers.items():
            trace.layer(name, now, now + 1000 * ms)
            trace.op("aten::mm", now, now + 1000 * ms, [[64, 64], [64, 64]])
            now += 1000 * ms
        trace.step(number, began, now)
    return trace.load()


def attention_blocks(step_ms=100):
    """A GPU step with three blocks. Each has a kernel of 1 ms, and an attention layer with one of 2 ms.

    The host spends 1 ms in a block itself, and 2 ms in its attention.
    """
    trace = Trace()
    trace.step(0, 0, 1000 * step_ms)
    for index, start in enumerate((0, 3000, 6000)):
        trace.layer(f"Block_{index}", start, start + 3000)
        trace.op("aten::add", start, start + 10, [[64], [64]])
        trace.launch(start, (start, start + 1000))
        trace.layer(f"Attention_{index}", start + 1000, start + 3000)
        trace.op("aten::mm", start + 1000, start + 1010, [[100, 100], [100, 100]])
        trace.launch(start + 1000, (start + 1000, start + 3000))
    return trace.load()


def with_peaks(*mebibytes):
    """GPU steps of 10 ms. In each, `Linear_0` allocates that much after 2 ms, and frees it after 8."""
    trace = Trace()
    for step, peak in enumerate(mebibytes):
        start = 10_000 * step
        trace.step(step, start, start + 10_000)
        trace.layer("Linear_0", start, start + 10_000)
        trace.op("aten::mm", start, start + 10_000, [[8, 8], [8, 8]])
        trace.launch(start, (start, start + 10_000))
        trace.memory(start + 2000, 4096, peak * 2**20, peak * 2**20)
        trace.memory(start + 8000, 4096, -peak * 2**20, 0)
    return trace.load()


def profile_of(*pieces):
    """Of one step's hand-built recordings."""
    attribution = StepAttribution()
    for recording in pieces:
        attribution.add(recording)
    return Profile(ProfileData(samples=(attribution.sample(0, 0),)))


def as_ranks(*profiles):
    samples = tuple(replace(sample, rank=rank) for rank, each in enumerate(profiles) for sample in each._data.samples)
    return Profile(ProfileData(replace(profiles[0]._data.run, world_size=len(profiles)), samples))


def _retimed(result, ns_of):
    samples = tuple(replace(s, work={**s.work, "ns": integers(ns_of(s))}) for s in result._data.samples)
    return Profile(replace(result._data, samples=samples))


def with_times(result, **ms_by_phase):
    """A real recording on a fake clock: each row of operators, or of data, takes the milliseconds of its phase."""

    def timed(sample):
        rows = zip(sample.work["phase"], sample.work["op"], strict=True)
        return (10**6 * ms_by_phase.get(PHASES[phase], 0) * (op > 0 or phase == DATA) for phase, op in rows)

    return _retimed(result, timed)


def without_hiccups(result):
    """Gives each row of work the least time that it took in any of the samples."""

    def times(sample):
        rows = zip(*(sample.work[name] for name in ("owner", "phase", "op", "ns")), strict=True)
        return {(owner, phase, sample.ops[op]): ns for owner, phase, op, ns in rows}

    found = list(map(times, result._data.samples))
    return _retimed(result, lambda sample: (min(each.get(key, 0) for each in found) for key in times(sample)))


def with_unsampled_steps(result, ms):
    samples = tuple(replace(s, facts=replace(s.facts, unprofiled_ns=round(ms * 1e6))) for s in result._data.samples)
    return Profile(replace(result._data, samples=samples))
