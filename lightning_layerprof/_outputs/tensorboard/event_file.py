"""A TensorBoard event file of our own, for runs without a TensorBoard logger.

TensorBoard's `EventFileWriter` writes from a thread, which dies with a traceback if the folder is deleted or the disk
is full, and then never writes again. Its `RecordWriter` does the rest of the work here.
"""

from __future__ import annotations

import io
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from ..._storage.files import locate


class EventFile:
    """Writes TensorBoard events into a local or remote folder, from the calling thread."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path: str | None = None

    def add_summaries(self, summaries: Sequence[tuple[int, Any]]) -> None:
        """Writes pairs of a step and its `Summary`, and starts a new file if it cannot append."""
        filesystem, folder = locate(self._folder)
        events = [Event(wall_time=time.time(), step=step, summary=summary) for step, summary in summaries]
        # Object stores cannot append, so there each sample gets a file.
        appending = (
            getattr(filesystem, "local_file", False) and self._path is not None and filesystem.exists(self._path)
        )
        path = (
            self._path
            if appending
            else f"{folder}/events.out.tfevents.{time.time():.6f}.layerprof.{uuid.uuid4().hex[:8]}"
        )
        if not appending:
            filesystem.makedirs(folder, exist_ok=True)
            events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        self._path = None  # After a failed write the file may end in half a record.
        with filesystem.open(path, "ab" if appending else "wb") as file:
            file.write(records.getvalue())
        self._path = path
