"""What one sample logs: scalars, histograms and short tables, under a bounded number of tags."""

from __future__ import annotations

import re
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING

from ..._analysis import overview
from ..._analysis.analysis import Analysis
from ..._analysis.tables.cube import Array
from ..._data import units
from ..._data.records import BRACKETS, PHASES, TENSOR_KINDS, Timing
from ..exports.tables import markdown_table
from ..terminal.console import bar

TensorValues: TypeAlias = Callable[[int, int], Sequence[float]]
"""Some values of a layer's weights, outputs or gradients."""

COSTLY_LAYERS = 8  # Of each sample.
MAX_TAGGED_LAYERS = 16  # At a time.
_CLEARLY_COSTLIER = 1.5
_CURVE_POINTS = 50  # For each sample, as an event costs more than the clock on a step does.
_TABLE_ROWS = 10
_SAMPLES_IN_HISTOGRAM = 200
_BINS = 16
_STEP_SCALARS = {
    "total_ms": "layerprof_time/step_ms",
    "peak_bytes": "layerprof_memory/peak_bytes",
    "activation_bytes": "layerprof_memory/activation_bytes",
    "rss_bytes": "layerprof_memory/rss_bytes",
    "total_flops": "layerprof_compute/flops",
    "flops_per_s": "layerprof_compute/flops_per_s",
    "utilization": "layerprof_compute/utilization",
    "cpu_percent": "layerprof_compute/cpu_percent",
    "kernel_coverage": "layerprof_compute/kernel_coverage",
}
_TABLES = {
    "time": ("group", "total_ms", ("forward_ms", "backward_ms", "total_ms", "total_flops")),
    "memory": ("group", "held_at_peak_bytes", ("activation_bytes", "param_bytes", "held_at_peak_bytes")),
    "operators": ("op", "total_ms", ("calls", "total_ms", "total_flops")),
}


class Entry(NamedTuple):
    """Holds what one sample logs: its scalars by tag, and a `Summary` with those, the histograms and the tables."""

    scalars: dict[str, float]
    summary: Any


