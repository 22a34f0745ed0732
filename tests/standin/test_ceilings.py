"""The probe that measures how fast a device can be."""

import contextlib
from unittest import mock

import pytest
import torch

from lightning_layerprof._capture import ceilings
from lightning_layerprof._capture.devices import Device
from tests.standin import device

MIB = 2**20
MACS = 128**3  # Of the smallest product, which is the only one that a probe without time tries.


@contextlib.contextmanager
def fresh_probe():
    """Gives a function that measures on a clock that only kernels move. 8 MiB are cached."""

    def seconds():
        now = torch.standin.Event(enable_timing=True)
        now.record()
        return origin.elapsed_time(now) / 1000

    device.plant(events_see_waits=False)
    origin = torch.standin.Event(enable_timing=True)
    origin.record()
    torch.empty(8 * MIB, dtype=torch.uint8, device="standin")
    with mock.patch.multiple(ceilings, _known={}, _SECONDS_EACH=0, perf_counter=seconds):
        yield lambda: ceilings.ceilings_of(Device(torch.device("standin:0")), ["bfloat16"], 8 * MIB)


def reserved():
    return torch.standin.memory_stats_as_nested_dict()["reserved_bytes"]["all"]["current"]


def rate(ns_per_mac):
    return pytest.approx(2 * MACS / (1000 + ns_per_mac * MACS) * 1e9, rel=1e-3)


@pytest.mark.parametrize("owner", [0, 1])
@pytest.mark.parametrize("current", [0, 1])
def test_only_a_block_of_the_current_stream_is_used(owner, current):
    streams = [torch.standin.current_stream(), torch.standin.Stream()]
    device.plant(cached_for_stream=owner)
    with torch.standin.stream(streams[current]), fresh_probe() as measure:
        before = reserved()
        found = measure()
    assert reserved() == before
    assert (found is not None) == (owner == current)


@pytest.mark.parametrize("way", ["set_float32_matmul_precision", "allow_tf32", "fp32_precision"])
def test_the_float32_rate_follows_the_tf32_setting(way):
    def allow_tf32(allowed):
        if way == "set_float32_matmul_precision":
            torch.set_float32_matmul_precision("high" if allowed else "highest")
        elif way == "fp32_precision" and hasattr(torch.backends.cuda.matmul, way):
            torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "ieee"
        else:
            torch.backends.cuda.matmul.allow_tf32 = allowed

    def rates(allowed, ns_per_mac):
        allow_tf32(allowed)
        device.plant(ns_per_mac=ns_per_mac)
        return measure().flops_per_s

    with fresh_probe() as measure:
        try:
            assert rates(False, 8) == {"float32": rate(8), "bfloat16": rate(8)}
            assert rates(True, 1) == {"float32": rate(1), "bfloat16": rate(8)}
            assert rates(False, 3) == {"float32": rate(8), "bfloat16": rate(8)}  # Known already.
        finally:
            allow_tf32(False)
