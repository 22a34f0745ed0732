"""Kernel times against CUDA events. Nothing else may use the GPU meanwhile."""

import pytest
import torch
from torch import nn

from lightning_layerprof import profile
from lightning_layerprof._check.devices import event_ms
from tests.gpu.support import assert_all_kernels_have_a_row, heavy
from tests.support import Apply, Sleep, named, own, record

pytestmark = pytest.mark.gpu


def spin(x):
    """Keeps one thread of the GPU busy for some 10 ms, with a kernel that no operator launches."""
    torch.cuda._sleep(20_000_000)
    return x


def spin_ms():
    return event_ms(lambda: spin(None), torch.device("cuda"))


@pytest.mark.parametrize("cuda_events", [False, True])
def test_a_kernel_without_an_operator_has_its_time_and_unknown_flops(cuda_events):
    model, x = heavy()
    model.act = Apply(spin)
    row = own(record(model, lambda: model(x).sum(), cuda_events=cuda_events))["act"]
    assert row["forward_ms"] == pytest.approx(spin_ms(), rel=0.1)
    assert cuda_events or row["forward_flops"] is None


def test_kernels_on_two_streams_share_their_time():
    side = torch.cuda.Stream()

    def aside(x):
        with torch.cuda.stream(side):
            return spin(x)

    result = profile(named(aside=Apply(aside), main=Apply(spin)), torch.ones(1, device="cuda"))
    found, alone = own(result), spin_ms()
    assert [found[name]["device_ms"] for name in ("aside", "main")] == pytest.approx([alone] * 2, rel=0.1)
    assert [found[name]["total_ms"] for name in ("aside", "main")] == pytest.approx([alone / 2] * 2, rel=0.2)
    assert result.total("overlap_ms") == pytest.approx(alone, rel=0.2)


def test_the_gpu_is_idle_while_the_host_sleeps():
    model = named(first=nn.Linear(8, 8), nap=Sleep(0.1)).cuda()
    result = record(model, lambda: model(torch.ones(4, 8, device="cuda")).sum())
    assert own(result)["nap"]["total_ms"] == 0
    assert own(result)["nap"]["host_ms"] >= 99
    assert result.total("idle_ms") >= 99


def test_work_that_earlier_steps_have_queued_is_no_part_of_a_sample():
    model = named(first=nn.Linear(8, 8), slow=Apply(spin)).cuda()
    x = torch.ones(4, 8, device="cuda")
    result = record(model, lambda: model(x).sum(), warmup=20)
    assert own(result)["slow"]["total_ms"] == pytest.approx(spin_ms(), rel=0.1)
    assert result.total("total_ms") < 2 * spin_ms()
    assert_all_kernels_have_a_row(result)


def test_the_steps_of_a_host_that_runs_ahead_have_the_gpus_pace():
    model = named(first=nn.Linear(8, 8), slow=Apply(spin)).cuda()
    x = torch.ones(4, 8, device="cuda")
    result = record(model, lambda: model(x).sum(), samples=400, every_n_steps="auto", warmup=3, sample_slow_steps=True)
    assert result.total("latency_ms") == pytest.approx(spin_ms(), rel=0.15)
    assert not any(row["slow"] for row in result.table("step").rows)
    assert own(result, "stage")["train"]["total_ms"] == pytest.approx(403 * spin_ms(), rel=0.15)
