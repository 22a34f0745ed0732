"""Memory on a device, against its allocator's own figures. Blocks are multiples of 512 bytes."""

import gc
import re
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_layerprof import LayerProfiler, Recorder
from lightning_layerprof._capture import ceilings
from tests.standin import device
from tests.standin.device.lightning import one_device
from tests.standin.support import Chain, batch, fit_on_device, our_warnings
from tests.support import loader, own, record, trainer_with

MIB = 2**20


def bytes_in_use():
    gc.collect()
    torch.standin.reset_peak_memory_stats()
    return torch.standin.memory_allocated()


def test_the_peak_is_the_allocators_and_the_layers_add_up_to_it():
    model, x = Chain().to("standin"), torch.randn(256, 8).to("standin")
    optimizer = torch.optim.Adam(model.parameters())
    bytes_in_use()
    result = record(model, lambda: model(x).square().mean(), optimizer=optimizer)
    found = own(result)
    assert result.total("peak_bytes") == torch.standin.max_memory_allocated()
    assert sum(row["held_at_peak_bytes"] for row in found.values()) == result.total("peak_bytes")
    assert [found[name]["activation_bytes"] for name in ("first", "middle", "last")] == [16_384, 32_768, 2048]


def test_the_allocators_peak_is_neither_reset_nor_raised():
    model, x = Chain().to("standin"), batch()
    before = bytes_in_use()
    torch.empty(4 * MIB, dtype=torch.uint8, device="standin")
    record(model, lambda: model(x).sum(), samples=2)
    assert torch.standin.max_memory_allocated() == before + 4 * MIB


@pytest.mark.parametrize("allocator", [{}, {"unsplit_bytes": MIB}, {"largest_cached_bytes": 4 * MIB}], ids=str)
def test_measuring_the_ceilings_raises_no_peak(allocator):
    model, x = Chain().to("standin"), batch()

    def loss():
        _held_at_once = [torch.empty(3 * MIB, dtype=torch.uint8, device="standin") for _ in range(4)]
        return model(x).sum()

    def peaks(sampled):
        model.zero_grad()
        bytes_in_use()
        result = record(model, loss, samples=2 * sampled, warmup=1)
        figures = torch.standin.memory_stats_as_nested_dict()
        return result, [figures[kind]["all"]["peak"] for kind in ("allocated_bytes", "reserved_bytes")]

    device.plant(ns_per_mac=0, **allocator)
    with mock.patch.dict(ceilings._known, clear=True):
        (_, plain), (result, sampled) = peaks(False), peaks(True)
    assert own(result)["middle"]["ideal_ms"] > 0
    assert sampled == plain


def test_without_room_below_the_peak_the_ceilings_are_unknown():
    model, x = Chain().to("standin"), batch()
    bytes_in_use()
    with mock.patch.dict(ceilings._known, clear=True):
        assert own(record(model, lambda: model(x).sum()))["middle"]["ideal_ms"] is None


def test_an_allocator_that_does_not_report_leaves_memory_unknown():
    device.plant(reports_blocks=False)
    result = fit_on_device(Chain())
    assert (result.total("peak_bytes"), own(result)["middle"]["activation_bytes"]) == (None, None)


def test_every_step_has_the_allocators_peak():
    model = nn.Linear(2, 2).to("standin")
    before = bytes_in_use()
    with Recorder(model, every_n_steps=None, at_steps=[0], summary=False) as recorder:
        for size in (1, 3, 2, 5):
            with recorder.step():
                torch.zeros(size * MIB, dtype=torch.uint8, device="standin")
    steps = recorder.profile.table("step").rows
    assert [row["sampled"] for row in steps] == [True, False, False, False]
    assert [row["peak_bytes"] - before for row in steps] == [MIB, 3 * MIB, 3 * MIB, 5 * MIB]
    assert [row["reserved_bytes"] for row in steps] == [2 * MIB, 4 * MIB, 4 * MIB, 6 * MIB]  # In segments of 2 MiB.


def test_steps_that_are_not_sampled_never_wait_for_the_device():
    class Growing(Chain):
        def on_train_batch_start(self, batch, batch_idx):
            waits.append(device.synchronizations())
            torch.empty((1 + batch_idx) * MIB, dtype=torch.uint8, device="standin")

    def waits_by_step(*callbacks):
        waits.clear()
        bytes_in_use()
        trainer_with(*callbacks, **one_device()).fit(Growing(), loader(7))
        return [after - before for before, after in pairwise(waits)]

    waits, callback = [], LayerProfiler(None, at_steps=[1], warmup_steps=0, sample_slow_steps=False, summary=False)
    plain, profiled = waits_by_step(), waits_by_step(callback)
    assert profiled[2:] == plain[2:]
    assert sum(profiled[:2]) > sum(plain[:2])
    # The rest is the model, its gradients and the batch.
    assert [row["peak_bytes"] // MIB for row in callback.profile.table("step").rows] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("stranded", [0, 5 * MIB])
def test_running_out_of_memory(sampled, stranded):
    # Of 65,536 rows the batch takes 2 MiB, `first` makes 4 and `middle` would make 8.
    batches = [torch.ones(rows, 8) for rows in (4, 4, 65_536)]
    callback = LayerProfiler(None, at_steps=[1, 2] if sampled else [1], warmup_steps=0, summary=False)
    gc.collect()
    device.plant(capacity_bytes=7 * MIB + stranded, stranded_bytes=stranded)
    with pytest.raises(torch.OutOfMemoryError):
        trainer_with(callback, **one_device()).fit(Chain(), iter(batches))
    finding = callback.profile.findings()[0]
    assert (finding.code, finding.layer) == ("out-of-memory", "middle")
    assert "at step 2 in middle (forward)" in finding.message
    assert bool(re.search(r"Only 6\.0\d MiB of the 12\.0 MiB reserved", finding.message)) == bool(stranded)
    largest = [row["bytes"] for row in callback.profile.table("holder").rows[:2]]
    assert largest == pytest.approx([4 * MIB, 2 * MIB], rel=0.01)
    assert ("expandable_segments" in finding.message) == bool(stranded)


class Keeping(Chain):
    """It keeps 64 KiB on the device in each step."""

    def __init__(self):
        super().__init__()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        self.outputs.append(torch.empty(2**16, dtype=torch.uint8, device="standin"))
        return super().training_step(batch, batch_idx)


def test_a_leak_is_named_with_the_step_at_which_the_device_is_full():
    callback = LayerProfiler(100, summary=False)
    device.plant(capacity_bytes=bytes_in_use() + 1000 * 2**16)
    with our_warnings() as warned:
        trainer_with(callback, **one_device()).fit(Keeping(), loader(300))
    (finding,) = (finding for finding in callback.profile.findings() if finding.code == "memory-drift")
    assert "grown by 64.0 KiB a step" in finding.message
    assert "Keeping.outputs[...]" in finding.message
    assert re.search(r"runs out at about step (9\d0|1,000)", finding.message)
    assert len(warned) <= 1


def test_the_holders_of_a_full_device_add_up_to_what_is_allocated():
    callback = LayerProfiler(100, summary=False)
    capacity = bytes_in_use() + 40 * 2**16
    device.plant(capacity_bytes=capacity)
    with pytest.raises(torch.OutOfMemoryError):
        trainer_with(callback, **one_device()).fit(Keeping(), loader(300))
    holders = callback.profile.table("holder").rows
    assert holders[0]["name"] == "Keeping.outputs[...]"
    assert capacity - 2**16 <= sum(row["bytes"] for row in holders) <= capacity
    assert "The tensors in Keeping.outputs[...] take the most" in callback.profile.findings()[0].message
