"""Tables as aligned lines of text. rich's own take seconds for thousands of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from ..._analysis.tables.grid import Grid
from ..._data.columns import is_numeric
from ..readable import legend, main_columns, text_rows
from .shortening import shortened

GAP = 2
_LEAST_NAME_WIDTH = 20
_WIDEST_CELL = 36


class Column(NamedTuple):
    """Holds one column of text, with its alignment and its rich style."""

    heading: str
    cells: Sequence[str]
    right: bool = True
    style: str = ""

    @property
    def width(self) -> int:
        """Returns the width of the widest cell or of the heading."""
        return max(map(cell_len, (self.heading, *self.cells)))


def width_of(columns: Sequence[Column]) -> int:
    """Returns the width of the columns side by side, with the gaps between them."""
    return sum(column.width for column in columns) + GAP * (len(columns) - 1)


def aligned(columns: Sequence[Column], options: ConsoleOptions, elastic: int = 0) -> Iterator[Segment]:
    """Yields the columns as aligned lines. The one at index `elastic` is narrowed if there is too little room."""
    widths = [min(column.width, _WIDEST_CELL) for column in columns]
    room = options.max_width - sum(widths) + widths[elastic] - GAP * (len(columns) - 1)
    widths[elastic] = min(columns[elastic].width, max(room, 8))
    styles = [Style.parse(column.style) if column.style else None for column in columns]

    def line(cells: Sequence[str], looks: Sequence[Style | None]) -> Iterator[Segment]:
        last = max((index for index, cell in enumerate(cells) if cell), default=-1)
        for index in range(last + 1):
            cell = shortened(cells[index], widths[index], options)
            padding = " " * (widths[index] - cell_len(cell))
            text = padding + cell if columns[index].right else cell + padding * (index < last)
            yield Segment(text + " " * GAP * (index < last), looks[index])
        yield Segment.line()

    if any(column.heading for column in columns):
        yield from line([column.heading for column in columns], [Style(bold=True)] * len(columns))
    for cells in zip(*(column.cells for column in columns), strict=True):
        yield from line(cells, styles)


class TerminalTable:
    """Renders a grid through rich, in several blocks if its columns do not fit side by side."""

    def __init__(self, grid: Grid, names: Sequence[str] | None = None) -> None:
        """Takes the grid, and optionally `names` to replace the first column's text, as with an indented tree."""
        self._grid = grid
        self._names = names

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        grid, shown = self._grid, main_columns(self._grid)
        rows = text_rows(grid, shown)
        name, *rest = (
            Column(column, [row[index] for row in rows], is_numeric(column)) for index, column in enumerate(shown)
        )
        name = name._replace(cells=self._names or name.cells, style="cyan")
        # Columns that do not fit go into further blocks, each with the names again.
        room = options.max_width - min(name.width, _LEAST_NAME_WIDTH)
        blocks: list[list[Column]] = [[]]
        for column in rest:
            if blocks[-1] and sum(min(c.width, _WIDEST_CELL) + GAP for c in (*blocks[-1], column)) > room:
                blocks.append([])
            blocks[-1].append(column)
        for index, block in enumerate(blocks if rows else ()):
            yield from [Segment.line()] * bool(index)
            yield from aligned([name, *block], options)
        yield Text(legend(grid, shown, rows), style="dim")
