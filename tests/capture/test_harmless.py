"""What works without the profiler works with it: large steps, swaps, the recursion limit, and restarts."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_layerprof import load
from tests.launching import LOOPBACK, TORCHRUN
from tests.support import InBackward, loop_while_recorded, named, own, record, succeeds

LONG_CALL = "one call had too many operators to record within 1 GiB"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="limits a process's memory as Linux does")


def large_step(case, size, limit_mib):
    """In a process of its own, which may grow by no more than the limit in the sampled step."""
    return json.loads(succeeds("-m", "benchmarks.large_steps", case, size, limit_mib).stdout)


@linux_only
def test_gradient_accumulation_gives_a_full_sample_in_little_memory():
    found = large_step("accumulation", 16, 400)
    # Each of 32 blocks has 13 modules. A token has 4 x 16 x 16 + 3 x 16 x 32 MACs in its Linears and 2 x 8 x 16 in
    # attention, and 16 x 1,000 in the head. Backward has twice that, and the rotary angles take 4 more.
    assert found["calls"] == 16 * (32 * 13 + 6)
    assert found["macs"] == pytest.approx(16 * 8 * 3 * (32 * (1024 + 1536 + 256) + 16_000), rel=0.001)
    assert found["grown_mib"] < 400


@linux_only
@pytest.mark.parametrize(
    ("case", "size", "limit_mib", "reason"),
    [
        ("bare_operators", 900_000, 400, "it had too many events"),
        ("off_the_main_thread", 900_000, 400, "it had too many events"),
        ("inside_a_function", 900_000, 400, LONG_CALL),
        ("inside_backward", 900_000, 400, LONG_CALL),
        ("many_backwards", 900_000, 400, LONG_CALL),
        ("inside_an_operator", 450_000, 400, LONG_CALL),
        ("long_graph", 20_000, 400, "its backward pass is too large to record within 1 GiB"),
        ("per_sample_gradients", 20, 400, None),
    ],
)
def test_a_step_that_cannot_be_recorded_whole_trains_on(case, size, limit_mib, reason):
    found = large_step(case, size, limit_mib)
    assert found["skipped"] == [reason] * bool(reason)
    assert found["grown_mib"] < limit_mib


@pytest.mark.parametrize("is_on_main_thread", [True, False])
def test_a_recording_that_was_dropped_in_backward_leaves_nothing_behind(is_on_main_thread):
    def train():
        model = nn.Linear(2, 3)
        loops = iter([list, loop_while_recorded, list])
        with pytest.warns(UserWarning, match=LONG_CALL):
            result = record(model, lambda: InBackward.apply(model(torch.ones(5, 2)), next(loops)).sum(), samples=2)
        with torch.profiler.profile() as theirs:
            torch.empty(1)
        return result, [event.name for event in theirs.events()], sys.gettrace()

    result, their_events, trace_function = train() if is_on_main_thread else ThreadPoolExecutor().submit(train).result()
    assert (result._data.run.skipped, result.total("forward_macs")) == (((1, LONG_CALL),), 30)
    assert (their_events, trace_function) == (["aten::empty"], None)


def test_large_gradients_in_a_reentrant_checkpoint_are_not_taken_for_events():
    model, x = nn.Sequential(*(nn.Linear(768, 768) for _ in range(30))), torch.ones(256, 768, requires_grad=True)
    assert record(model, lambda: checkpoint(model, x, use_reentrant=True).sum()).steps == [1]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs the fused LSTM")
def test_a_long_lstm_with_a_fused_kernel_is_sampled():
    model = nn.LSTM(2, 2)
    assert record(model, lambda: model(torch.ones(6000, 1, 2))[0].sum()).steps == [1]


def test_a_profiler_on_another_thread_keeps_its_events():
    model, their_events = nn.Linear(2, 2), []

    def profile_a_custom_backward():
        with torch.profiler.profile() as theirs:
            InBackward.apply(torch.ones(1, requires_grad=True), lambda: torch.eye(1)).backward()
        their_events.extend(event.name for event in theirs.events())

    with pytest.warns(UserWarning, match="Another profiler is active"):
        record(
            model, lambda: on_another_thread(profile_a_custom_backward, None) or model(torch.ones(2)).sum(), warmup=0
        )
    assert "aten::eye" in their_events


def test_a_sample_that_another_thread_gives_up_stops_recording():
    model = nn.Linear(2, 2)

    def loss():
        on_another_thread(lambda: torch.utils.swap_tensors(torch.ones(1), torch.ones(1)), None)
        loop_while_recorded()
        return model(torch.ones(2)).sum()

    assert record(model, loss, warmup=0)._data.run.skipped == ((0, "it swapped tensors"),)


@linux_only
def test_what_follows_the_last_step_is_not_recorded_without_bound():
    Path("train.py").write_text("""
