import random

import pytest

from lightning_layerprof._sampling.slow_steps import SlowStepDetector, UnsampledSteps

MS = 10**6


def slowdown(before, queued, after):
    steps = UnsampledSteps()
    for _ in range(2):
        steps.record(before)
    steps.sample_begins(queued)
    for _ in range(50):
        steps.record(after)
    return steps.slowdown


def test_steps_that_stay_slower_are_reported():
    assert slowdown(before=100, queued=0, after=120) == pytest.approx(1.2)


def test_steps_as_fast_as_before_are_not():
    assert slowdown(before=100, queued=0, after=105) is None


def test_a_host_that_ran_ahead_of_its_gpu_is_no_slowdown():
    assert slowdown(before=10, queued=180, after=100) is None


def losses(milliseconds):
    detector = SlowStepDetector()
    return [detector.record(round(ms * MS), was_sampled=False) // MS for ms in milliseconds]


def test_a_long_stall_stays_slow_to_its_end_and_so_does_the_next():
    steps = [10] * 20 + [1000] * 40 + [10] * 3 + [500] * 2
    assert losses(steps) == [0] * 20 + [990] * 40 + [0] * 3 + [490] * 2


def test_what_recurs_every_few_steps_becomes_usual():
    assert not any(losses([100, 100, 100, 400] * 50)[20:])


def test_a_lasting_change_becomes_usual():
    assert losses([10] * 20 + [100] * 200)[20:] == [90] * 101 + [0] * 99


@pytest.mark.parametrize("typical_ms", [1, 15, 300])
def test_ten_thousand_steps_of_ordinary_jitter_have_no_slow_one(typical_ms):
    draw = random.Random(0).lognormvariate
    assert not any(losses(typical_ms * draw(0, 0.15) for _ in range(10_000)))
