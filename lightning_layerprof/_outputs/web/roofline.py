"""The web view's roofline: each group's rate against its FLOPs per byte, below what the device was measured to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..._analysis.analysis import Analysis
from ..._data.units import amount, readable, size
from .pieces import link

_DOTS = 60


class _Axis:
    """Maps values onto a logarithmic axis that runs from one power of ten to another."""

    def __init__(self, values: Sequence[float]) -> None:
        self._low = math.floor(math.log10(min(values)))
        self._high = max(self._low + 1, math.ceil(math.log10(max(values))))
        self.ends = 10.0**self._low, 10.0**self._high

    def share(self, value: float) -> float:
        """Returns the position of a value along the axis, from 0 to 1."""
        return round((math.log10(value) - self._low) / (self._high - self._low), 4)

    def ticks(self) -> list[float]:
        """Returns the powers of ten that get a label."""
        return [10.0**power for power in range(self._low, self._high + 1, 1 + (self._high - self._low) // 6)]


def roofline(analysis: Analysis) -> dict[str, Any] | None:
    """Returns the axes, roofs and dots of the chart, or None if no group has both a rate and an intensity."""
    rows = [row for row in analysis.table("group").rows if row["intensity"] and row["flops_per_s"] and row["type"]]
    rows = sorted(rows, key=lambda row: -row["total_ms"])[:_DOTS]
    if not rows:
        return None
    ceilings = analysis.data.run.ceilings
    rates, bandwidth = (dict(ceilings.flops_per_s), ceilings.bytes_per_s) if ceilings else ({}, math.nan)
    across = _Axis([*(row["intensity"] for row in rows), *(rate / bandwidth for rate in rates.values())])
    up = _Axis([*(row["flops_per_s"] for row in rows), *rates.values()])

    def roof(rate: float) -> list[tuple[float, float]]:
        corners = (max(across.ends[0], up.ends[0] / bandwidth), rate / bandwidth, across.ends[1])
        return [(across.share(intensity), up.share(min(rate, intensity * bandwidth))) for intensity in corners]

    def dot(row: dict[str, Any]) -> dict[str, Any]:
        layer = link(analysis, row["name"])
        text = f"{layer['path']}: {readable(row, 'total_ms')}, {readable(row, 'flops_per_s')}"
        if row["bound"]:
            text += f", {row['bound']}-bound, headroom {readable(row, 'headroom_ms')}"
        place = across.share(row["intensity"]), up.share(row["flops_per_s"])
        weight = round(math.sqrt(row["total_ms"] / rows[0]["total_ms"]), 3)
        return {"layer": layer, "at": place, "weight": weight, "bound": row["bound"] or "other", "text": text}

    measured = ", ".join(f"{amount(rate, 'FLOP/s')} in {dtype}" for dtype, rate in rates.items())
    roof_text = "The device's limits were not measured."
    if rates:
        roof_text = (
            f"The line is the most that the device was measured to do: {measured}, and {size(bandwidth)}/s from "
            "memory. A dot far below the line has room to get faster."
        )
    return {
        "about": "A dot is a group's own work in forward and backward, and its area is its time. " + roof_text,
        "across": [(across.share(tick), f"{tick:g}") for tick in across.ticks()],
        "up": [(up.share(tick), amount(tick)) for tick in up.ticks()],
        "roofs": [roof(rate) for rate in rates.values()],
        "dots": [dot(row) for row in rows],
    }
