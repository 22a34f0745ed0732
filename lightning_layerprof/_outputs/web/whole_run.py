"""The web view's curve of every step, with what a click on one shows, and the run's stages and lines of code."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._analysis.analysis import Analysis
from ..._analysis.tables.cube import Array, reduce
from ..._analysis.tables.whole_run import step_times, steps_of
from ..._analysis.tables.work import phase_ms
from ..._analysis.weights import phases_of
from ..._data.records import PHASES, SAMPLED, SLOW, TRAIN, ProfileData
from ..._data.units import duration, label, percent, readable, size
from ..run_facts import run_facts
from .pieces import link, of_rank_0, parts

_POINTS = 400
_MOST_MARKED = 150  # Of the sampled steps, and of the slow ones.
_ROWS = 5
_LINES = 8


def whole_run(analysis: Analysis) -> dict[str, Any]:
    """Returns the run's figures, its curve of step times, its stages and its costliest lines of code."""
    timing = analysis.whole.timing
    stages = {name: ns / 1e6 for name, ns in sorted(timing.stage_ns.items(), key=lambda part: -part[1])}
    return {
        "title": "The whole run" if stages else "The whole model",
        "facts": run_facts(analysis),
        "curve": _curve(analysis),
        "stages": parts(stages, duration),
        "linesTitle": "The costliest lines of code in the mean step",
        "lines": _lines(analysis),
    }


def _lines(analysis: Analysis) -> list[Any]:
    step_ms = analysis.total("total_ms")
    return [
        (
            label(row["name"]),
            label(row["function"]),
            link(analysis, row["layer"]),
            readable(row, "total_ms"),
            percent(share),
        )
        for row in analysis.table("line").rows[:_LINES]
        if step_ms and (share := row["total_ms"] / step_ms) >= 0.01
    ]


def _curve(analysis: Analysis) -> dict[str, Any] | None:
    steps, times = steps_of(analysis.whole.timing, analysis.stage), step_times(analysis.whole.timing, analysis.stage)
    if times is None or len(steps["step"]) < 2:
        return None
    numbers, ms, flags = steps["step"], steps["ns"] / 1e6, steps["flags"]
    across = np.round((numbers - numbers.min()) / max(np.ptp(numbers), 1), 4).tolist()
    # A first step that compiles would otherwise press all others onto the axis.
    top = float(max(1.2 * np.percentile(ms, 95), ms[flags & SLOW != 0].max(initial=0), 1e-6))
    up = np.round(np.minimum(ms / top, 1), 4).tolist()
    sampled = _sampled_steps(analysis)
    with_sample, slow = np.flatnonzero(np.isin(numbers, list(sampled))), np.flatnonzero(flags & SLOW)
    spread = with_sample[:: -(-len(with_sample) // _MOST_MARKED) or 1]
    marked = sorted({*spread.tolist(), *slow[np.argsort(-ms[slow])[:_MOST_MARKED]].tolist()})
    highest = [int(part[ms[part].argmax()]) for part in np.array_split(np.arange(len(ms)), min(_POINTS, len(ms)))]

    def mark(at: int) -> dict[str, Any]:
        is_slow, number = bool(flags[at] & SLOW), int(numbers[at])
        text = f"Step {number} took {'~' * bool(flags[at] & SAMPLED)}{duration(ms[at])}{of_rank_0(analysis)}"
        text += f", against a median of {duration(times.median_ms)}."
        if steps["data_ns"][at] >= 0:
            text += f" It waited {duration(steps['data_ns'][at] / 1e6)} for data."
        detail = sampled.get(number) or {"about": "It was not sampled.", "phases": [], "rows": [], "lines": []}
        name = f"{'slow ' * is_slow}step {number}"
        return {"at": (across[at], up[at]), "step": str(number), "name": name, "slow": is_slow, "text": text, **detail}

    return {
        "title": f"Time of each step{of_rank_0(analysis)}" + f", cut off at {duration(top)}" * bool(ms.max() > top),
        "ends": (int(numbers.min()), int(numbers.max())),
        "phases": [
            (float(np.interp(first, (numbers.min(), numbers.max()), (0, 1))), f"From step {first}: {cause}")
            for first, cause in (phases_of(analysis.whole) if analysis.stage == TRAIN else ())
        ],
        "top": duration(top),
        "points": [(across[at], up[at]) for at in sorted({*highest, *marked})],
        "marks": [mark(at) for at in marked],
    }


def _sampled_steps(analysis: Analysis) -> dict[int, dict[str, Any]]:
    """Maps each sampled step to its phases, and to the groups that cost most in it, beside their usual cost."""
    rank, cube = analysis.data.ranks[0], analysis.cube("group")
    usual = dict(zip(cube.keys, reduce(cube.values["total_ms"], "median").tolist(), strict=True))
    slow = tuple(s for s in analysis.whole.samples if s.is_extra and (s.stage, s.rank) == (analysis.stage, rank))
    cubes = [cube, Analysis(ProfileData(analysis.data.run, slow)).cube("group")] if slow else [cube]

    whose = f"The rest is of rank {rank}. " * (analysis.whole.run.world_size > 1)

    def rows(names: list[Any], ms: Array) -> list[Any]:
        costliest = [at for at in np.argsort(-np.nan_to_num(ms))[:_ROWS].tolist() if ms[at] > 0]
        return [(link(analysis, names[at]), duration(ms[at]), duration(usual.get(names[at], 0))) for at in costliest]

    return {
        sample.step: {
            "about": whose + (f"Its peak was {size(sample.facts.peak_bytes)}." if sample.facts.peak_bytes else ""),
            "phases": parts(dict(zip(PHASES, np.nan_to_num(phase_ms(sample)).tolist(), strict=True)), duration),
            "rows": rows(each.keys, ms),
            "lines": _lines(Analysis(ProfileData(analysis.data.run, (sample,)))),
        }
        for each in cubes
        for sample, ms in zip(each.samples, each.values["total_ms"], strict=True)
        if sample.rank == rank
    }
