"""Rules about the run as a whole: how it ended, its stalls, and its stages."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np

from ..._data.records import BRACKETS, DATA_OWNER, PROFILER, SLOW, TRAIN, UNATTRIBUTED, OutOfMemory
from ..._data.units import duration, label, percent, shapes, size
from ..analysis import Analysis
from ..names import readable_name
from ..plan import CannotPlanError, Planner
from ..tables.cube import Array
from ..tables.whole_run import steps_of
from .code import at_line
from .rules import WORTH_SAVING, Hit, run_rule

_STALL_MS = 250
_LISTED = 3


@run_rule("out-of-memory")
def _out_of_memory(analysis: Analysis) -> Iterator[Hit]:
    if (report := analysis.whole.run.out_of_memory) is None:
        return
    texts = [f"Out of memory {_whereabouts(report)}."]
    sampled = list(dict.fromkeys(s.batch for s in analysis.whole.samples if s.stage == report.stage and s.batch))
    if report.batch:
        others = "; ".join(shapes(list(batch)) for batch in sampled[-_LISTED:])
        beside = "" if not sampled else ", as in the samples" if sampled == [report.batch] else f" (sampled: {others})"
        texts.append(f"The batch was {shapes(list(report.batch))}{beside}.")
    if report.allocated is not None and report.reserved is not None:
        texts.append(f"{size(report.allocated)} were allocated, of {size(report.reserved)} reserved.")
        if report.allocated < 0.8 * report.reserved:
            texts.append("So much is unused that PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may help.")
    if report.holders:
        texts.append(f"Held by {_sizes(report.holders)}; as {_sizes(report.by_kind)}.")
    texts.append(_way_out(analysis, report))
    yield Hit(BRACKETS[UNATTRIBUTED] if report.layer is None else report.layer, " ".join(texts), math.inf)


def _way_out(analysis: Analysis, report: OutOfMemory) -> str:
    if report.stage != TRAIN:
        return "Try a smaller batch there."
    with contextlib.suppress(CannotPlanError):
        planner = Planner(analysis.whole)
        sampled, planned = planner.predict(None), planner.predict(None, planner.worthwhile())
        if planned.peak_bytes < 0.9 * sampled.peak_bytes:
            return (
                f"Checkpointing {planner.names.in_words(planned.layers)} would take the sampled peak from "
                f"{size(sampled.peak_bytes)} to {size(planned.peak_bytes)}. layerprof plan finds what fits."
            )
        return "Try a smaller batch: layerprof plan finds what fits."
    return "Try a smaller batch, or checkpointing."


def _whereabouts(report: OutOfMemory) -> str:
    step = "step" if report.stage == TRAIN else f"{report.stage} batch"
    when = "between steps" if report.step is None else f"at {step} {report.step}"
    if report.layer is not None:
        return f"{when} in {label(report.layer)} ({report.phase})"
    if report.phase == "backward":
        return f"{when} in backward, where the layer cannot be known"
    return f"{when} outside any layer" + (f" ({report.phase})" if report.phase else "")


def _sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{label(name)} {size(nbytes)}" for name, nbytes in list(sizes.items())[:_LISTED])


@run_rule("slow-steps")
def _slow_steps(analysis: Analysis) -> Iterator[Hit]:
    timing = analysis.whole.timing
    steps = steps_of(timing, TRAIN) if analysis.stage == TRAIN else {}
    if not steps or not (is_slow := steps["flags"] & SLOW != 0).any():
        return
    numbers, lost = steps["step"][is_slow], steps["lost_ns"][is_slow] / 1e6
    stalls = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers) != 1) + 1)
    stalls.sort(key=lambda stall: -lost[stall].sum())
    share = min(1.0, 1e6 * lost.sum() / max(timing.stage_ns.get(TRAIN, 0), 1))
    is_chronic = lost.sum() >= 4 * _STALL_MS and share >= 2 * WORTH_SAVING
    if share < WORTH_SAVING or (lost[stalls[0]].sum() < _STALL_MS and not is_chronic):
        return
    spans = [f"{numbers[s[0]]}" + f" to {numbers[s[-1]]}" * (len(s) > 1) for s in sorted(stalls[:_LISTED], key=min)]
    more = sum(map(len, stalls[_LISTED:]))
    which = f"Step{'s' * (len(numbers) > 1)} {', '.join(spans)}" + f" and {more:,} more" * bool(more)
    took = float(np.median(steps["ns"][is_slow])) / 1e6
    usual = float(np.median(steps["ns"][is_slow] / 1e6 - lost))
    layer, cause = _grown_in_sample(analysis, set(numbers.tolist())) or _grown_on_clock(steps, is_slow, lost.sum())
    evidence = f"{which} took {duration(took)} in place of {duration(usual)}, {cause}"
    yield Hit(layer, f"{evidence} Saves at most {duration(lost.sum())} ({percent(share)} of training).", share)


def _grown_in_sample(analysis: Analysis, slow_steps: set[int]) -> tuple[str, str] | None:
    caught = [s for s in analysis.whole.samples if s.stage == TRAIN and s.step in slow_steps and "ns" in s.work]
    if not caught or not analysis.samples:
        return None
    sample = max(caught, key=lambda s: (s.rank == caught[0].rank, sum(s.work["ns"])))
    slow, usual = Analysis(analysis.whole, TRAIN, sample.rank, sample.step).cube("layer"), analysis.cube("layer")
    usual_ms = dict(zip(usual.keys, np.nan_to_num(usual.reduced("total_ms", "median")), strict=True))
    growth = np.nan_to_num(slow.reduced("total_ms")) - [usual_ms.get(name, 0) for name in slow.keys]
    if slow.keys[int(growth.argmax())] == "(idle)":  # The device waited for the host.
        usual_ms = dict(zip(usual.keys, np.nan_to_num(usual.reduced("host_ms", "median")), strict=True))
        growth = np.nan_to_num(slow.reduced("host_ms")) - [usual_ms.get(name, 0) for name in slow.keys]
    name, grown = str(slow.keys[int(growth.argmax())]), float(growth.max())
    if grown < 0.1 * _STALL_MS:
        return None  # The wait came before the sample began.
    names = sample.model.owner_names
    line = at_line([sample], names.index(name) - len(names) * (name in BRACKETS), grown / 2)
    cause = f"as {readable_name(analysis, name)} grew by {duration(grown)}{line}."
    return name, f"{cause} table(step={sample.step}) shows one of them."


def _grown_on_clock(steps: dict[str, Array], is_slow: Array, lost_ms: float) -> tuple[str, str]:
    waits = steps["data_ns"] / 1e6
    if (waits[is_slow] < 0).all():
        return BRACKETS[UNATTRIBUTED], "and none was sampled. at_steps can sample them in the next run."
    waited = float(np.maximum(waits[is_slow] - np.median(waits[~is_slow]), 0).sum())
    if waited >= lost_ms / 2:
        return BRACKETS[DATA_OWNER], f"as the wait for (data) grew by {duration(waited)} in all. Look at the loader."
    return BRACKETS[UNATTRIBUTED], "not for want of data, and none was sampled. at_steps can sample them next time."


@run_rule("validation-time")
def _validation_time(analysis: Analysis) -> Iterator[Hit]:
    stage_ns = analysis.whole.timing.stage_ns
    ms = stage_ns.get("validate", 0) / 1e6
    share = 1e6 * ms / max(1, sum(stage_ns.values()) - stage_ns.get(PROFILER, 0))
    if analysis.stage != TRAIN or not stage_ns.get(TRAIN) or share < 0.2 or ms < _STALL_MS:
        return
    validation, layer = Analysis(analysis.whole, "validate"), BRACKETS[UNATTRIBUTED]
    evidence = f"Validation takes {percent(share)} of the run"
    steps = steps_of(analysis.whole.timing, "validate")
    if steps and steps["data_ns"].sum() > steps["ns"].sum() / 2:
        layer, evidence = BRACKETS[DATA_OWNER], f"{evidence}, most of it waiting for (data)"
    elif validation.samples and (whole := validation.total("total_ms")):
        cube = validation.cube("group")
        own = np.nan_to_num(cube.reduced("total_ms"))
        layer = str(cube.keys[int(own.argmax())])
        evidence += f", and {readable_name(validation, layer)} {percent(own.max() / whole)} of a batch"
    yield Hit(
        layer, f"{evidence}. Try validating less often, or on fewer batches. Saves at most {duration(ms)}.", share
    )
