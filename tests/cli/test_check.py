from contextlib import nullcontext
from itertools import chain, cycle, repeat
from types import SimpleNamespace

import pytest
import torch

from lightning_layerprof._check import devices, harmless, report, times
from lightning_layerprof._check.outcome import judged, retried
from lightning_layerprof._check.training import Training
from lightning_layerprof._cli import main

CPU = torch.device("cpu")


def test_a_cpu_has_a_line_for_each_check(monkeypatch, capsys):
    # The checks of speed would pass or fail with the machine's load.
    untimed = {name: check for name, check in report.CHECKS.items() if "a sample" not in name and "ward" not in name}
    monkeypatch.setattr(report, "CHECKS", untimed)
    assert main(["check", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("lightning_layerprof ")
    assert sorted(line.split()[0] for line in lines[3:-2]) == ["n/a"] * 3 + ["pass"] * 9
    assert lines[-1] == "9 passed, 0 failed, 0 unclear, 3 not applicable"


def test_an_unclear_check_says_so_and_does_not_fail_the_command(monkeypatch, capsys):
    monkeypatch.setattr(report, "CHECKS", {"timed": lambda _: judged(False, "2 ms, not 1", may_be_noise=True)})
    assert main(["check", "--device", "cpu"]) == 0
    line, _, total = capsys.readouterr().out.splitlines()[3:]
    assert line == "unclear  timed  2 ms, not 1; the machine was too noisy to tell"
    assert total == "0 passed, 0 failed, 1 unclear, 0 not applicable"


@pytest.mark.parametrize(
    ("tries", "verdict"),
    [("pass", "pass"), ("FAIL unclear pass", "pass"), ("FAIL unclear FAIL", "unclear"), ("FAIL FAIL FAIL", "FAIL")],
)
def test_a_timing_fails_only_if_every_try_does(tries, verdict):
    outcomes = (judged(word == "pass", "", may_be_noise=word == "unclear") for word in tries.split())
    assert retried(lambda: next(outcomes)).verdict.value == verdict


@pytest.fixture
def clock(monkeypatch):
    """The checks' clock. It moves only when a test adds to `ms`."""
    clock = SimpleNamespace(ms=0)
    for module in (devices, times):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.ms / 1000))
    return clock


def taking(clock, durations):
    """A function that takes the next of these milliseconds each time."""
    durations = iter(durations)

    def function(*_):
        clock.ms += next(durations)

    return function


@pytest.mark.parametrize(
    ("steps_before", "controls_before", "steps", "controls", "verdict"),
    [
        pytest.param([20], [20], [21], [20], "pass", id="quiet"),
        pytest.param([20, 70], [20, 50], [90, 60, 20], [60, 20], "pass", id="interrupted"),
        pytest.param([20], [20], [40], [40], "pass", id="the machine slows down"),
        pytest.param([20], [20], [40], [30], "FAIL", id="by less than the step"),
        pytest.param([40], [40], [30], [20], "unclear", id="the machine speeds up, and the step less"),
        pytest.param([20], [20], [24], [20], "FAIL", id="slower"),
        pytest.param([20, 70], [20, 50], [90, 60, 24], [60, 20], "FAIL", id="slower and interrupted"),
        pytest.param([200, 300, 300], [200], [260], [200], "unclear", id="within the earlier spread"),
        pytest.param([200], [200], [260], [200, 300, 300], "unclear", id="within the control's spread"),
    ],
)
def test_step_time_after_a_sample(steps_before, controls_before, steps, controls, verdict, clock, monkeypatch):
    step = {"before": taking(clock, cycle(steps_before)), "after": taking(clock, cycle(steps))}
    control = {"before": taking(clock, cycle(controls_before)), "after": taking(clock, cycle(controls))}

    def recorder(_, at_steps, **options):
        clock.period = "after" if at_steps == [0] else "before"
        return nullcontext()

    monkeypatch.setattr(Training, "recorder", recorder)
    monkeypatch.setattr(Training, "step_under", lambda *_: step[clock.period]())
    monkeypatch.setattr(harmless, "_run_control", lambda _: control[clock.period]())
    assert harmless.step_time_after_a_sample(CPU).verdict.value == verdict


@pytest.mark.parametrize(
    ("plain", "sampled", "share", "verdict"),
    [
        ([100], 590, 1, "pass"),
        ([100], 700, 1, "FAIL"),
        ([100, 100, 150], 700, 1, "unclear"),
        ([100], 700, 0.5, "unclear"),
        ([100], 1200, 0.5, "FAIL"),
    ],
)
def test_the_cost_of_a_sample(plain, sampled, share, verdict, monkeypatch):
    readings = cycle(chain(repeat(100, 3), (plain * 3)[:3], repeat(sampled, 3)))  # A pass, a step, a sample.
    monkeypatch.setattr(devices, "wall_ms", lambda function, _: (function(), next(readings))[1])
    monkeypatch.setattr(harmless, "heavy_model", lambda _: (torch.nn.Linear(2, 2), torch.ones(2)))
    monkeypatch.setattr(harmless, "_share_of_a_core", lambda: share)
    assert harmless.sample_cost(CPU).verdict.value == verdict


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("held_up", "reported", "verdict"),
    [(0, 44, "pass"), (0, 50, "FAIL"), (20, 55, "unclear"), (20, 70, "FAIL"), (20, 30, "FAIL"), (20, None, "FAIL")],
)
def test_a_layers_time_against_a_delay_of_40_ms(phase, held_up, reported, verdict, clock, monkeypatch):
    def sleep(layer, phase):
        layer.slept_ms[phase].append(40)
        clock.ms += 40 + held_up

    monkeypatch.setattr(times._Delayed, "_sleep", sleep)
    monkeypatch.setattr(times, "rows_of", lambda _: {"1": {f"{phase}_ms": reported}})
    assert times.layer_time(CPU, phase).verdict.value == verdict


def test_a_planted_delay_that_the_layer_does_not_take_fails(monkeypatch):
    monkeypatch.setattr(times._Delayed, "_sleep", lambda self, phase: self.slept_ms[phase].append(60_000))
    verdict, figures = times.layer_time(CPU, "forward")
    assert verdict.value == "FAIL"
    assert "planted 60,000.00 ms" in figures


@pytest.mark.parametrize("device", ["abacus", "meta", "cuda:99"])
def test_a_device_that_cannot_compute_is_bad_input(device, capsys):
    assert main(["check", "--device", device]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"--device {device}" in line
