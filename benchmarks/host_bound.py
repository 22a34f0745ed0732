"""What a sample costs where a step is all dispatch, as on a fast GPU: in time, memory, with ranks and on a budget."""

import gc
import statistics
import time
from collections import Counter
from dataclasses import replace
from itertools import chain, compress
from operator import attrgetter, not_

import lightning
import psutil
import torch
from torch import nn

from lightning_layerprof import LayerProfiler, Profile, Recorder
from lightning_layerprof._capture.heap import without_garbage_collection
from lightning_layerprof._costs import rule_for
from lightning_layerprof._data.records import integers
from lightning_layerprof._ranks.exchange import Exchange
from lightning_layerprof._storage import saver
from lightning_layerprof._torch.profiler import TorchProfiler

from .measure import in_new_process, print_table, spread, timed, training_step
from .overhead import WARM_UP, Stopwatch, extra_steps, fit
from .workloads import HOST_BOUND, Workload, narrow_llama, tiny_layers

ROUND = 16  # Steps. The contenders take turns, four steps apart.
OURS, PEER, BARE, FETCHED = range(0, ROUND, 4)


class BareRecording(lightning.Callback):
    """Starts torch's profiler as we do, stops it, and drops its results. No reader of shapes can cost less."""

    events = 0

    def __init__(self, turn, read=lambda results: None):
        self.turn, self.read = turn, read

    def on_train_batch_start(self, trainer, module, batch, index):
        is_due = index >= WARM_UP and (index - WARM_UP) % ROUND == self.turn
        self.recording = TorchProfiler(None, False, True, print) if is_due else None

    def on_train_batch_end(self, *_):
        if self.recording is not None:
            results, self.recording = self.recording.stop(), None
            self.events = self.events or len(results.events())
            with without_garbage_collection():
                self.read(results)


def fetch_fields(results):
    """Fetches in bulk less than a sample needs, and computes nothing: no layers, nodes, dtypes or lists of integers."""
    level = results.experimental_event_tree()
    while level:
        names = [*map(attrgetter("name"), level)]
        is_memory = [name == "[memory]" for name in names]
        [*map(attrgetter("ptr", "alloc_size"), map(attrgetter("extra_fields"), compress(level, is_memory)))]
        counted = compress(level, [rule_for(name).formula for name in names])
        for _, _, inputs in map(attrgetter("start_time_ns", "end_time_ns", "extra_fields.inputs"), counted):
            [getattr(value, "sizes", None) for value in inputs]
        level = [*chain.from_iterable(map(attrgetter("children"), compress(level, map(not_, is_memory))))]


def sample_cost(device, rounds):
    saver.INTERVAL_S = 0
    rows = []
    for name, build in HOST_BOUND.items():
        peer = torch.profiler.profile(
            schedule=torch.profiler.schedule(skip_first=1, wait=ROUND - 1, warmup=0, active=1),
            on_trace_ready=lambda finished: finished.key_averages(),
            record_shapes=True,
            profile_memory=True,
            with_flops=True,
        )
        peer.step_num = ROUND - PEER - WARM_UP  # So that its turn comes four steps after ours.
        stopwatch, bare = Stopwatch(device, WARM_UP + ROUND * (rounds + 1), peer.step), BareRecording(BARE)
        ours = LayerProfiler(
            None, at_steps=range(WARM_UP, stopwatch.steps, ROUND), summary=False, sample_slow_steps=False
        )
        with peer:
            fit(build(device), device, stopwatch, [ours, bare, BareRecording(FETCHED, fetch_fields)], fused=True)
        assert len(ours.profile.steps) == rounds + 1
        starts = range(WARM_UP + ROUND, stopwatch.steps, ROUND)
        plain = [[start + i for i in (-1, 2, 3, 6, 7, 10, 11, 14)] for start in starts]
        costs = [
            [extra_steps(stopwatch, s + at, its) for s, its in zip(starts, plain, strict=True)]
            for at in (OURS, BARE, FETCHED, PEER)
        ]
        step_us = 1e6 * statistics.median(stopwatch.seconds(step) for its in plain for step in its)
        each = ", ".join(f"{statistics.median(cost) * step_us / bare.events:.1f}" for cost in costs)
        rows.append([name, f"{step_us / 1000:.0f} ms", f"{bare.events:,}", *(spread(cost, 1) for cost in costs), each])
    contenders = [
        "LayerProfiler",
        "torch's bare recording",
        "With its fields fetched",
        "torch.profiler",
        "Microseconds an event",
    ]
    print_table(
        "Cost of a sample on a host-bound step, in unprofiled steps", ["Workload", "Step", "Events", *contenders], rows
    )


def budget(device, _rounds, share=0.03, steps=1500):
    """Against the same run's plain steps, from the end of its first sample on."""
    stopwatch, ours = Stopwatch(device, steps), LayerProfiler(10, max_overhead=share, summary=False)
    fit(narrow_llama(device), device, stopwatch, [ours], fused=True)
    first, *later = ours.profile.steps
    extra = sum(
        extra_steps(stopwatch, step, range(step - 9, step))
        * statistics.median(map(stopwatch.seconds, range(step - 9, step)))
        for step in later
        if step < steps - 1
    )
    measured = extra / (stopwatch.edges[-1] - stopwatch.edges[first + 1])
    row = [f"{share:.0%}", len(later), f"{measured:.2%}", f"{ours.profile.total('overhead'):.2%}"]
    print_table(
        "A budget on the narrow Llama", ["max_overhead", "Later samples", "Measured", 'total("overhead")'], [row]
    )


