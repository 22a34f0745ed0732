"""The compiled library, and the structs that it shares with Python."""

import ctypes
from ctypes import c_char_p, c_int64, c_void_p
from functools import cache

from .build import built_library

# In the order of csrc/settings.h.
DEFAULTS = {
    "kernel_ns": 1000,  # What every kernel and copy takes.
    "ns_per_mac": 1,  # What a matrix product takes on top of that.
    "events_see_waits": True,  # Or else the time between two events is that of the kernels alone, and so is exact.
    "capacity_bytes": 2**34,
    "stranded_bytes": 0,  # Reserved, but of no use for any block, as by fragmentation.
    "unsplit_bytes": 0,  # Added to each block over 1 MiB. CUDA's allocator hands out up to 1 MiB too much.
    "largest_cached_bytes": 2**34,  # A larger block fits into none of the free ones, and reserves more.
    "cached_for_stream": 0,  # The free large blocks are this stream's, so one for the other reserves more.
    "reports_blocks": True,  # To the profiler.
    "delivers_nothing": False,  # No runtime calls and no kernels, as when Nsight holds CUPTI.
    "first_traced_id": 0,  # What the tracer calls device 0. ROCm's numbers the CPU sockets first.
    "loses_first": 0,  # So many kernels of each recording.
    "reported_percent": 100,  # Of each kernel's true duration.
    "slowdown_once_traced_ns": 0,  # For each launch, once the tracer has been on.
    "loses_named": b"",  # The kernels with this in their name.
}


class Settings(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_char * 64 if value == b"" else c_int64) for name, value in DEFAULTS.items())


class Usage(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in ("allocated", "peak_allocated", "reserved", "peak_reserved"))


# Each function's result and arguments.
_SIGNATURES = {
    "install": (None,),
    "define_collectives": (None,),
    "define": (c_void_p, c_char_p),
    "undefine": (None, c_void_p),
    "current_device": (c_int64,),
    "set_device": (None, c_int64),
    "synchronize": (None, c_int64),
    "synchronizations": (c_int64,),
    "launch": (None, c_char_p, c_int64),
    "now": (c_int64,),
    "call_from_other_thread": (None, c_char_p, c_int64),
    "asked_for_calls": (c_int64,),
    "asked_for_kernels": (c_int64,),
    "forget_tracing": (None,),
    "usage": (ctypes.POINTER(Usage), c_int64),
    "empty_cache": (None, c_int64),
}


@cache
def library():
    """Has the functions of csrc/standin.cpp without their prefix, and `settings`."""
    loaded = ctypes.CDLL(str(built_library()))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"standin_{name}")
        function.restype, function.argtypes = result, arguments
        setattr(loaded, name, function)
    loaded.settings = Settings.in_dll(loaded, "standin_settings")
    return loaded
