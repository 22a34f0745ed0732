"""The answer of `layerprof estimate`: whether the step fits, and what would change that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..._analysis.plan import Answer, Planner
from ..._data.units import size
from .plan import verdict


def about_largest(planner: Planner, answer: Answer) -> str:
    """Returns a sentence on the largest batch that fits, without checkpointing and with it."""
    plain = (
        f"The largest batch that fits is {answer.batch_size}" if answer.fits else "No batch fits without checkpointing"
    )
    if (more := answer.with_checkpoints) is None:
        return f"{plain}."
    return f"{plain}. Checkpointing {planner.names.in_words(more.layers)} makes room for a batch of {more.batch_size}."


def _fit(answer: Answer) -> str:
    return "fits" if answer.fits else f"does not fit, by {size(answer.training_bytes - (answer.memory or 0))}"


def render(answers: Mapping[str, Answer], setting: str, remarks: Iterable[str], notes: Iterable[str]) -> RenderableType:
    """Returns the verdict on the first of `answers`, and a table of all, which differ from it in one thing each."""
    first = next(iter(answers.values()))
    style = {None: "bold", True: "bold green", False: "bold red"}[first.fits]
    table = Table(box=None, pad_edge=False)
    table.add_column("Setting", overflow="fold")
    for heading in ("peak", "needs", "")[: 1 if first.memory is None else 3]:
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    for title, answer in answers.items():
        cells = [size(answer.peak_bytes), size(answer.training_bytes), _fit(answer)]
        table.add_row(Text(title), *cells[: len(table.columns) - 1])
    lines = [Text(verdict(first, is_largest=False), style), Text(f"This is an estimate for {setting}.")]
    return Group(*lines, *map(Text, filter(None, remarks)), "", table, *(Text(note, "dim") for note in notes))
