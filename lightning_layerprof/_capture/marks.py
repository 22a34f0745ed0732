"""Our own ranges in the profiler's stream of events. A range has only a name, so each name is a key to a record."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from .._events import Kind

PREFIX = "layerprof "


class Meaning(NamedTuple):
    """What one of our ranges stands for: the kind, detail and name of its span."""

    kind: Kind
    detail: Any = None
    name: str = ""


class Marks:
    """Opens and closes our ranges, and knows all ranges that are open, in the order of their opening.

    Args:
        range_type: torch's cheap kind of range.
    """

    def __init__(self, range_type: Any) -> None:
        self._range = range_type
        self.meanings: dict[str, Meaning] = {}
        self._numbers = count()
        self._open: dict[str, Any] = {}

    def open(self, kind: Kind, detail: Any = None, name: str = "") -> str:
        """Opens a range, and returns its key."""
        key = f"{PREFIX}{next(self._numbers)}"
        self.meanings[key] = Meaning(kind, detail, name)
        opened = self._open[key] = self._range(key)
        opened.__enter__()
        return key

    def open_operator(self, name: str, arguments: list[Any]) -> str:
        """Opens an event like those that torch records for an operator, and returns its key."""
        key, opened = f"{name} {next(self._numbers)}", self._range(name, arguments)
        opened.__enter__()
        self._open[key] = opened
        return key

    def adopt(self, meaning: Meaning, end: Callable[[], None]) -> str:
        """Follows a range that someone else has opened, and that `end` ends. Returns its key."""
        key = f"{PREFIX}{next(self._numbers)}"
        self.meanings[key], self._open[key] = meaning, _Adopted(end)
        return key

    def close(self, key: str) -> None:
        """Closes a range, if it is still open."""
        opened = self._open.pop(key, None)
        if opened is not None:
            opened.__exit__(None, None, None)

    def point(self, kind: Kind, detail: Any = None, name: str = "") -> str:
        """Records a range of no length, and returns its key."""
        self.close(key := self.open(kind, detail, name))
        return key

    def close_all(self) -> dict[str, Meaning]:
        """Closes every open range, and returns what they meant, outermost first.

        A range that outlives its profiler writes to freed memory if another profiler is running by then.
        """
        were_open = {key: self.meanings[key] for key in self._open if key in self.meanings}
        for key in reversed(list(self._open)):
            self.close(key)
        return were_open

    def reopen(self, ranges: dict[str, Meaning]) -> None:
        """Opens ranges again under their old keys, for the next piece."""
        self.meanings |= ranges
        for key in ranges:
            opened = self._open[key] = self._range(key)
            opened.__enter__()


class _Adopted(NamedTuple):
    end: Callable[[], None]

    def __exit__(self, *_: object) -> None:
        self.end()
