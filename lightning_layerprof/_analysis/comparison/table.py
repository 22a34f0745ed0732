"""The table of a comparison: a row for each layer, and last the step's."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from ..._data.records import OPAQUE, Sample
from ..analysis import Analysis
from ..tables.cube import known
from ..tables.grid import Grid, Row
from .all_steps import ERROR, StepChange, step_change
from .change import MIN_SAMPLES, MachineSlowdowns, change_of
from .machine import machine_slowdown
from .peaks import comparable_peaks
from .sides import COUNTS, UNKNOWN, absent, sides

STEP = "(step)"
_TIMES = ("baseline_ms", "total_ms", "change_ms", "change", "noise_ms", "tolerance_ms")
COLUMNS = ("name", "type", "status", *_TIMES, *COUNTS)
_UNDECIDED = ("same", "unclear")
_NOTABLE_SLOWDOWN = 1.15
_TOLERANCE = 0.15  # Of the step.


def compare(current: Analysis, baseline: Analysis) -> Grid:
    """Returns the change of each layer since `baseline`, the largest real changes first, and last the step's."""
    for what, analysis in (("The profile", current), ("The baseline", baseline)):
        if not analysis.samples:
            raise ValueError(f"{what} has no samples to compare")
    peaks, of_all_steps = comparable_peaks(current, baseline), step_change(current, baseline)
    has_memory = all(side.total("peak_bytes") is not None for side in (current, baseline))
    new_held, old_held = map(_held_at_peak, peaks[:2] if peaks else (None, None))
    current, baseline = _fully_traced(current), _fully_traced(baseline)
    machine = MachineSlowdowns(machine_slowdown(current, baseline), machine_slowdown(baseline, current))
    new_step, old_step = (
        sides(analysis.step, {}, {STEP: sum(held.values())} if held else {})[STEP]
        for analysis, held in ((current, new_held), (baseline, old_held))
    )
    step = {"name": STEP, "type": None, "_group": None, **change_of(new_step, old_step, machine, None)}
    step["_baseline_peak_bytes"] = known(old_step.counts["change_held_at_peak_bytes"])
    step["_shapes_differ"], step["_all_steps"] = has_memory and not (peaks and peaks[2]), of_all_steps
    step_ms = step["baseline_ms"] or 0
    # A baseline that the machine held back must not loosen the limits that are shares of it.
    step_ms = step["_reference_step_ms"] = max(step_ms / machine.old.of_step, min(step_ms, step["total_ms"] or step_ms))
    types = {row["name"]: row["type"] for side in (baseline, current) for row in side.cube("layer").labels}
    shown_as = _visible_ancestors(current, baseline)

    def changes(merged: Mapping[str, str]) -> dict[str, Row]:
        new, old = sides(current.cube("layer"), merged, new_held), sides(baseline.cube("layer"), merged, old_held)
        found = {}
        for name in new | old:
            row = change_of(new.get(name) or absent(new_step), old.get(name) or absent(old_step), machine, step_ms)
            found[name] = (
                row if name in new and name in old else row | {"status": "added" if name in new else "removed"}
            )
        return found

    group_of = baseline.groups | current.groups
    by_layer = changes(shown_as) | {name: change_of(UNKNOWN, UNKNOWN, machine, step_ms) for name in shown_as}
    # A change in every block can be too small to count in any one of them. One that counts says nothing of the rest.
    pooled = {name: group_of.get(name, name) for name, row in by_layer.items() if row["status"] in _UNDECIDED}
    by_group = changes(pooled | {name: pooled.get(ancestor, ancestor) for name, ancestor in shown_as.items()})
    rows = []
    for name, row in by_layer.items():
        group = group_of.get(name, name)
        if name in pooled and row["_direction"] == by_group.get(group, row)["status"]:
            row["status"] = row["_direction"]
        rows.append({"name": name, "type": types[name], "_group": group, **row})
    rows.sort(key=lambda row: (row["status"] in _UNDECIDED, -abs(row["change_ms"] or 0)))
    _resolve_unclear_step(step, rows)

    counts = f"{len(baseline.data.steps)} samples before and {len(current.data.steps)} after"
    caption = f"A layer's row has the median of its own cost in {counts}."
    if of_all_steps is not None:
        step |= _row_of_all_steps(of_all_steps)
        caption += " The step's row is from the unsampled steps, corrected for other load on the machine."
    if any(side.data.run.is_estimate for side in (current, baseline)):
        caption += " An estimate has no times."
    if min(len(current.data.steps), len(baseline.data.steps)) < MIN_SAMPLES:
        caption += f" Telling a change from noise takes {MIN_SAMPLES} on each side."
    if shown_as:
        caption += " Layers that one run could not see count for their parent in both."
    if "total_ms" in new_step.incomplete | old_step.incomplete:
        caption += " Times that lack some kernels are unclear."
    for run, limits in zip(("new run", "baseline"), machine, strict=True):
        if limits.of_step > _NOTABLE_SLOWDOWN and step["status"] == "unclear":
            caption += f" The machine may have been busier during the {run}, which counts as noise."
    return Grid("layer", COLUMNS, (*rows, step), caption=caption, chosen=COLUMNS)


