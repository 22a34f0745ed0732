"""What several parts of the web view are made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..._analysis.analysis import Analysis
from ..._analysis.names import readable_name
from ..._data.units import percent

_LEAST_SHARE = 0.0005


def link(analysis: Analysis, name: str) -> dict[str, str]:
    """Returns what the page needs to link to a layer: its full name, and the path to show."""
    return {"name": name, "path": readable_name(analysis, name)}


def parts(figures: Mapping[str, float], worded: Callable[[float], str]) -> list[dict[str, Any]]:
    """Returns the parts of a stacked bar, without the tiny ones. `worded` formats a figure."""
    whole = sum(figures.values())
    return [
        {"name": name, "share": value / whole, "text": f"{name} {worded(value)} ({percent(value / whole)})"}
        for name, value in figures.items()
        if value > _LEAST_SHARE * whole
    ]


def of_rank_0(analysis: Analysis) -> str:
    """Returns the end of a title for what only the first of several ranks records."""
    return " (rank 0)" * (analysis.whole.run.world_size > 1)
