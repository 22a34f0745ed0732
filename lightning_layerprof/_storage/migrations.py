"""Brings the document of an earlier format version up to the next. What it did not store stays unknown."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Document = dict[str, Any]


def _from_version_1(document: Document) -> Document:
    empty = len(document["pool"])

    def sample(fields: Document) -> Document:
        truths = ("data_measured", "time_estimated", "operators_merged")
        facts = {name: bool(value) if name in truths else value for name, value in fields["facts"].items()}
        return fields | {"facts": facts, "batch": empty, "texts": empty, "places": {}, "labels": {}}

    samples = [sample(fields) for fields in document["samples"]]
    return document | {"samples": samples, "pool": [*document["pool"], []], "timing": {"steps": {}}, "footprint": None}


def _from_version_2(document: Document) -> Document:
    """Its footprint is kept, but names no devices and no growth, so that no plan is made from it."""
    samples = [fields | {"is_extra": fields.get("slow", False)} for fields in document["samples"]]
    return document | {"samples": samples}


MIGRATIONS: dict[int, Callable[[Document], Document]] = {1: _from_version_1, 2: _from_version_2}
"""By the version that each one reads."""
