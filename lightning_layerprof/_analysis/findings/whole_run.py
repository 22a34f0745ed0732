"""Rules about the run as a whole: its waits for data, its stalls, and its stages."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._data.records import (
    BRACKETS,
    DATA_OWNER,
    EPOCHS_FIRST,
    EXPECTED_SLOW,
    GC_FREEZE,
    NO_WORKERS,
    OUTSIDE,
    PERSISTENT_WORKERS,
    PROFILER,
    SLOW,
    TRAIN,
    UNATTRIBUTED,
)
from ..._data.units import duration, percent
from ..analysis import Analysis
from ..names import readable_name
from ..tables.cube import Array
from ..tables.whole_run import steps_of, typical_steps
from .code import at_line
from .rules import MORE_WORKERS, NOTICEABLE_MS, WORTH_SAVING, Hit, run_rule, saves

_STALL_MS = 250
_LEAST_STEPS = 3
_LISTED = 3
_NEGLIGIBLE_WAIT = 0.05  # As a share of the time that slow steps lost. Up to this, the data loader is ruled out.


@run_rule("input-bound")
def _input_bound(analysis: Analysis) -> Iterator[Hit]:
    """The timer has every step's wait. With several workers only some steps wait, and a sample may miss those."""
    steps = typical_steps(analysis.whole.timing, TRAIN) if analysis.stage == TRAIN else {}
    if not steps or (steps["data_ns"] < 0).all():
        return
    total_ms, waits = steps["ns"].sum() / 1e6, np.maximum(steps["data_ns"], 0) / 1e6
    starts_epoch, data = steps["flags"] & EPOCHS_FIRST != 0, BRACKETS[DATA_OWNER]
    stride, within = analysis.whole.timing.stride, waits[~starts_epoch]
    restarts = np.maximum(waits[1:][starts_epoch[1:]] - (within.mean() if len(within) else 0), 0)
    if len(restarts) > 1 and restarts.sum() >= max(2 * WORTH_SAVING * total_ms, _STALL_MS):
        lost, share = duration(stride * restarts.sum()), restarts.sum() / total_ms
        evidence = f"The {stride * len(restarts)} later epochs waited {lost} for their first batches."
        advice = "A DataLoader starts its workers again for each epoch, so give it persistent_workers=True."
        if {NO_WORKERS, PERSISTENT_WORKERS} & {*analysis.whole.run.switched_on}:
            advice = "Restarting workers is not the cause, so look at what the dataset does as an epoch begins."
        yield Hit(data, f"{evidence} {advice} {saves(lost, share, 'training')}", share)
    # One stall is no reason for more workers, so the waits must be there in each third of the run.
    usual = steps["flags"] & (EPOCHS_FIRST | EXPECTED_SLOW) == 0  # Starting workers or compiling can take very long.
    thirds = zip(np.array_split(waits[usual], 3), np.array_split(steps["ns"][usual] / 1e6, 3), strict=True)
    is_regular = usual.sum() >= _LEAST_STEPS and all(wait.sum() >= 0.2 * ms.sum() for wait, ms in thirds)
    if is_regular and within.mean() >= NOTICEABLE_MS:
        lost, share = duration(stride * within.sum()), within.sum() / total_ms
        evidence = f"All through the run, steps waited for their batches. {MORE_WORKERS}"
        yield Hit(data, f"{evidence} {saves(lost, share, 'training')}", share)


@run_rule("slow-steps")
def _slow_steps(analysis: Analysis) -> Iterator[Hit]:
    """One finding for each cause that the timer can tell apart."""
    steps = steps_of(analysis.whole.timing, TRAIN) if analysis.stage == TRAIN else {}
    if not steps or not (is_slow := steps["flags"] & SLOW != 0).any():
        return
    waited = np.clip(steps["data_ns"] - np.median(steps["data_ns"][~is_slow]), 0, steps["lost_ns"])
    collected = np.clip(steps.get("gc_ns", waited * 0), 0, steps["lost_ns"])
    by_collector = is_slow & (collected >= steps["lost_ns"] / 2)
    by_data = is_slow & ~by_collector & (waited >= steps["lost_ns"] / 2)
    paused, wait = (duration(ns[chosen].sum() / 1e6) for ns, chosen in ((collected, by_collector), (waited, by_data)))
    advice = "Try gc.freeze() once the model and the data are loaded."
    if GC_FREEZE in analysis.whole.run.switched_on:
        advice = "Try raising its thresholds with gc.set_threshold()."
    cause = f"as Python's garbage collector paused them for {paused} in all. {advice}"
    yield from _stalls(analysis, steps, by_collector, (BRACKETS[OUTSIDE], cause), may_use_sample=False)
    recurs = all(third.any() for third in np.array_split(by_data, 3))
    if not (recurs and any(MORE_WORKERS in hit.message for hit in _input_bound(analysis))):
        cause = f"as the wait for (data) grew by {wait} in all. Look at what the dataset does for those batches."
        yield from _stalls(analysis, steps, by_data, (BRACKETS[DATA_OWNER], cause))
    others = is_slow & ~by_collector & ~by_data
    about_data = "but not because of the data loader, " if (steps["data_ns"] >= 0).any() else ""
    if (wait_ns := waited[others].sum()) > _NEGLIGIBLE_WAIT * steps["lost_ns"][others].sum():
        about_data = f"but the wait for (data) grew by only {duration(wait_ns / 1e6)} in all, "
    cause = f"{about_data}and none was sampled. To find the cause, pass those steps as at_steps in the next run."
    yield from _stalls(analysis, steps, others, (BRACKETS[UNATTRIBUTED], cause))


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
    layer, cause = (
        _grown_in_sample(analysis, set(numbers.tolist()), took - usual) if may_use_sample else None
    ) or by_timer
    each = " each" * (len(numbers) > 1)
    evidence = f"{which} took {duration(took)}{each} instead of {duration(usual)}, {cause}"
    yield Hit(layer, f"{evidence} {saves(duration(lost.sum()), share, 'training')}", share)


def _grown_in_sample(analysis: Analysis, slow_steps: set[int], lost_ms: float) -> tuple[str, str] | None:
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
    name, grown = str(slow.keys[int(growth.argmax())]), min(float(growth.max()), lost_ms)
    if grown < 0.1 * _STALL_MS:
        return None  # The wait came before the sample began.
    names = sample.model.owner_names
    line = at_line([sample], names.index(name) - len(names) * (name in BRACKETS), grown, 0.5)
    cause = f"as {readable_name(analysis, name)} took {duration(grown)} longer{line}."
    return name, f"{cause} That was seen in step {sample.step}, so look at what happens there."


@run_rule("validation-time")
def _validation_time(analysis: Analysis) -> Iterator[Hit]:
    stage_ns = analysis.whole.timing.stage_ns
    ms = stage_ns.get("validate", 0) / 1e6
    share, ours = (ns / max(1, sum(stage_ns.values())) for ns in (1e6 * ms, stage_ns.get(PROFILER, 0)))
    if analysis.stage != TRAIN or not stage_ns.get(TRAIN) or share < 0.2 * (1 - ours) or ms < _STALL_MS:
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
        evidence += f", and {readable_name(validation, layer)} takes {percent(own.max() / whole)} of each batch"
    yield Hit(
        layer, f"{evidence}. Try validating less often, or on fewer batches. That saves at most {duration(ms)}.", share
    )
