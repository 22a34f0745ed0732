import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_layerprof import Profile, profile
from lightning_layerprof._analysis.comparison import judge
from lightning_layerprof._analysis.comparison.two_samples import least_lead, least_shift
from lightning_layerprof._cli import main
from tests.support import named
from tests.synthetic import Trace, timed_profile


def statuses(table):
    return {row["name"]: row["status"] for row in table.rows if row["status"] != "same"}


def by_name(table):
    return {row["name"]: row for row in table.rows}


def gate(current, baseline, percent):
    (verdict,) = judge(current.compare(baseline)._grid, percent, None)
    return verdict.result, verdict.names


def with_cpu_share(percent, steps):
    data = timed_profile(steps)._data
    samples = tuple(replace(sample, facts=replace(sample.facts, cpu_percent=percent)) for sample in data.samples)
    return Profile(replace(data, samples=samples))


def test_a_planted_slowdown_is_ranked_first():
    baseline, slow = (timed_profile([{"Big_0": 50, "Pause_0": ms}] * 3) for ms in (1, 51))
    table = slow.compare(baseline)
    assert statuses(table) == {"Pause_0": "slower", "(step)": "slower"}
    assert (table.rows[0]["name"], table.rows[-1]["name"]) == ("Pause_0", "(step)")
    assert statuses(baseline.compare(slow))["Pause_0"] == "faster"


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ([10, 11, 10, 11, 10], [15, 16, 15, 16, 15], "slower"),
        ([14, 15, 16], [73, 130, 195], "slower"),
        ([14, 15, 16, 15, 14], [73, 195, 129, 80, 170], "slower"),
        ([10, 10, 10, 10, 10, 10, 10, 40, 40, 40], [20] * 10, "slower"),
        ([100, 101, 99], [104, 102, 103], "same"),
        ([5, 15, 10, 20, 7], [10, 20, 15, 25, 12], "unclear"),
        ([5, 10, 15], [5, 10, 15], "unclear"),
        ([10] * 20, [10] * 8 + [80] * 12, "unclear"),
        ([10], [99], "unclear"),
    ],
)
def test_the_samples_tell_a_change_from_noise(before, after, status):
    baseline, current = (timed_profile({"Linear_0": ms} for ms in times) for times in (before, after))
    found = by_name(current.compare(baseline))
    assert found["Linear_0"]["status"] == found["(step)"]["status"] == status


def test_same_states_what_it_rules_out():
    baseline, current = (timed_profile({"A_0": ms} for ms in times) for times in ([99, 100, 101], [102, 103, 104]))
    step = current.compare(baseline).rows[-1]
    # The interval runs from 102 - 101 to 104 - 99.
    assert [step[column] for column in ("change_ms", "noise_ms", "tolerance_ms")] == [3, 2, 15]
    assert [gate(current, baseline, percent)[0] for percent in (4, 5)] == ["unclear", "passed"]


@pytest.mark.parametrize(("n", "m"), [(3, 3), (5, 5), (6, 6), (4, 9), (8, 8)])
@pytest.mark.parametrize("bound", [least_shift, least_lead])
def test_a_bound_is_wrong_no_more_often_than_it_claims(bound, n, m):
    """With no difference, every way to deal the ranks to the two sides is as likely as any other."""
    ranks = np.arange(n + m)
    deals = [list(deal) for deal in itertools.combinations(ranks, n)]
    wrong = sum(bound(ranks[deal], np.delete(ranks, deal)) > 0 for deal in deals)
    assert 1 <= wrong <= max(1, 0.005 * len(deals))


def test_the_interval_agrees_with_the_tables_of_mann_and_whitney():
    """For 10 against 10, a U of up to 16 is rejected at 1%. The approximation stops one short."""
    assert least_shift(10 * np.arange(10), -np.arange(10)) == 15  # The differences are 0 to 99.


def test_noise_alone_never_fails_the_gate():
    noise = random.Random(0)

    def run():
        return timed_profile(
            {f"{kind}_0": round(20 * noise.lognormvariate(0, 0.5)) for kind in "ABC"} for _ in range(10)
        )

    assert {gate(run(), run(), 5)[0] for _ in range(20)} == {"unclear", "unknown"}


def five_layers(factor=1.0, **added):
    return [{f"{kind}_0": 20 * factor + added.get(kind, 0) for kind in "ABCDE"}] * 5


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ((77, five_layers()), (53, five_layers(2.25)), ("unknown", ())),
        ((100, five_layers()), (100, five_layers(1.25)), ("unknown", ())),
        ((100, five_layers()), (100, five_layers(1.5)), ("failed", ("A_0", "B_0", "C_0", "D_0", "E_0", "(step)"))),
        ((100, five_layers()), (100, five_layers(2.25)), ("failed", ("A_0", "B_0", "C_0", "D_0", "E_0", "(step)"))),
        ((100, five_layers()), (50, five_layers(2, B=40)), ("failed", ("B_0", "(step)"))),
        # A busy baseline can hide a slowdown, but does not loosen the threshold.
        ((50, five_layers()), (100, five_layers()), ("unclear", ())),
        ((20, [{"A_0": 500, "B_0": 1}] * 5), (100, [{"A_0": 100, "B_0": 11}] * 5), ("failed", ("B_0",))),
        # These wait, which lowers the CPU share with no neighbour.
        ((100, five_layers()), (83, five_layers(B=20)), ("failed", ("B_0",))),
        ((100, [{"A_0": 15}] * 5), (12, [{"A_0": 120}] * 5), ("failed", ("A_0", "(step)"))),
        ((10, [{"A_0": 15}] * 5), (5, [{"A_0": 30}] * 5), ("failed", ("A_0", "(step)"))),
        ((100, [{"A_0": 15}] * 5), (50, [{"A_0": 30}] * 5), ("unknown", ())),
    ],
)
def test_the_machines_state_is_allowed_for(before, after, outcome):
    """These profiles have no measure of the machine's speed, which may then be up to 1.3 times lower."""
    assert gate(with_cpu_share(*after), with_cpu_share(*before), 5) == outcome