def _held_at_peak(sample: Sample | None) -> dict[Hashable, float]:
    return {} if sample is None else dict(zip(sample.model.owner_names, sample.owners["held_at_peak"], strict=True))


def _row_of_all_steps(found: StepChange) -> Row:
    change, before = found.change, found.baseline_ms
    status = "same" if abs(change) <= _TOLERANCE - ERROR else "unclear"
    if found.least_change > _TOLERANCE - ERROR or (1 + change) / min(1, found.sizes) ** 2 < 1 - _TOLERANCE:
        status = "slower" if change > 0 else "faster"
    times = (before, found.total_ms, change * before, change, ERROR * before, _TOLERANCE * before)
    return {"status": status, **dict(zip(_TIMES, times, strict=True))}


def _resolve_unclear_step(step: Row, layers: list[Row]) -> None:
    """Marks an unclear step as slower or faster if its layers have certainly changed by enough."""
    if step["status"] != "unclear" or step["noise_ms"] is None or abs(step["change_ms"]) <= step["tolerance_ms"]:
        return
    certain = sum(row["_rate"] * row["_certain_ms"] for row in layers if row["status"] not in _UNDECIDED)
    if certain * step["change_ms"] > 0 and abs(certain) > step["tolerance_ms"]:
        step["status"] = "slower" if certain > 0 else "faster"


def _fully_traced(analysis: Analysis) -> Analysis:
    """Returns the analysis without the samples that lost kernels, if enough are left."""
    data = replace(analysis.data, samples=tuple(s for s in analysis.samples if not s.facts.lost_launches))
    return Analysis(data) if len(data.samples) < len(analysis.samples) and len(data.steps) >= MIN_SAMPLES else analysis


def _visible_ancestors(current: Analysis, baseline: Analysis) -> dict[str, str]:
    """Maps each layer that either profile could not see to the ancestor that has its costs."""
    hidden = dict.fromkeys(
        sample.model.layers[index].name
        for sample in (*current.samples, *baseline.samples)
        for index in np.flatnonzero(np.asarray(sample.owners["flags"])[: len(sample.model.layers)] & OPAQUE)
    )
    parents, found = baseline.parents | current.parents, {}
    for name in hidden.keys() & parents.keys():
        found[name] = parents[name]
        while found[name] in hidden and found[name] in parents:
            found[name] = parents[found[name]]
    return dict(sorted(found.items()))


def changed_rows(grid: Grid) -> list[Row]:
    """Returns the step's row, and then those of the layers in which something changed, or may have."""
    *layers, step = grid.rows

    def changed(row: Row) -> bool:
        in_time = row["change_ms"] or row["noise_ms"] if row["status"] == "unclear" else row["status"] != "same"
        return bool(in_time or row["change_flops"] or row["change_activation_bytes"])

    return [step, *filter(changed, layers)]
