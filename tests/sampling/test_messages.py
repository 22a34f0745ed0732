"""Rules that every message keeps, over generated runs."""

import copy
import io
import random
import re

import pytest
import torch
from rich.console import Console
from torch import nn

from lightning_layerprof._data.units import duration, size
from lightning_layerprof._outputs.terminal.summary import Summary
from tests.sampling.fake_runs import train
from tests.support import named, record
from tests.synthetic import timed_profile

MILLISECONDS = {"us": 0.001, "ms": 1, "s": 1000, "min": 60_000}
DURATION = r"([\d.]+) (us|ms|s|min)\b"
ROUNDING = 1.01


def ms(match):
    return float(match[1]) * MILLISECONDS[match[2]]


def page(result):
    console = Console(file=io.StringIO(), width=120, color_system=None)
    console.print(Summary(result._all))
    return console.file.getvalue()


def timed_run(seed):
    """It may have stalls, waits for data, and a steady slowdown."""
    rng = random.Random(seed)
    usual, rise, wait, period = (
        rng.choice([2, 10, 80]),
        rng.choice([0, 0, 1]),
        rng.choice([0, 5, 400]),
        rng.randint(1, 9),
    )
    stalls = {step: rng.randint(100, 3000) for step in rng.sample(range(10, 150), rng.randint(0, 6))}
    return train(
        150,
        lambda step, _: usual + rise * step // 4 + stalls.get(step, 0),
        waits=lambda step: wait * (step % period == 0) + stalls.get(step + 1, 0) * (seed % 3 == 0),
        epoch=rng.choice([period * 2, 150]),
    )


def uneven_layers(seed):
    """Its layers' times vary so much from step to step that means and medians part."""
    rng = random.Random(seed)
    usual = {f"{rng.choice('AB')}_{number}": rng.choice([1, 5, 60]) for number in range(rng.randint(1, 14))}
    steps = range(rng.choice([1, 3, 10]))
    return timed_profile({name: round(each * (1 + rng.expovariate(1))) for name, each in usual.items()} for _ in steps)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("generate", [timed_run, uneven_layers])
def test_a_part_is_never_larger_than_its_whole(generate, seed):
    result = generate(seed)
    wholes = {"the step": result.total("total_ms"), "training": result.table("stage").rows[0]["total_ms"]}
    for finding in result.findings():
        if saving := re.search(rf"saves at most {DURATION}, <?([\d.]+)% of (the step|training)", finding.message):
            assert ms(saving) <= ROUNDING * wholes[saving[4]]
            assert float(saving[3]) == pytest.approx(100 * ms(saving) / wholes[saving[4]], abs=1.5)
        assert all(float(share) <= 100 for share in re.findall(r"([\d.]+)%", finding.message))
        if grown := re.search(rf"grew by {DURATION} in all", finding.message):
            assert ms(grown) <= ROUNDING * wholes["training"]
    table = page(result).partition("(own cost)")[2].partition("\n\n")[0]
    assert max(map(ms, re.finditer(DURATION, table))) <= ROUNDING * wholes["the step"] + 0.005


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("generate", [timed_run, uneven_layers])
def test_one_quantity_has_one_value_on_a_page(generate, seed):
    result = generate(seed)
    lines = page(result).splitlines()
    step, footer = (next(line for line in lines if line.startswith(start)) for start in ("Step  ", "total "))
    assert re.search(DURATION, step)[0] == duration(result.total("total_ms"))
    assert duration(result.total("total_ms")) in footer
    if (peak := result.total("peak_bytes", stat="max")) is not None:
        assert size(peak) in step


def deepcopy_in(depth):
    return deepcopy_in(depth - 1) if depth else copy.deepcopy([[number] for number in range(20_000)])


@pytest.mark.parametrize("seed", range(3))
def test_a_line_is_the_users_own_and_has_one_row(seed):
    """The time goes by in a library, which one line calls from several layers and at several depths."""
    rng = random.Random(seed)

    class Copying(nn.Module):
        def forward(self, x):
            deepcopy_in(rng.randint(0, 5))
            return x

    model = named(linear=nn.Linear(2, 2), **{f"copying{number}": Copying() for number in range(rng.randint(2, 4))})
    names = [row["name"] for row in record(model, lambda: model(torch.ones(2)).sum(), samples=2).table("line").rows]
    assert names[0] == f"test_messages.py:{deepcopy_in.__code__.co_firstlineno + 1}"
    assert len(names) == len(set(names))
    assert not any(name.startswith("copy.py") for name in names)
