"""From the names and globs that a user gives to layers, and back to text that can be given again."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import groupby

from ..._data.records import Footprint
from ..names import display_names_of
from ..tables.groups import group_names

_NUMBERS = re.compile(r"\[(\d+(?:[-,]\d+)+)\]")  # Such as [0-5,8].
_LISTED = 3


class LayerNames:
    """The names of a footprint's layers and groups, as tables have them and as messages print them."""

    def __init__(self, footprint: Footprint) -> None:
        self._footprint = footprint
        self._full = [layer.name for layer in footprint.model.layers]
        self._groups = group_names(footprint.model)
        self._printed = {name: reading.path for name, reading in display_names_of(footprint.model).items()}

    def full(self, layers: Iterable[int]) -> tuple[str, ...]:
        """Returns the names that `named_modules` gives."""
        return tuple(self._full[layer] for layer in layers)

    def find(self, patterns: Iterable[str]) -> list[int]:
        """Returns the outermost layers that match. A list of modules is never called, and stands for those in it.

        Raises:
            TypeError, ValueError: If a pattern is no text, or matches nothing that can be checkpointed.
        """
        calls, matched = self._footprint.calls, set()
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"checkpoint takes names or globs, not {type(pattern).__name__}")
            if not (found := self._matching(pattern)):
                groups = list(dict.fromkeys(self._groups))
                close = [name for name in groups if fnmatchcase(name, f"*.{pattern}")]
                close = close or get_close_matches(pattern, groups, 1)
                raise ValueError(f"checkpoint={pattern!r} matches no layer" + (f"; try {close[0]!r}" if close else ""))
            if not self._outermost_called(found):
                raise ValueError(f"checkpoint={pattern!r} matches only layers that were not called")
            matched |= found
        chosen = self._outermost_called(matched)
        overwritten = {layer for layer, flag in zip(calls["layer"], calls["overwritten"], strict=True) if flag}
        if unsafe := self.full(layer for layer in chosen if layer in overwritten):
            raise ValueError(f"{unsafe[0]!r} cannot be checkpointed, as its input is changed in place")
        return chosen

    def groups(self, layers: Iterable[int]) -> dict[str, list[int]]:
        """Returns the layers by their group. The group with the most comes first."""
        members = defaultdict(list)
        for layer in layers:
            members[self._groups[layer]].append(layer)
        return dict(sorted(members.items(), key=lambda item: -len(item[1])))

    def patterns(self, layers: Iterable[int]) -> list[str]:
        """Returns a few short patterns from which `find` gets exactly those layers back."""
        patterns: list[str] = []
        for group, members in self.groups(layers).items():
            names = [self._printed[self._full[layer]] for layer in members]
            for option in (names[:1], [self._printed[group]], _with_ranges(names), names, self.full(members)):
                if self._outermost_called(set().union(*map(self._matching, option))) == sorted(members):
                    patterns += option
                    break
        return patterns

    def in_words(self, layers: Iterable[int], limit: int | None = _LISTED) -> str:
        """Returns those patterns as a list for a sentence."""
        patterns = self.patterns(layers)
        rest = len(patterns) - len(listed := patterns[:limit])
        return ", ".join(listed) + (f" and {rest} more" if rest else "")

    def _matching(self, pattern: str) -> set[int]:
        """A name as it stands wins over a glob, and a full name over a printed one."""
        full = list(enumerate(zip(self._full, self._groups, strict=True)))[1:]
        printed = [(layer, (self._printed[name], self._printed[group])) for layer, (name, group) in full]
        for names in (full, printed):
            if found := {layer for layer, both in names if pattern in both}:
                return found
        if ", " in pattern:  # As `in_words` prints them.
            parts = [self._matching(part) for part in pattern.split(", ")]
            return set().union(*parts) if all(parts) else set()
        globs = _expanded(pattern)
        for names in (full, printed):
            if found := {layer for layer, (name, _) in names for glob in globs if fnmatchcase(name, glob)}:
                return found
        return set()

    def _outermost_called(self, matched: Collection[int]) -> list[int]:
        called, is_wanted, is_covered, chosen = set(self._footprint.calls["layer"]), [False], [False], []
        for index, layer in enumerate(self._footprint.model.layers[1:], 1):
            is_wanted.append(index in matched or is_wanted[layer.parent])
            is_covered.append(is_covered[layer.parent] or (is_wanted[index] and index in called))
            if is_covered[index] and not is_covered[layer.parent]:
                chosen.append(index)
        return chosen


def _with_ranges(names: list[str]) -> list[str]:
    """Joins the names that differ only in their last number, as in `blocks.[0-5,8].mlp`."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        if not (parts := re.fullmatch(r"(.*?)(\d+)(\D*)", name)):
            return names
        numbers[parts[1], parts[3]].append(int(parts[2]))
    joined = []
    for (before, after), its in numbers.items():
        runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(its)), lambda pair: pair[1] - pair[0])]
        text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        joined.append(f"{before}[{text}]{after}" if len(its) > 1 else f"{before}{text}{after}")
    return joined


def _expanded(pattern: str) -> list[str]:
    """A glob's own brackets know only single digits."""
    if not (found := _NUMBERS.search(pattern)):
        return [pattern]
    runs = [run.split("-") for run in found[1].split(",")]
    numbers = (number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)[:10_000])
    return [f"{pattern[: found.start()]}{number}{pattern[found.end() :]}" for number in numbers]
