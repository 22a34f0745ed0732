"""Rules that set the work against the device's measured rates."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import median_low
from typing import NamedTuple

import numpy as np

from ..._data import records
from ..._data.records import PRODUCT_DTYPES, Sample
from ..._data.units import amount, duration, label, percent
from ..tables import headroom
from ..tables.cube import Array
from ..tables.operators import operators_by_layer
from ..tables.work import Work
from .code import at_line
from .rules import NOTICEABLE_MS, WORTH_SAVING, Evidence, Hit, rule

_MOST_SAMPLES = 5  # For an operator's median. All of a long run's would take too long to go through.
_LOW_PRECISIONS = ("bfloat16", "float16", "float8", "int8")
_UNDER_AUTOCAST = (
    "linear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "conv",
    "einsum",
    "scaled_dot_product_attention",
)


class _Piece(NamedTuple):
    """One operator's work in one layer."""

    group: str
    owner: int
    op: str
    phase: int
    dtype: str
    macs: int
    ms: float
    ideal_ms: float  # NaN if it is not known in full.
    bound: str


def _typical(run: Evidence, count: int) -> list[Sample]:
    """The samples of the middle lengths. A tie goes to the faster, as a stall only ever adds time."""
    samples = sorted(run.analysis.with_operators, key=lambda sample: sum(sample.work.get("ns", ())))
    return samples[max(0, len(samples) - count) // 2 :][:count]


def _columns(run: Evidence, sample: Sample) -> dict[str, Array]:
    """What `_Piece` holds, for every row of work."""
    if "ns" not in sample.work or "dtype" not in sample.work:
        return {name: np.zeros(0, int) for name in _Piece._fields[1:]}
    work = Work([sample])
    figures, nothing = headroom.by_row(work, run.analysis.data.run.ceilings), np.zeros(len(work.line))
    return {name: work[name] for name in ("owner", "op", "phase", "dtype", "macs")} | {
        "ms": work["ns"] / 1e6,
        "ideal_ms": np.where(figures.get("_incomplete ideal_ms", True), np.nan, figures.get("ideal_ms", nothing)),
        "bound": np.argmax([figures.get(f"_bound {name}", nothing) for name in headroom.BOUNDS], axis=0),
    }


def _groups(run: Evidence, sample: Sample) -> list[str]:
    return [run.analysis.groups.get(name, name) for name in sample.model.owner_names]


def _pieces(run: Evidence, sample: Sample, columns: dict[str, Array]) -> list[_Piece]:
    groups, rows = _groups(run, sample), zip(*(column.tolist() for column in columns.values()), strict=True)
    return [
        _Piece(
            groups[owner], owner, sample.ops[op], phase, PRODUCT_DTYPES[dtype], macs, ms, best, headroom.BOUNDS[bound]
        )
        for owner, op, phase, dtype, macs, ms, best, bound in rows
    ]


def _largest(pieces: list[_Piece], measure: str) -> _Piece:
    """The largest piece of the group and operator that have the most."""
    sums: Counter[tuple[str, str]] = Counter()
    for piece in pieces:
        sums[piece.group, piece.op] += getattr(piece, measure)
    return max(pieces, key=lambda piece: (sums[piece.group, piece.op], getattr(piece, measure)))


def _far_from_ideal(run: Evidence, sample: Sample) -> dict[str, Array]:
    """The columns of such work in layers, where `ms` is the time beyond the ideal."""
    columns = _columns(run, sample)
    ms, ideal = columns["ms"], columns["ideal_ms"]
    is_far = (columns["owner"] >= 0) & np.isin(columns["phase"], records.MODEL_PHASES) & (ms >= 3 * ideal)
    return {name: values[is_far] for name, values in (columns | {"ms": ms - ideal}).items()}


def _gains(run: Evidence, sample: Sample, columns: dict[str, Array]) -> dict[tuple[str, str], float]:
    """By group and operator."""
    groups = _groups(run, sample)
    gains: dict[tuple[str, str], float] = defaultdict(float)
    for owner, op, ms in zip(*(columns[name].tolist() for name in ("owner", "op", "ms")), strict=True):
        gains[groups[owner], sample.ops[op]] += ms
    return gains


def _mean_over_sampled(run: Evidence, sample: Sample, piece: _Piece) -> float:
    """Returns the mean time of the piece's group and operator, over their time in one sample."""

    def model_ms(samples: Sequence[Sample]) -> float:
        operators = operators_by_layer(samples, run.analysis.groups).get(piece.group, ())
        return sum(op.ms or 0 for op in operators if op.op == piece.op and op.phase != "optimizer")

    return model_ms(run.analysis.with_operators) / (model_ms([sample]) or 1)


@rule("headroom")
def _headroom(run: Evidence) -> Iterator[Hit]:
    samples = _typical(run, _MOST_SAMPLES)
    far = [_far_from_ideal(run, sample) for sample in samples]
    gains = [_gains(run, sample, columns) for sample, columns in zip(samples, far, strict=True)]
    medians = (
        (*median_low((its.get(key, 0), index) for index, its in enumerate(gains)), key) for key in set(chain(*gains))
    )
    gain, index, key = max(medians, default=(0.0, 0, ("", "")))
    if not gain >= max(0.2 * run.step_ms, 5 * NOTICEABLE_MS):  # Also if the step's length is unknown.
        return
    sample = samples[index]
    alike = [piece for piece in _pieces(run, sample, far[index]) if (piece.group, piece.op) == key]
    top, ideal = max(alike, key=lambda piece: piece.ms), sum(piece.ideal_ms for piece in alike)
    if run.stat == "mean":  # That sample stands for the run, but the figures must agree with the tables.
        scale = _mean_over_sampled(run, sample, top)
        gain, ideal = gain * scale, ideal * scale
    if top.op:
        evidence = f"{run.named(top.group)} spends {duration(gain + ideal)} in {label(top.op)}"
        evidence += f", which this device could do in {duration(ideal)}."
        or_compiling = "" if run.is_compiled else ", or torch.compile"
        advice = {
            "compute": "Look for sizes that are no multiple of 8, and for tensors that are not contiguous.",
            "memory": f"It mostly reads and writes memory, so try contiguous tensors{or_compiling}.",
            "overhead": f"Its calls are too small, so try a larger batch{or_compiling}.",
        }[top.bound]
    else:
        line = at_line(run.analysis.samples, top.owner, gain, 0.1)
        evidence = f"{run.named(top.group)} spends {duration(gain)} between its operators{line}."
        advice = "Look for Python work or waits there."
    yield run.hit(top.group, f"{evidence} {advice}", gain)


@rule("fp32-products")
def _fp32_products(run: Evidence) -> Iterator[Hit]:
    (sample,) = _typical(run, 1)
    products = [p for p in _pieces(run, sample, _columns(run, sample)) if p.macs and p.phase in records.MODEL_PHASES]
    full, low = ([p for p in products if p.dtype in dtypes] for dtypes in (("float32",), _LOW_PRECISIONS))
    full_macs, low_macs = (sum(piece.macs for piece in part) for part in (full, low))
    if not low or low_macs < 0.1 * (full_macs + low_macs):
        return
    ceilings, dtype = run.analysis.data.run.ceilings, _largest(low, "macs").dtype
    full_rate, low_rate = (ceilings.flops_per_s.get(name) if ceilings else None for name in ("float32", dtype))
    share = full_macs / (full_macs + low_macs)
    is_mixed = share >= WORTH_SAVING
    top = _largest([p for p in full if p.phase == records.FORWARD] or full, "macs") if is_mixed else _largest(low, "ms")
    evidence = (
        f"{percent(share)} of the MACs of this {dtype} run are fp32, most in {label(top.op)} of {run.named(top.group)}."
    )
    if full_rate and low_rate and low_rate <= full_rate:
        saving = sum(piece.ms for piece in low) * (1 - low_rate / full_rate)
        rates = f"{amount(low_rate, 'FLOP/s')} against {amount(full_rate, 'FLOP/s')}"
        if is_mixed or run.matters(saving):
            slower = f"On this device {dtype} is slower than fp32: {rates}."
            yield run.hit(top.group, " ".join([slower, *[evidence] * is_mixed, "Try plain fp32."]), saving)
    elif is_mixed:
        is_covered = top.op.removeprefix("aten::").startswith(_UNDER_AUTOCAST)
        advice = "Look for .float() or autocast(enabled=False) there."
        advice = advice if is_covered else "Autocast does not cover that operator, so cast its operands yourself."
        gained = 1 - full_rate / low_rate if full_rate and low_rate else 1
        yield run.hit(top.group, f"{evidence} {advice}", gained * sum(piece.ms for piece in full))
