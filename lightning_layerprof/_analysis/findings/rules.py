"""What every rule works with. One function a rule; docs/findings.md lists their thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..._data.records import BRACKETS
from ..._data.units import duration, percent
from ..analysis import Analysis
from ..names import readable_name
from ..overview import memory_peak
from ..tables.cube import Array

WORTH_SAVING = 0.05  # Of the step.
NOTICEABLE_MS = 1.0
NOTICEABLE_BYTES = 16 * 2**20
MORE_WORKERS = "Try more DataLoader workers, or cheaper transforms."


class Hit(NamedTuple):
    layer: str
    message: str
    weight: float  # The share of the step's time, or of its peak, that is at stake.


class Evidence:
    """Medians, so that one odd step plants no finding."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.step_ms = self.total("total_ms")
        self.on_gpu = "device_ns" in analysis.latest.work
        self.peak = memory_peak(analysis)

    def total(self, column: str) -> float:
        """NaN if unknown, so that every test of it fails."""
        return float(self.analysis.step.reduced(column, "median")[0])

    def own(self, column: str, by: str = "layer") -> Array:
        return self.analysis.cube(by).reduced(column, "median")

    def names(self, by: str = "layer") -> list[str]:
        return [str(key) for key in self.analysis.cube(by).keys]

    def named(self, layer: str) -> str:
        return readable_name(self.analysis, layer)

    def model_ms(self, by: str = "layer") -> Array:
        return self.own("_model_ms", by)

    def largest(self, values: Array, by: str = "layer") -> str:
        names = self.names(by)
        return names[int(np.where(np.isin(names, BRACKETS), -np.inf, np.nan_to_num(values)).argmax())]

    def matters(self, ms: float) -> bool:
        return ms >= max(WORTH_SAVING * self.step_ms, NOTICEABLE_MS)

    def hit(self, layer: str, message: str, saving_ms: float) -> Hit:
        share = min(1.0, saving_ms / self.step_ms)
        return Hit(layer, f"{message} Saves at most {duration(saving_ms)} ({percent(share)}).", share)


_Rule = Callable[[Evidence], Iterator[Hit]]
_RunRule = Callable[[Analysis], Iterator[Hit]]
RULES: dict[str, _Rule] = {}
RUN_RULES: dict[str, _RunRule] = {}  # These need no sample.


def rule(code: str) -> Callable[[_Rule], _Rule]:
    return lambda function: RULES.setdefault(code, function)


def run_rule(code: str) -> Callable[[_RunRule], _RunRule]:
    return lambda function: RUN_RULES.setdefault(code, function)
