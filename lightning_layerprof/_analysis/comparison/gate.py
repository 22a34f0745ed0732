"""Checks a comparison against the limits that CI has set."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from ..._data import units
from ..tables.grid import Grid, Row
from .all_steps import ERROR, LEAST_STEPS, StepChange
from .change import MIN_SAMPLES
from .table import STEP

_NAMED = 5
_LEAST_CERTAIN = 0.1  # Now and then two processes of the same code differ by this much beyond the usual error.


class Verdict(NamedTuple):
    """Holds the result of checking time or memory against its threshold."""

    check: Literal["time", "memory"]
    threshold_percent: float
    # `unclear` is too noisy to say, and `unknown` was not measured, or is a slowdown that is not confirmed.
    result: Literal["passed", "failed", "unclear", "unknown"]
    reason: str
    names: tuple[str, ...] = ()  # The layers, or groups of them, that are to blame: the most first.

    @property
    def message(self) -> str:
        """Returns the reason, followed by the first few layers that are to blame."""
        more = f" and {len(self.names) - _NAMED} more" if len(self.names) > _NAMED else ""
        listed = ", ".join(map(units.label, self.names[:_NAMED]))
        return f"{self.reason}: {listed}{more}" if listed else self.reason


def judge(grid: Grid, time_percent: float | None, memory_percent: float | None) -> list[Verdict]:
    """Returns a verdict on a comparison for each threshold that is given."""
    checks = ((_time, time_percent), (_memory, memory_percent))
    return [check(grid, percent) for check, percent in checks if percent is not None]


def _time(grid: Grid, percent: float) -> Verdict:
    *layers, step = grid.rows
    if step["noise_ms"] is None or not step["_reference_step_ms"]:
        needs = f"needs {MIN_SAMPLES} timed samples in each run, with no kernel lost"
        return Verdict("time", percent, "unknown", f"To tell a change from noise, --threshold {needs}")
    allowed, limit = percent / 100 * step["_reference_step_ms"], f"{percent:g}% of the step"
    of_all_steps: StepChange | None = step["_all_steps"]
    slower = (row for row in (layers if of_all_steps else grid.rows) if row["status"] in ("slower", "added"))
    names = _groups_above(allowed, slower, lambda row: row["_rate"] * (row["change_ms"] or 0))
    if of_all_steps is not None:
        return _by_all_steps(of_all_steps, percent, names)
    if names:
        return Verdict("time", percent, "failed", f"slower by more than {limit}", names)
    if (step["change_ms"] or 0) > allowed:
        measured = f"the step measures {units.percent(step['change'])} slower, but the machine may be the cause"
        advice = f"Record both runs again, with 15 samples and {5 * LEAST_STEPS} steps or more"
        return Verdict("time", percent, "unknown", f"{measured}. {advice}")
    worst = max(row["_rate"] * (row["_worst_ms"] or 0) for row in grid.rows)
    if worst > allowed:
        possible = units.percent(worst / step["_reference_step_ms"])
        return Verdict("time", percent, "unclear", f"a slowdown of up to {possible} of the step is not ruled out")
    return Verdict("time", percent, "passed", f"nothing is slower by more than {limit}")


def _by_all_steps(found: StepChange, percent: float, slower_layers: tuple[str, ...]) -> Verdict:
    allowed, limit = percent / 100, f"{percent:g}% of the step"
    if found.least_change > max(allowed, _LEAST_CERTAIN):
        return Verdict("time", percent, "failed", f"slower by more than {limit}", (*slower_layers, STEP))
    if slower_layers:
        return Verdict("time", percent, "failed", f"slower by more than {limit}", slower_layers)
    again = "Record both runs again on a quiet machine, one right after the other"
    if abs(found.sizes - 1) > max(allowed, ERROR) / 2:
        sizes = f"the batches of the two runs differ by {units.percent(abs(found.sizes - 1))} in size"
        return Verdict("time", percent, "unknown", f"{sizes}. Record both with the same data and seed")
    if found.change > allowed:
        measured = f"the step measures {units.percent(found.change)} slower, which is within the noise of two runs"
        return Verdict("time", percent, "unknown", f"{measured}. {again}")
    if found.has_more_slow_steps:
        return Verdict(
            "time", percent, "unknown", f"the fastest steps are as fast as before, but more are slow. {again}"
        )
    reason = f"the step is not slower by more than {percent:g}%"
    if found.by_clock > 1 + allowed:
        reason += (
            f". By the clock it took {units.percent(found.by_clock - 1)} longer, as the machine was busier or slower"
        )
    return Verdict("time", percent, "passed", reason)


def _memory(grid: Grid, percent: float) -> Verdict:
    *layers, step = grid.rows
    before, growth = step["_baseline_peak_bytes"], step["change_held_at_peak_bytes"]
    if step["_shapes_differ"] and (growth is None or 100 * growth <= percent * before):
        why = "the runs cannot be compared, as batches of other shapes were sampled"
        return Verdict("memory", percent, "unknown", f"{why}. Record both with the same data and seed")
    if growth is None:
        return Verdict("memory", percent, "unknown", "--memory-threshold needs a recording of memory in each run")
    peaks = f"from {units.size(before)} to {units.size(before + growth)}"
    if 100 * growth <= percent * before:
        return Verdict("memory", percent, "passed", f"the memory peak, {peaks}, rose by no more than {percent:g}%")
    names = _groups_above(0, layers, lambda row: max(row["change_held_at_peak_bytes"] or 0, 0))
    return Verdict("memory", percent, "failed", f"the memory peak, {peaks}, rose by more than {percent:g}%", names)


def _groups_above(limit: float, rows: Iterable[Row], amount: Callable[[Row], float]) -> tuple[str, ...]:
    """Returns the names of the layers whose `amount` exceeds `limit`, the largest first.

    Repeated layers count together, and go by their group's name if several contribute. The step comes last.
    """
    groups: dict[str | None, list[Row]] = defaultdict(list)
    for row in filter(amount, rows):
        groups[row["_group"]].append(row)
    totals = {group: sum(map(amount, members)) for group, members in groups.items()}
    above = sorted((group for group in groups if totals[group] > limit), key=lambda g: (g is None, -totals[g]))
    return tuple(groups[group][0]["name"] if len(groups[group]) == 1 else str(group) for group in above)
