"""A table in other formats. In each, a layer's name stays text."""

from __future__ import annotations

import csv
import html
import io
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..._analysis.tables.grid import Grid
from ..._data import units
from ..._data.columns import check_choice, is_numeric, unit_of
from ..._data.records import BRACKETS
from ..._storage.files import PathLike
from ..readable import legend, main_columns, text_rows
from .extras import require

if TYPE_CHECKING:
    from pandas import DataFrame


def data_frame(grid: Grid, readable: bool) -> DataFrame:
    """Returns the visible columns as a DataFrame of numbers, or of formatted text if `readable`."""
    pandas = require("pandas", "pandas")
    frame: DataFrame = pandas.DataFrame(
        text_rows(grid, grid.visible) if readable else grid.plain_rows(), columns=grid.visible
    )
    return frame


def tree(grid: Grid) -> dict[str, Any]:
    """Returns the root's row, with the rows below it nested under `children`."""
    if grid.by not in ("layer", "group"):
        raise ValueError(f"A table by {grid.by} is not a tree; use by='layer' or by='group'")
    nodes = {row["name"]: {**row, "children": []} for row in grid.plain_rows() if row["name"] not in BRACKETS}
    root = nodes.setdefault("", {"name": "", "children": []})
    for name, node in nodes.items():
        if name:
            while (name := name.rpartition(".")[0]) not in nodes:
                pass  # That ancestor was filtered out.
            nodes[name]["children"].append(node)
    return root


def _csv_cell(value: Any, column: str) -> Any:
    if value is None or is_numeric(column):
        return value
    text = (
        units.shapes(value)
        if unit_of(column) == "shapes"
        else " ".join(value)
        if isinstance(value, list)
        else str(value)
    )
    # A spreadsheet would run such a cell as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def _csv(grid: Grid) -> str:
    text = io.StringIO()
    rows = ([_csv_cell(row[column], column) for column in grid.visible] for row in grid.rows)
    csv.writer(text).writerows([grid.visible, *rows])
    return text.getvalue()


def _json(value: object) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def markdown_text(text: str) -> str:
    """Escapes text for Markdown, with only those escapes that both GitHub and TensorBoard know."""
    escaped = re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"[&<>~$]", lambda match: f"&#{ord(match[0])};", escaped)


def markdown_table(headings: Sequence[str], right: Sequence[bool], rows: Sequence[Sequence[str]]) -> str:
    """Returns a Markdown table. `right` marks the right-aligned columns of figures, and all others are escaped."""
    escaped = (
        [cell if figure else markdown_text(cell) for cell, figure in zip(row, right, strict=True)] for row in rows
    )
    lines = [headings, ["---:" if figure else ":---" for figure in right], *escaped]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _markdown(grid: Grid) -> str:
    columns = main_columns(grid)
    rows = text_rows(grid, columns)
    return f"{markdown_table(columns, [is_numeric(c) for c in columns], rows)}\n{legend(grid, columns, rows)}\n"


def html_table(grid: Grid, limit: int | None = None) -> str:
    """Returns the main columns as an HTML table with a legend, cut to `limit` rows if that is given."""
    columns = main_columns(grid)
    rows = text_rows(grid, columns)

    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ("right" if is_numeric(column) else "left" for column in columns)
        style = "padding:2px 10px;white-space:pre;text-align"
        return "".join(
            f'<{tag} style="{style}:{side}">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )

    body = "".join(f"<tr>{line('td', row)}</tr>\n" for row in rows[:limit])
    cut = f"The first {limit} of {len(rows):,} rows. " if limit is not None and len(rows) > limit else ""
    note = html.escape(cut + legend(grid, columns, rows))
    head = f"<thead><tr>{line('th', columns)}</tr></thead>"
    return f"<table>\n{head}\n<tbody>\n{body}</tbody>\n</table>\n<p><small>{note}</small></p>\n"


def _html(grid: Grid) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n<title>Layer profile</title>\n{html_table(grid)}'


_LATEX_SYMBOLS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*-`'!?"},  # Or else they join up with their neighbours.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}
_LATEX_OPENING = r"""% Compiles by itself, and can be \input into a document.
\makeatletter
\ifx\@nodocument\relax
  \def\layerproftable{tabular}\def\layerprofstart{}\def\layerprofstop{}
\else
  \def\layerproftable{longtable}\def\layerprofstop{\end{document}}
  \def\layerprofstart{\documentclass{article}\usepackage{longtable}%
    \usepackage[landscape,margin=1cm]{geometry}\begin{document}}
\fi
\makeatother
\layerprofstart
% A character that the font lacks is set as its code point.
\providecommand{\layerprofchar}[2]{\ifdefined\Umathchar\iffontchar\font"#2 #1\else[U+#2]\fi\else[U+#2]\fi}
"""


def _latex_text(text: str) -> str:
    return "".join(_LATEX_SYMBOLS.get(c, c) if c.isascii() else rf"\layerprofchar{{{c}}}{{{ord(c):04X}}}" for c in text)


def _latex(grid: Grid) -> str:
    columns = main_columns(grid)
    rows = text_rows(grid, columns)
    head, *body = (" & ".join(map(_latex_text, row)) + r" \\" for row in (columns, *rows))
    layout = "".join("r" if is_numeric(column) else "l" for column in columns)
    table = [
        rf"\begin{{\layerproftable}}{{{layout}}}",
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
        r"\end{\layerproftable}",
    ]
    return _LATEX_OPENING + "\n".join(
        [*table, "", rf"{{\small {_latex_text(legend(grid, columns, rows))}}}", r"\layerprofstop", ""]
    )


_EXPORTERS: dict[str, Callable[[Grid], str]] = {
    ".csv": _csv,
    ".json": lambda grid: _json(grid.plain_rows()),
    ".tree.json": lambda grid: _json(tree(grid)),
    ".md": _markdown,
    ".html": _html,
    ".tex": _latex,
}


def exporter_for(path: PathLike) -> Callable[[Grid], str]:
    """Returns the function that formats a grid for this file's suffix. Raises ValueError if there is none."""
    name = os.fspath(path).lower()
    suffix = ".tree.json" if name.endswith(".tree.json") else os.path.splitext(name)[1]
    check_choice("file type", suffix, _EXPORTERS)
    return _EXPORTERS[suffix]
