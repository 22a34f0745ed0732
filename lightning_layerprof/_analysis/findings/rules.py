"""What every rule works with. Each rule is one function, and docs/findings.md lists their thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._data.records import BRACKETS
from ..._data.units import duration, percent
from ..analysis import Analysis
from ..basis import is_compiled
from ..highest_peak import highest_peak
from ..names import readable_name
from ..overview import Peak
from ..tables.cube import Array

WORTH_SAVING = 0.05  # Of the step.
NOTICEABLE_MS = 1.0
NOTICEABLE_BYTES = 16 * 2**20
MORE_WORKERS = "Try more DataLoader workers, or cheaper transforms."


class Hit(NamedTuple):
    """What a rule has found."""

    layer: str
    message: str
    weight: float  # The share of the step's time, or of its peak, that is at stake.


def saves(amount: str, share: float, whole: str) -> str:
    """Returns the sentence that ends most findings."""
    return f"That saves at most {amount}, {percent(min(1, share))} of {whole}."


class Evidence:
    """The figures of the samples, reduced with one statistic."""

    def __init__(self, analysis: Analysis, stat: str) -> None:
        self.analysis, self.stat = analysis, stat
        self.step_ms = self.total("total_ms")
        self.on_gpu = "device_ns" in analysis.latest.work
        self.is_compiled = is_compiled(analysis)

    @cached_property
    def peak(self) -> Peak | None:
        """The highest peak, which is the one that the summary shows."""
        highest = highest_peak(self.analysis)
        return highest and highest.peak

    def total(self, column: str) -> float:
        """Returns a figure of the step. It is NaN if unknown, so that every test of it fails."""
        return float(self.analysis.step.reduced(column, self.stat)[0])

    def own(self, column: str, by: str = "layer") -> Array:
        """Returns each row's own figure."""
        return self.analysis.cube(by).reduced(column, self.stat)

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
        """Returns a hit whose message ends with the time that it can save."""
        share = min(1.0, saving_ms / self.step_ms)
        return Hit(layer, f"{message} {saves(duration(share * self.step_ms), share, 'the step')}", share)


_Rule = Callable[[Evidence], Iterator[Hit]]
_RunRule = Callable[[Analysis], Iterator[Hit]]
RULES: dict[str, _Rule] = {}
RUN_RULES: dict[str, _RunRule] = {}  # These need no sample.


def rule(code: str) -> Callable[[_Rule], _Rule]:
    return lambda function: RULES.setdefault(code, function)


def run_rule(code: str) -> Callable[[_RunRule], _RunRule]:
    return lambda function: RUN_RULES.setdefault(code, function)
