"""The one screen that is printed when training ends."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.rule import Rule
from rich.segment import Segment
from rich.text import Text

from ..._analysis import overview
from ..._analysis.analysis import Analysis
from ..._analysis.basis import basis, has_device_times, model_title
from ..._analysis.findings import Finding, findings
from ..._analysis.highest_peak import highest_peak
from ..._analysis.main_operators import main_operators
from ..._analysis.tables.headroom import is_peak_measured
from ..._data.records import TRAIN
from ..._data.units import amount, duration, label, readable, size
from ..._storage.files import is_remote
from ..readable import about_ranks, first_sentence, marks_legend, without_findings
from .costliest import Costliest
from .step import NEGLIGIBLE, about_the_peak, time_and_memory
from .whole_run import about_the_costliest_line, about_the_run

_SCREEN_LINES = 26
_WIDEST = 120
_FINDINGS = 3
# What gives way until the summary fits: the table's lines, and whether the lesser findings keep their advice.
# If the last is still too long, the summary runs over: findings, notes and totals are never dropped to fit.
_DETAILS = ((8, True), (7, True), (6, True), (6, False), (5, False), (4, False), (3, False))


def lines(texts: Sequence[str]) -> Text:
    """Returns the texts as one line each, unwrapped and safe to print."""
    return Text("\n".join(map(label, texts)), no_wrap=True, overflow="ignore")


def no_samples(analysis: Analysis) -> Text:
    """Returns the findings of a run without samples, and the line that says why it has none."""
    why = analysis.whole.run.why_no_sample
    notes, reason = " ".join(overview.notes(analysis)), f", as {why}" if why else ""
    last = f"Layer profile: no sample. {notes}" if notes else f"Layer profile: no sample{reason}."
    return lines([*map(str, findings(analysis)), last])


class Summary:
    """Renders the summary through rich, and drops detail to fit it on one screen."""

    def __init__(self, analysis: Analysis, saved_at: str | None = None) -> None:
        self._analysis = analysis
        self._saved_at = saved_at

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        options = options.update_width(min(options.max_width, _WIDEST))
        analysis = self._analysis
        found, operators, highest = findings(analysis)[:_FINDINGS], main_operators(analysis), highest_peak(analysis)

        def wrapped(texts: Iterable[Text]) -> Iterator[Segment]:
            for line in (line for text in texts for line in text.wrap(console, options.max_width, overflow="fold")):
                line.rstrip()
                yield from line.render(console)
                yield Segment.line()

        stage = "" if analysis.stage == TRAIN else f" ({analysis.stage})"
        title = Rule(Text(f"Layer profile of {model_title(analysis)}{stage}", style="bold"), style="dim")
        above = [
            *(Segment.line(), *console.render(title, options)),
            *wrapped([_headline(found[0]) if found else Text(without_findings(analysis))]),
            *(Segment.line(), *time_and_memory(analysis, highest, options)),
            *wrapped(Text(line) for line in [about_the_peak(analysis, highest, operators)] if line),
        ]
        costliest, remarks = Costliest(analysis, operators), list(self._remarks(found))
        for table_lines, with_advice in _DETAILS:
            table, cells = costliest.table(options, table_lines)
            footing = Text(" ".join(filter(None, (basis(analysis), marks_legend(cells)))), style="dim")
            below = [
                *(_secondary_finding(finding, with_advice) for finding in found[1:]),
                *remarks,
                footing,
                *self._files(),
            ]
            screen = [*above, Segment.line(), *table, Segment.line(), *wrapped(below)]
            if sum(segment.text.count("\n") for segment in screen) <= _SCREEN_LINES:
                break
        yield from screen

    def _remarks(self, found: Sequence[Finding]) -> Iterator[Text]:
        analysis = self._analysis
        if notes := overview.notes(analysis):
            yield Text(" ".join(map(label, notes)), style="yellow")
        line = about_the_costliest_line(analysis, " ".join(first_sentence(each.message)[0] for each in found))
        yield from map(Text, filter(None, (line, about_the_run(analysis), about_ranks(analysis), _totals(analysis))))

    def _files(self) -> Iterator[Text]:
        if self._saved_at is not None:
            folder = os.path.dirname(self._saved_at)
            inside = os.path.abspath(folder).startswith(os.getcwd() + os.sep) and not is_remote(folder)
            folder = label(os.path.relpath(folder) if inside else folder)
            yield Text(f"Files: {folder} (open with layerprof show, or TensorBoard)", "dim")


def _headline(finding: Finding) -> Text:
    evidence, advice = first_sentence(finding.message)
    return Text.assemble((f"{finding.code}: ", "bold yellow"), (evidence, "bold"), advice)


def _secondary_finding(finding: Finding, with_advice: bool) -> Text:
    message = finding.message if with_advice else first_sentence(finding.message)[0]
    return Text.assemble((f"{finding.code}: ", "bold yellow"), message)


def _totals(analysis: Analysis) -> str:
    step, texts = analysis.mean_step, []
    if step["total_flops"] is not None:
        rate = f" at {readable(step, 'flops_per_s')}" if step["flops_per_s"] else ""
        rate += " while busy" * bool(rate and has_device_times(analysis))
        peak = "measured peak" if is_peak_measured(analysis.data.run) else "peak"
        rate += f", {readable(step, 'utilization')} of the {peak}" if (step["utilization"] or 0) >= 0.001 else ""
        flops = f"{readable(step, 'total_flops')} FLOPs (2 x MACs + elementwise)"
        texts.append(f"{readable(step, 'total_macs')} MACs, {flops}{rate}.")
    if step["ideal_ms"] and step["headroom_ms"] is not None:
        texts.append(f"Ideal step on this device: {readable(step, 'ideal_ms')}.")
    if step["params"] is not None:
        texts.append(f"{amount(step['params'])} parameters.")
    if step["activation_bytes"]:
        texts.append(f"Activations {size(step['activation_bytes'])}.")
    if step["rss_bytes"] is not None and analysis.data.run.device != "meta":
        cpu = "" if step["cpu_percent"] is None else f", CPU {step['cpu_percent']:.0f}%"
        texts.append(f"Process {size(step['rss_bytes'])}{cpu}.")
    if has_device_times(analysis):
        parts = [f"Host {readable(step, 'host_ms')}", f"kernels {readable(step, 'device_ms')}"]
        for column, what in (("overlap_ms", "overlapped"), ("hidden_communication_ms", "of communication hidden")):
            if step[column] and step[column] >= NEGLIGIBLE * step["total_ms"]:
                parts.append(f"{duration(step[column])} {what}")
        texts.append(f"{', '.join(parts)}.")
    return " ".join(texts)
