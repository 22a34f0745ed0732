"""The makers' published peak rates for dense 16-bit matrix products, without sparsity."""

from __future__ import annotations

import re

# The first entry whose words are all in the device's name applies.
_PEAK_TFLOPS = (
    ("H100 PCIe", 756.0),
    ("H100 NVL", 835.0),
    ("H200 NVL", 835.0),
    ("H100", 989.0),
    ("H200", 989.0),
    ("A100", 312.0),
    ("A10", 125.0),
    ("L40S", 362.0),
    ("L4", 121.0),
    ("V100 SXM2", 125.0),
    ("V100 PCIE", 112.0),
    ("T4", 65.0),
    ("MI300X", 1307.0),
)


def peak_flops_of(device_name: str | None) -> float | None:
    """Returns a GPU's published peak FLOP/s, or None for an unknown GPU or a slice of one."""
    words = set((device_name or "").upper().replace("-", " ").split())
    if "MIG" in words or any(re.fullmatch(r"\d+[ABCQ]", word) for word in words):
        return None  # A slice of a GPU, such as the virtual "GRID A100-4C".
    return next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS if words.issuperset(name.upper().split())), None)
