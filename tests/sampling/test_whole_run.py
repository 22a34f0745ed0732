"""What the timer finds at the default rate, on a clock that only the test moves."""

import gc

import pytest
import torch
from torch import nn

from lightning_layerprof import Recorder
from lightning_layerprof._analysis.basis import basis
from lightning_layerprof._analysis.overview import notes
from lightning_layerprof._cli import main
from tests.sampling.fake_runs import found, train
from tests.support import FakeClock, Sleep, named, own


def test_every_fourth_batch_waits():
    ((code, message),) = found(train(200, lambda *_: 10, waits=lambda step: 120 * (step % 4 == 0)))
    assert code == "input-bound"
    assert "at most 5.88 s" in message  # 49 waits of 120 ms. The first is that of starting the loader.


def test_workers_that_are_slow_to_start_do_not_hide_the_later_waits():
    result = train(200, lambda *_: 10, waits=lambda step: 120 * (step % 4 == 0) if step else 20_000)
    assert [code for code, _ in found(result)] == ["input-bound"]


def test_a_wait_at_the_start_of_each_epoch():
    ((code, message),) = found(train(200, lambda *_: 10, waits=lambda step: 300 * (step % 10 == 0), epoch=10))
    assert code == "input-bound"
    assert "19 later epochs waited 5.70 s" in message
    assert "Restarting workers is not the cause" in message


@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_are_advised_only_where_they_are_off(persistent, monkeypatch):
    clock, model = FakeClock(), nn.Linear(2, 2)

    iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    next_data = iterator._next_data
    # The worker cannot move this process's clock.
    monkeypatch.setattr(iterator, "_next_data", lambda it: clock.spend(300 * (not it._num_yielded)) or next_data(it))
    loader = torch.utils.data.DataLoader(range(10), None, num_workers=1, persistent_workers=persistent)
    recorder = Recorder(model, summary=False)
    recorder._engine.now = clock
    with recorder:
        for _ in range(8):
            for _ in loader:
                with recorder.step():
                    model(torch.ones(2, 2))
                    clock.spend(10)
    ((code, message),) = found(recorder.profile)
    assert (code, "persistent_workers=True" in message) == ("input-bound", not persistent)


def test_a_healthy_run_has_no_finding():
    assert found(train(400, lambda step, _: 10 + step % 3, waits=lambda step: 1 + 500 * (step == 0))) == []


