import json
import os
import shutil
from pathlib import Path

import lightning
import pytest
from lightning.pytorch.loggers import MLFlowLogger

from lightning_layerprof import load
from tests.support import Net, every_step, loader, trainer_with

from .support import forward_macs, with_hugging_face, with_lightning


@pytest.fixture
def mlflow():
    module = pytest.importorskip("mlflow")
    module.set_tracking_uri(os.environ["MLFLOW_TRACKING_URI"])
    yield module
    module.end_run()
    module.set_tracking_uri(None)


def logger():
    return MLFlowLogger("birds", tracking_uri=os.environ["MLFLOW_TRACKING_URI"])


def only_run(client):
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    return run.info.run_id


@pytest.mark.parametrize("trainer", ["Lightning", "Hugging Face"])
def test_a_run_gets_the_figures_the_table_and_the_report(trainer, mlflow):
    result = with_lightning(logger()) if trainer == "Lightning" else with_hugging_face("mlflow")
    assert sorted(os.listdir()) == (["layerprof_logs", "store"] if trainer == "Lightning" else ["out", "store"])
    client = mlflow.MlflowClient()
    run = only_run(client)
    assert client.get_run(run).info.status == "FINISHED"
    logged = [(each.step, each.value) for each in client.get_metric_history(run, "layerprof_time/step_ms")]
    assert logged == [(step, pytest.approx(result.total("total_ms", step=step))) for step in range(3)]
    files = Path(client.download_artifacts(run, "layerprof", "."))
    assert forward_macs(json.loads((files / "layers.json").read_text())) == {"first": 512, "last": 128}
    assert (files / "report.html").read_text(encoding="utf-8").lower().startswith("<!doctype html>")
    assert load(files) == result


def test_the_profile_is_there_during_the_run_and_a_second_one_goes_beside_it(mlflow):
    class Looking(Net):
        def on_train_batch_start(self, batch, index):
            if index == 2:
                seen.append(load(client.download_artifacts(run, folder, ".")).steps)

    seen, shared = [], logger()
    client, run = shared.experiment, shared.run_id
    for folder in ("layerprof", "layerprof_2"):  # noqa: B007
        trainer_with(every_step(), logger=shared).fit(Looking(), loader(3))
    assert seen == [[0], [0]]


def test_a_test_after_fit_adds_its_table_beside_the_users_own(mlflow):
    class Tested(Net):
        def test_step(self, batch):
            return self(batch)

    trainer, model = trainer_with(every_step(), logger=logger()), Tested()
    client, run = trainer.logger.experiment, trainer.logger.run_id
    client.log_table(run, {"bird": ["wren"]}, "birds.json")
    trainer.fit(model, loader(2))
    trainer.test(model, loader(2))
    listed = [each["path"] for each in json.loads(client.get_run(run).data.tags["mlflow.loggedArtifacts"])]
    assert listed == ["birds.json", "layerprof/layers.json", "layerprof/layers_test.json"]
    table = client.load_table(trainer.logger.experiment_id, "layerprof/layers.json", [run])
    assert list(table[table["name"] == "first"]["forward_macs"]) == [512]


def test_a_store_that_fails_is_one_warning(mlflow, lenient):
    class Away(lightning.Callback):
        def on_train_start(self, *_):
            shutil.move("store", "away")

        def on_train_end(self, *_):
            shutil.rmtree("store", ignore_errors=True)
            shutil.move("away", "store")

    callback = every_step(dirpath="profile")
    with pytest.warns(UserWarning, match="Could not log to a tracker") as caught:
        trainer_with(callback, Away(), logger=logger()).fit(Net(), loader(3))
    assert sum("lightning_layerprof:" in str(each.message) for each in caught) == 1
    assert load("profile").steps == [0, 1, 2]
