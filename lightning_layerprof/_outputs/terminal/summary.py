"""The summary that is printed when training ends: what to do, the step, the layers, the run, and notes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.rule import Rule
from rich.segment import Segment
from rich.text import Text

from ..._analysis import overview
from ..._analysis.analysis import Analysis
from ..._analysis.basis import basis, model_title
from ..._analysis.findings import Finding, findings
from ..._analysis.highest_peak import highest_peak
from ..._analysis.main_operators import main_operators
from ..._data.records import TRAIN
from ..._data.units import label
from ..._storage.files import is_remote
from ..readable import first_sentence, marks_legend, without_findings
from ..run_facts import run_facts
from .costliest import Costliest
from .holders import holders_table
from .step import about_the_peak, time_and_memory

_WIDEST = 120
_FINDINGS = 3


def lines(texts: Sequence[str]) -> Text:
    """Returns the texts as one line each, unwrapped and safe to print."""
    return Text("\n".join(map(label, texts)), no_wrap=True, overflow="ignore")


class Summary:
    """Renders the summary through rich. `saved_at` is the path of the profile."""

    def __init__(self, analysis: Analysis, saved_at: str | None = None) -> None:
        self._analysis = analysis
        self._saved_at = saved_at

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        options = options.update_width(min(options.max_width, _WIDEST))
        analysis, found = self._analysis, findings(self._analysis)

        def wrapped(texts: Iterable[Text], heading: str = "") -> Iterator[Segment]:
            for text in texts:
                for number, line in enumerate(text.wrap(console, options.max_width - len(heading), overflow="fold")):
                    line.rstrip()
                    yield from Text(" " * len(heading) if number else heading, "bold").render(console)
                    yield from line.render(console)
                    yield Segment.line()

        def section(*parts: Iterable[Segment]) -> list[Segment]:
            segments = [segment for part in parts for segment in part]
            return [*segments, Segment.line()] if segments else []

        holders = (
            holders_table(analysis, options) if analysis.whole.run.leak or analysis.whole.run.out_of_memory else ()
        )
        if not analysis.samples:
            yield from (*section(wrapped(_findings(found))), *section(holders))
            yield lines([_why_no_sample(analysis)])
            return
        kind = "Estimate for" if analysis.data.run.is_estimate else "Layer profile of"
        stage = "" if analysis.stage == TRAIN else f" ({analysis.stage})"
        yield Segment.line()
        yield from console.render(
            Rule(Text(f"{kind} {model_title(analysis)}{stage}", style="bold"), style="dim"), options
        )
        yield from section(wrapped(_findings(found) if found else [Text(without_findings(analysis))]))
        yield from section(holders)
        operators, highest = main_operators(analysis), highest_peak(analysis)
        about_peak = map(Text, filter(None, [about_the_peak(analysis, highest, operators)]))
        yield from section(time_and_memory(analysis, highest, options), wrapped(about_peak))
        table, cells = Costliest(analysis, operators).table(options)
        yield from section(table)
        facts = run_facts(analysis, " ".join(finding.message for finding in found[:_FINDINGS]))
        width = max((len(heading) + 2 for heading, _ in facts), default=0)
        yield from section(*(wrapped([Text(text)], heading.ljust(width)) for heading, text in facts))
        yield from wrapped(Text(label(note), style="yellow") for note in overview.notes(analysis))
        yield from wrapped(
            [Text(" ".join(filter(None, (basis(analysis), marks_legend(cells)))), style="dim"), *self._files()]
        )

    def _files(self) -> Iterator[Text]:
        if self._saved_at is not None:
            folder = os.path.dirname(self._saved_at)
            inside = os.path.abspath(folder).startswith(os.getcwd() + os.sep) and not is_remote(folder)
            folder = label(os.path.relpath(folder) if inside else folder)
            yield Text(f"Files: {folder} (open with layerprof show, or TensorBoard)", "dim")


def _why_no_sample(analysis: Analysis) -> str:
    why, notes = analysis.whole.run.why_no_sample, " ".join(overview.notes(analysis))
    return f"Layer profile: no sample. {notes}" if notes else f"Layer profile: no sample{f', as {why}' if why else ''}."


def _findings(found: Sequence[Finding]) -> Iterator[Text]:
    for number, finding in enumerate(found[:_FINDINGS]):
        evidence, advice = first_sentence(finding.message)
        yield Text.assemble("\n" * bool(number), (f"{finding.code}: ", "bold yellow"), (evidence, "bold"), advice)
    if rest := found[_FINDINGS:]:
        yield Text(
            f"\nProfile.findings() and the report also have {', '.join(finding.code for finding in rest)}.", "dim"
        )
