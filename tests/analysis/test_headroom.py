"""With planted ceilings, so that the figures can be worked by hand."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_layerprof import Profile, profile
from lightning_layerprof._data.records import Ceilings
from tests.support import named, own, record
from tests.synthetic import Trace, with_times

RATES = {"float32": 1e11}


def with_ceilings(result, flops_per_s=RATES):
    return Profile(replace(result._data, run=replace(result._data.run, ceilings=Ceilings(flops_per_s, 1e10))))


def test_the_ideal_is_the_longer_of_arithmetic_and_traffic():
    layers = named(
        big=nn.Linear(1000, 1000, bias=False), relu=nn.ReLU(), pool=nn.AdaptiveAvgPool1d(2), tiny=nn.Linear(2, 1)
    )
    result = with_ceilings(with_times(profile(layers, (500, 1000)), forward=20))
    found = own(result)
    assert [(found[name]["bound"], found[name]["compute_dtype"]) for name in ("big", "relu", "tiny")] == [
        ("compute", "float32"),
        ("memory", None),
        ("overhead", "float32"),
    ]
    # 10^9 FLOPs at 10^11 a second, and twice 2 MB at 10 GB a second.
    assert (found["big"]["ideal_ms"], found["relu"]["ideal_ms"]) == pytest.approx((10, 0.4))
    assert found["big"]["utilization"] == pytest.approx(found["big"]["flops_per_s"] / 1e11)
    for row in own(result, step=0).values():
        assert row["headroom_ms"] == pytest.approx(max(0, row["total_ms"] - row["ideal_ms"]))


def test_an_embedding_reads_its_rows_and_the_optimizers_bytes_count():
    model = named(table=nn.Embedding(10_000, 25))
    assert own(profile(model, torch.arange(4)))["table"]["read_bytes"] == 4 * 8 + 4 * 100
    # Plain SGD reads the table and its gradient, and writes the table.
    update = own(record(model, lambda: model(torch.arange(4)).sum()), "phase")["optimizer"]
    assert (update["read_bytes"], update["written_bytes"], update["total_flops"]) == (2 * 10**6, 10**6, 250_000)


def test_measuring_leaves_the_random_generator_alone():
    model, x = nn.Linear(4, 4).double(), torch.ones(4, dtype=torch.float64)
    before = torch.get_rng_state()
    ceilings = record(model, lambda: model(x).sum())._data.run.ceilings
    assert torch.equal(torch.get_rng_state(), before)
    assert sorted(ceilings.flops_per_s) == ["float32", "float64"]


def products(*layers):
    """Each is a name, an operator, a dtype and the milliseconds of its 2 GFLOP."""
    trace, now = Trace(), 0
    for name, op, dtype, ms in layers:
        trace.layer(name, now, now + 1000 * ms)
        trace.op(op, now, now + 1000 * ms, [[1000, 1000]] * (2 + op.endswith("addmm_")), dtype=dtype)
        now += 1000 * ms
    return trace.load()


def said(result, code):
    return [(finding.layer, finding.message) for finding in result.findings() if finding.code == code]


@pytest.mark.parametrize(("ms", "count"), [(100, 1), (30, 0)])
def test_headroom_names_the_layer_and_the_operator(ms, count):
    found = said(
        with_ceilings(products(("Fast_0", "aten::mm", "float", 22), ("Odd_0", "aten::addmm_", "float", ms))), "headroom"
    )
    assert [layer for layer, _ in found] == ["Odd_0"] * count
    assert all("100 ms in aten::addmm_, which this device could do in 20.0 ms" in text for _, text in found)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(22, 22), (400, 22)], []),
        ([(400, 22), (22, 22)], []),
        ([(22, 22), (300, 22), (22, 400)], []),  # The step in the middle has a stall too.
        # The medians decide whether there is a finding. Its figure is the mean, as in the tables.
        ([(100, 22), (400, 22)], [("A_0", "250 ms")]),
        ([(200, 22), (210, 300), (220, 22), (230, 22), (900, 22)], [("A_0", "352 ms")]),
    ],
)
def test_a_stall_is_no_headroom(steps, expected):
    runs = [products(("A_0", "aten::addmm_", "float", a), ("B_0", "aten::addmm_", "float", b))._data for a, b in steps]
    samples = tuple(replace(run.samples[0], step=step) for step, run in enumerate(runs))
    found = said(with_ceilings(Profile(replace(runs[0], samples=samples))), "headroom")
    assert [(layer, re.search("spends (.*) in aten", text)[1]) for layer, text in found] == expected


MIXED = (("Dense_0", "aten::mm", "c10::BFloat16", 80), ("Experts_0", "aten::_grouped_mm", "float", 20))


def test_a_saving_follows_from_the_measured_rates():
    ((layer, text),) = said(with_ceilings(products(*MIXED), RATES | {"bfloat16": 4e11}), "fp32-products")
    assert layer == "Experts_0"
    assert "aten::_grouped_mm" in text
    assert "Autocast does not cover" in text
    assert "That saves at most 15.0 ms" in text


@pytest.mark.parametrize("layers", [MIXED, MIXED[:1]])
def test_a_lower_precision_that_is_slower_is_advised_against(layers):
    ((_, text),) = said(with_ceilings(products(*layers), RATES | {"bfloat16": 2.5e10}), "fp32-products")
    assert text.startswith("On this device bfloat16 is slower than fp32: 25.0 GFLOP/s against 100 GFLOP/s.")
    assert "Try plain fp32. That saves at most 60.0 ms" in text
