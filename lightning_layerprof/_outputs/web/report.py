"""The web view as one offline file."""

from __future__ import annotations

import base64
import json
from importlib import resources

from ..._analysis.analysis import Analysis
from ..._analysis.ranks import rank_spread
from .data import view
from .plans import plans

_MAX_RANKS = 8


def assets() -> dict[str, str]:
    """Returns the text of each script and style sheet, by its file name."""
    files = resources.files(__package__).joinpath("assets").iterdir()
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith((".js", ".css"))}


def _import_map(files: dict[str, str]) -> str:
    """Lets the browser load the modules from the page itself. A data: URL has no folder for "./" to refer to."""
    imports = {}
    for name in sorted(name for name in files if name.endswith(".js")):
        source = files[name].replace(' from "./', ' from "assets/')
        imports[f"assets/{name}"] = f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
    return json.dumps({"imports": imports})


def page(analysis: Analysis, baseline: Analysis | None, origin: str = "") -> str:
    """Returns the offline report: one HTML page with its scripts, and the views of the stages and of some ranks.

    `origin` says which run this is, if its folder has several.
    """
    ranks = analysis.data.ranks[:_MAX_RANKS] if len(analysis.data.ranks) > 1 else []
    spread = rank_spread(analysis.data)
    if spread is not None and spread.straggler is not None and spread.straggler.rank not in ranks:
        ranks.append(spread.straggler.rank)
    views = {"": view(analysis, baseline)}
    views |= {str(rank): view(analysis.of_rank(rank), baseline and baseline.of_rank(rank)) for rank in ranks}
    stages = {
        stage: view(analysis.of_stage(stage), baseline and baseline.of_stage(stage)) if position else None
        for position, stage in enumerate(analysis.whole.stages)
    }
    content = {"ranks": views, "stages": stages, "plans": plans(analysis), "origin": origin}
    # With no "<" in it, the data cannot end its own script element.
    data = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    files = assets()
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<link rel="icon" href="data:,">
<title>Layer profile</title>
<style>
{files["view.css"]}</style>
<body>
<script type="application/json" id="views">{data}</script>
<script type="importmap">{_import_map(files)}</script>
<script type="module">import "assets/report.js";</script>
"""
