"""The figures of the run and of the model as a whole, each under a heading, for the summary and the web view."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .._analysis.analysis import Analysis
from .._analysis.basis import has_device_times
from .._analysis.names import readable_name
from .._analysis.overview import run_phases
from .._analysis.tables import places
from .._analysis.tables.headroom import is_peak_measured
from .._analysis.tables.whole_run import overhead, step_times
from .._data.records import LINE, PROFILER, TRAIN
from .._data.units import amount, duration, label, percent, readable, size
from .readable import about_ranks

_TOO_COSTLY, _AIM = 0.02, 0.01
_LISTED = 3
_NEGLIGIBLE = 0.005  # Of the step.


def run_facts(analysis: Analysis, said: str = "") -> list[tuple[str, str]]:
    """Returns pairs of a heading and its text. A line of code that the findings in `said` name is left out."""
    phases = [
        (
            "" if number else "Phases",
            f"{each.steps}{f', {each.cause}' * bool(each.cause)}: {each.step_time} a step, peak {each.peak}",
        )
        for number, each in enumerate(run_phases(analysis))
    ]
    facts = [
        *_time(analysis),
        *phases,
        ("Throughput", _throughput(analysis)),
        ("Costliest line", _costliest_line(analysis, said)),
        ("Ranks", about_ranks(analysis)),
        *_work(analysis),
        ("Live tensors", _live_tensors(analysis)),
    ]
    return [(heading, text) for heading, text in facts if text]


def _time(analysis: Analysis) -> Iterator[tuple[str, str]]:
    timing = analysis.whole.timing
    if (times := step_times(timing, analysis.stage)) is None:
        return
    whose = " on rank 0" * (analysis.whole.run.world_size > 1)
    slowest = f"slowest {duration(times.slowest_ms)} (step {times.slowest_step})"
    yield (
        "All steps",
        f"{times.steps:,}{whose}: median {duration(times.median_ms)}, p95 {duration(times.p95_ms)}, {slowest}",
    )
    wall = sum(timing.stage_ns.values())
    parts = sorted(timing.stage_ns.items(), key=lambda part: -part[1])
    shares = [f"{name} {percent(ns / wall)}" for name, ns in parts if ns >= 0.01 * wall and name != PROFILER]
    yield "Run time", f"{duration(wall / 1e6)}{whose}: {', '.join([*shares, _our_cost(analysis)])}"


def _our_cost(analysis: Analysis) -> str:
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


def _throughput(analysis: Analysis) -> str:
    rates = [f"{amount(rate)} {unit}/s" for unit in ("items", "tokens") if (rate := analysis.total(f"{unit}_per_s"))]
    text = ", ".join(rates) + " on rank 0" * (bool(rates) and analysis.whole.run.world_size > 1)
    padding = analysis.total("padding")
    return text if padding is None else f"{text}{'; ' * bool(text)}{percent(padding)} of the tokens are padding"


def _costliest_line(analysis: Analysis, said: str) -> str:
    line, ms = places.costliest(LINE, list(analysis.samples)) or (None, 0)
    if line is None or ms < max(0.1 * (analysis.mean_step["total_ms"] or math.inf), 1):
        return ""
    where = f"{label(line['name'])} in {label(line['function'])}"
    return (
        "" if where in said else f"~{duration(ms)} at {where}, most of it in {readable_name(analysis, line['layer'])}"
    )


def _work(analysis: Analysis) -> Iterator[tuple[str, str]]:
    step, on_gpu = analysis.mean_step, has_device_times(analysis)
    if step["total_flops"] is not None:
        yield (
            "Arithmetic",
            f"{readable(step, 'total_macs')} MACs, {readable(step, 'total_flops')} FLOPs (2 x MACs + elementwise)",
        )
    if step["flops_per_s"]:
        peak = "measured top speed" if is_peak_measured(analysis.data.run) else "top speed"
        share = f", {readable(step, 'utilization')} of the {peak}" * ((step["utilization"] or 0) >= 0.001)
        ideal = f"; ideal step {readable(step, 'ideal_ms')}" * bool(
            step["ideal_ms"] and step["headroom_ms"] is not None
        )
        yield "Speed", f"{readable(step, 'flops_per_s')}{' while busy' * on_gpu}{share}{ideal}"
    if on_gpu:
        parts = [f"host {readable(step, 'host_ms')}", f"kernels {readable(step, 'device_ms')}"]
        for column, what in (("overlap_ms", "overlapped"), ("hidden_communication_ms", "of communication hidden")):
            if step[column] and step[column] >= _NEGLIGIBLE * step["total_ms"]:
                parts.append(f"{duration(step[column])} {what}")
        yield "Host and GPU", ", ".join(parts)
    if step["params"] is not None:
        trained = f", of which {amount(step['trainable_params'])} are trained" * (
            step["trainable_params"] < step["params"]
        )
        yield "Parameters", amount(step["params"]) + trained
    if step["rss_bytes"] is not None and analysis.data.run.device != "meta":
        cpu = "" if step["cpu_percent"] is None else f", CPU {step['cpu_percent']:.0f}%"
        yield "Process", f"{size(step['rss_bytes'])} after a sampled step{cpu}"


def _live_tensors(analysis: Analysis) -> str:
    """After an error or with a leak, the summary has a table of them."""
    run = analysis.whole.run
    if run.census is None or run.leak or run.out_of_memory:
        return ""
    holders = [holder for holder in run.census.holders if holder.tensors][:_LISTED]
    when = "at the end" if run.census.step is None else f"at step {run.census.step}"
    when += " on rank 0" * (run.world_size > 1)
    return f"{when}: {', '.join(f'{label(each.title)} {size(each.nbytes)}' for each in holders)}" * bool(holders)
