"""Notices torch.func's transforms, such as `vmap` and `grad`, whose operators are recorded without their shapes.

To record a shape, torch keeps a weak reference to the tensor. That is enough to keep the values of a transform's
wrapper tensors alive, so every temporary would pile up until the recording ended.
"""

from __future__ import annotations

import sys

from ..._torch.names import FEATURES, look_up
from .context import Context

FEATURE = "transforms"
NOTE = "Operators under torch.func are recorded without shapes, to save memory, so their FLOPs are unknown."


def attach(context: Context) -> None:
    """Wraps the counters that each transform raises as it begins, and lowers as it ends."""
    look_up(FEATURE)
    attachments, cuts = context.attachments, context.cuts

    def begins(*_: object) -> None:
        if context.has_shapes_in_transforms:
            context.calls.saw_subclass = True  # The real work then lies below the operators that are called.
        else:
            attachments.notes.setdefault("torch.func", NOTE)
            cuts.transform_begins()

    for path in FEATURES[FEATURE].names.values():
        module, _, name = path.partition(":")
        if "increment" in name:
            attachments.hidden_from_dynamo.wrap(sys.modules[module], name, before=begins)
        else:
            attachments.hidden_from_dynamo.wrap(sys.modules[module], name, after=lambda _: cuts.transform_ends())
