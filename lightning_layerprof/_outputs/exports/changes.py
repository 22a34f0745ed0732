"""A comparison and the gate's verdicts, for a pull request."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from ..._analysis.comparison import Verdict
from ..._analysis.tables.grid import Grid
from ..changes import digest
from .tables import markdown_table, markdown_text


def as_markdown(comparison: Grid, verdicts: Sequence[Verdict]) -> str:
    """Returns the verdicts and a short table of the changes as Markdown, safe to post as a GitHub comment."""
    headings, rows, note = digest(comparison)
    listed = "".join(f"- **{v.check.capitalize()} {v.result}:** {markdown_text(v.message)}\n" for v in verdicts)
    table = markdown_table(headings, [index > 1 for index in range(len(headings))], rows)
    # In a comment, GitHub would turn a name such as @all, #1 or a URL into a notification or a link.
    return re.sub(
        r"@|(?<!&)#|:(?=[/\w])|(?<=www)\.", r"\g<0><!---->", "\n".join(filter(None, (listed, table, f"{note}\n")))
    )


def as_json(comparison: Grid, verdicts: Sequence[Verdict]) -> str:
    """Returns the verdicts and every row of the comparison as JSON."""
    *layers, step = comparison.plain_rows()
    document = {"checks": [v._asdict() for v in verdicts], "step": step, "layers": layers, "note": comparison.caption}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
