"""The invariants of a profile that its readers rely on, checked when one comes from a file."""

from __future__ import annotations

import numpy as np

from .._data.records import (
    BRACKETS,
    GROWING_AT_LARGE_BATCH,
    MEMORY_KINDS,
    PHASES,
    PRODUCT_DTYPES,
    STAGES,
    TENSOR_KINDS,
    Columns,
    Footprint,
    Model,
    Sample,
    Timing,
)

_OR_UNKNOWN = range(-1, 2**63 - 1)


def check_model(model: Model) -> None:
    """Raises ValueError unless the layers form a tree that holds every parameter."""
    layers = model.layers
    if not layers or any(not (0 if index else -1) <= layer.parent < index for index, layer in enumerate(layers)):
        raise ValueError("its layers do not form a tree")
    if any(not 0 <= parameter.layer < len(layers) for parameter in model.parameters or ()):
        raise ValueError("a parameter belongs to no layer")


def check_timing(timing: Timing) -> None:
    """Raises ValueError if the steps' columns are out of range."""
    if timing.steps:
        figures = dict.fromkeys(("step", "ns", "data_ns", "lost_ns", "peak", "reserved", "flags"), _OR_UNKNOWN)
        _check("steps", timing.steps, None, stage=range(len(STAGES)), **figures)


def check_sample(sample: Sample) -> None:
    """Raises ValueError if a column of the sample refers to something that is not there."""
    layers = len(sample.model.layers)
    owners, phases = range(-len(BRACKETS), layers), range(len(PHASES))
    shapes = range(-1, len(sample.shapes))
    anything = range(2**63 - 1)
    _check("work", sample.work, owner=owners, phase=phases, op=range(len(sample.ops)), flags=anything, calls=anything)
    _check("owners", sample.owners, rows=len(owners), flags=anything)
    _check("calls", sample.calls, layer=range(layers), parent=range(-1, 2**62), inputs=shapes, outputs=shapes)
    if np.any(np.asarray(sample.calls["parent"]) >= np.arange(len(sample.calls["parent"]))):
        raise ValueError("its calls do not form a tree")
    if sample.parameters:
        _check("parameters", sample.parameters, rows=len(sample.model.parameters or ()))
    if sample.peak_by_kind:
        _check("peak_by_kind", sample.peak_by_kind, rows=len(MEMORY_KINDS), bytes=anything)
    if sample.peak_by_phase:
        _check("peak_by_phase", sample.peak_by_phase, rows=len(PHASES), bytes=anything)
    if sample.timeline:
        _check("timeline", sample.timeline, ns=anything, bytes=anything, phase=phases)
    if sample.tensors:
        _check("tensors", sample.tensors, owner=range(layers), kind=range(len(TENSOR_KINDS)))
        if missing := {"count", "nonfinite", "sum", "squares", "min", "max"} - sample.tensors.keys():
            raise KeyError(missing.pop())
    texts = range(len(sample.texts))
    if sample.places:
        _check("places", sample.places, kind=range(2), name=texts, function=texts, owner=owners, ns=anything)
    if sample.labels:
        _check("labels", sample.labels, name=texts, phase=phases, flags=anything, calls=anything)
    if "dtype" in sample.work:
        _check("work", sample.work, dtype=range(len(PRODUCT_DTYPES)))
    if sample.stage not in STAGES:
        raise ValueError(f"{sample.stage!r} is no stage")
    if (sample.facts.peak_phase or 0) not in phases:
        raise ValueError("peak_phase is out of range")


def check_footprint(footprint: Footprint) -> None:
    """Raises ValueError if a column of the footprint refers to something that is not there."""
    if not footprint.facts.peak_bytes:
        raise ValueError("its footprint is empty")
    moment, truth, devices = range(footprint.moments + 1), range(2), range(len(footprint.devices))
    life = {"born": range(-1, footprint.moments), "died": moment, "used": moment}
    _check("blocks", footprint.blocks, None, bytes=range(2**56), kind=range(len(MEMORY_KINDS)), **life)
    _check("blocks", footprint.blocks, None, cached=truth, **({"device": devices} if footprint.devices else {}))
    for growth in (footprint.least_growth, footprint.most_growth):
        powers = {
            str(int(size)): range(GROWING_AT_LARGE_BATCH + 1)
            for size in (*footprint.least_growth, *footprint.most_growth)
        }
        _check("growth", growth, len(footprint.blocks["bytes"]), **powers)
    edges = dict.fromkeys(("start", "end", "backward_start", "backward_end"), moment)
    _check("calls", footprint.calls, None, layer=range(len(footprint.model.layers)), overwritten=truth, **edges)
    calls, blocks = range(len(footprint.calls["layer"])), range(len(footprint.blocks["bytes"]))
    _check("blocks", footprint.blocks, ends_before_use=range(len(calls) + 1))
    _check("calls", footprint.calls, ends_before=calls)
    _check("inputs", footprint.inputs, call=calls, block=blocks)
    _check("phases", footprint.phases, start=moment, phase=range(len(PHASES)))
    if footprint.phases["start"][0]:
        raise ValueError("its footprint begins in no phase")


def _check(table: str, columns: Columns, rows: int | None = None, **required: range) -> None:
    lengths = {len(column) for column in columns.values()} | (set() if rows is None else {rows})
    if len(lengths) > 1:
        raise ValueError(f"the columns of {table!r} differ in length")
    for name, allowed in required.items():
        values = np.asarray(columns[name])
        if values.size and (values.dtype.kind != "i" or values.min() < allowed.start or values.max() >= allowed.stop):
            raise ValueError(f"{table}.{name} is out of range")
