"""A comparison in the terminal."""

from __future__ import annotations

from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from ..._analysis.tables.grid import Grid
from ..changes import digest
from .table import Column, aligned


@dataclass
class Changes:
    """Renders the digest of a comparison through rich."""

    comparison: Grid

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        headings, rows, note = digest(self.comparison)
        columns = [
            Column(heading, [row[index] for row in rows], index > 1, "" if index else "cyan")
            for index, heading in enumerate(headings)
        ]
        yield from aligned(columns, options)
        yield Text(note, style="dim")
