"""Rules about the time of a typical step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._data.records import BRACKETS, OUTSIDE
from ..._data.units import amount, duration, label, percent
from ..ranks import rank_spread
from ..tables.cube import ratio
from .rules import MORE_WORKERS, NOTICEABLE_MS, RULES, RUN_RULES, WORTH_SAVING, Evidence, Hit, rule


@rule("input-bound")
def _input_bound(run: Evidence) -> Iterator[Hit]:
    """For a trace, or a run too short for the timer's rule of this name."""
    waited = run.total("data_ms")
    if any(MORE_WORKERS in hit.message for hit in RUN_RULES["input-bound"](run.analysis)):
        return
    if waited >= 0.2 * run.step_ms and run.matters(waited):
        yield run.hit("(data)", f"Each step waits {duration(waited)} for its batch. {MORE_WORKERS}", waited)


@rule("overhead-bound")
def _overhead_bound(run: Evidence) -> Iterator[Hit]:
    """Only groups of short operators count, or else many views would pass for the cost of one large product."""
    counts, ms = run.own("_model_operators", "group"), run.model_ms("group")
    are_short = ms < counts * (0.02 if run.on_gpu else 0.025)
    operators, spent = float(counts[are_short].sum()), float(ms[are_short].sum())
    lost = run.total("idle_ms") if run.on_gpu else spent
    if operators >= 500 and lost >= (0.3 if run.on_gpu else 0.2) * run.step_ms and run.matters(lost):
        layer, each = run.names("group")[int(np.where(are_short, counts, 0).argmax())], spent / operators
        if layer == BRACKETS[OUTSIDE] and any(RULES["outside-layers"](run)):  # That one names the line.
            return
        evidence = (
            f"{operators:,.0f} operators take {duration(each)} each on average, most of them in {run.named(layer)}"
        )
        other = (
            ', or torch.compile(mode="reduce-overhead")'
            if run.on_gpu
            else ""
            if run.is_compiled
            else ", or torch.compile"
        )
        advice = f"Try a larger batch{other}."
        yield run.hit(layer, f"{evidence}, so starting them outweighs their work. {advice}", lost)


@rule("slow-layer")
def _slow_layer(run: Evidence) -> Iterator[Hit]:
    """Its like are the layers of its type that do about as much arithmetic for each byte."""
    cube = run.analysis.cube("layer")
    ms, flops, intensity = run.model_ms(), run.own("_model_flops"), run.own("intensity")
    # In its fastest sample too, or else it was merely interrupted.
    fastest = cube.reduced("_model_ms", "min")
    rates, types = ratio(flops, ms), np.array([row["type"] or "" for row in cube.labels])
    estimated = cube.estimated.get("forward_ms", np.zeros(len(ms), bool))
    for index in np.flatnonzero((ms >= WORTH_SAVING * run.step_ms) & (flops > 0) & ~estimated):
        alike = (types == types[index]) & (intensity > intensity[index] / 2) & (intensity < intensity[index] * 2)
        alike[index] = False
        if not types[index] or alike.sum() < 2:
            continue
        usual = float(np.median(rates[alike]))
        expected = flops[index] / usual
        if fastest[index] > 3 * expected and run.matters(ms[index] - expected):
            name = run.names()[index]
            evidence = (
                f"{run.named(name)} runs at {amount(1000 * rates[index], 'FLOP/s')}, and {alike.sum()} similar "
                f"{label(types[index])} layers at {amount(1000 * usual, 'FLOP/s')}."
            )
            yield run.hit(
                name, f"{evidence} Look for hooks, copies or unusual sizes in its operators.", ms[index] - expected
            )


@rule("optimizer-time")
def _optimizer_time(run: Evidence) -> Iterator[Hit]:
    spent = run.total("optimizer_ms")
    if spent >= 0.4 * run.step_ms and spent >= 5 * NOTICEABLE_MS:
        layer = run.largest(run.own("optimizer_ms", "group"), "group")
        fused = any(op.startswith("aten::_fused_") for op in run.analysis.latest.ops)
        advice = (
            "Try a larger batch or gradient accumulation."
            if fused
            else "Pass fused=True to the optimizer if it has that option, or else try a larger batch."
        )
        evidence = (
            f"The optimizer takes {percent(spent / run.step_ms)} of the step, most of all for {run.named(layer)}."
        )
        yield run.hit(layer, f"{evidence} {advice}", spent)


@rule("host-sync")
def _host_sync(run: Evidence) -> Iterator[Hit]:
    syncs = np.where(np.isin(run.names("group"), BRACKETS), 0, run.own("_syncs", "group"))
    idle = run.total("idle_ms")
    if run.on_gpu and np.nansum(syncs) > 0 and idle >= WORTH_SAVING * run.step_ms:
        layer = run.largest(syncs, "group")
        evidence = f"{run.named(layer)} waits for the GPU or copies to or from it {np.nanmax(syncs):,.0f} times a step."
        advice = "Look for .item(), .cpu(), boolean masks and tensors made on the CPU."
        # Without the waits, the host works while the device does. That hides the shorter of the two.
        yield run.hit(layer, f"{evidence} {advice}", min(idle, run.step_ms - idle))


@rule("straggler")
def _straggler(run: Evidence) -> Iterator[Hit]:
    spread = rank_spread(run.analysis.data)
    if spread is not None and (slow := spread.straggler) is not None:
        evidence = (
            f"Rank {slow.rank} works {duration(slow.lag_ms)} longer than the others, "
            f"{duration(min(slow.layer_lag_ms, slow.lag_ms))} of it in {run.named(slow.layer)}."
        )
        # If its extra work is shared out, each rank gets a part of it.
        saving = slow.lag_ms * (1 - 1 / len(spread.busy_ms))
        yield run.hit(slow.layer, f"{evidence} Look at its device and the sizes of its batches.", saving)