class TimedProfiler(LayerProfiler):
    """Adds up the time of all the calls that each step makes into the profiler."""

    def on_train_start(self, trainer, module):
        super().on_train_start(trainer, module)
        self.seconds, loop = Counter(), trainer.fit_loop.epoch_loop

        def with_timer(function):
            def call(*arguments):
                began = time.perf_counter()
                function(*arguments)
                self.seconds[loop._batches_that_stepped] += time.perf_counter() - began

            return call

        loop._on_before_fetch, loop._on_after_fetch = map(with_timer, (loop._on_before_fetch, loop._on_after_fetch))
        self.on_train_batch_start = with_timer(self.on_train_batch_start)
        self.on_train_batch_end = with_timer(self.on_train_batch_end)


def automatic(device, _rounds, minutes=15):
    """The default's whole overhead: the extra time around each sample, and our time in all the other steps."""
    rows = []
    for name, build in HOST_BOUND.items():
        stopwatch, ours = Stopwatch(device, 10**6), TimedProfiler(summary=False)
        fit(build(device), device, stopwatch, [ours], fused=True, max_time={"minutes": minutes})
        steps, sampled = range(1, len(stopwatch.edges)), {sample.step for sample in ours.profile._data.samples}
        around = sampled | {step + 1 for step in sampled}
        typical = statistics.median(map(stopwatch.seconds, steps))
        in_samples = sum(stopwatch.seconds(step) - typical for step in steps if step in around)
        in_others = sum(ours.seconds[step] for step in steps if step not in around)
        whole = stopwatch.edges[-1] - stopwatch.edges[0]
        shares = in_samples / whole, in_others / whole, (in_samples + in_others) / whole, ours.profile.total("overhead")
        rows.append([name, f"{len(steps):,}", len(sampled), *(f"{share:.2%}" for share in shares)])
    headings = ["Workload", "Steps", "Samples", "In samples", "In other steps", "Together", 'total("overhead")']
    print_table(f"The overhead of the default in a run of {minutes} minutes", headings, rows)


def gru_cell(device):
    def loss(cell):
        hidden, x = None, torch.ones(8, 32, device=device)
        for _ in range(2000):
            hidden = cell(x, hidden)
        return hidden.sum()

    return Workload(nn.GRUCell(32, 32).to(device), loss)


def many_layers(device):
    return tiny_layers(device, 3000)


def _growth_mib(build, device, ours):
    workload = build(device)
    step, optimizer = training_step(workload)
    step(), step()
    before = psutil.Process().memory_info().rss
    if ours:
        with Recorder(workload.model, optimizer=optimizer, warmup_steps=0, summary=False) as recorder, recorder.step():
            step()
        assert recorder.profile.steps == [0]
    else:
        recording = TorchProfiler(None, False, True, print)
        step()
        recording.stop()
        del recording
    step()
    gc.collect()
    return f"{(psutil.Process().memory_info().rss - before) / 2**20:.0f} MiB"


def memory(device, _rounds):
    cases = {"3,000 tiny layers": many_layers, "2,000 calls of a GRU cell": gru_cell}
    rows = [
        [name, *(in_new_process(_growth_mib, build, device, ours) for ours in (True, False))]
        for name, build in cases.items()
    ]
    print_table(
        "What one sample leaves the process larger by", ["Workload", "LayerProfiler", "torch's bare recording"], rows
    )


def ranks(device, rounds):
    """The other ranks are simulated: each sends rank 0's own sample through a real TCP store, the last a slower one."""
    workload = narrow_llama(device)
    step, optimizer = training_step(workload)
    rows = []
    for world_size in (2, 256):
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
        exchanges = [Exchange(store, "run", rank, world_size) for rank in range(world_size)]
        recorder = Recorder(workload.model, optimizer=optimizer, every_n_steps=1, warmup_steps=0, summary=False)
        collection, seconds = recorder._engine.collection, []
        for _ in range(min(rounds, 5)):
            began = time.perf_counter()
            with recorder.step():
                step()
            own = time.perf_counter() - began
            collection.join(0, world_size)
            sample = collection.latest("train")
            slower = {**sample.work, "ns": integers(2 * ns for ns in sample.work["ns"])}
            for rank in range(1, world_size):
                exchanges[rank].send(replace(sample, rank=rank, work=slower if rank == world_size - 1 else sample.work))
            seconds.append(own + timed(lambda: [*map(collection.add, exchanges[0].receive())]) - timed(step))  # noqa: B023
        found = [f.message.split(" works")[0] for f in Profile(collection.data).findings() if f.code == "straggler"]
        rows.append([world_size, spread([1000 * each for each in seconds[1:]], 0), *(found or ["none"])])
        recorder.close()
    print_table("Rank 0's cost of a sample of the narrow Llama", ["Ranks", "Milliseconds", "Straggler found"], rows)
