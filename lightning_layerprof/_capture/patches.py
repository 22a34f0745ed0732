"""Temporary changes to other people's objects, undone together."""

from __future__ import annotations

from collections.abc import Callable

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def replace(self, target: object, name: str, replacement: object) -> None:
        original = vars(target).get(name, _ABSENT)

        def restore() -> None:
            if vars(target).get(name) is not replacement:
                return  # Someone patched over ours. Ours stays under theirs, and passes every call through.
            if original is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, original)

        self._undo.append(restore)
        setattr(target, name, replacement)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
