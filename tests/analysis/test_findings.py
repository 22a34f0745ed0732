"""Each rule with its cause planted, and without. The straggler's is with the tests of ranks."""

import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import workloads
from lightning_layerprof import profile
from tests.support import Net, fit, loader, named, record
from tests.synthetic import Trace, as_ranks, timed_profile, with_times, without_hiccups

PLANTED = pytest.mark.parametrize("planted", [True, False])


def blamed(result, code):
    return [finding.layer for finding in result.findings() if finding.code == code]


@pytest.mark.parametrize("build", [workloads.resnet18, workloads.llama])
def test_a_healthy_run_has_none(build):
    model, loss = build()
    result = record(model, lambda: loss(model), samples=5, optimizer=torch.optim.AdamW(model.parameters()))
    assert without_hiccups(result).findings() == []


@PLANTED
def test_input_bound(planted):
    trace = Trace()
    trace.span(
        "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 3000 if planted else 1000, "user_annotation"
    )
    trace.layer("Linear_0", 3000, 10_000)
    trace.op("aten::mm", 3000, 10_000, [[8, 8], [8, 8]])
    assert blamed(trace.load(), "input-bound") == ["(data)"] * planted


@PLANTED
def test_overhead_bound(planted):
    trace, each = Trace(), 5 if planted else 200
    for index in range(1000):
        trace.layer(f"Tanh_{index}", each * index, each * index + each)
        trace.op("aten::tanh", each * index, each * index + each - 1, [[8]])
    assert blamed(trace.load(), "overhead-bound") == ["Tanh_*"] * planted


def test_short_operators_outside_the_layers_are_not_put_down_to_a_layer():
    trace = Trace()
    trace.layer("Linear_0", 0, 1000)
    trace.op("aten::mm", 0, 1000, [[64, 64], [64, 64]])
    for start in range(1000, 6000, 5):
        trace.op("aten::tanh", start, start + 4, [[8]])
    assert blamed(trace.load(), "overhead-bound") == ["(outside layers)"]


def test_many_views_beside_one_large_product_are_not_overhead_bound():
    trace = Trace()
    trace.layer("Views_0", 0, 1500)
    for start in range(1500):
        trace.op("aten::view", start, start + 1, [[8]])
    trace.layer("Linear_0", 1500, 20_000)
    trace.op("aten::mm", 1500, 20_000, [[512, 1024], [1024, 1024]])
    assert blamed(trace.load(), "overhead-bound") == []


@PLANTED
def test_overhead_bound_by_launches(planted):
    trace = Trace()
    trace.layer("Net_0", 0, 20_000)
    for start in range(0, 20_000, 20):
        trace.op("aten::tanh", start, start + 19, [[8]])
        trace.launch(start + 1, (start + 2, start + (4 if planted else 21)))
    assert blamed(trace.load(), "overhead-bound") == ["Net_0"] * planted


@PLANTED
def test_slow_layer(planted):
    step = {f"Linear_{index}": 40 if planted and index == 2 else 10 for index in range(5)}
    assert blamed(timed_profile([step] * 3), "slow-layer") == ["Linear_2"] * planted


class Blocks(nn.Module):
    def __init__(self, checkpointed=False, shared=False):
        super().__init__()
        block = lambda: nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))  # noqa: E731
        self.stem, self.blocks, self.head = (
            nn.Linear(8, 64),
            nn.ModuleList([block()] * 6 if shared else [block() for _ in range(6)]),
            nn.Linear(64, 10),
        )
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return self.head(x)


@pytest.mark.parametrize("shared", [False, True])
def test_checkpointing_saves_what_was_predicted(shared):
    def trained(model, batch=4096):
        return record(
            model, lambda: model(torch.ones(batch, 8)).square().mean(), optimizer=torch.optim.Adam(model.parameters())
        )

    before, after = trained(Blocks(shared=shared)), trained(Blocks(checkpointed=True, shared=shared))
    (finding,) = (finding for finding in before.findings() if finding.code == "activation-memory")
    assert finding.layer == ("blocks.0" if shared else "blocks.*")
    predicted = float(re.search(r"That saves ([\d.]+) MiB", finding.message)[1]) * 2**20
    assert predicted == pytest.approx(before.total("peak_bytes") - after.total("peak_bytes"), rel=0.02)
    assert blamed(after, "activation-memory") == blamed(trained(Blocks(), batch=16), "activation-memory") == []


