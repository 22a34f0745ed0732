import csv
import random
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_layerprof import LayerProfiler, load
from lightning_layerprof._outputs.tensorboard.log import TensorBoardLog
from tests.support import Net, every_step, loader, trainer_with
from tests.synthetic import timed_profile


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0, "tensors": 0}).Reload()


def test_it_logs_on_the_loggers_own_axis_and_into_its_file():
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("batch", float(batch_idx))
            return super().training_step(batch, batch_idx)

    callback = LayerProfiler(None, at_steps=[1, 3, 5], summary=False, tensor_stats=True)
    trainer_with(callback, logger=True, log_every_n_steps=1, accumulate_grad_batches=2).fit(Logging(), loader(12))
    folder = Path("lightning_logs/version_0")
    assert len(list(folder.glob("events.*"))) == 1
    logged = events(folder)
    assert [event.step for event in logged.Scalars("batch")] == [0, 1, 2, 3, 4, 5]
    for event, step in zip(logged.Scalars("layerprof_time/step_ms"), (1, 3, 5), strict=True):
        assert (event.step, event.value) == (step, pytest.approx(callback.profile.total("total_ms", step=step)))
    assert {"layerprof_time/data_ms", "layerprof_memory/peak_bytes", "layerprof_compute/flops_per_s"} <= set(
        logged.Tags()["scalars"]
    )
    assert [event.histogram_value.num for event in logged.Histograms("layerprof_across_samples_ms/first")] == [1, 2, 3]
    assert logged.Histograms("layerprof_across_layers/log10_forward_ms")[0].histogram_value.num == 4
    assert logged.Histograms("layerprof_weight/first")[0].histogram_value.num == 144
    assert b"| first |" in logged.Tensors("layerprof/time/text_summary")[0].tensor_proto.string_val[0]
    assert load(folder) == callback.profile


def curves(steps):
    log, result = TensorBoardLog(), timed_profile(steps)
    entries = (log.entry(result._analysis(None, step), None) for step in result.steps)
    return [{tag.split("/")[1] for tag in entry.scalars if tag.startswith("layerprof_layer_ms/")} for entry in entries]


def test_noise_uses_up_no_tags_and_a_layer_that_becomes_the_slowest_gets_one():
    draw = random.Random(0).randint
    noisy = [{f"Linear_{index}": draw(10, 14) for index in range(40)} for _ in range(20)]
    found = curves([*noisy, noisy[0] | {"Linear_39": 1, "Late_0": 60}])
    assert {len(tags) for tags in found[:-1]} == {8}
    assert found[-1] - found[0] == {"Late_0"}


def test_tags_are_capped_though_the_costliest_layers_change():
    found = curves([{f"Linear_{i}": 2**step if i // 8 == step else 1 for i in range(48)} for step in range(6)])
    assert [len(tags) for tags in found] == [8, 16, 16, 16, 16, 16]
    assert all(f"Linear_{8 * step}" in tags for step, tags in enumerate(found))


def test_every_step_is_on_a_curve():
    trainer_with(every_step(every_n_steps=5), logger=True).fit(Net(), loader())
    logged = events("lightning_logs/version_0").Scalars("layerprof_time/every_step_ms")
    clocked = load("lightning_logs").table("step").rows
    assert [(event.step, event.value) for event in logged] == [
        (i, pytest.approx(clocked[i]["step_ms"])) for i in range(8)
    ]


@pytest.mark.parametrize("dirpath", [None, "elsewhere"])
def test_other_loggers_get_the_scalars_and_events_go_beside_them(dirpath):
    trainer_with(every_step(dirpath=dirpath, log_to_csv=True), logger=CSVLogger("logs")).fit(Net(), loader(2))
    folder = Path("logs/lightning_logs/version_0")
    logged = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [row["step"] for row in logged if row["layerprof_time/step_ms"]] == ["0", "1"]
    assert [event.step for event in events(dirpath or folder).Scalars("layerprof_time/step_ms")] == [0, 1]
    assert load(dirpath or folder).steps == [0, 1]