import resource, psutil, torch
model = torch.nn.Linear(4, 4)
optimizer, x = torch.optim.SGD(model.parameters(), lr=0), torch.zeros(8)
for _ in range(3):  # The next step is due.
    model(torch.ones(4)).sum().backward()
    optimizer.step()
limit = psutil.Process().memory_info().data + 400 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for j in range(300_000):
    x[j % 8] += 1
print(int(x.sum()), torch.autograd._profiler_enabled())
""")
    done = succeeds("-m", "lightning_layerprof", "run", "--max-events", 200_000, "train.py")
    assert done.stdout.split() == ["300000", "False"]
    assert "no sample, as the run had 3 steps and the first is due at step 3" in done.stderr


def test_torch_func_is_timed_and_its_counts_are_unknown():
    model = named(mapped=nn.Linear(2, 2), plain=nn.Linear(2, 3))
    result = record(model, lambda: model.plain(torch.vmap(model.mapped)(torch.ones(5, 2))).sum())
    found = own(result)
    assert [(found[name]["calls"], found[name]["forward_macs"]) for name in ("mapped", "plain")] == [(1, None), (1, 30)]
    assert found["mapped"]["forward_ms"] > 0
    assert "recorded without shapes" in result._data.samples[0].notes[0]


def on_another_thread(swap, _output):
    thread = threading.Thread(target=swap)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "call",
    [lambda swap, _: swap(), on_another_thread, lambda swap, output: output.register_hook(lambda _: swap())],
    ids=["in the step", "on another thread", "in a backward hook"],
)
def test_a_swap_gives_the_sample_up_and_trains_on(call):
    model, swaps = nn.Linear(2, 2), iter([False, True, False])
    first, second = nn.Parameter(torch.ones(2)), torch.full((3,), 7.0, dtype=torch.float64)
    first.grad = torch.full((2,), 5.0)

    def loss():
        with torch.no_grad():
            first.sum(), second.sum()
        output = model(torch.ones(2))
        if next(swaps):
            call(lambda: torch.utils.swap_tensors(first, second), output)
        return output.sum()

    result = record(model, loss, samples=2)
    assert (result.steps, result._data.run.skipped) == ([2], ((1, "it swapped tensors"),))
    assert (type(first), first.tolist(), first.requires_grad, first.grad) == (torch.Tensor, [7] * 3, False, None)
    assert (type(second), second.tolist(), second.requires_grad) == (nn.Parameter, [1, 1], True)
    assert second.grad.tolist() == [5, 5]


@pytest.mark.parametrize("factor", [2, 3])
def test_a_recursion_limit_that_the_script_sets_stays(factor):
    model, before = nn.Linear(2, 2), sys.getrecursionlimit()
    try:
        record(model, lambda: sys.setrecursionlimit(factor * before) or model(torch.ones(2)).sum(), warmup=0)
        assert sys.getrecursionlimit() == factor * before
    finally:
        sys.setrecursionlimit(before)


def test_workers_that_torchrun_has_restarted_finish():
    Path("train.py").write_text("""
import os, torch
from torch import distributed
from lightning_layerprof import Recorder
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(distributed.rendezvous("env://"))
# gloo's own keys must not be those of the last attempt either. The process group's store stays the same.
distributed.init_process_group("gloo", store=distributed.PrefixStore(attempt, store), rank=rank, world_size=size)
distributed.distributed_c10d._get_default_store = lambda: store
model = torch.nn.Linear(2, 2)
with Recorder(model, every_n_steps=1, warmup_steps=0, max_overhead=0.9999, dirpath="logs", summary=False) as recorder:
    for step in range(4):
        distributed.barrier()
        if attempt == "0" and step == 3:
            os._exit(1)
        with recorder.step():
            model(torch.ones(2, int(attempt) + 1, 2))
""")
    succeeds(*TORCHRUN, "--max-restarts", 1, "train.py", env=LOOPBACK)
    result = load("logs")
    assert [result.total("forward_macs", rank=rank, stat="min") for rank in result.ranks] == [16, 16]
