import csv
import os
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, Logger

from lightning_layerprof import load
from tests.support import Net, every_step, loader, trainer_with

from .support import with_lightning


def test_a_logger_without_a_folder_gets_the_figures_and_the_profile_is_saved_locally():
    class Remote(Logger):
        name, version = "team/birds", 7

        def log_metrics(self, metrics, step=None):
            steps.append((step, "layerprof_time/step_ms" in metrics))

        def log_hyperparams(self, *_):
            pass

    steps = []
    with_lightning(Remote())
    assert steps == [(0, True), (1, True), (2, True)]
    assert (os.listdir(), load("layerprof_logs").steps) == (["layerprof_logs"], [0, 1, 2])


def test_metrics_csv_stays_as_it_would_be_without_us():
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx))
            return super().training_step(batch, batch_idx)

    for name, callbacks in (("plain", []), ("profiled", [every_step()])):
        trainer_with(*callbacks, logger=CSVLogger("logs", name), log_every_n_steps=1).fit(Logging(), loader(3))
    plain, profiled = (Path(f"logs/{name}/version_0/metrics.csv").read_bytes() for name in ("plain", "profiled"))
    assert profiled == plain
    assert len(plain.splitlines()) == 4
    assert load("logs/profiled").steps == [0, 1, 2]
    with open("logs/profiled/version_0/layerprof_metrics.csv", newline="") as file:
        ours = list(csv.DictReader(file))
    assert [row["step"] for row in ours] == ["0", "1", "2"]
    assert all(float(row["layerprof_time/step_ms"]) > 0 for row in ours)
