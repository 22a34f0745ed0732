"""Memory against the figures of CUDA's allocator."""

import contextlib

import pytest
import torch
from torch import nn

from lightning_layerprof import Recorder
from tests.gpu.support import MIB, heavy, start_afresh
from tests.support import named, own, record, succeeds

pytestmark = pytest.mark.gpu


def peaks_of_training(sampled):
    """Returns the profile, and the allocator's highest allocated and reserved bytes."""
    start_afresh()
    model, x = heavy(2048)
    optimizer = torch.optim.Adam(model.parameters())
    result = record(model, lambda: model(x).square().mean(), 3 * sampled, optimizer, warmup=5 - 3 * sampled)
    return result, (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


def check_peak():
    peaks_of_training(False)  # The libraries allocate their workspaces.
    plain = peaks_of_training(False)[1]
    result, sampled = peaks_of_training(True)
    assert sampled == plain
    assert result.total("peak_bytes") == plain[0]
    assert sum(row["held_at_peak_bytes"] or 0 for row in own(result).values()) == plain[0]
    assert own(result)["first"]["activation_bytes"] == 8192 * 2048 * 4
    assert own(result)["first"]["ideal_ms"] > 0


@pytest.mark.parametrize("setting", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_peak_is_the_allocators_and_is_not_raised(setting):
    script = "from tests.gpu.test_memory import check_peak; check_peak()"
    succeeds("-c", script, env={"PYTORCH_CUDA_ALLOC_CONF": setting})


def test_the_allocators_peak_is_not_reset():
    model, x = heavy(1024)
    torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda")
    highest = torch.cuda.max_memory_allocated()
    record(model, lambda: model(x).sum())
    assert torch.cuda.max_memory_allocated() == highest


@contextlib.contextmanager
def limited_to(nbytes):
    start_afresh()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def train(model, sizes, after_forward=lambda output: None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    recorder = Recorder(model, optimizer=optimizer, summary=False, **options)
    with contextlib.suppress(torch.OutOfMemoryError), recorder:
        for size in sizes:
            with recorder.step():
                optimizer.zero_grad()
                output = model(torch.ones(size, 64, device="cuda"))
                after_forward(output)
                output.sum().backward()
                del output
                optimizer.step()
    return recorder.profile


@pytest.mark.parametrize("at_steps", [[1], [1, 2]])
def test_running_out_of_memory_names_the_layer(at_steps):
    # Of a million rows, `first` makes 256 MiB and `wide` would make 16 GiB.
    model = named(first=nn.Linear(64, 64), wide=nn.Linear(64, 4096)).cuda()
    with limited_to(1024 * MIB):
        result = train(model, [4, 4, 2**20], every_n_steps=None, at_steps=at_steps)
    finding = result.findings()[0]
    assert (finding.code, finding.layer) == ("out-of-memory", "wide")
    assert "16.0 GiB" in finding.message
    assert [row["bytes"] for row in result.table("holder").rows[:2]] == [256 * MIB] * 2


@pytest.mark.filterwarnings("ignore:lightning_layerprof")
def test_a_leak_is_named():
    model = nn.Linear(64, 64).cuda()
    model.kept = []
    start_afresh()
    result = train(model, [4096] * 400, lambda output: model.kept.append(output.detach()))
    (finding,) = (finding for finding in result.findings() if finding.code == "memory-drift")
    assert "1.00 MiB a step" in finding.message
    assert "kept[...]" in finding.message


def blocks():
    return nn.Sequential(nn.Linear(64, 1024), *(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(8)))


@pytest.mark.parametrize("checkpoint", [(), ["[1-8]"]])
def test_a_plan_has_the_peak_of_the_real_run(checkpoint):
    model, options = blocks().cuda(), {"every_n_steps": None, "at_steps": [1]}
    start_afresh()
    plan = train(model, [2048] * 2, **options).plan(memory=None, batch_size=32_768, checkpoint=checkpoint)
    plan.apply(model)
    start_afresh()
    train(model, [32_768] * 2, **options)
    assert plan.peak_bytes == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.02)


def test_a_model_on_the_cpu_leaves_cuda_alone():
    script = """
import torch
from tests.support import Net, fit
from lightning_layerprof import profile
assert fit(Net()).total("forward_macs") == profile(Net(), (4, 8)).total("forward_macs") == 640
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    succeeds("-c", script)