class TensorBoardLog:
    """Builds the summaries of each sample, and remembers which layers have a tag of their own."""

    def __init__(self) -> None:
        self._tags: dict[str, str] = {}
        self._times: dict[str, deque[float]] = {}
        self._retired: dict[str, str] = {}
        self._phases: set[str] = set()
        self._curve_ends = -1

    def step_curve(self, timing: Timing) -> list[tuple[int, Any]]:
        """Returns the times of the training steps since the last call.

        Of many, it keeps the slowest of each stretch.
        """
        if not timing.steps:
            return []
        stage, steps, ns = (np.asarray(timing.steps[column]) for column in ("stage", "step", "ns"))
        new = np.flatnonzero((stage == 0) & (steps > self._curve_ends))
        rows = [part[ns[part].argmax()] for part in np.array_split(new, _CURVE_POINTS) if len(part)]
        self._curve_ends = int(steps[new].max(initial=self._curve_ends))
        tag = "layerprof_time/every_step_ms"
        return [(int(steps[row]), Summary(value=[Summary.Value(tag=tag, simple_value=ns[row] / 1e6)])) for row in rows]

    def entry(self, analysis: Analysis, tensor_values: TensorValues | None) -> Entry:
        """Returns what to log for a new sample. `analysis` holds only that sample."""
        cube = analysis.cube("layer")
        names = [str(name) for name in cube.keys if name not in BRACKETS]
        own = {column: values[0, : len(names)] for column, values in cube.values.items()}
        tagged = self._tag_costliest(names, own["total_ms"])

        scalars = {
            tag: float(value) for column, tag in _STEP_SCALARS.items() if (value := analysis.total(column)) is not None
        }
        phases = overview.phase_times(analysis)
        self._phases.update(phases)
        scalars |= {f"layerprof_time/{phase}_ms": phases.get(phase, 0.0) for phase in PHASES if phase in self._phases}
        histograms = {
            f"layerprof_across_layers/log10_{column}": np.log10(own[column][own[column] > 0])
            for column in (
                "forward_ms",
                "backward_ms",
                "activation_bytes",
                "total_flops",
                *(f"{k}_rms" for k in TENSOR_KINDS),
            )
            if column in own
        }
        for index, tag in tagged.items():
            scalars[f"layerprof_layer_ms/{tag}"] = float(own["total_ms"][index])
            self._times[tag].append(scalars[f"layerprof_layer_ms/{tag}"])
            histograms[f"layerprof_across_samples_ms/{tag}"] = np.array(self._times[tag])
            for number, kind in enumerate(TENSOR_KINDS if tensor_values else ()):
                assert tensor_values is not None
                histograms[f"layerprof_{kind}/{tag}"] = np.array(tensor_values(index, number))

        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        values += [Summary.Value(tag=tag, histo=_histogram(data)) for tag, data in histograms.items() if len(data)]
        values += [
            _text(f"layerprof/{title}/text_summary", text) for title in _TABLES if (text := _table(analysis, title))
        ]
        return Entry(scalars, Summary(value=values))

    def _tag_costliest(self, names: list[str], ms: Array) -> dict[int, str]:
        """Gives tags to the costliest layers, and returns all tags by the layer's index.

        A layer keeps its tag, so that its curve has no gaps, until one that is clearly costlier needs the room.
        """
        times = dict(zip(names, np.nan_to_num(ms).tolist(), strict=True))
        for name in sorted(times, key=times.__getitem__, reverse=True)[:COSTLY_LAYERS]:
            if name in self._tags:
                continue
            usual = {known: statistics.median(self._times[tag] or [times[known]]) for known, tag in self._tags.items()}
            ranked = sorted(usual, key=usual.__getitem__, reverse=True)
            bar_ms = _CLEARLY_COSTLIER * usual[ranked[COSTLY_LAYERS - 1]] if len(ranked) >= COSTLY_LAYERS else 0
            # The bar rises with each tag that has been used, so noise cannot go on using them.
            if times[name] > bar_ms * (1 + len(self._retired) / MAX_TAGGED_LAYERS):
                if len(ranked) == MAX_TAGGED_LAYERS:
                    self._retired[ranked[-1]] = self._tags.pop(ranked[-1])
                self._tags[name] = self._retired.pop(name, "") or self._new_tag(name)
        return {index: self._tags[name] for index, name in enumerate(names) if name in self._tags and ms[index] >= 0}

    def _new_tag(self, name: str) -> str:
        # Other loggers accept fewer characters than TensorBoard does.
        tag = re.sub(r"[^\w.-]", "_", name or "model")[-120:]
        tag = f"{tag}_{len(self._times)}" if tag in self._times else tag
        self._times[tag] = deque(maxlen=_SAMPLES_IN_HISTOGRAM)
        return tag


def _histogram(values: Array) -> Any:
    values = np.clip(values, -1e150, 1e150)
    margin = max(abs(values.min()), 1e-9) * 0.01 * (np.ptp(values) <= 1e-9 * abs(values.min()))
    counts, edges = np.histogram(values, _BINS, (values.min() - margin, values.max() + margin))
    # The empty first bucket gives TensorBoard the left edge.
    buckets = {"bucket_limit": edges.tolist(), "bucket": [0, *counts.tolist()]}
    sums = {"num": len(values), "sum": values.sum(), "sum_squares": values @ values}
    return HistogramProto(min=edges[0], max=edges[-1], **sums, **buckets)


def _text(tag: str, text: str) -> Any:
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return Summary.Value(tag=tag, metadata=metadata, tensor=TensorProto(dtype=DT_STRING, string_val=[text.encode()]))


def _table(analysis: Analysis, title: str) -> str:
    by, ranking, columns = _TABLES[title]
    share = f"{ranking}_share"
    rows = [
        [units.readable(row, column) for column in ("name", *columns, share)] + [bar(row[share], 12)]
        for row in analysis.costliest(by, ranking, _TABLE_ROWS, columns)
    ]
    return (
        markdown_table(["name", *columns, "share", "&nbsp;"], [False, *[True] * (len(columns) + 1), False], rows)
        if rows
        else ""
    )
