"""Runs the checks, and prints a line for each."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import metadata

import torch

from . import counts, devices, harmless, memory, times
from .outcome import Outcome, Verdict, judged

CHECKS: dict[str, Callable[[torch.device], Outcome]] = {
    "step time after a sample": harmless.step_time_after_a_sample,  # It must come first.
    "cost of a sample": harmless.sample_cost,
    "bit-identical weights": harmless.same_weights,
    "MACs": counts.plain,
    "MACs, accumulation": counts.accumulation,
    "MACs, checkpointing": partial(counts.checkpointing, reentrant=False),
    "MACs, reentrant checkpointing": partial(counts.checkpointing, reentrant=True),
    "MACs, autocast": counts.autocast,
    "MACs, convolution": counts.convolution,
    "MACs, attention": counts.attention,
    "layer time, forward": partial(times.layer_time, phase="forward"),
    "layer time, backward": partial(times.layer_time, phase="backward"),
    "layer time, cuda_events=True": times.layer_time_by_events,
    "kernel coverage": times.kernel_coverage,
    "memory peak": memory.peak,
    "estimated peak": memory.estimated_peak,
}


def run_checks(device_name: str | None, say: Callable[[str], None]) -> bool:
    """Hands each line to `say` as soon as it is known, and returns whether no check failed."""
    device = devices.choose(device_name)
    say(_versions())
    say(f"{device} ({devices.name_of(device)}), {platform.platform()}\n")
    verdicts: Counter[Verdict] = Counter()
    width = max(map(len, CHECKS))
    for name, check in CHECKS.items():
        verdict, figures = _outcome_of(check, device)
        verdicts[verdict] += 1
        say(f"{verdict.value:7}  {name:{width}}  {figures}")
    passed, failed, unclear, skipped = (verdicts[verdict] for verdict in Verdict)
    say(f"\n{passed} passed, {failed} failed, {unclear} unclear, {skipped} not applicable")
    return not failed


def _outcome_of(check: Callable[[torch.device], Outcome], device: torch.device) -> Outcome:
    torch.manual_seed(0)
    try:
        return check(device)
    except Exception as error:  # The other lines are still of use in a bug report.
        return judged(False, f"{type(error).__name__}: {error}".partition("\n")[0])


def _versions() -> str:
    versions = {
        "lightning_layerprof": _installed("lightning-layerprof"),
        "torch": torch.__version__,
        "Lightning": _installed("lightning"),
        "Python": platform.python_version(),
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
    }
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _installed(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"
