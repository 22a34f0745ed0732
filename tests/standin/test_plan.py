"""Plans on a device, against its allocator's own figures."""

import gc

import pytest
import torch
from torch import nn

from lightning_layerprof import Recorder
from tests.standin import device

MIB = 2**20


class Split(nn.Module):
    """An example has 16 KiB in each result on the second device, and a quarter of that on the first."""

    def __init__(self, second):
        super().__init__()
        self.first, self.second = nn.Linear(64, 1024).to("standin:0"), nn.Linear(1024, 4096).to(second)

    def forward(self, x):
        return self.second(self.first(x).tanh().to(self.second.weight.device)).tanh()


def train(model, size, width=64, target_width=None):
    """Returns the profile, and the allocator's peak on each device."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=False)
    with Recorder(model, optimizer=optimizer, every_n_steps=None, at_steps=[1], summary=False) as recorder:
        for _ in range(2):
            x, target = torch.ones(size, width).to("standin"), torch.ones(size, target_width or 1).to("standin")
            gc.collect()
            for index in range(2):
                torch.standin.reset_peak_memory_stats(index)
            with recorder.step():
                optimizer.zero_grad()
                (model(x) if target_width is None else model(x) * target).sum().backward()
                optimizer.step()
                peaks = [torch.standin.max_memory_allocated(index) for index in range(2)]
    return recorder.profile, peaks


def test_a_batch_and_its_targets_that_were_moved_before_the_step_grow_too():
    def run(size):
        return train(nn.Linear(2048, 1024).to("standin"), size, 2048, 1024)

    planned = run(256)[0].plan(batch_size=1024).peak_bytes
    assert planned == pytest.approx(run(1024)[1][0], rel=0.02)


def test_the_fullest_device_decides():
    plan = train(Split("standin:1"), 16)[0].plan(batch_size=512)
    first, second = train(Split("standin:1"), 512)[1]
    assert second > 3 * first
    assert plan.peak_bytes == pytest.approx(second, rel=0.02)


def test_a_card_offers_less_than_its_nominal_size():
    device.plant(capacity_bytes=95 * MIB)
    result, _ = train(Split("standin:0"), 16)
    sizes = [result.plan(memory=memory).batch_size for memory in ("95MiB", "100MiB", "200MiB")]
    assert sizes[0] == sizes[1] < sizes[2] / 2
    assert "more than the 95.0 MiB that this device offers" in " ".join(
        result.plan(memory="100MiB")._repr_html_().split()
    )


def test_a_passing_spike_does_not_shrink_later_plans():
    calm = train(Split("standin:0"), 16)[0].plan(memory="200MiB").batch_size
    torch.empty(150 * MIB, dtype=torch.uint8, device="standin")
    assert train(Split("standin:0"), 16)[0].plan(memory="200MiB").batch_size == calm


def test_a_budget_has_the_allocators_whole_segments():
    result, _ = train(nn.Linear(64, 1024).to("standin"), 512)
    # The result's 2 MiB take a segment of 20, and the small blocks one of 2.
    assert [result.plan(batch_size=512, memory=mib * MIB, checkpoint=()).fits for mib in (10, 21, 23)] == [
        False,
        False,
        True,
    ]