def test_a_steady_slowdown_is_found_from_one_sample():
    result = train(300, lambda step, _: 10 + step // 10, every_n_steps=None, at_steps=[3])
    ((code, message),) = found(result)
    assert code == "time-drift"
    assert "from 15.0 ms to 35.0 ms" in message  # The medians of the first and the last third.


def test_the_garbage_collector_is_named_with_its_total():
    def work(step, clock):
        def slow(edge, _):
            clock.spend(400 * (edge == "stop"))

        if step % 50 == 20:
            gc.callbacks.insert(0, slow)
            gc.collect()
            gc.callbacks.remove(slow)
        return 10

    ((code, message),) = found(train(200, work))
    assert code == "slow-steps"
    assert "Python's garbage collector paused them for 1.60 s" in message


def test_two_stalls_with_different_causes_are_both_reported():
    result = train(100, lambda step, _: 10 + 900 * (step == 70), waits=lambda step: 300 * (step == 30), stages=())
    (_, first), (_, second) = found(result)
    assert first.startswith("Step 70 took 910 ms") and "not because of the data loader" in first  # noqa: PT018
    assert second.startswith("Step 30 took 310 ms") and "the wait for (data)" in second  # noqa: PT018


def test_a_wait_that_is_the_smaller_part_of_a_stall_is_not_denied():
    result = train(100, lambda step, _: 10 + 900 * (step == 70), waits=lambda step: 600 * (step == 70), stages=())
    ((_, message),) = found(result)
    assert message.startswith("Step 70 took 1.51 s instead of 10.0 ms, but the wait for (data) grew by only 600 ms")


def test_a_layer_that_runs_every_fourth_step_is_seen():
    model = named(always=nn.Linear(2, 2), sometimes=nn.Linear(2, 2))
    with Recorder(model, every_n_steps=100, sample_slow_steps=False, summary=False) as recorder:
        for step in range(400):
            with recorder.step():
                (model if step % 4 == 0 else model.always)(torch.ones(2))
    assert own(recorder.profile)["sometimes"]["calls"] == 0.25


def fine_tuning(unfrozen_at):
    model = named(backbone=nn.Linear(512, 512).requires_grad_(False), head=nn.Linear(512, 2))
    optimizer = torch.optim.Adam(model.parameters())
    with Recorder(model, optimizer=optimizer, sample_slow_steps=False, summary=False) as recorder:
        for step in range(60):
            model.backbone.requires_grad_(step >= unfrozen_at)
            with recorder.step():
                optimizer.zero_grad()
                model(torch.ones(2, 512)).sum().backward()
                optimizer.step()
    return recorder.profile


def test_unfreezing_is_sampled_said_and_caught_by_the_memory_gate():
    frozen, result = fine_tuning(100), fine_tuning(20)
    assert result.total("peak_bytes", stat="max") == pytest.approx(fine_tuning(0).total("peak_bytes"), rel=0.001)
    assert "The run had 2 phases" in " ".join(notes(result._all))
    assert notes(frozen._all) == []
    frozen.save("frozen.json")
    result.save("unfrozen.json")
    assert main(["compare", "frozen.json", "unfrozen.json", "--memory-threshold", "10"]) == 1


def test_times_are_checked_only_against_steps_of_the_same_shape():
    clock, model = FakeClock(), named(pause=Sleep(0))
    recorder = Recorder(model, every_n_steps=None, at_steps=[3, 6], summary=False)
    recorder._engine.now = clock
    with recorder:
        for length in (5, 5, 5, 50, 50, 5, 50):
            with recorder.step():
                model(torch.ones(2, length))
                clock.spend(length)
    assert [recorder.profile.total("latency_ms", step=step) for step in (3, 6)] == [None, 50]
    assert "There was no unsampled step" in basis(recorder.profile._analysis(None, 3))


def test_a_new_level_of_time_is_sampled_and_said():
    result = train(300, lambda step, _: 10 if step < 100 else 19, every_n_steps=1000)
    first, second = result.steps
    assert (first, 100 < second < 200) == (3, True)
    assert "The run had 2 phases" in " ".join(notes(result._all))
    assert [phase.step for phase in result._data.run.phases] == [100]


class Masked(nn.Sequential):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


def padded_run(lengths, at_steps):
    """Each step takes 10 ms, for 2 sequences of which one is half padding."""
    clock, model = FakeClock(), Masked(nn.Embedding(2, 1), nn.Linear(1, 1))
    recorder = Recorder(model, every_n_steps=None, at_steps=at_steps, summary=False)
    recorder._engine.now = clock
    with recorder:
        for length in lengths:
            mask = (torch.arange(length) < torch.tensor([[length], [length // 2]])).long()
            with recorder.step():
                model(input_ids=torch.ones(2, length, dtype=torch.long), attention_mask=mask)
                clock.spend(10)
    return recorder.profile


def test_samples_are_weighted_by_the_lengths_that_the_run_had():
    lengths = [40, 8, 8, 8, 8, 8, 24, 8, 8, 8] * 3
    result = padded_run(lengths, at_steps=[10, 11])
    assert result.total("forward_macs") == pytest.approx(2 * sum(lengths) / 30)  # 25.6. The plain mean is 48.


def test_throughput_and_padding():
    result = padded_run([8] * 10, at_steps=[3])
    assert [result.total(name) for name in ("items_per_s", "tokens_per_s", "padding")] == pytest.approx(
        [200, 1600, 0.25]
    )
