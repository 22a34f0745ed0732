"""The sampling policy alone, with accounts that the test keeps."""

from collections import Counter

import pytest

from lightning_layerprof._sampling.options import Options
from lightning_layerprof._sampling.policy import Accounts, Reason, SamplingPolicy


def run(steps, sample_cost, timer_cost=0, **options):
    """Each step costs 1. Returns the steps that were sampled, and the share of the time that they took."""
    policy, accounts, sampled = SamplingPolicy(Options(**options)), Counter(), []
    policy.first_step = 0
    for step in range(steps):
        so_far = Accounts(accounts.total(), accounts["profiler"] + accounts["timer"], accounts["timer"])
        if policy.is_due(step) and (not policy.is_optional("train", step) or policy.is_affordable(so_far)):
            policy.sample_began("train", Reason.DUE)
            policy.sample_ended("train", step, (), sample_cost, needs_retry=False)
            accounts["profiler"] += sample_cost
            sampled.append(step)
        accounts.update(train=1, timer=timer_cost)
    return sampled, accounts["profiler"] / accounts.total()


@pytest.mark.parametrize("sample_cost", [0.1, 1, 15, 200])
def test_the_default_samples_early_and_stays_within_one_percent(sample_cost):
    sampled, overhead = run(100_000, sample_cost)
    assert sampled[0] == 3
    assert len(sampled) <= 1000
    assert min(0.006, 0.009 * sample_cost) < overhead <= 0.01


@pytest.mark.parametrize(("timer_cost", "share"), [(0.002, 0.009 - 1.5 * 0.002), (0.05, 0.009 / 10)])
def test_samples_get_what_the_timer_leaves_but_never_nothing(timer_cost, share):
    assert run(300_000, 5, timer_cost)[1] == pytest.approx(share, abs=min(1e-4, 0.03 * share))


def test_a_number_keeps_its_rate_whatever_a_sample_costs():
    assert len(run(1003, 500, every_n_steps=100)[0]) == 10


@pytest.mark.parametrize("every", [1, 2, 5, 12, 50, 100, 1000])
def test_each_window_has_one_sample(every):
    sampled, _ = run(3 + 30 * every, 0, every_n_steps=every)
    assert [(step - 3) // every for step in sampled] == list(range(30))
    assert sampled[0] == 3


@pytest.mark.parametrize("period", [2, 3, 4, 5, 6, 10])
def test_periodic_work_is_met_as_often_as_it_runs(period):
    sampled, _ = run(3 + 100 * period, 0, every_n_steps=100)
    assert sorted(step % period for step in sampled) == list(range(period))


def test_a_sorted_dataset_gets_only_a_few_samples_of_larger_batches():
    policy, taken = SamplingPolicy(Options(every_n_steps=1000)), 0
    policy.sample_began("train", Reason.DUE)
    policy.sample_ended("train", 0, ((8, 10),), 0, needs_retry=False)
    for length in range(10, 500):
        if policy.is_larger("train", batch := ((8, length),)):
            policy.sample_began("train", Reason.LARGER)
            policy.sample_ended("train", length, batch, 0, needs_retry=False)
            taken += 1
    assert taken == 4
