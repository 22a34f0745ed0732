"""The one way in which this package changes other people's objects."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .dynamo import never_compiled
from .guard import CallbackGuard

_ABSENT = object()
_Undo = Callable[[], object]


class FinishedCall(NamedTuple):
    """A call of a wrapped function, once it has returned or raised."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    error: BaseException | None
    token: Any  # What `before` returned for this call.


class Patches:
    """Changes that come off together.

    Args:
        guard: Wraps the callbacks of `wrap`. It is needed wherever they can run during a step.
    """

    def __init__(self, guard: CallbackGuard | None = None) -> None:
        self._guard = guard
        self._changes: list[Callable[[], _Undo]] = []
        self._undo: list[_Undo] = []

    def __bool__(self) -> bool:
        return bool(self._changes)

    def add(self, change: Callable[[], _Undo]) -> None:
        """Calls `change`, which makes a change and returns the function that undoes it."""
        self._undo.append(change())
        self._changes.append(change)

    def replace(self, target: object, name: str, replacement: object) -> None:
        """Sets an attribute of a module, a class or an object."""
        self.add(functools.partial(_replace, target, name, replacement))

    def wrap(
        self,
        target: object,
        name: str,
        before: Callable[..., object] | None = None,
        after: Callable[[FinishedCall], object] | None = None,
    ) -> None:
        """Observes each call of a function or a method. The call itself, its result and its errors stay as they are.

        Args:
            target: The module, class or object that has the function.
            name: The function's name there.
            before: Gets each call's arguments, just before it.
            after: Gets each call once it has ended, also if it raised.
        """
        original, changes, is_compiling = _original(target, name), self._changes, torch.compiler.is_dynamo_compiling
        if self._guard is not None:
            before, after = before and self._guard(before), after and self._guard(after)

        @functools.wraps(getattr(target, name))
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not changes:  # Someone may have kept the wrapper after it came off.
                return original(*args, **kwargs)
            token = before and before(*args, **kwargs)
            if after is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                after(FinishedCall(args, kwargs, None, error, token))
                raise
            after(FinishedCall(args, kwargs, result, None, token))
            return result

        if self._guard is not None:
            never_compiled(wrapper)
        self.replace(target, name, _OnObject(wrapper) if getattr(original, "__self__", None) is target else wrapper)

    def lift(self) -> None:
        """Takes the changes off until `put_back`."""
        while self._undo:
            self._undo[-1]()
            self._undo.pop()

    def put_back(self) -> None:
        """Makes the changes again that `lift` took off."""
        self._undo += [change() for change in self._changes[len(self._undo) :]]

    def undo(self) -> None:
        """Takes the changes off for good. The object can then take new ones."""
        self._changes.clear()
        self._changes = []
        self.lift()


class _OnObject(functools.partial):  # type: ignore[type-arg]
    """A wrapper around one object's method. Spawning a DataLoader's workers can pickle it, and they get the method."""

    @property
    def __wrapped__(self) -> Any:
        return vars(self.func)["__wrapped__"]

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


def _original(target: Any, name: str) -> Callable[..., Any]:
    if not isinstance(target, type) or name in vars(target):
        function: Callable[..., Any] = getattr(target, name)
        return function

    # Looked up at each call, as a base class may be patched later.
    @never_compiled
    def inherited(instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(target, instance), name)(*args, **kwargs)

    return inherited


def _replace(target: object, name: str, replacement: object) -> _Undo:
    original = vars(target).get(name, _ABSENT)
    setattr(target, name, replacement)

    def restore() -> None:
        if vars(target).get(name) is not replacement:
            return  # Someone patched over ours. Ours stays under theirs, and passes every call through.
        if original is _ABSENT:
            delattr(target, name)
        else:
            setattr(target, name, original)

    return restore
