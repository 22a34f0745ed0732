"""The public `Table`."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from ._analysis.tables.grid import Grid
from ._outputs.exports import plots, tables
from ._outputs.terminal import console
from ._outputs.terminal.table import TerminalTable
from ._storage.files import PathLike, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Table:
    """Holds rows of figures, from `Profile.table` or `Profile.compare`. Every query returns a new table.

    Wherever a column is named, any column that adds up may be followed by `_share`, for its share of the whole step.

    Raises:
        ValueError: From any method that is given a column, or a file type, that does not exist.

    Example:
        >>> load("lightning_logs").table().where(type="Linear").top("backward_ms", 5).show()
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """Returns a dict of plain values for each row, with None for what is unknown."""
        return self._grid.plain_rows()

    def select(self, *columns: str) -> Table:
        """Returns a table with only `name` and the given columns.

        Args:
            *columns: The columns to keep, in order, such as `total_ms` or `total_ms_share`.
        """
        return Table(self._grid.select(columns))

    def where(self, *, type: str | type | None = None, name: str | None = None, depth: int | None = None) -> Table:
        """Returns a table with the rows that pass all the given filters.

        Args:
            type: A layer's class, or a glob of its name, such as `"Conv*"`. A class does not match its subclasses.
            name: A glob of the row's name, such as `"encoder.*"`.
            depth: The greatest depth to keep. The model itself has depth 0.
        """
        return Table(self._grid.where(type, name, depth))

    def top(self, column: str, n: int = 10) -> Table:
        """Returns a table of the rows with the largest values, the largest first.

        Args:
            column: The numeric column to rank by. Rows where it is unknown are left out.
            n: The most rows to keep.
        """
        return Table(self._grid.ranked(column, n, largest=True))

    def bottom(self, column: str, n: int = 10) -> Table:
        """Returns a table of the rows with the smallest values, the smallest first.

        Args:
            column: The numeric column to rank by. Rows where it is unknown are left out.
            n: The most rows to keep.
        """
        return Table(self._grid.ranked(column, n, largest=False))

    def show(self) -> None:
        """Prints the table, with the selected columns or else the main ones."""
        console.emit(TerminalTable(self._grid))

    def to_pandas(self, *, readable: bool = False) -> DataFrame:
        """Returns the table as a DataFrame. Needs pandas.

        Args:
            readable: Whether the cells are text, such as "1.20 ms", instead of numbers.
        """
        return tables.data_frame(self._grid, readable)

    def to_tree(self) -> dict[str, Any]:
        """Returns the model's row as a dict, with the rows below it nested under `children`.

        Raises:
            ValueError: If the table is not by layer or by group.
        """
        return tables.tree(self._grid)

    def save(self, path: PathLike) -> None:
        """Writes the table to a file.

        Args:
            path: A local file or an fsspec URL, whose suffix gives the format. `.csv`, `.json` and `.tree.json` have
                every column, and `.md`, `.html` and `.tex` the main ones, unless you `select` others.
        """
        write_atomically(path, tables.exporter_for(path)(self._grid))

    def plot(
        self, column: str, *, n: int = 20, size: tuple[float, float] | None = None, cmap: str = "viridis"
    ) -> Figure:
        """Returns a bar chart of the rows with the largest values. Needs matplotlib.

        Args:
            column: The numeric column to plot.
            n: The most rows to show.
            size: The width and height, in inches. By default the height grows with the rows.
            cmap: The name of a matplotlib colormap.
        """
        return plots.bars(self._grid, column, n, size, cmap)

    def __len__(self) -> int:
        return len(self._grid.rows)

    def __repr__(self) -> str:
        return f"<Table by {self._grid.by}: {len(self)} rows>"

    def _repr_html_(self) -> str:
        return tables.html_table(self._grid, limit=200)
