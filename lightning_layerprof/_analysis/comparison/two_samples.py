"""Two-sample tests, at 99% confidence. They assume no distribution, as times have a long tail."""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np

from ..tables.cube import Array

_TAIL = 0.005
_Z = NormalDist().inv_cdf(1 - _TAIL)
_MOST_VALUES = 128  # A side. The work grows with the square.


def least_shift(new: Array, old: Array) -> float:
    """Returns the least `new - old` that the Mann-Whitney test does not reject: the Hodges-Lehmann lower bound.

    Under 6 values a side cannot reach 99%. They give their widest interval, which has 90% with 3 a side.
    """
    new, old = (values[:: math.ceil(len(values) / _MOST_VALUES)] for values in (new, old))
    differences = np.subtract.outer(new, old).ravel()
    deviation = math.sqrt(len(differences) * (len(new) + len(old) + 1) / 12)
    rejected = max(0, math.floor((len(differences) - 1) / 2 - _Z * deviation))
    return float(np.partition(differences, rejected)[rejected])


def least_lead(slow: Array, fast: Array) -> float:
    """Returns the least `slow - fast` that the precedence test does not reject: the lead of the fastest values.

    A busy machine only adds time, so this sees a change through outliers that would hide it from `least_shift`.
    """
    # The chance that the lowest `ahead` values of the two would all be from `fast` if there were no difference.
    chance, ahead = 1.0, 0
    while chance > _TAIL and ahead < len(fast):
        chance *= (len(fast) - ahead) / (len(fast) + len(slow) - ahead)
        ahead += 1
    return float(slow.min() - np.partition(fast, ahead - 1)[ahead - 1])


def rates_differ(new: Array, old: Array) -> bool:
    """Returns whether one of two series of truth values is true more often."""
    pooled = (new.sum() + old.sum()) / (len(new) + len(old))
    deviation = math.sqrt(pooled * (1 - pooled) * (1 / len(new) + 1 / len(old)))
    gap = abs(new.mean() - old.mean())
    return bool(gap == 1 or gap > _Z * deviation)
