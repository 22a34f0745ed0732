"""Shows the profiler the `torch.library.custom_op`s that newer torch dispatches in Python, without an event."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._torch.dynamo import never_compiled
from ..._torch.names import look_up
from ..marks import Marks
from .context import Context

FEATURE = "custom operators"
OPERATOR_ENTRY = "_op"


def attach(context: Context) -> None:
    """Wraps each such operator. torch's other way to dispatch them is stricter, and could raise in a sampled step."""
    overloads = [definition._opoverload for definition in list(look_up(FEATURE).OPDEFS.values())]
    in_python = [overload for overload in overloads if getattr(overload, "_pyobj_dispatcher", None) is not None]
    guard = context.attachments.guard
    announce, close = guard(partial(_announce, context.marks)), guard(context.marks.close)

    @never_compiled
    def call(operator: object, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        key = announce(operator, args, kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            close(key or "")

    def replace_entries() -> Callable[[], None]:
        # Libraries define hundreds, and their own `__setattr__` is slow.
        originals = [(operator, vars(operator)[OPERATOR_ENTRY]) for operator in in_python]
        for operator, original in originals:
            vars(operator)[OPERATOR_ENTRY] = partial(call, operator, original)
        return partial(restore_entries, originals)

    def restore_entries(originals: list[tuple[Any, Any]]) -> None:
        for operator, original in originals:
            if getattr(vars(operator)[OPERATOR_ENTRY], "func", None) is call:
                vars(operator)[OPERATOR_ENTRY] = original

    context.attachments.plain.add(replace_entries)


def _announce(marks: Marks, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    try:
        schema = operator._schema
        rest = [kwargs.get(argument.name, argument.default_value) for argument in schema.arguments[len(args) :]]
        return marks.open_operator(schema.name, [*args, *rest])
    except Exception:  # An argument that the profiler cannot take. The operator itself says what is wrong with it.
        return ""
