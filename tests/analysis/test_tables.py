import pytest
from torch import nn

from lightning_layerprof import LayerProfiler, profile

from ..support import named, own, rows
from ..traces import timed_profile


@pytest.fixture
def result():
    blocks = (named(linear=nn.Linear(4, 4, bias=False), act=nn.ReLU()) for _ in range(3))
    return profile(
        named(blocks=nn.Sequential(*blocks), head=nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))), (2, 4), repeat=1
    )


def names(table):
    return [row["name"] for row in table.rows]


@pytest.mark.parametrize(
    ("stat", "expected"),
    [("mean", 4), ("median", 3), ("p95", 8.8), ("min", 1), ("max", 10), ("std", 12.5**0.5), ("sum", 20)],
)
def test_statistics(stat, expected):
    assert rows(timed_profile({"Linear_0": ms} for ms in (1, 2, 3, 4, 10)), stat=stat)["Linear_0"][
        "total_ms"
    ] == pytest.approx(expected)


def test_a_step_is_summed_before_steps_are_reduced():
    result = timed_profile([{"Linear_0": 1, "Linear_1": 5}, {"Linear_0": 5, "Linear_1": 2}])
    assert rows(result, stat="max")[""]["total_ms"] == result.total("total_ms", stat="max") == 7


def test_one_sample_has_no_spread():
    assert timed_profile([{"Linear_0": 1}]).total("total_ms", stat="std") is None


def test_groups_fold_repeats_and_nothing_else(result):
    found = rows(result, "group")
    assert [found["blocks.*.linear"][c] for c in ("count", "calls", "forward_macs", "params")] == [3, 3, 96, 48]
    assert (found["blocks.*"]["forward_macs"], own(result, "group")["blocks.*"]["forward_macs"]) == (96, 0)
    assert {"head.0", "head.1"} <= found.keys()


def test_alternating_types_fold_apart():
    found = rows(profile(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), nn.Tanh()), (1, 2)), "group")
    assert (found["*:Linear"]["count"], found["*:Tanh"]["count"]) == (2, 2)


def test_a_type_inside_itself_counts_once(result):
    assert (
        rows(result, "type")["Sequential"]["forward_macs"]
        == rows(result, "type")["Linear"]["forward_macs"]
        == 96 + 64 + 16
    )


def test_queries(result):
    table = result.table()
    assert names(table.where(type="Linear").top("params", 2)) == ["head.0", "blocks.0.linear"]
    assert names(table.where(type=nn.Linear).bottom("params", 1)) == ["head.1"]
    assert names(table.where(name="blocks.*", depth=2)) == ["blocks.0", "blocks.1", "blocks.2"]
    assert table.select("params").where(type="Lin*", name="head.1").rows == [{"name": "head.1", "params": 9}]
    assert table.where(name="head.0").select("forward_macs_share").rows == [
        {"name": "head.0", "forward_macs_share": 64 / 176}
    ]
    assert names(table.top("device_ms", 3)) == []


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda result: result.table("layers"), "Did you mean 'layer'"),
        (lambda result: result.table(stat="avg"), "Unknown stat"),
        (lambda result: result.table(rank=3), "rank=3"),
        (lambda result: result.table(step=7), "step=7"),
        (lambda result: result.total("flops"), "Unknown column"),
        (lambda result: result.table().select("forward"), "Did you mean 'forward_ms'"),
        (lambda result: result.table().top("name", 1), "not a number"),
        (lambda result: result.table().top("params", -1), "0 or more"),
        (lambda result: result.table("op").where(depth=1), "cannot be filtered by depth"),
        (lambda result: result.show("graph"), "Unknown view"),
        (lambda result: result.save("profile.txt"), "Unknown file type"),
    ],
)
def test_a_bad_query_names_the_cause(result, query, message):
    with pytest.raises(ValueError, match=message):
        query(result)


def test_a_profile_without_samples_is_unknown_throughout(capsys):
    empty = LayerProfiler().profile
    assert (empty.total("total_ms"), empty.table().top("total_ms").rows, empty.findings()) == (None, [], [])
    empty.show()
    assert capsys.readouterr().out == "Layer profile: no sample.\n"
