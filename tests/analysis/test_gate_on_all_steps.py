"""The gate on runs that have the time of every step, and a measure of their machine."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

from lightning_layerprof import Profile, Recorder
from lightning_layerprof._analysis.comparison import judge
from tests.sampling.fake_runs import train
from tests.synthetic import with_times

STEP_MS = 10_000  # So long that this process's real waits for a core do not count.


@cache
def run(work, machine=1.0, steps=96):
    trained = train(steps, lambda step, _: round(STEP_MS * work(step)), every_n_steps=steps // 4)
    result = with_times(trained, forward=1)
    facts = {"machine_ns": round(100_000 * machine), "cpu_percent": 100}
    samples = tuple(replace(each, facts=replace(each.facts, **facts)) for each in result._data.samples)
    return Profile(replace(result._data, samples=samples))


def steady(step):
    return 1


@pytest.mark.parametrize(
    ("work", "machine", "result"),
    [
        (lambda step: 1.02, 1, "passed"),
        (lambda step: 1.3, 1, "failed"),
        (lambda step: 1.3, 1.3, "passed"),  # The fixed workload was as much slower.
        (lambda step: 1.3 * 1.3, 1.3, "failed"),
        (lambda step: 1.07, 1, "unknown"),  # Over the threshold, but within the noise.
        (lambda step: 1.16, 1, "unknown"),
        (lambda step: 1 + 1.2 * (step % 4 == 0), 1, "failed"),  # 30% on average, and none in the median.
        (lambda step: 1 + 4 * (step % 7 == 0), 1, "unknown"),
    ],
)
def test_a_threshold_of_5_percent(work, machine, result):
    (verdict,) = judge(run(work, machine).compare(run(steady))._grid, 5, None)
    assert verdict.result == result


@pytest.mark.parametrize(("factor", "result"), [(1.08, "passed"), (1.2, "unknown")])
def test_a_long_run_is_judged_by_its_few_undisturbed_steps_unless_the_rest_are_much_slower(factor, result):
    mostly_slower = run(lambda step: 1 if 500 <= step < 530 else factor, steps=1200)
    (verdict,) = judge(mostly_slower.compare(run(steady, steps=1200))._grid, 5, None)
    assert verdict.result == result


def with_lengths(lengths, width=64):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh())
    with Recorder(model, every_n_steps=1, warmup_steps=1, summary=False, sample_slow_steps=False) as recorder:
        for length in (lengths[0], *lengths):
            with recorder.step():
                model(torch.ones(2, length, 4)).sum().backward()
    return recorder.profile


@pytest.mark.parametrize(
    ("lengths", "width", "result"), [((20, 90), 64, "passed"), ((20, 90), 128, "failed"), ((30, 90), 64, "unknown")]
)
def test_memory_is_compared_between_equal_shapes(lengths, width, result):
    (verdict,) = judge(with_lengths(lengths, width).compare(with_lengths((10, 20)))._grid, None, 5)
    assert verdict.result == result
