"""A plan: the verdict first, then the peak by kind and phase."""

from __future__ import annotations

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..._analysis.plan import Answer, Planner
from ..._data.units import UNKNOWN, duration, shapes, size
from . import console


def render(planner: Planner, answer: Answer, is_largest: bool, given_memory: int | None) -> RenderableType:
    """Returns what `Plan.show` prints. `given_memory` is the budget as the user gave it."""
    footprint, breakdown = planner.footprint, answer.breakdown
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    sampled = f"a batch of {planner.sampled_batch_size or UNKNOWN} ({shapes(list(footprint.batch)) or 'no tensors'})"
    origin = "in an estimate" if planner.is_estimate else f"at step {footprint.step}"
    needs = f"; needs {size(answer.training_bytes)} of the budget" if answer.memory else ""
    rows = {
        "Checkpoint": planner.names.in_words(answer.layers, limit=None),
        "Peak": f"{size(answer.peak_bytes)}, in {breakdown.phase}{needs}",
        "By phase": ", ".join(f"{phase} {size(nbytes)}" for phase, nbytes in _main_phases(answer)),
        "Other stages": ", ".join(f"{stage} needs {size(needed)}" for stage, needed in answer.other_stages.items()),
        "Step": _time(answer),
        "Based on": f"{size(footprint.facts.peak_bytes or 0)} {origin}, with {sampled}",
    }
    for name, text in rows.items():
        if text:
            facts.add_row(name, Text(text))
    kinds = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left"):
        kinds.add_column(justify=justify, no_wrap=True)
    for kind, nbytes in sorted(breakdown.by_kind.items(), key=lambda item: -item[1]):
        kinds.add_row(kind, size(nbytes), Text(console.bar(nbytes / answer.peak_bytes, 24), "cyan"))
    style = {None: "bold", True: "bold green", False: "bold red"}[answer.fits]
    lines = [Text(verdict(answer, is_largest), style), *map(Text, _advice(planner, answer))]
    notes = [Text(note, "dim") for note in planner.notes(given_memory)]
    return Group(*lines, "", facts, "", kinds, "", *notes)


def _main_phases(answer: Answer) -> list[tuple[str, int]]:
    wanted = ("forward", "backward", "recompute", "optimizer", answer.breakdown.phase)
    return [(phase, nbytes) for phase, nbytes in answer.breakdown.by_phase.items() if phase in wanted]


def _time(answer: Answer) -> str:
    if answer.step_ms is None:
        return f"recomputation adds {duration(answer.recompute_ms)} at the sampled batch size" * bool(
            answer.recompute_ms
        )
    recomputing = f", of which {duration(answer.recompute_ms)} recompute" if answer.layers else ""
    return f"about {duration(answer.step_ms)}{recomputing}"


def verdict(answer: Answer, is_largest: bool) -> str:
    """Returns the sentence that answers the question. `is_largest` says that the largest batch was asked for."""
    batch = "The sampled batch" if answer.batch_size is None else f"A batch of {answer.batch_size}"
    count = len(answer.layers)
    how = f" with {count} layer{'s' * (count > 1)} checkpointed" if count else ""
    if answer.memory is None:
        return f"{batch} peaks at {size(answer.peak_bytes)}{how}."
    if any(needed > answer.memory for needed in answer.other_stages.values()):
        return f"The run does not fit in {size(answer.memory)}, whatever the training batch."
    if not answer.fits:
        return f"{batch} does not fit in {size(answer.memory)}{', even' * bool(how)}{how}."
    return f"{batch} {'is the largest that fits' if is_largest else 'fits'} in {size(answer.memory)}{how}."


def _advice(planner: Planner, answer: Answer) -> list[str]:
    lines = [planner.obstacle(answer)] if answer.fits is False else []
    if (more := answer.with_checkpoints) is not None:
        layers = planner.names.in_words(more.layers, None)
        lines.append(f"Checkpointing {layers} makes room for a batch of {more.batch_size}.")
    return lines
