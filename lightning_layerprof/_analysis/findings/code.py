"""Rules about time in the user's own code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._data.records import BRACKETS, CALLBACK, CALLBACKS_OWNER, LINE, OUTSIDE, Sample
from ..._data.units import duration, label, percent
from ..tables import places
from .rules import NOTICEABLE_MS, Evidence, Hit, rule


def at_line(samples: Sequence[Sample], owner: int | None, whole_ms: float, least_share: float) -> str:
    """Returns such as ", ~48 ms of it at train.py:41 in training_step", if one line has that share of `whole_ms`."""
    found = places.costliest(LINE, list(samples), owner)
    if found is None or found[1] < least_share * whole_ms:
        return ""
    part = "nearly all" if found[1] >= 0.95 * whole_ms else f"~{duration(found[1])}"
    return f", {part} of it at {label(found[0]['name'])} in {label(found[0]['function'])}"


def _large(run: Evidence, owner: int, share: float) -> float:
    """The time of a bracket, or 0 if it is small. A GPU shows the host's time only as idle time."""
    row = run.names().index(BRACKETS[owner])
    ms = float(run.own("total_ms")[row])
    ms = max(ms, min(float(run.own("host_ms")[row]), run.total("idle_ms"))) if run.on_gpu else ms
    return ms if ms >= max(share * run.step_ms, 5 * NOTICEABLE_MS) else 0


@rule("outside-layers")
def _outside_layers(run: Evidence) -> Iterator[Hit]:
    # A trace has no lines to name, and no layers at all if it lacks their ranges.
    if run.analysis.latest.model.parameters is not None and (ms := _large(run, OUTSIDE, 0.25)):
        line = at_line(run.analysis.samples, OUTSIDE, ms, 0.1)
        evidence = f"{percent(min(1, ms / run.step_ms))} of the step is outside any layer{line}."
        advice = "Replace Python loops there with tensor operations, and move file or network access out of the step."
        yield run.hit(BRACKETS[OUTSIDE], f"{evidence} {advice}", ms)


@rule("callbacks")
def _callbacks(run: Evidence) -> Iterator[Hit]:
    if ms := _large(run, CALLBACKS_OWNER, 0.15):
        samples = list(run.analysis.samples)
        evidence = f"Callbacks take {percent(min(1, ms / run.step_ms))} of the step"
        if (found := places.costliest(CALLBACK, samples)) is not None:
            evidence += f", most of all {label(found[0]['name'])}"
        evidence += at_line(samples, CALLBACKS_OWNER, ms, 0.25)
        yield run.hit(BRACKETS[CALLBACKS_OWNER], f"{evidence}. Try running that less often.", ms)
