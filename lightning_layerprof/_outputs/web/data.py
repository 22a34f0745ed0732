"""What the web view shows, as plain data. Every figure is summed and worded here; the page only lays them out."""

from __future__ import annotations

from typing import Any

from ..._analysis import overview
from ..._analysis.analysis import Analysis
from ..._analysis.basis import basis, has_device_times, model_title
from ..._analysis.comparison import STEP, changed_rows, compare
from ..._analysis.findings import findings
from ..._analysis.highest_peak import HighestPeak, highest_peak
from ..._analysis.main_operators import main_operators
from ..._data.units import CONVENTION, UNKNOWN, amount, duration, percent, readable, size
from ..readable import about_ranks, without_findings
from .pieces import link, of_rank_0, parts
from .roofline import roofline
from .trees import trees
from .whole_run import whole_run

_CHANGE_COLUMNS = {
    "status": "Time is",
    "baseline_ms": "Before",
    "total_ms": "After",
    "change": "Change",
    "noise_ms": "Noise",
    "change_activation_bytes": "Activations",
    "change_held_at_peak_bytes": "At peak",
    "change_flops": "FLOPs",
}
_TIMED_ON_RANK_0 = "Findings about all steps, such as stalls, leaks and running out of memory, are those of rank 0."
_OF_GPU = (
    "Times are the GPU's: a layer has those of the kernels that it launched, and (idle) is when none ran. "
    "Host time is the CPU's, and runs alongside. FLOP/s leaves idle time out."
)


def view(analysis: Analysis, baseline: Analysis | None) -> dict[str, Any]:
    """Returns what the page shows of one analysis, ready for JSON. The plans, which all ranks share, come apart."""
    if not analysis.samples:
        notes = [*map(str, findings(analysis)), "No step has been sampled.", *overview.notes(analysis)]
        return {"notes": notes, "holders": _holders(analysis)}
    highest, on_gpu = highest_peak(analysis), has_device_times(analysis)
    found = [
        {"code": each.code, "layer": link(analysis, each.layer), "message": each.message} for each in findings(analysis)
    ]
    return {
        "title": _title(analysis),
        "onGpu": on_gpu,
        "tiles": _tiles(analysis, highest),
        "phases": parts(overview.phase_times(analysis), duration),
        "remarks": [text for text in (_OF_GPU * on_gpu, about_ranks(analysis)) if text],
        "basis": f"{basis(analysis)} {CONVENTION}",
        "findings": found,
        "withoutFindings": None if found else without_findings(analysis),
        "notes": [*overview.notes(analysis), *[_TIMED_ON_RANK_0] * bool(found and of_rank_0(analysis))],
        "peak": highest and _peak(analysis, highest),
        "changes": _changes(analysis, baseline) if baseline is not None and baseline.samples else None,
        "run": whole_run(analysis),
        "roofline": roofline(analysis),
        "holders": _holders(analysis),
        **trees(analysis),
    }


def _title(analysis: Analysis) -> str:
    run, ranks = analysis.whole.run, analysis.data.ranks
    whose = f", rank {ranks[0]}" if len(ranks) == 1 else f", mean of {len(ranks)} ranks"
    return f"{'An estimate for one' if run.is_estimate else 'One'} step of {model_title(analysis)}" + whose * (
        run.world_size > 1
    )


def _holders(analysis: Analysis) -> dict[str, Any] | None:
    run, grid = analysis.whole.run, analysis.table("holder")
    if not grid.rows:
        return None
    columns = {"name": "Holder", "bytes": "Size", "bytes_share": "Share"}
    if any(row["growth_bytes"] for row in grid.rows):
        columns["growth_bytes"] = "Growth a step"
    return {
        "title": ("Who held the memory when it ran out" if run.out_of_memory else "Who holds the memory")
        + of_rank_0(analysis),
        "isUrgent": bool(run.out_of_memory or run.leak),
        "headings": [*columns.values()],
        "rows": [[readable(row, column) for column in columns] for row in grid.rows],
        "caption": grid.caption,
    }


def _tiles(analysis: Analysis, highest: HighestPeak | None) -> list[tuple[str, str]]:
    """Returns the headline figures, each as its text and its title."""
    step, on_gpu = analysis.mean_step, has_device_times(analysis)
    times = {"total_ms": "GPU time, idle included", "device_ms": "kernels", "host_ms": "host time"}
    if not on_gpu:
        times = {} if analysis.whole.run.is_estimate else {"total_ms": "time"}
    rates = {"total_flops": "FLOPs", "flops_per_s": "while the GPU is busy" if on_gpu else "in forward and backward"}
    if step["utilization"] is not None:
        rates["utilization"] = "of the device's peak"
    return [
        *((readable(step, column), title) for column, title in times.items()),
        (size(highest.peak.nbytes), "highest peak" + f", {highest.where}" * (not analysis.whole.run.is_estimate))
        if highest
        else (UNKNOWN, "peak memory"),
        *(
            (readable(step, column), title)
            for column, title in rates.items()
            if step[column] or column == "total_flops"
        ),
        (UNKNOWN if step["params"] is None else amount(step["params"]), "parameters"),
    ]


def _peak(analysis: Analysis, highest: HighestPeak) -> dict[str, Any]:
    peak, end, operators = highest.peak, highest.step_ms, main_operators(analysis)
    usual = f" The median peak is {size(highest.usual_bytes)}." if len(analysis.samples) > 1 else ""
    where = "the step" if analysis.whole.run.is_estimate else highest.where
    return {
        "text": f"The highest peak is {size(peak.nbytes)}, in {peak.phase} of {where}.{usual}",
        "kinds": parts(peak.by_kind, size),
        "holders": [
            (link(analysis, name), operators.get(name), size(nbytes), percent(nbytes / peak.nbytes))
            for name, nbytes in peak.holders.items()
        ],
        "chart": {
            "title": f"Memory over {highest.where}, which took {duration(end)}",
            "top": size(peak.nbytes),
            "end": duration(end),
            # Across and up, as shares of the chart.
            "bars": [
                (round(ms / end, 4), round(nbytes / peak.nbytes, 4), phase, f"{size(nbytes)} at {duration(ms)}")
                for ms, nbytes, phase in highest.timeline
            ],
        }
        if end and highest.timeline
        else None,
    }


def _changes(analysis: Analysis, baseline: Analysis) -> dict[str, Any]:
    grid = compare(analysis, baseline)
    step, *layers = changed_rows(grid)
    return {
        "caption": "No layer changed. " * (not layers) + grid.caption,
        "headings": ["Layer", *_CHANGE_COLUMNS.values()],
        "rows": [
            [
                {"name": None, "path": STEP}
                if row is step
                else link(baseline if row["status"] == "removed" else analysis, row["name"]),
                *("" if c == "change" and row["status"] == "added" else readable(row, c) for c in _CHANGE_COLUMNS),
            ]
            for row in (step, *layers)
        ],
    }