@PLANTED
def test_optimizer_memory(planted):
    model = named(blocks=nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))))
    optimizer = torch.optim.Adam(model.parameters()) if planted else torch.optim.SGD(model.parameters(), momentum=0.9)
    result = record(model, lambda: model(torch.ones(1, 512)).sum(), optimizer=optimizer)
    assert blamed(result, "optimizer-memory") == ["blocks.*"] * planted


@PLANTED
def test_optimizer_time(planted):
    model = named(table=nn.Embedding(1000, 64))
    result = record(model, lambda: model(torch.tensor([1])).sum(), optimizer=torch.optim.Adam(model.parameters()))
    result = with_times(result, forward=1 if planted else 1000, optimizer=1)
    assert blamed(result, "optimizer-time") == ["table"] * planted


@pytest.mark.parametrize("cause", ["sync", "copy", None])
def test_host_sync(cause):
    trace = Trace()
    trace.step(0, 0, 10_000)
    trace.layer("Router_0", 0, 5000)
    trace.op("aten::mm", 10, 50, [[8, 8], [8, 8]])
    trace.launch(20, (100, 4000))
    if cause == "sync":
        trace.launch(60, call="cudaStreamSynchronize")
    if cause == "copy":
        trace.launch(
            60, (4000, 4010), call="cudaMemcpyAsync", name="Memcpy HtoD (Pageable -> Device)", category="gpu_memcpy"
        )
    trace.launch(6000, call="cudaStreamSynchronize")  # Outside the layers, as for logging the loss.
    assert blamed(trace.load(), "host-sync") == ["Router_0"] * bool(cause)


@pytest.mark.parametrize(("precision", "planted"), [("bf16-mixed", True), ("bf16-mixed", False), ("32-true", False)])
def test_fp32_products(precision, planted):
    class Stubborn(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    result = fit(Net((Stubborn if planted else nn.Linear)(16, 16)), precision=precision, max_steps=2)
    assert blamed(result, "fp32-products") == ["middle"] * planted


def test_a_layer_in_double_precision_makes_no_run_mixed():
    model = named(single=nn.Linear(64, 64), wide=nn.Linear(64, 64).double())
    model.wide.register_forward_pre_hook(lambda _, args: args[0].double())
    assert blamed(profile(model, (32, 64), backward=True), "fp32-products") == []


@pytest.mark.parametrize(("steps", "expected"), [(1, []), (3, ["Extra_0"])])
def test_a_straggler_takes_three_samples_and_may_have_layers_of_its_own(steps, expected):
    usual, slow = (timed_profile([layers] * steps) for layers in ({"Linear_0": 10}, {"Linear_0": 10, "Extra_0": 50}))
    assert blamed(as_ranks(usual, slow), "straggler") == expected


@PLANTED
def test_no_gradient(planted):
    model = Net()
    model.spare = nn.Linear(2, 2).requires_grad_(planted)
    assert blamed(fit(model, max_steps=2), "no-gradient") == ["spare"] * planted


@PLANTED
def test_time_drift(planted):
    steps = ({"Linear_0": 10 + step % 3, "Cache_0": 1 + 2 * step * planted} for step in range(12))
    assert blamed(timed_profile(steps), "time-drift") == ["Cache_0"] * planted


@PLANTED
def test_memory_drift(planted):
    sizes = itertools.count(10**5, 10**5 * planted)

    class Growing(nn.Module):
        def forward(self, x):
            return (x.sum() * torch.ones(next(sizes))).mean()

    model = named(linear=nn.Linear(4, 4), growing=Growing())
    assert blamed(record(model, lambda: model(torch.ones(4)), samples=12), "memory-drift") == ["growing"] * planted


def test_the_summary_shows_the_top_three(capsys):
    model = Net(nn.Sequential(*(nn.Linear(16, 16) for _ in range(2))))
    model.spare = nn.Linear(2, 2)
    result = with_times(fit(model, loader(3)), data=1000, forward=1)
    result.show()
    printed = capsys.readouterr().out
    assert 0 < printed.index("input-bound: ") < printed.index("no-gradient: ")


def test_host_sync_promises_no_more_than_the_kernels_can_hide():
    trace = Trace()
    trace.step(0, 0, 10_000)
    trace.layer("Router_0", 0, 5000)
    trace.op("aten::mm", 10, 50, [[8, 8], [8, 8]])
    trace.launch(20, (100, 2100))
    trace.launch(60, call="cudaStreamSynchronize")
    (message,) = [each.message for each in trace.load().findings() if each.code == "host-sync"]
    assert message.endswith("2.00 ms, 20% of the step.")
