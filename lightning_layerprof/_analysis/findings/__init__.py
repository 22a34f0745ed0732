"""Rules that say what to change."""

from __future__ import annotations

from dataclasses import dataclass

from ..analysis import Analysis
from . import code, device, drift, memory, out_of_memory, rates, speed, whole_run
from .rules import RULES, RUN_RULES, Evidence

__all__ = ["Finding", "code", "device", "drift", "findings", "memory", "out_of_memory", "rates", "speed", "whole_run"]


@dataclass(frozen=True)
class Finding:
    """Describes one thing to change in a training.

    Attributes:
        code: The kind of finding, such as `input-bound`.
        layer: A layer's name, a group such as `layers.*.mlp`, or a row in brackets such as `(data)`.
        message: The evidence, the advice, and what it can save.

    Example:
        >>> [finding.code for finding in load("lightning_logs").findings()]
    """

    code: str
    layer: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def findings(analysis: Analysis) -> list[Finding]:
    """Returns all findings, beginning with those that can save the most."""
    hits = [(name, hit) for name, rule in RUN_RULES.items() for hit in rule(analysis)]
    if analysis.samples:
        # The medians must agree, so that one odd step plants no finding. Its figures are means, like all others.
        median, mean = Evidence(analysis, "median"), Evidence(analysis, "mean")
        for name, rule in RULES.items():
            if (found := list(rule(mean))) and any(rule(median)):
                hits += [(name, hit) for hit in found]
    return [Finding(name, hit.layer, hit.message) for name, hit in sorted(hits, key=lambda item: -item[1].weight)]
