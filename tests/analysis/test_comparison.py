import pytest
from torch import nn

from lightning_layerprof import profile

from ..support import Sleep, named
from ..traces import timed_profile


def statuses(table):
    return {row["name"]: row["status"] for row in table.rows if row["status"] != "same"}


def model(pause=0.0, **more):
    return named(a=nn.Linear(64, 64), pause=Sleep(pause), wait=Sleep(0.05), **more)


def test_two_runs_of_one_model_flag_nothing():
    first, second = (profile(model(), (8, 64), backward=True, repeat=7) for _ in range(2))
    assert statuses(second.compare(first)) == {}


def test_a_planted_slowdown_is_ranked_first():
    baseline, slow = (profile(model(pause), (8, 64), repeat=5) for pause in (0, 0.05))
    table = slow.compare(baseline)
    assert statuses(table) == {"pause": "slower", "(step)": "slower"}
    assert (table.rows[0]["name"], table.rows[-1]["name"]) == ("pause", "(step)")
    assert statuses(baseline.compare(slow))["pause"] == "faster"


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


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ([10, 11, 10, 11, 10], [15, 16, 15, 16, 15], "slower"),
        ([5, 15, 10, 20, 7], [10, 20, 15, 25, 12], None),
        ([10], [99], "unclear"),
    ],
)
def test_the_samples_spread_tells_a_change_from_noise(before, after, status):
    baseline, current = (timed_profile({"Linear_0": ms} for ms in times) for times in (before, after))
    assert statuses(current.compare(baseline)).get("Linear_0") == status
