"""`torch.standin`, with the names and meanings that `torch.cuda` has."""

import contextlib
import ctypes

import torch

from .native import library

_initialized = True  # Checkpointing asks for this by name.


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 2


def get_device_name(device=None):
    return "Stand-in"


def current_device():
    return library().current_device()


def set_device(device):
    library().set_device(_index(device))


@contextlib.contextmanager
def device(chosen):
    previous = current_device()
    set_device(chosen)
    try:
        yield
    finally:
        set_device(previous)


def synchronize(device=None):
    library().synchronize(_index(device))


def Event(enable_timing=False):
    return torch.Event("standin", enable_timing=enable_timing)


def Stream(device=None):
    """Each device has one stream beside its default one."""
    return torch.Stream(torch.device("standin", _index(device)))


class _StreamWithHandle(torch.Stream):
    @property
    def _as_parameter_(self):
        return ctypes.c_void_p(self.stream_id)


def current_stream(device=None):
    found = torch.accelerator.current_stream(_index(device))
    return _StreamWithHandle(found.stream_id, found.device_index, found.device_type)


@contextlib.contextmanager
def stream(chosen):
    previous = current_stream(chosen.device)
    torch.accelerator.set_stream(chosen)
    try:
        yield
    finally:
        torch.accelerator.set_stream(previous)


def _usage(device):
    return library().usage(_index(device)).contents


def memory_stats_as_nested_dict(device=None):
    usage = _usage(device)
    return {
        "allocated_bytes": {"all": {"current": usage.allocated, "peak": usage.peak_allocated}},
        "reserved_bytes": {"all": {"current": usage.reserved, "peak": usage.peak_reserved}},
    }


def memory_snapshot():
    """Only the largest free block of each device."""
    segments, settings = [], library().settings
    for index in range(device_count()):
        free = _usage(index).reserved - _usage(index).allocated - settings.stranded_bytes
        block = {"size": min(free, settings.largest_cached_bytes), "state": "inactive"}
        owner = {"device": index, "stream": settings.cached_for_stream, "segment_pool_id": (0, 0)}
        segments.append(owner | {"segment_type": "large", "blocks": [block]})
    return segments


def memory_allocated(device=None):
    return _usage(device).allocated


def max_memory_allocated(device=None):
    return _usage(device).peak_allocated


def reset_peak_memory_stats(device=None):
    usage = _usage(device)
    usage.peak_allocated, usage.peak_reserved = usage.allocated, usage.reserved


def mem_get_info(device=None):
    capacity = library().settings.capacity_bytes
    return capacity - _usage(device).reserved, capacity


def empty_cache():
    for index in range(device_count()):
        library().empty_cache(index)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


# Random numbers come from the CPU's generator, which `torch.manual_seed` seeds anyway.
def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)