def sometimes(ms, runs, steps=10):
    return timed_profile({"Big_0": 100} | ({"Rare_0": ms} if step < runs else {}) for step in range(steps))


def test_a_layer_that_seldom_runs_is_compared_where_it_ran():
    baseline, slow = sometimes(10, 3), sometimes(60, 3)
    row = by_name(slow.compare(baseline))["Rare_0"]
    assert (row["status"], row["baseline_ms"], row["total_ms"]) == ("slower", 10, 60)
    # 50 ms in 3 steps of 10 is 15% of the step.
    assert [gate(slow, baseline, percent)[1] for percent in (14, 16)] == [("Rare_0",), ()]


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [((30, 3), (30, 6), "same"), ((30, 1), (30, 10), "slower"), ((30, 2), (90, 2), "unclear")],
)
def test_how_often_a_layer_runs_counts_only_beyond_chance(before, after, status):
    assert by_name(sometimes(*after).compare(sometimes(*before)))["Rare_0"]["status"] == status


def test_added_and_removed_layers_and_their_counts():
    baseline = profile(named(a=nn.Linear(4, 4, bias=False), old=nn.ReLU()), (2, 4), backward=True)
    found = {
        row["name"]: row
        for row in profile(named(a=nn.Linear(4, 8, bias=False), new=nn.Tanh()), (2, 4), backward=True)
        .compare(baseline)
        .rows
    }
    assert (found["new"]["status"], found["old"]["status"]) == ("added", "removed")
    assert [found[name]["change_activation_bytes"] for name in ("new", "old")] == [64, -32]
    assert found["a"]["change_flops"] == 2 * 2 * 32


def test_a_small_change_in_every_block_counts(capsys):
    for name, ms in (("a.json", 2), ("b.json", 4.2)):
        timed_profile([{"Big_0": 870} | {f"Norm_{index}": ms for index in range(65)}] * 3).save(name)
    assert main(["compare", "a.json", "b.json", "--threshold", "14"]) == 1  # 65 x 2.2 ms, of 1,000 ms.
    assert capsys.readouterr().err.endswith(": Norm_*\n")
    assert main(["compare", "a.json", "b.json", "--threshold", "15"]) == 0


def test_one_slow_block_does_not_convict_the_others():
    """The second moves by 0.2 ms, which is below any tolerance. The 10 ms that their sum gains are the first's."""
    baseline = timed_profile([{"Big_0": 90, "Norm_0": 0.25, "Norm_1": 0.25}] * 5)
    slow = timed_profile([{"Big_0": 90, "Norm_0": 10.25, "Norm_1": 0.45}] * 5)
    assert statuses(slow.compare(baseline)) == {"Norm_0": "slower"}
    assert gate(slow, baseline, 5) == ("failed", ("Norm_0",))


def traced(steps_with_loss):
    trace = Trace()
    for step in range(4):
        start = 30_000 * step
        trace.step(step, start, start + 25_000)
        trace.layer("Linear_0", start + 10, start + 500)
        trace.op("aten::mm", start + 20, start + 400, [[64, 64], [64, 64]])
        trace.launch(start + 30, (start + 1000, start + 11_000))
        trace.launch(start + 50, *[(start + 11_000, start + 21_000)] * (step >= steps_with_loss))
    return trace.load()


@pytest.mark.parametrize(("steps_with_loss", "status"), [(1, None), (4, "unclear")])
def test_lost_kernels_are_no_gain(steps_with_loss, status):
    found = statuses(traced(steps_with_loss).compare(traced(0)))
    assert found.get("Linear_0") == found.get("(step)") == status


def test_layers_that_one_run_cannot_see_count_for_their_parent_in_both():
    net = named(body=named(x=nn.Linear(64, 64), y=nn.Linear(64, 64)), head=nn.Linear(64, 1))
    baseline = profile(net, (8, 64))
    net.body = torch.compile(net.body, backend="eager")
    found = {row["name"]: row for row in profile(net, (8, 64)).compare(baseline).rows}
    inclusive = {row["name"]: row for row in baseline.table(stat="min").rows}
    assert found["body"]["baseline_ms"] >= inclusive["body"]["total_ms"] * 0.999
    assert found["body"]["change_flops"] in (0, None)
    assert (found["body.x"]["status"], found["body.x"]["baseline_ms"]) == ("unclear", None)


def test_a_layer_can_be_named_like_the_steps_row():
    result = profile(named(**{"(step)": nn.Linear(2, 2)}), (1, 2))
    assert [row["type"] for row in result.compare(result).rows if row["name"] == "(step)"] == ["Linear", None]
