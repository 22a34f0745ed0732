"""Rules about how busy the device is."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._data.units import duration, percent
from ..tables.cube import known
from .rules import RULES, Evidence, Hit, rule


@rule("device-idle")
def _device_idle(run: Evidence) -> Iterator[Hit]:
    if not run.on_gpu or any(RULES["overhead-bound"](run)):  # That one names the cause.
        return
    idle, step_ms, unsampled = run.total("idle_ms"), run.step_ms, known(run.total("latency_ms"))
    if not idle > 0:
        return
    # The profiler slows the host and not the kernels, so what a sampled step takes longer is idle time of our making.
    added = max(step_ms - (unsampled or step_ms), 0)
    idle, step_ms = idle - added, step_ms - added
    if idle < 0.3 * step_ms or not run.matters(idle):
        return
    host, share = np.nan_to_num(run.own("host_ms", "group")), idle / step_ms
    evidence = f"The GPU is idle for {percent(share)} of {'an unsampled' if added else 'the'} step"
    if host.max() >= 0.2 * run.step_ms:
        evidence += f", while the host spends the most time in {run.named(run.names('group')[host.argmax()])}"
    advice = "Look for data loading, logging or Python work that it waits for, or try a larger batch."
    yield Hit("(idle)", f"{evidence}. {advice} That saves at most {duration(idle)} a step.", share)
