"""Measures how fast a device multiplies matrices and moves memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter

import torch

from .._data.records import Ceilings
from .._torch.names import look_up
from .._torch.tensors import OWN_OPERATORS, unobserved
from .devices import Device

_MEASURABLE = ("float32", "bfloat16", "float16", "float64", "complex64", "complex128")
_SECONDS_EACH = 0.1
_LEAST_ROOM, _LEAST_ROOM_ON_CPU = 2 * 2**20, 12 * 2**20
_MOST_ROOM, _MOST_ROOM_ON_CPU = 2**30, 2**27
_BLOCK, _UNSPLIT = 512, 2**20  # CUDA's allocator rounds up to the first, and may hand out the second on top.
_REMEASURED_FROM = 4  # Times the room: small operands understate the rate of products, and fit into caches.

_known: dict[tuple[object, ...], tuple[int, float]] = {}


def ceilings_of(device: Device, dtypes: Iterable[str], room: int) -> Ceilings | None:
    """Returns the device's measured FLOP/s for each dtype and its bandwidth, or None if there is too little memory.

    `room` is the bytes that may be used without raising the run's peak.

    A rate is kept for the process, under the settings that it depends on.
    """
    on_cpu = not device.is_accelerator
    room = min(max(room, _LEAST_ROOM_ON_CPU), _MOST_ROOM_ON_CPU) if on_cpu else min(room - _UNSPLIT, _MOST_ROOM)
    precisions = dict.fromkeys(("float32", "complex64"), _float32_precision(device))
    keys = {
        name: (device.main, name, torch.get_num_threads(), precisions.get(name)) for name in ("bytes", *_MEASURABLE)
    }
    names = [name for name in keys if name in ("bytes", "float32", *dtypes)]
    if due := [name for name in names if keys[name] not in _known or room >= _REMEASURED_FROM * _known[keys[name]][0]]:
        # One block that the allocator has already, or else it would reserve more for good.
        nbytes = device.largest_cached_block(room) // _BLOCK * _BLOCK
        if nbytes < _LEAST_ROOM:
            return None
        with unobserved(look_up(OWN_OPERATORS)), torch.autocast(device.main.type, enabled=False):
            scratch = torch.empty(nbytes, dtype=torch.uint8, device=device.main)
            for name in due:
                measure, dtype = (_bandwidth, "float32") if name == "bytes" else (_product_rate, name)
                _known[keys[name]] = room, measure(device, scratch.view(getattr(torch, dtype)))
    rates = {name: _known[keys[name]][1] for name in names}
    bandwidth = rates.pop("bytes")
    return Ceilings(rates, bandwidth)


def _float32_precision(device: Device) -> str:
    """Returns the setting that lets float32 products use TF32 or bfloat16."""
    backend = torch.backends.mkldnn if device.main.type in ("cpu", "xpu") else torch.backends.cuda
    # The older function raises once the newer setting has been used, and torch 2.6 has only the older.
    setting = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    return setting or torch.get_float32_matmul_precision()


def _product_rate(device: Device, scratch: torch.Tensor) -> float:
    """Returns the best FLOP/s of square matrix products in `scratch`.

    Sizes grow only while they are quick, as a dtype that the device has no units for can be very slow.
    """
    largest = min(math.isqrt(len(scratch) // 3) // 64 * 64, 8192 if device.is_accelerator else 1024)
    size, best = min(128, largest), 0.0
    while True:
        left, right, result = scratch[: 3 * size**2].fill_(0.01).view(3, size, size)
        multiply = partial(torch.mm, left, right.t(), out=result)
        seconds = _shortest(device, multiply, 0)
        is_last = size == largest or 8 * seconds > _SECONDS_EACH / 2
        seconds = _shortest(device, multiply, _SECONDS_EACH) if is_last else seconds
        best = max(best, (8 if scratch.is_complex() else 2) * size**3 / seconds)
        if is_last:
            return best
        size = min(2 * size, largest)


def _bandwidth(device: Device, scratch: torch.Tensor) -> float:
    source, target = scratch.fill_(1).view(2, -1)
    return int(scratch.nbytes) / _shortest(device, partial(torch.neg, source, out=target), _SECONDS_EACH)


def _shortest(device: Device, work: Callable[[], object], for_seconds: float) -> float:
    """Returns the shortest time of `work`, in seconds. It runs at least twice, and until `for_seconds` have passed."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < for_seconds:
        device.synchronize()
        began = perf_counter()
        work()
        device.synchronize()
        times.append(perf_counter() - began)
    return min(times)
