"""What the adapters share in saying where the output goes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._storage.files import is_remote


def is_a(value: object, class_name: str) -> bool:
    """Tests a class by name, as `isinstance` fails across Lightning's two packages, and needs an import."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def rank_and_world_size() -> tuple[int, int]:
    """Returns those of the default process group, or 0 and 1 without one."""
    group = torch.distributed
    return (group.get_rank(), group.get_world_size()) if group.is_available() and group.is_initialized() else (0, 1)


def summary_writer(folder: str, get_writer: Callable[[], Any]) -> Callable[[Sequence[tuple[int, Any]]], None]:
    """Returns a function that writes summaries through a trainer's own `SummaryWriter`."""

    def add_summaries(summaries: Sequence[tuple[int, Any]]) -> None:
        is_local, writer = not is_remote(folder), get_writer()
        if is_local:
            # If its folder has been deleted, the writer's thread dies of our event, and `fit` then raises at its end.
            os.makedirs(folder, exist_ok=True)
        for step, summary in summaries:
            writer._get_file_writer().add_summary(summary, step)
        if is_local:
            writer.flush()

    return add_summaries
