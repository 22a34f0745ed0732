"""The engine on a fake clock, which only the test moves."""

import pytest
import torch
from torch import nn

from lightning_layerprof import Profile
from lightning_layerprof._capture import heap
from lightning_layerprof._capture.capture import Capture
from lightning_layerprof._data.records import CHECKPOINT
from lightning_layerprof._sampling.engine import Engine
from lightning_layerprof._sampling.memory_monitor import MemoryMonitor
from lightning_layerprof._sampling.options import Options
from lightning_layerprof._sampling.sampler import Sampler
from lightning_layerprof._sampling.training import Training
from lightning_layerprof._storage.step_log import StepLog
from tests.support import rows

MS = 10**6


class Run:
    def __init__(self, monkeypatch, sample_ms=0, **options):
        self.ns, self.model = 0, nn.Linear(2, 2)
        self.engine = Engine(Options(summary=False, **options), now=lambda: self.ns)
        self.steps = self.engine.begin_run(Training(self.model))
        finish = Sampler.finish
        monkeypatch.setattr(Sampler, "finish", lambda *given: self.wait(sample_ms) or finish(*given))

    def wait(self, ms):
        self.ns += ms * MS

    def train(self, milliseconds, data_ms=lambda step: 0):
        for step, ms in enumerate(milliseconds):
            self.steps.begin_step(step)
            self.steps.waited(data_ms(step) * MS)
            self.wait(ms)
            if self.steps.recording:
                self.model(torch.ones(2))
            self.steps.end_step()

    def finish(self):
        self.engine.end_run()
        return Profile(self.engine.collection.data)


def test_the_budget_leaves_out_what_it_cannot_pay_for(monkeypatch):
    step_ms = 10**6  # So long that the real time of recording does not count.
    run = Run(monkeypatch, sample_ms=step_ms, every_n_steps=10, warmup_steps=0, max_overhead=0.01)
    run.train([step_ms] * 450)
    result = run.finish()
    # After k samples, another one needs 99 (k + 1) steps to have run.
    assert result.steps == [0, 199, 299, 399]
    assert 0.008 < result.total("overhead") <= 0.01


def test_the_first_sample_and_at_steps_are_always_taken(monkeypatch):
    run = Run(monkeypatch, sample_ms=1000, every_n_steps=5, at_steps=[9], max_overhead=0.01)
    run.train([1] * 30)
    assert run.finish().steps == [3, 9]


def test_without_a_budget_the_summary_gives_the_setting(monkeypatch, capsys):
    run = Run(monkeypatch, sample_ms=2500, every_n_steps=10, warmup_steps=0)
    run.train([1000] * 40)
    result = run.finish()
    result.show()
    assert (result.steps, result.total("overhead")) == ([0, 11, 22, 33], pytest.approx(10 / 50, abs=0.002))
    assert 'profiling 20% (every_n_steps=250 or "auto"' in " ".join(capsys.readouterr().out.split())


def test_the_setting_leaves_out_what_is_paid_once(monkeypatch, capsys):
    run = Run(monkeypatch, sample_ms=2500, every_n_steps=10, warmup_steps=0)
    measuring = iter([50_000, 0, 0, 0])
    monkeypatch.setattr(Sampler, "describe_device", lambda *_: run.wait(next(measuring)))
    run.engine.collection.describe(every_n_steps=10)
    run.train([1000] * 40)
    run.finish().show()
    assert "profiling 60% (every_n_steps=250 or" in " ".join(capsys.readouterr().out.split())


def test_a_slow_end_of_the_recording_is_not_taken_off_the_step(monkeypatch):
    run = Run(monkeypatch, sample_ms=0, every_n_steps=10, warmup_steps=0)
    stop = Capture.finish
    monkeypatch.setattr(Capture, "finish", lambda capture: (stop(capture), setattr(capture, "wall_ns", 10**12))[0])
    run.steps.waited(70 * MS)
    run.train([1000])
    (row,) = run.finish().table("step").rows
    assert 70 == row["data_ms"] < row["step_ms"]


def test_the_stages_add_up_to_the_wall_time(monkeypatch):
    run = Run(monkeypatch, every_n_steps=None, at_steps=[99], stages="train")
    steps = run.steps
    steps.begin_step(0)
    run.wait(10)
    steps.begin_stage("validate")  # In the middle of the step.
    for batch in range(3):
        run.wait(1)
        steps.begin_batch(batch)
        run.wait(20)
        steps.end_step()
    steps.begin_stage(CHECKPOINT)
    run.wait(500)
    steps.end_stage()
    steps.end_stage()
    run.wait(4)
    steps.begin_step(0)
    run.wait(5)
    steps.end_step()
    result = run.finish()
    times = {name: row["total_ms"] for name, row in rows(result, "stage").items()}
    assert times == {"train": 15, "validate": 63, "checkpoint": 500, "other": 4}
    assert [(row["name"], row["step_ms"], row["data_ms"]) for row in result.table("step").rows] == [("0", 15, None)]
    assert [row["step_ms"] for row in result.table("step", stage="validate").rows] == [20] * 3


