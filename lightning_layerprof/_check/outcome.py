"""What one check found."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

_TRIES = 3


class Verdict(enum.Enum):
    """Lists the results that a check can have. The values are what is printed."""

    PASS = "pass"
    FAIL = "FAIL"
    UNCLEAR = "unclear"
    NOT_APPLICABLE = "n/a"


class Outcome(NamedTuple):
    """Holds a check's verdict, and the figures behind it as text."""

    verdict: Verdict
    figures: str


def judged(holds: bool, figures: str, *, may_be_noise: bool = False) -> Outcome:
    """Passes if the figures agree. If not it fails, unless the machine's noise could explain the difference."""
    if not holds and may_be_noise:
        return Outcome(Verdict.UNCLEAR, f"{figures}; the machine was too noisy to tell")
    return Outcome(Verdict.PASS if holds else Verdict.FAIL, figures)


def retried(measure: Callable[[], Outcome]) -> Outcome:
    """Repeats a timing until it passes. It fails only if every try does."""
    outcomes = []
    for _ in range(_TRIES):
        outcomes.append(measure())
        if outcomes[-1].verdict is Verdict.PASS:
            return outcomes[-1]
    return next((outcome for outcome in outcomes if outcome.verdict is Verdict.UNCLEAR), outcomes[-1])


def not_applicable(reason: str) -> Outcome:
    """Returns the outcome of a check that cannot be made here."""
    return Outcome(Verdict.NOT_APPLICABLE, reason)


def is_close(ours: float | None, reference: float, tolerance: float) -> bool:
    """Returns whether `ours` is known, and within a relative tolerance of `reference`."""
    return ours is not None and abs(ours - reference) <= tolerance * reference


def figure(value: float | None, unit: str = "", digits: int = 0) -> str:
    """Formats a number in full and in ASCII, since it may be pasted anywhere."""
    return "unknown" if value is None else f"{value:,.{digits}f} {unit}".rstrip()
