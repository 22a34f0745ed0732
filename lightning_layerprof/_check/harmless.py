"""What the profiler does to the training: to its results, and to its speed."""

from __future__ import annotations

import hashlib
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from . import devices
from .outcome import Outcome, figure, judged, not_applicable, retried
from .training import Training, heavy_model

_SLOWDOWN_TOLERANCE = 0.1
_ROUND_MS = 200
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 40
_STEP_MS = 100
_MOST_STEPS_A_SAMPLE = 5


def same_weights(device: torch.device) -> Outcome:
    """Checks that training gives bit-identical weights with and without the profiler."""
    plain = _trained(device, sampled=False)
    if plain != _trained(device, sampled=False):
        return not_applicable("two runs differ even without the profiler")
    sampled = _trained(device, sampled=True)
    return judged(sampled == plain, f"hash {sampled}, without the profiler {plain}")


def step_time_after_a_sample(device: torch.device) -> Outcome:
    """Checks that the tracer leaves nothing behind that slows launches. It needs a process that was never profiled.

    The time before the sample cannot be measured again, and a machine's speed can halve for seconds. So the steps
    alternate with a control, which is plain Python that no tracer slows.
    """
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))).to(device)
    training = Training(model, torch.randn(4, 8).to(device))
    control = partial(_run_control, model)
    # Under a recorder too, or else its own work in each step would use up half of the tolerance.
    with training.recorder(every_n_steps=None, at_steps=[sys.maxsize], sample_slow_steps=False) as recorder:
        step = partial(training.step_under, recorder)
        rounds = [_fastest_ms(step, control, device) for _ in range(_FEWEST_ROUNDS)]
    steps_before, controls_before = zip(*rounds, strict=True)
    after, controls_after = math.inf, []
    with training.recorder(every_n_steps=None, at_steps=[0], sample_slow_steps=False) as recorder:
        step = partial(training.step_under, recorder)
        step()
        for count in range(1, _MOST_ROUNDS + 1):
            step_ms, control_ms = _fastest_ms(step, control, device)
            after = min(after, step_ms)
            controls_after.append(control_ms)
            expected = min(steps_before) * min(controls_after) / min(controls_before)
            holds = after <= expected * (1 + _SLOWDOWN_TOLERANCE)
            if holds and count >= _FEWEST_ROUNDS:
                break
    noise = statistics.median(controls_after) / min(*controls_before, *controls_after)
    noisy_limit = statistics.median(steps_before) * noise * (1 + _SLOWDOWN_TOLERANCE)
    figures = (
        f"{figure(after, 'ms', 2)}, before it {figure(min(steps_before), 'ms', 2)}, or {figure(expected, 'ms', 2)} "
        f"at the machine's later speed, tolerance {_SLOWDOWN_TOLERANCE:.0%}"
    )
    return judged(holds, figures, may_be_noise=after <= noisy_limit)


def sample_cost(device: torch.device) -> Outcome:
    """Checks that taking a sample costs no more than a few ordinary steps."""
    return retried(partial(_sample_cost, device))


def _sample_cost(device: torch.device) -> Outcome:
    model, x = heavy_model(device)

    def backward(passes: int) -> None:
        for _ in range(passes):
            model(x).square().mean().backward()

    passes = math.ceil(_STEP_MS / min(devices.wall_ms(partial(backward, 1), device) for _ in range(3)))
    training = Training(model, x, partial(backward, passes))
    steps = [devices.wall_ms(training.step, device) for _ in range(3)]
    plain = min(steps)
    with training.recorder(every_n_steps=1, warmup_steps=0) as recorder:
        sampled = min(devices.wall_ms(partial(training.step_under, recorder), device) for _ in range(3))
    if not recorder.profile.steps:
        return judged(False, "no sample was taken")
    figures = f"{figure(sampled, 'ms')} sampled, {figure(plain, 'ms')} not, at most {_MOST_STEPS_A_SAMPLE} steps more"
    # A sample's cost is the host's work, so it grows on a shared core even if the device's step does not.
    may_be_noise = (sampled - max(steps)) * _share_of_a_core() <= _MOST_STEPS_A_SAMPLE * max(steps)
    return judged(sampled - plain <= _MOST_STEPS_A_SAMPLE * plain, figures, may_be_noise=may_be_noise)


def _trained(device: torch.device, sampled: bool) -> str:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 2)).to(device)
    training = Training(model, torch.randn(16, 8).to(device))
    if sampled:
        training.record(samples=3, tensor_stats=True)
    else:
        for _ in range(4):
            training.step()
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()[:12]


def _run_control(model: nn.Module) -> None:
    # About as long as a step, so that other programs interrupt it as often.
    for _ in range(35):
        repr(model)


def _fastest_ms(step: Callable[[], None], control: Callable[[], None], device: torch.device) -> tuple[float, float]:
    """Alternates the two for one round, and returns the shortest time of each."""
    steps: list[float] = []
    controls: list[float] = []
    while sum(steps) + sum(controls) < _ROUND_MS:
        steps.append(devices.wall_ms(step, device))
        controls.append(devices.wall_ms(control, device))
    return min(steps), min(controls)


def _share_of_a_core() -> float:
    """Spins for one round, and returns the share of that time in which this thread really ran."""
    began, worked = time.perf_counter(), time.thread_time()
    while (elapsed := time.perf_counter() - began) < _ROUND_MS / 1000:
        pass
    return (time.thread_time() - worked) / elapsed
