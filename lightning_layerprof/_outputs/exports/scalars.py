"""Each sample's figures as a CSV file of our own, so that a CSVLogger's file stays as it is."""

from __future__ import annotations

import csv
import io

from ..._storage.files import join, locate, write_atomically

SCALARS_NAME = "layerprof_metrics.csv"


class ScalarsFile:
    """Writes a CSV file with a row for each sample and a column for each figure. A resumed run adds to its rows."""

    def __init__(self, folder: str) -> None:
        self._path = join(folder, SCALARS_NAME)
        self._columns: list[str] = []

    def add(self, scalars: dict[str, float], step: int) -> None:
        """Appends a row. The file is written anew only when there is a new column."""
        filesystem, inner = locate(self._path)
        row, text = {"step": step, **scalars}, io.StringIO()
        if row.keys() <= set(self._columns) and getattr(filesystem, "local_file", False) and filesystem.exists(inner):
            with filesystem.open(inner, "a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            return
        earlier = csv.DictReader(io.StringIO(filesystem.cat_file(inner).decode() if filesystem.exists(inner) else ""))
        self._columns = list(dict.fromkeys([*(earlier.fieldnames or ()), *row]))
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows([*earlier, row])
        write_atomically(self._path, text.getvalue())
