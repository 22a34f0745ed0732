"""The summary's lines on the run as a whole, and on its costliest line of code."""

from __future__ import annotations

import math

from ..._analysis.analysis import Analysis
from ..._analysis.names import readable_name
from ..._analysis.tables import places
from ..._analysis.tables.whole_run import overhead, step_times
from ..._data.records import LINE, PROFILER, TRAIN
from ..._data.units import duration, label, percent

_TOO_COSTLY, _AIM = 0.02, 0.01


def about_the_run(analysis: Analysis) -> str:
    """Returns a line on the step times and on where the wall time went, or "" if no step was timed."""
    timing = analysis.whole.timing
    if (times := step_times(timing, analysis.stage)) is None:
        return ""
    wall = sum(timing.stage_ns.values())
    parts = sorted(timing.stage_ns.items(), key=lambda part: -part[1])
    shares = [f"{name} {percent(ns / wall)}" for name, ns in parts if ns >= 0.01 * wall and name != PROFILER]
    steps = f"{times.steps:,} step{'s' * (times.steps != 1)}: median {duration(times.median_ms)}"
    steps += f", p95 {duration(times.p95_ms)}, slowest {duration(times.slowest_ms)} (step {times.slowest_step})"
    return f"{steps}. Run {duration(wall / 1e6)}: {', '.join([*shares, _about_our_cost(analysis)])}."


def _about_our_cost(analysis: Analysis) -> str:
    timing, run = analysis.whole.timing, analysis.whole.run
    share = overhead(timing) or 0
    if share <= _TOO_COSTLY or run.every_n_steps is None:
        return f"profiling {percent(share)}"
    settings = ['"auto"']
    if run.samples_taken > 1 and timing.stage_steps.get(TRAIN) and share < 1:
        ours = timing.stage_ns[PROFILER]
        sample_ns = (ours - run.setup_ns) / run.samples_taken
        step_ns = (sum(timing.stage_ns.values()) - ours) / timing.stage_steps[TRAIN]
        needed = max(1, sample_ns / step_ns * (1 - _AIM) / _AIM)
        unit = 10 ** max(0, int(math.log10(needed)) - 1)
        settings.insert(0, str(math.ceil(needed / unit) * unit))
    return f"profiling {percent(share)} (every_n_steps={' or '.join(settings)} gives {_AIM:.0%} in a long run)"


def about_the_costliest_line(analysis: Analysis, said: str) -> str:
    """Returns a sentence on the costliest line of code, or "" if it is cheap or the findings in `said` name it."""
    line, ms = places.costliest(LINE, list(analysis.samples)) or (None, 0)
    if line is None or ms < max(0.1 * (analysis.mean_step["total_ms"] or math.inf), 1):
        return ""
    where = f"{label(line['name'])} in {label(line['function'])}"
    layer = readable_name(analysis, line["layer"])
    return "" if where in said else f"Costliest line: {where}, {layer}: ~{duration(ms)}."
