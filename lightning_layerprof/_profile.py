"""The public `Profile`, and `load`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ._analysis.analysis import Analysis
from ._analysis.comparison import compare
from ._analysis.findings import Finding, findings
from ._analysis.plan import Planner
from ._analysis.plan.budget import bytes_in
from ._data.columns import check_choice
from ._data.records import ProfileData
from ._outputs.exports import plots
from ._outputs.terminal import console, views
from ._outputs.web import report
from ._plan import Plan
from ._storage import format as file_format
from ._storage.files import PathLike, ProfileError, read_json, write_atomically
from ._storage.run_file import find_profiles
from ._table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Profile:
    """Holds the sampled steps of one run. Get one from a profiler's `.profile`, from `profile()` or from `load()`.

    Raises:
        ValueError: From any method that is given an unknown choice, or a rank or step without a sample.

    Example:
        >>> result = load("lightning_logs")
        >>> result.show()
        >>> result.total("peak_bytes", stat="max")
    """

    def __init__(self, data: ProfileData, origin: str = "") -> None:
        self._data = data
        self._origin = origin  # Which of a folder's runs this is.
        self._all = Analysis(data)

    def _analysis(self, rank: int | None, step: int | None = None, stage: str | None = None) -> Analysis:
        return self._all if rank is None and step is None and stage is None else Analysis(self._data, stage, rank, step)

    @property
    def steps(self) -> list[int]:
        """Returns the steps that were sampled on schedule. A very long run keeps an evenly spread part of them."""
        return self._all.data.steps

    @property
    def ranks(self) -> list[int]:
        """Returns the ranks that have samples."""
        return self._data.ranks

    @property
    def stages(self) -> list[str]:
        """Returns the stages that have samples, out of train, validate, test and predict."""
        return self._data.stages

    def table(
        self,
        by: str = "layer",
        *,
        inclusive: bool = True,
        stat: str = "mean",
        rank: int | None = None,
        step: int | None = None,
        stage: str | None = None,
    ) -> Table:
        """Returns a table of time, arithmetic and memory, by default with a row for each layer.

        Args:
            by: What a row is.
            inclusive: Whether a layer includes the layers below it. If not, the rows add up to the step, except by
                call, which leaves out what happens in no call.
            stat: mean, median, p95, min, max, std or sum, over the steps.
            rank: One rank's figures. By default each step is the mean of all ranks.
            step: One sample's raw values, also those of a sample of a slow step.
            stage: By default train, or else the first stage that has samples.
        """
        return Table(self._analysis(rank, step, stage).table(by, inclusive, stat))

    def total(
        self,
        column: str,
        *,
        stat: str = "mean",
        rank: int | None = None,
        step: int | None = None,
        stage: str | None = None,
    ) -> float | None:
        """Returns one figure of the whole step, or None if it is unknown.

        Args:
            column: The figure, such as `total_ms`, `total_flops` or `peak_bytes`.
            stat: mean, median, p95, min, max, std or sum, over the steps.
            rank: One rank's figure. By default each step is the mean of all ranks.
            step: One sample's raw value, also that of a sample of a slow step.
            stage: By default train, or else the first stage that has samples.
        """
        return self._analysis(rank, step, stage).total(column, stat)

    def show(self, view: str = "summary", *, rank: int | None = None, stage: str | None = None) -> None:
        """Prints a view of the profile.

        Args:
            view: `summary`, `tree` (like `print(model)`), `table` (a row for each layer), `flow` (the calls in order,
                with their shapes) or `ops` (each layer's operators).
            rank: One rank's figures. By default each step is the mean of all ranks.
            stage: By default train, or else the first stage that has samples.
        """
        check_choice("view", view, views.VIEWS)
        console.emit(views.render(view, self._analysis(rank, stage=stage)))

    def findings(self) -> list[Finding]:
        """Returns suggestions of what to change, with the most at stake first."""
        return findings(self._all)

    def plan(
        self,
        *,
        batch_size: int | None = None,
        memory: float | str | None = None,
        checkpoint: Iterable[str] = (),
        sampled_batch_size: int | None = None,
    ) -> Plan:
        """Predicts the training step's memory peak, from the sample with the highest peak.

        Args:
            batch_size: By default the largest that fits in `memory`, or else the sampled one.
            memory: A budget in bytes, or as text such as "24GiB". With `batch_size` and no `checkpoint`, the plan
                has the layers that make it fit with the least recomputation.
            checkpoint: Names or globs of layers to checkpoint.
            sampled_batch_size: Needed if the first dimensions of the batch's tensors do not tell it.

        Raises:
            ValueError: If an argument is wrong, or if the prediction could not be trusted. The message says why,
                and what to run instead.

        Example:
            >>> load("lightning_logs").plan(memory="24GiB").show()
        """
        planner = Planner(self._data, sampled_batch_size)
        answer, given = planner.answer(batch_size, memory, checkpoint), None if memory is None else bytes_in(memory)
        return Plan(planner, answer, given is not None and batch_size is None, given)

    def compare(self, baseline: Profile) -> Table:
        """Returns a table of each layer's change, the largest real changes first, and last the whole step's.

        Args:
            baseline: The earlier profile. Telling a change from noise takes 3 sampled steps in each.

        Raises:
            TypeError: If `baseline` is no `Profile`. Open a file with `load()`.
            ValueError: If either profile has no samples.
        """
        return Table(compare(self._all, _as_baseline(baseline)))

    def plot_memory(
        self, *, size: tuple[float, float] = (8, 4), cmap: str = "tab10", rank: int | None = None
    ) -> Figure:
        """Returns a figure of the memory in use over the latest sampled step, by phase. Needs matplotlib.

        Args:
            size: The width and height, in inches.
            cmap: The name of a matplotlib colormap.
            rank: The rank to show. By default it is the lowest that has that step.

        Raises:
            ValueError: If the profile has no record of memory.
        """
        return plots.memory_over_step(self._analysis(rank), size, cmap)

    def save(self, path: PathLike, *, baseline: Profile | None = None) -> None:
        """Writes the profile, or a report of it, to a file.

        Args:
            path: A local file or an fsspec URL. `.json` gives the profile, which `load()` opens, and `.html` gives
                an offline report.
            baseline: An earlier profile for the report to compare this one with. It is only for `.html`.
        """
        suffix = os.path.splitext(path)[1].lower()
        check_choice("file type", suffix, (".json", ".html"))
        if suffix == ".html":
            write_atomically(path, report.page(self._all, _as_baseline(baseline) if baseline else None, self._origin))
        elif baseline is not None:
            raise ValueError("baseline is only for an .html report")
        else:
            write_atomically(path, file_format.encode(self._data))

    def __eq__(self, other: object) -> bool:
        return self._data == other._data if isinstance(other, Profile) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[type[Profile], tuple[ProfileData]]:
        return Profile, (self._data,)

    def __repr__(self) -> str:
        layers = len(self._all.latest.model.layers) if self._data.samples else 0
        if self._data.run.is_estimate:
            return f"<Profile: an estimate of {layers} layers>"
        return f"<Profile: {len(self.steps)} samples of {layers} layers>"

    def _repr_html_(self) -> str:
        return console.as_html(views.render("summary", self._all))


def _as_baseline(baseline: object) -> Analysis:
    if not isinstance(baseline, Profile):
        raise TypeError(f"baseline must be a Profile, not {type(baseline).__name__}. Open a file with load().")
    return baseline._all


def load(path: PathLike) -> Profile:
    """Opens a saved profile, the newest run in a log folder, or a `torch.profiler` trace. Imports no torch.

    Args:
        path: A local file or folder, or an fsspec URL.

    Raises:
        FileNotFoundError: If there is no such file, or no profile in the folder.
        ValueError: If the file is damaged, foreign, too large, or from a newer release.

    Example:
        >>> load("lightning_logs").show()
    """
    found = find_profiles(path)
    result = open_newest(path, found)
    if len(found) > 1 and not result.stages:
        message = f"The newest run, {found[0]}, has no sample. The one before it is {found[1]}."
        warnings.warn(f"lightning_layerprof: {message}", stacklevel=2)
    return result


def open_newest(path: PathLike, found: list[str]) -> Profile:
    """Opens the first of the files that `find_profiles` has found at `path`."""
    file = found[0]
    document = read_json(file)
    if file_format.is_profile(document):
        name = file.removeprefix(os.fspath(path)).lstrip("/\\")
        origin = f"This is {name}, the newest of {len(found)} runs in its folder." * (len(found) > 1)
        return Profile(file_format.decode(document, file), origin)
    from ._traces.reader import is_trace, read_trace

    if is_trace(document):
        return Profile(read_trace(document, file))
    raise ProfileError(f"{file} is neither a saved profile nor a torch.profiler trace")
