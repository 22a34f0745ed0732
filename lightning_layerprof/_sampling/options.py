"""The options that all entry points share, stated once and checked at construction. Stating them needs no torch."""

# Annotations are not postponed here: LightningCLI reads them from the signatures of the classes that inherit these.
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from .._data.columns import check_choice
from .._data.records import STAGES
from .._storage.files import absolute

MAX_EVENTS = 1_000_000
AUTO: Literal["auto"] = "auto"
EveryNSteps = int | Literal["auto"] | None


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value}")
    return int(value)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _is_module_class(kind: object) -> bool:
    from torch import nn

    return isinstance(kind, type) and issubclass(kind, nn.Module)


def check_model(model: object) -> None:
    if not _is_module_class(model.__class__):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _number(name: str, value: Any, below: float, wanted: str) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if value is not None and not 0 < float(value) < below:
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return None if value is None else float(value)


def _listed(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    """What every profiler of a loop can be told.

    Args:
        every_n_steps: The steps between samples. auto keeps the overhead within 1%, and None samples `at_steps` alone.
        warmup_steps: The first sample comes after this many steps, also when a run is resumed.
        at_steps: More steps to sample.
        max_overhead: The largest share of the run's time that profiling may take, such as 0.01.
        stages: Which of train, validate, test and predict are sampled.
        sample_slow_steps: Takes an extra sample when steps become clearly slower.
        ignore: Name globs, class names or classes of layers to fold into their parent.
        tensor_stats: Adds RMS, minimum, maximum, mean and non-finite counts of weights, outputs and gradients.
        dirpath: The folder in which each run saves its profile. By default, beside the first logger's files.
        summary: Whether to print a summary when the run ends.
        log_to_csv: Puts each sample's figures into a CSVLogger's metrics.csv, instead of a file beside it.
        cuda_events: Times a GPU with CUDA events, so that CUPTI is never switched on.
        peak_flops: The device's peak FLOP/s, for the `utilization` column.
        compiled_layers: Lets Inductor note in its generated code which layers each kernel came from.
        max_events: A sample is dropped if one forward and backward pass has more events than this.
    """

    every_n_steps: EveryNSteps = AUTO
    warmup_steps: int = 3
    at_steps: Sequence[int] = ()
    max_overhead: float | None = None
    stages: Sequence[str] = STAGES
    sample_slow_steps: bool = True
    ignore: Sequence[str | type] = ()
    tensor_stats: bool = False
    dirpath: str | os.PathLike[str] | None = None
    summary: bool = True
    log_to_csv: bool = False
    cuda_events: bool = False
    peak_flops: float | None = None
    compiled_layers: bool = True
    max_events: int = MAX_EVENTS

    def __post_init__(self) -> None:
        if isinstance(self.every_n_steps, str) and self.every_n_steps != AUTO:
            raise TypeError(f"every_n_steps must be an integer, 'auto' or None, not {self.every_n_steps!r}")
        if self.every_n_steps is not None and not isinstance(self.every_n_steps, str):
            self.every_n_steps = check_count("every_n_steps", self.every_n_steps, 1)
        self.warmup_steps = check_count("warmup_steps", self.warmup_steps, 0)
        self.max_events = check_count("max_events", self.max_events, 1)
        if isinstance(self.at_steps, str) or not isinstance(self.at_steps, Iterable):
            raise TypeError(f"at_steps must be a list of step numbers, not {self.at_steps!r}")
        self.at_steps = tuple(check_count("Each of at_steps", step, 0) for step in self.at_steps)
        if self.every_n_steps is None and not self.at_steps:
            raise ValueError("every_n_steps=None samples at_steps alone, but at_steps is empty")
        self.ignore, self.stages = _listed(self.ignore), _listed(self.stages)
        for pattern in self.ignore:
            if not (isinstance(pattern, str) or _is_module_class(pattern)):
                raise TypeError(f"ignore takes name globs and module classes, not {pattern!r}")
        for stage in self.stages:
            check_choice("stage", stage, STAGES)
        for field in fields(Options):
            if field.type is bool:
                check_flag(field.name, getattr(self, field.name))
        if self.dirpath is not None:
            if not isinstance(self.dirpath, str | os.PathLike):
                raise TypeError(f"dirpath must be a path or None, not {self.dirpath!r}")
            self.dirpath = absolute(os.fspath(self.dirpath))
        self.peak_flops = _number("peak_flops", self.peak_flops, math.inf, "positive and finite")
        self.max_overhead = _number("max_overhead", self.max_overhead, 1, "a share between 0 and 1, such as 0.01")


def options_of(profiler: Options) -> Options:
    """Returns a checked copy of a profiler's options, so that the engine does not keep the profiler alive."""
    return Options(**{field.name: getattr(profiler, field.name) for field in fields(Options)})
