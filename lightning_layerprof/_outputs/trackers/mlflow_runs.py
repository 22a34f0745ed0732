"""MLflow: a table artifact for each stage, the report, and the profile itself."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable
from typing import Any

from ..._storage import format as file_format
from ..._storage.files import PROFILE_NAME
from .results import Results

_TABLES_TAG = "mlflow.loggedArtifacts"
_FOLDER_TAG = "layerprof.folder."  # With the id of a profile's run.


def send_scalars(client: Any, run_id: str, scalars: dict[str, float], step: int) -> None:
    """Logs one sample's figures as metrics."""
    from mlflow.entities import Metric

    now_ms = int(time.time() * 1000)
    client.log_batch(run_id, metrics=[Metric(name, value, now_ms, step) for name, value in scalars.items()])


class Artifacts:
    """Uploads the artifacts of one profile. If the MLflow run has another profile's, they go into a new folder.

    Args:
        connect: Returns an `MlflowClient`.
        run_id: Returns the id of the MLflow run.
    """

    def __init__(self, connect: Callable[[], Any], run_id: Callable[[], str]) -> None:
        self._connect, self._run_id = connect, run_id
        self._folder = ""

    def send_profile(self, text: str) -> None:
        """Uploads the saved profile."""
        client, run_id = self._connect(), self._run_id()
        if not self._folder:
            tag = _FOLDER_TAG + json.loads(text)["run"]["id"]
            tags = client.get_run(run_id).data.tags
            taken = {entry.path for entry in client.list_artifacts(run_id)}
            names = (f"layerprof_{number}" if number > 1 else "layerprof" for number in itertools.count(1))
            self._folder = tags.get(tag) or next(name for name in names if name not in taken)
            client.set_tag(run_id, tag, self._folder)
        client.log_text(run_id, text, f"{self._folder}/{PROFILE_NAME}")

    def send_results(self, results: Results) -> None:
        """Uploads a table for each stage, and the report."""
        if not self._folder:
            self.send_profile(file_format.encode(results.data))
        # This is what `log_table` writes. That needs pandas, and would append to the table of an earlier call.
        client, run_id = self._connect(), self._run_id()
        listed = json.loads(client.get_run(run_id).data.tags.get(_TABLES_TAG, "[]"))
        for title, (columns, rows) in results.tables.items():
            entry = {"path": f"{self._folder}/{title}.json", "type": "table"}
            client.log_text(run_id, json.dumps({"columns": columns, "data": rows}), entry["path"])
            if entry not in listed:
                listed.append(entry)
        client.set_tag(run_id, _TABLES_TAG, json.dumps(listed))
        client.log_text(run_id, results.report, f"{self._folder}/report.html")
