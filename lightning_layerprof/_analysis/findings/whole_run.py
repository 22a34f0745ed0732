"""Rules about the run as a whole: how it ended, its stalls, and its stages."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np

from ..._data.records import (
    BRACKETS,
    DATA_OWNER,
    EPOCHS_FIRST,
    KEPT_EXTRA,
    OUTSIDE,
    PROFILER,
    SLOW,
    TRAIN,
    UNATTRIBUTED,
    OutOfMemory,
)
from ..._data.units import duration, label, percent, shapes, size
from ..analysis import Analysis
from ..names import readable_name
from ..plan import CannotPlanError, Planner
from ..tables.cube import Array
from ..tables.whole_run import steps_of
from .code import at_line
from .rules import MORE_WORKERS, NOTICEABLE_MS, WORTH_SAVING, Hit, run_rule

_STALL_MS = 250
_LEAST_STEPS = 3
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


@run_rule("input-bound")
def _input_bound(analysis: Analysis) -> Iterator[Hit]:
    """The timer has every step's wait. With several workers only some steps wait, and a sample may miss those."""
    steps = _typical_steps(analysis)
    if not steps or (steps["data_ns"] < 0).all():
        return
    total_ms, waits = steps["ns"].sum() / 1e6, np.maximum(steps["data_ns"], 0) / 1e6
    starts_epoch, data = steps["flags"] & EPOCHS_FIRST != 0, BRACKETS[DATA_OWNER]
    stride, within = analysis.whole.timing.stride, waits[~starts_epoch]
    restarts = np.maximum(waits[1:][starts_epoch[1:]] - (within.mean() if len(within) else 0), 0)
    if len(restarts) > 1 and restarts.sum() >= max(2 * WORTH_SAVING * total_ms, _STALL_MS):
        lost, share = duration(stride * restarts.sum()), restarts.sum() / total_ms
        evidence = f"The {stride * len(restarts)} later epochs waited {lost} for their first batches."
        advice = "If the DataLoader has workers, they start again each time: try persistent_workers=True."
        yield Hit(data, f"{evidence} {advice} Saves at most {lost} ({percent(share)} of training).", share)
    # One stall is no reason for more workers, so the waits must be there in each third of the run.
    thirds = zip(np.array_split(waits * ~starts_epoch, 3), np.array_split(steps["ns"] / 1e6, 3), strict=True)
    if len(within) >= _LEAST_STEPS and all(wait.sum() >= 0.2 * ms.sum() for wait, ms in thirds):
        mean, share = within.sum() / len(waits), within.sum() / total_ms
        if mean >= NOTICEABLE_MS:
            evidence = f"Steps wait {duration(mean)} on average for their batch. {MORE_WORKERS}"
            yield Hit(data, f"{evidence} Saves at most {duration(mean)} ({percent(share)}).", share)


def _typical_steps(analysis: Analysis) -> dict[str, Array]:
    """Returns the training steps that stand for the run: without those that thinning kept for being unusual."""
    steps = steps_of(analysis.whole.timing, TRAIN) if analysis.stage == TRAIN else {}
    return {name: column[steps["flags"] & KEPT_EXTRA == 0] for name, column in steps.items()}


@run_rule("slow-steps")
def _slow_steps(analysis: Analysis) -> Iterator[Hit]:
    """One finding for each cause that the timer can tell apart."""
    steps = steps_of(analysis.whole.timing, TRAIN) if analysis.stage == TRAIN else {}
    if not steps or not (is_slow := steps["flags"] & SLOW != 0).any():
        return
    waited = np.maximum(steps["data_ns"] - np.median(steps["data_ns"][~is_slow]), 0)
    collected = np.maximum(steps.get("gc_ns", waited * 0), 0)
    by_collector = is_slow & (collected >= steps["lost_ns"] / 2)
    by_data = is_slow & ~by_collector & (waited >= steps["lost_ns"] / 2)
    paused, wait = (duration(ns[chosen].sum() / 1e6) for ns, chosen in ((collected, by_collector), (waited, by_data)))
    unknown = "not for want of data, and " * bool((steps["data_ns"] >= 0).any()) or "and "
    cause = f"as Python's garbage collector paused them for {paused} in all. Try gc.freeze() once the model is built."
    yield from _stalls(analysis, steps, by_collector, (BRACKETS[OUTSIDE], cause), may_use_sample=False)
    recurs = all(third.any() for third in np.array_split(by_data, 3))
    if not (recurs and any(MORE_WORKERS in hit.message for hit in _input_bound(analysis))):
        cause = f"as the wait for (data) grew by {wait} in all. Look at the loader."
        yield from _stalls(analysis, steps, by_data, (BRACKETS[DATA_OWNER], cause))
    cause = f"{unknown}none was sampled. at_steps can sample them in the next run."
    yield from _stalls(analysis, steps, is_slow & ~by_collector & ~by_data, (BRACKETS[UNATTRIBUTED], cause))


def _stalls(
    analysis: Analysis, steps: dict[str, Array], chosen: Array, by_timer: tuple[str, str], may_use_sample: bool = True
) -> Iterator[Hit]:
    """Yields the finding on some slow steps, if they matter. `by_timer` is their layer and cause without a sample."""
    if not chosen.any():
        return
    numbers, lost = steps["step"][chosen], steps["lost_ns"][chosen] / 1e6
    stalls = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers) != 1) + 1)
    stalls.sort(key=lambda stall: -lost[stall].sum())
    share = min(1.0, 1e6 * lost.sum() / max(analysis.whole.timing.stage_ns.get(TRAIN, 0), 1))
    is_chronic = lost.sum() >= 4 * _STALL_MS and share >= 2 * WORTH_SAVING
    if share < WORTH_SAVING or (lost[stalls[0]].sum() < _STALL_MS and not is_chronic):
        return
    spans = [f"{numbers[s[0]]}" + f" to {numbers[s[-1]]}" * (len(s) > 1) for s in sorted(stalls[:_LISTED], key=min)]
    more = sum(map(len, stalls[_LISTED:]))
    which = f"Step{'s' * (len(numbers) > 1)} {', '.join(spans)}" + f" and {more:,} more" * bool(more)
    took = float(np.median(steps["ns"][chosen])) / 1e6
    usual = float(np.median(steps["ns"][chosen] / 1e6 - lost))
    layer, cause = (_grown_in_sample(analysis, set(numbers.tolist())) if may_use_sample else None) or by_timer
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
