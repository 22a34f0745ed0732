"""Where a Trainer's loggers want the output."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from ..._outputs.trackers import mlflow_runs, weights_and_biases
from ..._outputs.trackers.results import Results
from ..._sampling.options import Options
from ..._sampling.training import Destination
from ..._storage.files import absolute, join
from ..destinations import is_a, rank_and_world_size, summary_writer
from ..launcher.startup import DEFAULT_FOLDER


def destination_of(trainer: Any, options: Options, last_resort: str | None) -> Destination:
    """Returns where a run's results go. `last_resort` is the folder if no logger has one."""
    world_size = trainer.world_size if rank_and_world_size()[1] > 1 else 1
    if not trainer.is_global_zero:
        return Destination(rank=trainer.global_rank, world_size=world_size)
    loggers = [logger for logger in trainer.loggers if not is_a(logger, "DummyLogger")]
    boards: list[Any] = [logger for logger in loggers if is_a(logger, "TensorBoardLogger")]
    others = [logger for logger in loggers if logger not in boards]
    # `trainer.log_dir` is a collective, so each logger is asked itself.
    folder = options.dirpath or next(filter(None, map(_folder_of, (*boards, *others))), last_resort)
    if folder is None and any(not is_a(logger, "WandbLogger") for logger in loggers):
        # Or else a hard kill would lose the profile. A W&B run without a folder has been disabled.
        folder = join(trainer.default_root_dir, DEFAULT_FOLDER)
    mlflow = [logger for logger in others if is_a(logger, "MLFlowLogger")]
    artifacts = [
        mlflow_runs.Artifacts(partial(getattr, its, "experiment"), partial(getattr, its, "run_id")) for its in mlflow
    ]
    trackers = [partial(_send_to_wandb, logger) for logger in others if is_a(logger, "WandbLogger")]
    return Destination(
        folder=None if folder is None else absolute(os.fspath(folder)),
        boards={its.log_dir: summary_writer(its.log_dir, partial(getattr, its, "experiment")) for its in boards},
        scalar_loggers=[logger.log_metrics for logger in others if options.log_to_csv or not is_a(logger, "CSVLogger")],
        writes_csv=not options.log_to_csv and any(is_a(logger, "CSVLogger") for logger in others),
        uploads=[each.send_profile for each in artifacts],
        trackers=[*trackers, *(each.send_results for each in artifacts)],
        world_size=world_size,
    )


def _send_to_wandb(logger: Any, results: Results) -> None:
    weights_and_biases.send_results(logger.experiment, results)


def _folder_of(logger: Any) -> str | None:
    if logger.log_dir is not None:
        return str(logger.log_dir)
    if is_a(logger, "WandbLogger"):
        return weights_and_biases.folder_of(logger.experiment)
    # The folder of an MLflow store is MLflow's to arrange.
    if logger.save_dir is None or is_a(logger, "MLFlowLogger"):
        return None
    folder = str(logger.save_dir)
    # Where ModelCheckpoint puts this run's files.
    version = f"version_{logger.version}" if isinstance(logger.version, int) else logger.version
    for part in filter(None, (logger.name, version)):
        folder = join(folder, str(part))
    return folder
