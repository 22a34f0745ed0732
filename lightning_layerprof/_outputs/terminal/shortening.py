"""Makes names fit. They lose their middle, as the start says where a layer is and the end what it is."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, zip_longest

from rich.cells import cell_len
from rich.console import ConsoleOptions


def _dots(options: ConsoleOptions) -> str:
    return "..." if options.ascii_only else "…"


def shortened(text: str, width: int, options: ConsoleOptions) -> str:
    """Returns `text`, with its middle replaced by dots if it is wider than `width`."""
    if cell_len(text) <= width:
        return text
    for kept in range(min(width, len(text)), 0, -1):
        start = kept // 3
        cut = text[:start] + _dots(options) + text[len(text) - kept + start :]
        if cell_len(cut) <= width:
            return cut
    return _dots(options)[:width]


def shortened_path(path: str, others: Sequence[str], width: int, options: ConsoleOptions) -> str:
    """Shortens a dotted path to `width` by leaving out whole parts.

    Those that it shares with all `others` go first, and those that tell it from them go last.
    """
    parts, rivals = path.split("."), [other.split(".") for other in others if other != path]
    last = len(parts) - 1

    def text(kept: set[int]) -> str:
        runs = groupby(range(len(parts)), kept.__contains__)
        return "".join(".".join(parts[i] for i in run) if is_kept else _dots(options) for is_kept, run in runs)

    kept = {last}
    for rival in rivals:
        from_end = enumerate(zip_longest(reversed(parts), reversed(rival)))
        differing = [last - back for back, (mine, theirs) in from_end if mine not in (None, theirs)]
        if differing and kept.isdisjoint(differing):
            kept.add(differing[0])
    first = next((i for i in range(last) if any(rival[i : i + 1] != [parts[i]] for rival in rivals)), 0)
    # A number means nothing without the word before it, so the end grows from word to word.
    ends = [range(start, last) for start in range(last, -1, -1) if parts[start][:1].isalpha() or not start]
    for wanted in (*ends[:2], [first], *ends[2:]):
        if cell_len(text({*kept, *wanted})) <= width:
            kept.update(wanted)
    return shortened(text(kept), width, options)
