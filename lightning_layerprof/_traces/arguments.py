"""An operator's arguments, as a trace file spells them."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

from .._costs import Tensor
from .._events import Operands

_ELEMENTS = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    **dict.fromkeys(("long int", "long", "long long", "__int64"), ("int64", 8)),
    "int": ("int32", 4),
    **dict.fromkeys(("short int", "short"), ("int16", 2)),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
    "c10::complex<float>": ("complex64", 8),
    "c10::complex<double>": ("complex128", 16),
}
_NOT_TENSORS = ("", "Scalar", "ScalarList", "GenericList", "TensorList")


def _element(spelling: str) -> tuple[str, int | None]:
    if spelling.startswith(("c10::Float8", "c10::Float4")):
        return spelling.removeprefix("c10::").lower(), 1
    return _ELEMENTS.get(spelling, (spelling, None))


def _tensor(sizes: list[int], element: tuple[str, int | None]) -> Tensor:
    tensor = Tensor(map(int, sizes))
    if min(tensor, default=0) < 0 or tensor.numel() >= 2**56:
        raise ValueError("these are no sizes")
    tensor.dtype, tensor.itemsize = element
    return tensor


@lru_cache(maxsize=4096)
def _scalar(text: str) -> Any:
    try:
        return json.loads(text.replace("True", "true").replace("False", "false"))
    except ValueError:
        try:
            return float(text)  # Such as "1." and "inf".
        except ValueError:
            return None


class TraceArguments:
    """Parses the arguments of a trace's operators, in order of time, and notes whether it saw shapes and values."""

    def __init__(self) -> None:
        # A trace gives no type for a list of tensors. They nearly always have that of the floats used just before.
        self._latest_float = _element("float")
        self.saw_shapes = self.saw_values = False

    def __call__(self, fields: dict[str, Any]) -> Operands | None:
        """Returns the operands in an event's `args`, or None if they were not recorded or cannot be read."""
        shapes = fields.get("Input Dims", fields.get("Input dims"))  # The second is torch 1.8's, which has no types.
        if shapes is None:
            return None
        self.saw_shapes = True
        self.saw_values |= "Concrete Inputs" in fields
        try:
            spellings = fields.get("Input type") or ["unknown" if sizes else "" for sizes in shapes]
            return self._read(shapes, spellings, fields.get("Input Strides") or [], fields.get("Concrete Inputs") or [])
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            return None

    def _read(self, shapes: list[Any], spellings: list[str], all_strides: list[Any], values: list[str]) -> Operands:
        described = zip(shapes, spellings, all_strides, strict=False)
        if any(sizes and not strides and spelling not in _NOT_TENSORS for sizes, spelling, strides in described):
            raise ValueError("the work on a sparse tensor depends on its values")
        arguments: list[Any] = []
        for position, (sizes, spelling) in enumerate(zip(shapes, spellings, strict=False)):
            if spelling not in _NOT_TENSORS:
                element = _element(spelling)
                if "float" in element[0] and sizes:
                    self._latest_float = element
                arguments.append(_tensor(sizes, element))
            elif spelling == "TensorList":
                known = [_tensor(item, self._latest_float) for item in sizes if isinstance(item, list)]
                # Older traces, and long lists, have no sizes.
                arguments.append(known or [_Unsized()])
            else:
                arguments.append(_scalar(values[position]) if position < len(values) else None)
        return Operands(arguments)


class _Unsized(Tensor):
    """Stands in for a list of tensors whose sizes the trace lacks."""

    def numel(self) -> int:
        """Raises ValueError, so that the operator's cost is unknown and not wrong."""
        raise ValueError("the trace has no sizes for this list of tensors")
