import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_layerprof import Profile, profile
from lightning_layerprof._cli import main
from tests.support import named
from tests.synthetic import as_ranks, timed_profile


class Scratch(nn.Module):
    def __init__(self, kib):
        super().__init__()
        self.kib = kib

    def forward(self, x):
        torch.ones(self.kib * 256)
        return x


def using(kib):
    return profile(named(first=nn.Identity(), scratch=Scratch(kib)), (1,), repeat=1)


def test_one_sample_shows_whose_memory_grew(capsys):
    using(100).save("a.json")
    using(150).save("b.json")
    assert main(["compare", "a.json", "b.json", "--memory-threshold", "49"]) == 1
    assert capsys.readouterr().err.endswith("from 100 KiB to 150 KiB, rose by more than 49%: scratch\n")
    assert main(["compare", "a.json", "b.json", "--memory-threshold", "50"]) == 0
    assert "passed: the memory peak, from 100 KiB to 150 KiB" in capsys.readouterr().out
    assert main(["compare", "b.json", "a.json", "--memory-threshold", "0"]) == 0
    # A regression outranks a check that could not be made.
    assert [main(["compare", "a.json", "b.json", "--threshold=5", f"--memory-threshold={p}"]) for p in (5, 99)] == [
        1,
        2,
    ]


def test_the_highest_peak_of_any_step_or_rank_counts():
    small, large = using(100), using(150)
    small.save("a.json")
    samples = tuple(replace(each._data.samples[0], step=step) for step, each in enumerate((small, large, small)))
    for current in (Profile(replace(small._data, samples=samples)), as_ranks(small, large)):
        current.save("b.json")
        assert main(["compare", "a.json", "b.json", "--memory-threshold", "49"]) == 1


def save_pair(before, after, layer="Linear_0"):
    for name, times in (("a.json", before), ("b.json", after)):
        timed_profile({layer: ms} for ms in times).save(name)


@pytest.mark.parametrize(
    ("percent", "cause"), [("5", "needs a recording of memory"), ("nan", "0 or more"), ("-1", "0 or more")]
)
def test_memory_that_cannot_be_judged_does_not_pass(percent, cause, capsys):
    save_pair([10], [10])
    assert main(["compare", "a.json", "b.json", "--memory-threshold", percent]) == 2
    assert cause in capsys.readouterr().err


def test_noise_is_shown_and_is_no_failure(capsys):
    save_pair([5, 10, 15], [6, 11, 16])
    assert main(["compare", "a.json", "b.json", "--threshold", "5"]) == 2
    assert "the step measures 10% slower, but the machine may be the cause" in capsys.readouterr().err
    assert main(["compare", "a.json", "b.json", "--threshold", "15"]) == 0
    out, err = capsys.readouterr()
    assert out.split()[4:13] == ["noise", "(step)", "unclear", "10.0", "ms", "11.0", "ms", "+10%", "10.0"]
    assert err == "layerprof: unclear: a slowdown of up to 110% of the step is not ruled out\n"


def test_json_for_a_pull_request(capsys):
    save_pair([10] * 3, [30] * 3)
    assert main(["compare", "a.json", "b.json", "--threshold", "5", "--format", "json"]) == 1
    report = json.loads(capsys.readouterr().out)
    (check,) = report["checks"]
    assert (check["check"], check["result"], check["names"]) == ("time", "failed", ["Linear_0", "(step)"])
    assert report["step"]["change_ms"] == report["layers"][0]["change_ms"] == 20
    assert report["step"]["change_held_at_peak_bytes"] is None


def test_markdown_keeps_a_name_as_text(capsys):
    save_pair([10] * 3, [30] * 3, layer="<b>|*@all#1\x1b_0")
    assert main(["compare", "a.json", "b.json", "--threshold", "5", "--format", "markdown"]) == 1
    text, name = capsys.readouterr().out, r"&#60;b&#62;\|\*@<!---->all#<!---->1\\x1b_0"
    assert text.startswith(f"- **Time failed:** slower by more than 5% of the step: {name}, (step)\n\n| name |")
    assert f"| {name} | slower | 10.0 ms | 30.0 ms | +200% |\n" in text
