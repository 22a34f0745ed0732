import gzip
import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_layerprof import LayerProfiler, load
from lightning_layerprof._storage import files
from tests.support import hostile_model, record, rows, succeeds

FIXTURES = Path(__file__).with_name("fixtures")
UNUSED = ("peak_without_activations",)  # No release has shown it.


@pytest.fixture
def saved():
    model = hostile_model()
    result = record(model, lambda: model(torch.ones(2, 4)).sum(), samples=2, tensor_stats=True)
    result.save("saved.json")
    return result


def test_a_profile_reads_back_equal(saved):
    assert load("saved.json") == saved
    assert load("saved.json").table().rows == saved.table().rows


def test_the_first_format_still_opens_whole():
    """Linear(8, 16), ReLU and Linear(16, 2) on batches of 4, with Adam, tensor_stats and two ranks."""
    result = load(FIXTURES / "version1.json")
    assert (result.steps, result.ranks) == ([1, 3], [0, 1])
    first = rows(result, rank=1)["first"]
    assert [first[c] for c in ("forward_macs", "backward_macs", "params", "optimizer_bytes")] == [512, 512, 144, 1160]
    assert (first["input_shapes"], first["weight_nonfinite"], rows(result)["middle"]["activation_bytes"]) == (
        [(4, 8)],
        0,
        256,
    )
    result.save("again.json")
    assert load("again.json") == result
    old, new = (json.loads(path.read_text()) for path in (FIXTURES / "version1.json", Path("again.json")))
    assert old["run"].items() <= new["run"].items()
    assert [part for part in old["pool"] if part not in new["pool"]] == []
    assert all(
        all(after["facts"][name] == value for name, value in before["facts"].items() if name not in UNUSED)
        for before, after in zip(old["samples"], new["samples"], strict=True)
    )


def test_the_second_format_still_opens_whole():
    """The same model in one process: two samples, a validation batch, and a label."""
    result = load(FIXTURES / "version2.json")
    assert (result.steps, result.stages, len(result.table("step"))) == ([1, 3], ["train", "validate"], 4)
    assert [rows(result)["first"][c] for c in ("forward_macs", "params", "compute_dtype")] == [512, 144, "float32"]
    assert (result.total("forward_macs", stage="validate"), rows(result, "label")["model"]["forward_macs"]) == (
        640,
        640,
    )
    with pytest.raises(ValueError, match=r"format version 2.*Profile the run again"):
        result.plan()
    result.save("again.json")
    old, new = (json.loads(path.read_text()) for path in (FIXTURES / "version2.json", Path("again.json")))
    assert load("again.json") == result
    assert [part for part in old["pool"] if part not in new["pool"]] == []


def test_the_third_format_still_opens_whole():
    """The same model, on batches of 4: two samples, a validation batch, and a footprint."""
    result = load(FIXTURES / "version3.json")
    assert (result.steps, result.stages, len(result.table("step"))) == ([1, 3], ["train", "validate"], 4)
    assert [rows(result)["first"][c] for c in ("forward_macs", "params", "compute_dtype")] == [512, 144, "float32"]
    assert result.plan().peak_bytes == pytest.approx(result.total("peak_bytes", stat="max"), rel=0.02)
    assert result.plan(batch_size=400).peak_bytes > 400 * 4 * (8 + 16)  # The batch and the first layer's result.
    result.save("again.json")
    old, new = (json.loads(path.read_text()) for path in (FIXTURES / "version3.json", Path("again.json")))
    assert load("again.json") == result
    assert [part for part in old["pool"] if part not in new["pool"]] == []


def test_what_the_first_format_lacks_is_unknown():
    result = load(FIXTURES / "version1.json")
    assert [result.total(column) for column in ("overhead", "ideal_ms", "headroom_ms", "optimizer_flops")] == [None] * 4
    assert [(row["name"], row["step_ms"]) for row in result.table("step").rows] == [("1", None), ("3", None)]
    assert (result.stages, rows(result, "stage")["train"]["total_ms"]) == (["train"], None)
    assert (rows(result)["first"]["bound"], len(result.table("line")), len(result.table("label"))) == (None, 0, 0)


def test_a_checkpoint_of_the_first_format_is_restored():
    callback = LayerProfiler()
    callback.load_state_dict({"profile": (FIXTURES / "version1.json").read_text()})
    assert callback.profile == load(FIXTURES / "version1.json")


def test_reading_and_showing_import_no_torch(saved):
    script = """
import sys, lightning_layerprof
from lightning_layerprof._outputs.tensorboard import plugin as tensorboard_plugin
from lightning_layerprof._outputs.tensorboard import saved_runs
result = lightning_layerprof.load("saved.json")
result.show(); result.save("report.html"); result.compare(result).show()
assert not {"torch", "lightning", "pandas", "matplotlib"} & sys.modules.keys()
"""
    assert "Layer profile" in succeeds("-c", script).stdout


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True, ensure_ascii=False).encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_that_was_saved_again_opens(saved, resave):
    Path("again.json").write_bytes(resave(Path("saved.json").read_text()))
    assert load("again.json") == saved


def with_fact(text, name, value):
    document = json.loads(text)
    document["samples"][0]["facts"][name] = value
    return json.dumps(document).encode()


def with_pool_entry(text, table, column, value):
    document = json.loads(text)
    document["pool"][document["samples"][0][table][column]][0] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: b"", "is empty"),
        (lambda text: text[:-200].encode(), "truncated"),
        (lambda text: gzip.compress(text.encode())[:-50], "truncated or damaged gzip"),
        (lambda text: b"PK\x03\x04", "not JSON"),
        (lambda text: b'{"name": "other"}', "neither a saved profile nor"),
        (lambda text: text.replace('"version":3', '"version":4').encode(), "format version 4.*upgrade"),
        (lambda text: text.replace('"pool"', '"pond"').encode(), "'pool' is missing"),
        (lambda text: with_pool_entry(text, "work", "owner", 999), "work.owner is out of range"),
        (
            lambda text: with_pool_entry(text, "work", "ns", "fast"),
            "damaged profile: work.ns: Expected `float`, got `str`",
        ),
        (
            lambda text: with_pool_entry(text, "calls", "layer", None),
            "damaged profile: calls.layer: Expected `float`, got `null`",
        ),
        (lambda text: with_fact(text, "wall_ns", "slow"), r"Expected `int . null`, got `str` .*facts.wall_ns"),
        (lambda text: b"[" * 10**6, "nested deeper than the limit of 32"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_cause(saved, damage, cause):
    Path("bad.json").write_bytes(damage(Path("saved.json").read_text()))
    with pytest.raises(ValueError, match=rf"^bad\.json .*{cause}.*$"):
        load("bad.json")


def test_brackets_in_a_name_are_not_nesting():
    model = nn.ModuleDict({'\\"' + "[" * 100: nn.Linear(1, 1)})
    result = record(model, lambda: next(iter(model.values()))(torch.ones(1)).sum())
    result.save("saved.json")
    assert load("saved.json") == result


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_holds_through_gzip(pack, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    Path("large.json").write_bytes(pack(b" " * 2**21))
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        load("large.json")


def test_a_folder_gives_its_newest_profile(saved):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load("logs")
    Path("logs").mkdir()
    with pytest.raises(FileNotFoundError, match=r"holds no layerprof\.json"):
        load("logs")
    saved.save("logs/version_9/layerprof.json")
    os.utime("logs/version_9/layerprof.json", (0, 0))
    load(FIXTURES / "version1.json").save("logs/version_10/layerprof.json")
    assert load("logs").ranks == [0, 1]
