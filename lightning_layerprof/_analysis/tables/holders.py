"""The table of a census of live tensors."""

from __future__ import annotations

from ..._data.records import Census
from .grid import Grid, Row

_COLUMNS = ("name", "kind", "bytes", "tensors", "graph_bytes", "growth_bytes", "estimated", "incomplete")


def holder_grid(census: Census | None) -> Grid:
    """Returns a row for each holder. The rows add up to the memory that was in use."""
    if census is None:
        return Grid("holder", _COLUMNS, (), caption="The live tensors were not counted in this run.")
    rows: tuple[Row, ...] = tuple(
        dict(zip(_COLUMNS, (it.title, it.kind, it.nbytes, it.tensors, it.graph_bytes, it.growth, [], []), strict=True))
        for it in census.holders
    )
    when = "when the run ended" if census.step is None else f"at step {census.step}"
    rest = "Python, the libraries and the free heap" if census.device == "cpu" else "what libraries have allocated"
    caption = f"Live tensors on {census.device} {when}. (unknown) is the rest of the memory in use, such as {rest}."
    return Grid("holder", _COLUMNS, rows, {"bytes": census.nbytes}, caption=caption).having("bytes_share")
