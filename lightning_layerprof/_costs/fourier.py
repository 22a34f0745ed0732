"""Fast Fourier transforms, by FFTW's convention: 5 N log2 N for N complex points, and half of that for real ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .registry import Cost, Role, Rule, Tensor, declare


def _transform(factor: float, sizes: Sequence[int], axes: list[int]) -> Cost:
    points = math.prod(sizes[axis] for axis in axes)
    return Cost(other=round(factor * math.prod(sizes) * math.log2(points or 1)))


def complex_to_complex(x: Tensor, axes: list[int], *_: Any) -> Cost:
    """Returns the cost of a complex transform along `axes`."""
    return _transform(5, x, axes)


def real_to_complex(x: Tensor, axes: list[int], *_: Any) -> Cost:
    """Returns the cost of a transform of real input along `axes`."""
    return _transform(2.5, x, axes)


def complex_to_real(x: Tensor, axes: list[int], _normalization: int, last_size: int, *_: Any) -> Cost:
    """Returns the cost of a transform with real output, whose last transformed axis has `last_size` points."""
    sizes = list(x)
    sizes[axes[-1]] = last_size  # The input has only half of the spectrum.
    return _transform(2.5, sizes, axes)


# Not through `counts`, as these figures are real operations already.
for _name, _formula in (("c2c", complex_to_complex), ("r2c", real_to_complex), ("c2r", complex_to_real)):
    declare(f"_fft_{_name}", Rule(Role.ARITHMETIC, _formula, needs_lists=True))
for _rank in ("", "2", "n"):
    declare(" ".join(f"fft_{kind}fft{_rank}" for kind in ("", "i", "r", "ir", "h", "ih")), Rule(Role.COMPOSITE))
declare(
    """fft_fftshift fft_ifftshift fft_fftfreq fft_rfftfreq stft istft hann_window hamming_window blackman_window
    bartlett_window""",
    Rule(Role.COMPOSITE),
)
