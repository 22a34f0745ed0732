"""What a probe may use of the capture."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ..attachments import Attachments
from ..devices import Device
from ..layer_calls import LayerCalls
from ..marks import Marks
from ..reasons import Abandoned


class CutPoints(Protocol):
    """The places at which the probes let a recording be cut. `Cuts` describes each."""

    def before_backward(self) -> None: ...
    def after_backward(self) -> None: ...
    def before_custom_backward(self) -> None: ...
    def after_custom_backward(self) -> None: ...
    def transform_begins(self) -> None: ...
    def transform_ends(self) -> None: ...


class Context(NamedTuple):
    """The parts of a capture that its probes share."""

    attachments: Attachments
    marks: Marks
    calls: LayerCalls
    cuts: CutPoints
    device: Device
    abandon: Callable[[Abandoned], None]
    has_shapes_in_transforms: bool
