"""`layerprof check` passes on a sound device, and each check can fail."""

import contextlib
import gc
import io
from itertools import cycle
from unittest import mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from lightning_layerprof._check import devices, harmless
from lightning_layerprof._check.outcome import Verdict
from lightning_layerprof._check.report import CHECKS
from lightning_layerprof._cli import main
from tests.standin import device
from tests.standin.support import Chain, fit_on_device, on_another_thread, passes, work

TIMED = ("step time after a sample", "cost of a sample")
briefly = mock.patch.multiple(harmless, _ROUND_MS=20, _MOST_ROUNDS=10)


@briefly
def command():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["check"])
    lines = printed.getvalue().splitlines()
    print(*lines, sep="\n")
    return status, lines[:2], dict(zip(CHECKS, lines[3:-2], strict=True))


@briefly
def outcome_of(name):
    return CHECKS[name](torch.device("standin", 0))


def test_a_sound_device_passes():
    device.plant(events_see_waits=False)
    status, heading, lines = command()
    assert f"torch {torch.__version__}" in heading[0]
    assert heading[1].startswith("standin:0 (Stand-in)")
    assert [line for name, line in lines.items() if name not in TIMED and not line.startswith("pass")] == []
    assert lines["MACs, accumulation"].endswith("31,744, by hand 31,744")
    assert status == any(lines[name].startswith("FAIL") for name in TIMED)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("layer time, forward", {"reported_percent": 50}),
        ("layer time, backward", {"reported_percent": 50}),
        ("kernel coverage", {"loses_named": "relu"}),
        ("kernel coverage", {"delivers_nothing": True}),
        ("memory peak", {"reports_blocks": False}),
        ("step time after a sample", {"slowdown_once_traced_ns": 1_000_000}),
    ],
)
def test_a_fault_of_the_device_fails_its_check(name, fault):
    device.plant(events_see_waits=False, **fault)
    assert outcome_of(name).verdict is Verdict.FAIL


@pytest.mark.parametrize(("percent", "verdict"), [(100, Verdict.UNCLEAR), (50, Verdict.FAIL)])
def test_another_program_on_the_device_leaves_a_right_time_unclear_and_a_wrong_one_failed(percent, verdict):
    event_ms, slowdowns = devices.event_ms, cycle([1, 2, 2, 3, 2])
    device.plant(events_see_waits=False, reported_percent=percent)
    with mock.patch.object(devices, "event_ms", lambda *arguments: event_ms(*arguments) * next(slowdowns)):
        assert outcome_of("layer time, forward").verdict is verdict


@pytest.mark.parametrize("first_id", [0, 1, 2])
def test_a_tracer_that_numbers_the_devices_as_rocms_does_is_no_fault(first_id):
    model, other = Chain(), torch.ones(4, device="standin:1")
    model.middle.register_forward_pre_hook(lambda *_: on_another_thread(other.sin))
    alone = fit_on_device(Chain()).total("device_ms")
    device.plant(first_traced_id=first_id)
    with mock.patch.object(torch.version, "hip", "6.2"):
        result = fit_on_device(model)
        assert outcome_of("kernel coverage").verdict is Verdict.PASS
    assert (work(result), result.total("device_ms")) == (passes(), alone)


def test_a_kernel_that_runs_only_in_samples_fails_the_timing_by_events():
    def forward(layer, x):
        if torch.autograd._profiler_enabled():
            device.launch("extra", 50_000_000)
        return torch.nn.functional.linear(x, layer.weight, layer.bias)

    device.plant(events_see_waits=False)
    with mock.patch.object(torch.nn.Linear, "forward", forward):
        assert outcome_of("layer time, cuda_events=True").verdict is Verdict.FAIL


def test_a_costly_sample_fails():
    def wall_ms(function, _):
        traced = device.times_traced()["kernels"]
        function()
        return 100 + 600 * (device.times_traced()["kernels"] - traced)

    whole_core = mock.patch.object(harmless, "_share_of_a_core", return_value=1)
    with mock.patch.object(devices, "wall_ms", wall_ms), whole_core:
        assert outcome_of("cost of a sample").verdict is Verdict.FAIL


@pytest.mark.parametrize("name", [name for name in CHECKS if name.startswith("MACs")])
def test_a_product_too_many_fails(name):
    extra = torch.ones(2, 2, device="standin")
    with register_module_forward_hook(lambda *_: (extra @ extra, None)[1]):
        verdict, figures = outcome_of(name)
    assert verdict is Verdict.FAIL
    assert "in forward_macs of layer" in figures


def test_training_that_changes_under_the_profiler_fails():
    with register_module_forward_hook(
        lambda _, __, output: output * 1.01 if torch.autograd._profiler_enabled() else None
    ):
        assert outcome_of("bit-identical weights").verdict is Verdict.FAIL


def test_an_error_fails_its_line_and_the_command():
    gc.collect()  # What earlier tests have left would be freed later, and so make room.
    device.plant(capacity_bytes=torch.standin.memory_allocated() + 512)
    status, _, lines = command()
    assert status == 1
    assert [line for line in lines.values() if not (line.startswith("FAIL") and "OutOfMemoryError" in line)] == []