STALL = [10] * 57 + [1010] * 5 + [10] * 38


def slow_samples(result):
    return [sample.step for sample in result._data.samples if sample.is_extra]


@pytest.mark.parametrize(
    ("options", "scheduled", "slow"),
    [
        ({}, [3], [58]),
        ({"sample_slow_steps": False}, [3], []),
        ({"every_n_steps": 49, "warmup_steps": 10}, [10], [58, 59, 60]),
        ({"every_n_steps": None, "at_steps": [59]}, [59], [60]),
    ],
)
def test_a_stall_is_sampled_and_kept_apart(options, scheduled, slow, monkeypatch):
    run = Run(monkeypatch, **options)
    run.train(STALL)
    result = run.finish()
    assert (result.steps, slow_samples(result)) == (scheduled, slow)
    assert [name for name, row in rows(result, "step").items() if row["slow"]] == ["57", "58", "59", "60", "61"]
    assert all(result.total("forward_macs", step=step) == 4 for step in slow)


@pytest.mark.parametrize(
    ("in_data", "layer", "cause"),
    [(1000, "(data)", "grew by 1.00 s"), (0, "(unattributed)", "not because of the data loader")],
)
def test_of_a_stall_that_is_over_the_clock_says_what_it_knows(in_data, layer, cause, monkeypatch):
    run = Run(monkeypatch, every_n_steps=None, at_steps=[999])
    run.train([10] * 20 + [1010] + [10] * 79, data_ms=lambda step: in_data * (step == 20))
    (finding,) = run.finish().findings()
    assert (finding.code, finding.layer) == ("slow-steps", layer)
    assert finding.message.startswith("Step 20 took 1.01 s instead of 10.0 ms")
    assert cause in finding.message
    assert "1.00 s, 50% of training" in finding.message


def test_warming_up_is_no_slow_step(monkeypatch):
    run = Run(monkeypatch, warmup_steps=10, every_n_steps=None, at_steps=[999])
    run.train([10] * 8 + [5000] + [10] * 20)
    assert run.finish().findings() == []


def test_a_long_run_takes_bounded_room_and_keeps_its_slow_steps(monkeypatch, tmp_path):
    run, stalls = Run(monkeypatch, every_n_steps=None, at_steps=[10**9]), (777, 54_321, 99_999)
    run.train(2000 if step in stalls else 10 + step % 3 for step in range(100_000))
    result = run.finish()
    result.save("long.json")
    steps = rows(result, "step")
    assert [int(name) for name, row in steps.items() if row["slow"]] == list(stalls)
    assert 4000 < len(steps) <= 16_384
    assert (tmp_path / "long.json").stat().st_size < 2**20
    assert rows(result, "stage")["train"]["count"] == 100_000
    assert sorted(row["step_ms"] for row in steps.values())[len(steps) // 2] == 11


def test_the_timers_own_time_is_overhead_and_no_part_of_a_step(monkeypatch):
    run, add = Run(monkeypatch, every_n_steps=None, at_steps=[0]), StepLog.add
    monkeypatch.setattr(StepLog, "add", lambda *given: run.wait(10**4) or add(*given))
    run.train([99 * 10**4] * 50)
    assert run.steps.timer.accounts().timer_ns == 49 * 10**4 * MS  # That of the sampled step is the sample's.
    result = run.finish()
    assert StepLog(result._data.timing).timer_ns == 49 * 10**4 * MS  # A resumed run goes on from there.
    assert set(result._data.timing.steps["ns"][1:]) == {99 * 10**4 * MS}
    assert result.total("overhead") == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("step_ms", "expected"),
    [
        (10, 100),  # Some 50 readings of 2 ms use up the 100 ms allowed. Then only every 200th step has one.
        (200, 350),  # The run of 2,000 s allows 0.03% more, which is 600 ms.
    ],
)
def test_a_heap_that_is_slow_to_read_is_read_less_often(step_ms, expected, monkeypatch):
    run, readings = Run(monkeypatch, every_n_steps=None, at_steps=[0]), []
    monkeypatch.setattr(heap, "malloc_bytes", lambda: readings.append(run.wait(2)) or 0)
    monkeypatch.setattr(MemoryMonitor, "_read_process", lambda _: 0)
    run.train([1] + [step_ms] * 9999)
    # The readings count as the cost of timing steps, not as the cost of samples.
    assert run.steps.timer.accounts().timer_ns >= 2 * MS * (expected - 5)
    run.finish()
    assert len(readings) == pytest.approx(expected, abs=5)
