"""Figures as people read them."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

from .columns import unit_of

UNKNOWN = "?"
ROOT = "(model)"
CONVENTION = "MACs are multiply-adds; FLOPs are 2 x MACs plus elementwise work."
ESTIMATE = "This is an estimate from the shapes of the tensors, so it has no times."
_COUNTED_IN_MODEL = ("total_macs", "total_flops", "read_bytes", "written_bytes")


def _three_digits(value: float) -> str:
    size = abs(value)
    return f"{value:.0f}" if size >= 99.95 else f"{value:.1f}" if size >= 9.995 else f"{value:.2f}"


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value /= base
        power += 1
    return (_three_digits(value) if power or value != round(value) else f"{value:.0f}") + units[power]


def duration(ms: float) -> str:
    """Formats milliseconds in us, ms or s, such as "1.20 ms"."""
    if not ms:
        return "0 ms"
    if abs(ms) >= 999.5:
        return f"{_three_digits(ms / 1000)} s"
    return f"{_three_digits(ms)} ms" if abs(ms) >= 0.0995 else f"{_three_digits(ms * 1000)} us"


def size(nbytes: float) -> str:
    """Formats bytes in binary units, such as "1.50 GiB"."""
    return _scaled(nbytes, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def amount(count: float, unit: str = "") -> str:
    """Formats a count with a decimal prefix, such as "1.50 M"."""
    return _scaled(count, 1000, [f" {prefix}{unit}".rstrip() for prefix in ("", *"kMGTPE")])


def percent(share: float) -> str:
    """Formats a share as a percentage. Rounding never makes it 0% or 100%."""
    if 0 < abs(share) < 0.0005:
        return "<0.1%"
    rounds_to_all = 0.995 <= share < 1
    return f"{min(share, 0.999):.1%}" if rounds_to_all or 0 < abs(share) < 0.0995 else f"{share:.0%}"


def shapes(value: Sequence[Any]) -> str:
    """Formats one shape, or a list of them, such as "4x8, 4"."""
    listed = value if isinstance(value, list) else [value]
    return ", ".join("x".join("*" if size < 0 else str(size) for size in shape) or "scalar" for shape in listed)


def label(name: str) -> str:
    """Returns a user's text on one line, with control characters spelled out, as they could command a terminal.

    The empty name is the root's, and gives "(model)".
    """
    if name.isprintable():
        return name or ROOT
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c for c in name)


def readable(row: dict[str, Any], column: str) -> str:
    """Formats one cell. An estimate starts with ~, and a figure that lacks some of its parts with >."""
    value, unit = row[column], unit_of(column)
    if unit == "text":
        return "" if value is None else ", ".join(value) if isinstance(value, list) else label(str(value))
    if value is None:
        return "" if unit == "shapes" and row.get("calls") == 0 else UNKNOWN
    if not value and row.get("_is_counted") is False and column in _COUNTED_IN_MODEL:
        return ""  # Such as a callback's arithmetic, which is not counted and is not zero either.
    text: str = {
        "ms": duration,
        "bytes": size,
        "count": lambda count: f"{count:,.0f}" if count == round(count) else f"{count:,.1f}",
        "flops": amount,
        "flops/s": lambda rate: amount(rate, "FLOP/s"),
        "share": percent,
        "number": lambda number: f"{number:.3g}",
        "shapes": shapes,
    }[unit](value)
    if column.startswith(("change", "growth")) and value > 0:
        return f"+{text}"
    mark = ">" if column in row.get("incomplete", ()) else "~" if column in row.get("estimated", ()) else ""
    return mark + text.replace("<0.1%", "0%") if mark else text
