"""To accept a change of the golden summaries, run with UPDATE_GOLDEN=1 and read the diff."""

import io
import os
import re
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from lightning_layerprof import load
from lightning_layerprof._outputs.terminal.shortening import shortened_path
from lightning_layerprof._outputs.terminal.summary import Summary
from tests.synthetic import Trace, attention_blocks, timed_profile, with_peaks

GOLDEN = Path(__file__).parent / "golden"


def summary(result, width=80, saved_at=None):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(Summary(result._all, saved_at), crop=False)
    return console.file.getvalue()


def words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("name", ["ssdlite", "gpt2_lora", "llama_compiled", "idle_gpu"])
def test_golden(name):
    result = attention_blocks() if name == "idle_gpu" else load(GOLDEN / f"{name}.json.gz")
    screens = {width: summary(result, width) for width in (60, 80, 120)}
    for width, screen in screens.items():
        assert max(map(cell_len, screen.splitlines())) <= width
    golden = GOLDEN / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text("".join(screens.values()), encoding="utf-8")
    assert "".join(screens.values()) == golden.read_text(encoding="utf-8")


@pytest.mark.parametrize("width", [40, 50, 60])
def test_nothing_is_wider_than_the_terminal(width):
    text = summary(load(GOLDEN / "ssdlite.json.gz"), width, saved_at=f"{'a_long_folder/' * 8}layerprof.json")
    assert max(map(cell_len, text.splitlines())) <= width


def test_it_opens_with_the_top_finding():
    assert summary(attention_blocks()).splitlines()[2].startswith("device-idle: The GPU is idle for 91% of the step")


def test_a_row_in_brackets_can_be_the_costliest_and_bars_are_of_the_step():
    trace = Trace()
    trace.step(0, 0, 10_000)
    trace.layer("Linear_0", 0, 1000)
    trace.op("aten::relu", 0, 1000, [[8]])
    trace.op("aten::sort", 1000, 10_000, [[8]])
    lines = summary(trace.load(), 120).splitlines()
    first, operator, second = lines[next(i for i, line in enumerate(lines) if "(own cost)" in line) + 1 :][:3]
    assert (first.startswith("(outside layers)"), first.count("█"), operator) == (True, 9, "  mainly sort")
    assert (second.startswith("Linear_0"), second.count("█")) == (True, 1)


def test_the_peak_is_the_highest_with_its_step():
    text = words(summary(with_peaks(7, 22, 6)))
    assert "Peak, step 1 22.0 MiB" in text
    assert "(most steps: 7.00 MiB)" in text


def test_a_negligible_phase_is_left_out():
    assert "idle" in summary(attention_blocks(step_ms=9.1))
    assert "\nidle" not in summary(attention_blocks(step_ms=9.032))


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        (40, ["net.encoder.layer.*.attention.dense", "net.decoder.layer.*.attention.dense"]),
        (25, ["…encoder…attention.dense", "…decoder…attention.dense"]),
        (15, ["…encoder…dense", "…decoder…dense"]),
    ],
)
def test_a_shortened_name_keeps_what_tells_it_apart(width, expected):
    paths = [f"net.{side}.layer.*.attention.dense" for side in ("encoder", "decoder")]
    options = Console(file=io.StringIO()).options
    assert [shortened_path(path, paths, width, options) for path in paths] == expected


@pytest.mark.parametrize("width", [80, 120])
def test_ten_layers_and_the_rest_add_up_to_the_footer(width):
    lines = summary(timed_profile([{f"Kind{ms}x_0": ms for ms in range(11, 25)}]), width).splitlines()
    start = next(at for at, line in enumerate(lines) if "(own cost)" in line)
    rows = [line for line in lines[start + 1 : lines.index("", start)] if " ms" in line]
    totals = [list(re.finditer(r"([\d.]+) ms", row))[-1] for row in rows]
    assert [float(total[1]) for total in totals] == [*range(24, 14, -1), 11 + 12 + 13 + 14, 245]
    assert len({total.end() for total in totals}) == 1
