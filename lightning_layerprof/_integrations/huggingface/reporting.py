"""Where a Trainer's `report_to` wants the output."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..._outputs.trackers import mlflow_runs, weights_and_biases
from ..._outputs.trackers.results import Results
from ..._sampling.options import Options
from ..._sampling.training import Destination
from ..._storage.files import absolute, join
from ..destinations import is_a, rank_and_world_size, summary_writer


def private_folder(output_dir: str) -> str:
    """Returns our folder in a Trainer's output. The Trainer uploads nothing whose name begins with an underscore."""
    return join(output_dir, "_layerprof")


def destination_of(trainer: Any, options: Options) -> Destination:
    """Returns where a run's results go. The Trainer's own callbacks must have opened their writers and runs."""
    rank, world_size = rank_and_world_size()
    if not trainer.is_world_process_zero():
        return Destination(rank=rank or trainer.args.process_index, world_size=world_size)
    callbacks, output_dir = trainer.callback_handler.callbacks, trainer.args.output_dir
    writers = {_folder_of(each, trainer): each.tb_writer for each in callbacks if is_a(each, "TensorBoardCallback")}
    # `push_to_hub` would publish what we add to logs inside the output folder.
    writers = {folder: writer for folder, writer in writers.items() if folder and not _is_inside(folder, output_dir)}
    scalar_loggers: list[Callable[[dict[str, float], int], None]] = []
    trackers: list[Callable[[Results], None]] = []
    uploads: list[Callable[[str], None]] = []
    if any(is_a(each, "WandbCallback") for each in callbacks) and (run := sys.modules["wandb"].run):
        scalar_loggers.append(lambda scalars, step: run.log({**scalars, "train/global_step": step}))
        trackers.append(partial(weights_and_biases.send_results, run))
    if any(is_a(each, "MLflowCallback") for each in callbacks) and (active := sys.modules["mlflow"].active_run()):
        connect, run_id = sys.modules["mlflow"].MlflowClient, active.info.run_id
        artifacts = mlflow_runs.Artifacts(connect, lambda: str(run_id))
        scalar_loggers.append(lambda scalars, step: mlflow_runs.send_scalars(connect(), run_id, scalars, step))
        uploads.append(artifacts.send_profile)
        trackers.append(artifacts.send_results)
    return Destination(
        folder=absolute(os.fspath(options.dirpath or next(iter(writers), private_folder(output_dir)))),
        # A writer is closed between two runs.
        boards={folder: summary_writer(folder, partial(writers.get, folder)) for folder in writers if writers[folder]},
        scalar_loggers=scalar_loggers,
        uploads=uploads,
        trackers=trackers,
        world_size=world_size,
    )


def _is_inside(folder: str, outer: str) -> bool:
    return Path(folder).resolve().is_relative_to(Path(outer).resolve())


def _folder_of(board: Any, trainer: Any) -> str:
    """Returns the folder of a TensorBoardCallback, or "" if it has not chosen one yet."""
    if writer := board.tb_writer:
        return str(writer.get_logdir() if hasattr(writer, "get_logdir") else writer.logdir)  # Or else tensorboardX.
    return getattr(board, "logging_dir", None) or getattr(trainer.args, "logging_dir", None) or ""
