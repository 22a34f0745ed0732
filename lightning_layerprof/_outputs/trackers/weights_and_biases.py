"""Weights & Biases: a Table for each stage, and the report as an Html panel."""

from __future__ import annotations

import io
import os
from typing import Any

from .results import Results


def folder_of(run: Any) -> str | None:
    """Returns a folder among the run's own files, which W&B uploads, or None if the run is disabled."""
    return None if run.disabled else os.path.join(run.dir, "layerprof")


def send_results(run: Any, results: Results) -> None:
    """Logs the tables and the report to a W&B run."""
    import wandb

    panels = {title: wandb.Table(columns=columns, data=rows) for title, (columns, rows) in results.tables.items()}
    panels["report"] = wandb.Html(io.StringIO(results.report), inject=False)
    run.log({f"layerprof/{title}": panel for title, panel in panels.items()})
