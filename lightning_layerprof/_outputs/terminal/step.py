"""The summary's block on the step as a whole: its time by phase, and its highest peak by kind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rich.console import ConsoleOptions
from rich.segment import Segment

from ..._analysis import overview
from ..._analysis.analysis import Analysis
from ..._analysis.basis import has_device_times
from ..._analysis.highest_peak import HighestPeak
from ..._analysis.names import readable_name
from ..._data.units import duration, percent, readable, size
from .console import bar
from .table import Column, aligned, width_of

NEGLIGIBLE = 0.005  # Of the step, or of its peak.
_BAR = 10
_UNUSUAL = 1.1  # Times the usual peak.


def time_and_memory(analysis: Analysis, highest: HighestPeak | None, options: ConsoleOptions) -> Iterator[Segment]:
    """Yields the step's time by phase and its peak by kind.

    They go side by side if they fit, if need be without bars.
    """
    step = analysis.mean_step
    times = {phase: ms for phase, ms in overview.step_parts(analysis).items() if ms >= NEGLIGIBLE * step["total_ms"]}
    shares = [ms / step["total_ms"] for ms in times.values()]
    time = [
        Column("GPU step" if has_device_times(analysis) else "Step", [*times], False),
        Column(readable(step, "total_ms"), [*map(duration, times.values())]),
        Column("", [*map(percent, shares)]),
        Column("", [bar(share, _BAR, options.ascii_only) for share in shares], False, "green"),
    ]
    memory = [Column("Peak", [], False), Column(readable(step, "peak_bytes"), [])]
    if highest is not None:
        peak = highest.peak
        kinds = {kind: nbytes for kind, nbytes in peak.by_kind.items() if nbytes >= NEGLIGIBLE * peak.nbytes}
        memory = [
            Column("Peak" + f", {highest.where}" * (not analysis.data.run.is_estimate), [*kinds], False),
            Column(size(peak.nbytes), [*map(size, kinds.values())]),
            Column("", [percent(nbytes / peak.nbytes) for nbytes in kinds.values()]),
        ]
    if step["total_ms"] is None and analysis.data.run.is_estimate:
        yield from aligned(memory, options)
        return
    height = max(len(time[0].cells), len(memory[0].cells))
    for left in (time, time[:-1]):
        if width_of([*left, *memory]) <= options.max_width:
            padded = [c._replace(cells=[*c.cells, *[""] * (height - len(c.cells))]) for c in (*left, *memory)]
            yield from aligned(padded, options)
            return
    yield from aligned(time if width_of(time) <= options.max_width else time[:-1], options)
    yield from aligned(memory, options)


def about_the_peak(analysis: Analysis, highest: HighestPeak | None, operators: Mapping[str, str]) -> str:
    """Returns a sentence on the phase of the peak and the layer that holds most of it, or "" if it is unknown."""
    if highest is None:
        return ""
    peak = highest.peak
    usual = f" (most steps: {size(highest.usual_bytes)})" if peak.nbytes > _UNUSUAL * highest.usual_bytes else ""
    text = f"Memory peaks in the {peak.phase} phase{usual}"
    for holder, nbytes in list(peak.holders.items())[:1]:
        name = readable_name(analysis, holder) + (f" (mainly {operators[holder]})" if holder in operators else "")
        text += f", when {'layer ' * name[0].isdigit()}{name} holds {percent(nbytes / peak.nbytes)} of it"
    return f"{text}."
