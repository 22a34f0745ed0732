import inspect
import time
from pathlib import Path

import fsspec
import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_layerprof import LayerProfiler, load
from tests.support import Net, every_step, fit, loader, own, rows, trainer_with

PAUSE_S, PAUSE_MS = 0.25, 249


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every_n_steps": 4}, [3, 8]),
        ({"every_n_steps": 5, "warmup_steps": 1, "at_steps": [0, 8, 99]}, [0, 1, 7, 8]),
        ({"every_n_steps": None, "at_steps": [4, 5]}, [4, 5]),
    ],
)
def test_the_schedule_runs_across_epochs(options, steps):
    callback = LayerProfiler(summary=False, **options)
    trainer_with(callback, max_epochs=3).fit(Net(), loader(4))
    assert callback.profile.steps == steps
    assert callback.profile.total("data_ms", stat="min") > 0
    assert (rows(callback.profile)["first"]["forward_macs"], rows(callback.profile)["last"]["backward_macs"]) == (
        512,
        256,
    )


def test_accumulation_is_one_step_and_the_epochs_last_batch_steps_early():
    result = fit(Net(), loader(10), accumulate_grad_batches=4)
    assert [rows(result, step=step)["first"]["calls"] for step in result.steps] == [4, 4, 2]
    assert rows(result, step=1)["first"]["forward_macs"] == 4 * 512
    assert rows(result, "op", step=1)["aten::addcdiv_"]["calls"] == 4  # One update of four parameters.


def test_manual_optimization_with_two_optimizers():
    class Manual(Net):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(self(batch).sum())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(layer.parameters()) for layer in (self.first, self.last)]

    model = Manual()
    model.automatic_optimization = False
    result = fit(model, loader(3))
    assert result.steps == [0, 1, 2]
    for name, macs in (("first", 1024), ("last", 512)):
        row = rows(result)[name]
        assert (row["calls"], row["backward_macs"]) == (2, macs)
        assert row["optimizer_ms"] > 0
        assert row["optimizer_bytes"] == 2 * row["param_bytes"] + 8


def test_lbfgs_counts_every_closure_and_none_of_it_as_optimizer():
    class Closures(Net):
        count = 0

        def training_step(self, batch, batch_idx):
            self.count += 1
            time.sleep(PAUSE_S / 3)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=5)

    model = Closures()
    result = fit(model, loader(1))
    assert rows(result)["first"]["calls"] == model.count >= 3
    assert result.total("optimizer_ms") < PAUSE_MS <= result.total("forward_ms")


def test_training_step_returning_none():
    class Nothing(Net):
        def training_step(self, batch, batch_idx):
            self(batch)

    with pytest.warns(UserWarning, match="returned `None`"):
        result = fit(Nothing(), loader(2))
    assert (result.total("forward_macs"), result.total("backward_ms"), result.total("activation_bytes")) == (
        640,
        0,
        None,
    )


def test_a_skipped_batch_is_no_sample():
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    result = fit(Skipping(), max_epochs=2)
    assert result.steps == [0, 1, 2, 3]
    assert result.total("forward_macs", stat="min") == result.total("forward_macs", stat="max") == 640


@pytest.mark.filterwarnings("ignore:.*yielded None")
def test_a_batch_that_is_none_is_no_sample():
    assert fit(Net(), [torch.ones(4, 8), None, torch.ones(4, 8)].__iter__()).steps == [0, 2]


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(PAUSE_S)
        return torch.ones(4, 8)


def test_the_wait_for_data_is_its_own_phase():
    result = fit(Net(), torch.utils.data.DataLoader(SlowData(), batch_size=None), max_steps=2)
    assert result.total("data_ms") == own(result)["(data)"]["total_ms"] >= PAUSE_MS
    assert result.total("total_ms") - result.total("data_ms") < PAUSE_MS


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_dataloader_iter():
    class Pulling(Net):
        def training_step(self, dataloader_iter):
            return sum([self(next(dataloader_iter)[0]).sum() for _ in range(3)])

    result = fit(Pulling(), torch.utils.data.DataLoader(SlowData(), batch_size=None))
    assert result.steps == [0]  # The second step runs dry.
    assert rows(result)["first"]["calls"] == 3
    assert result.total("forward_ms") < PAUSE_MS < result.total("data_ms")


@pytest.mark.parametrize("accumulate", [1, 4])
def test_validation_is_charged_to_nobody(accumulate):
    class Validating(Net):
        def validation_step(self, batch, batch_idx):
            self(batch)
            time.sleep(PAUSE_S)

    model = Validating()
    result = fit(model, loader(4), validation=loader(1), val_check_interval=2, accumulate_grad_batches=accumulate)
    assert len(result.steps) == 4 // accumulate
    assert rows(result, stat="max")["first"]["calls"] == accumulate
    assert rows(result)["last"]["backward_macs"] == 256 * accumulate
    assert result.total("total_ms", stat="max") < PAUSE_MS


@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step", "on_train_batch_end"]
)
@pytest.mark.parametrize("ours_first", [True, False])
def test_other_callbacks_have_their_own_row(hook, ours_first):
    def work(self, trainer, model, *_):
        model(torch.ones(4, 8))
        time.sleep(PAUSE_S)

    callbacks = [every_step(), type("Busy", (lightning.Callback,), {hook: work})()]
    trainer_with(*(callbacks if ours_first else callbacks[::-1])).fit(Net(), loader(2))
    found = own(callbacks[0].profile)
    assert found.pop("(callbacks)")["total_ms"] >= PAUSE_MS
    assert sum(row["total_ms"] for row in found.values()) < PAUSE_MS
    assert found["first"]["calls"] == 1


def test_frozen_and_lora_layers():
    class Lora(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(16, 16).requires_grad_(False)
            self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    model = Net(Lora())
    model.first.requires_grad_(False)
    model.last.requires_grad_(False)
    found = rows(fit(model, loader(2)))
    expected = {"first": 0, "middle.base": 0, "middle.down": 128, "middle.up": 256, "last": 128}
    assert {name: found[name]["backward_macs"] for name in expected} == expected
    assert (found[""]["trainable_params"], found[""]["grad_bytes"], found["last"]["optimizer_bytes"]) == (64, 256, 0)


def test_lazy_modules():
    row = rows(fit(Net(nn.LazyLinear(16)), loader(1)))["middle"]
    assert (row["type"], row["params"], row["forward_macs"], row["activation_bytes"]) == ("Linear", 272, 1024, 256)


def test_changing_shapes():
    result = fit(Net(), iter([torch.ones(size, 8) for size in (1, 2, 6)]))
    assert [rows(result, stat=stat)["first"]["forward_macs"] for stat in ("min", "median", "mean", "sum")] == [
        128,
        256,
        384,
        1152,
    ]


def test_a_layer_added_during_the_run():
    class Growing(Net):
        def on_train_epoch_end(self):
            self.middle = nn.Sequential(nn.Linear(16, 16))

    result = fit(Growing(), loader(1), max_epochs=2)
    assert (rows(result)["middle.0"]["forward_macs"], result.total("forward_macs")) == (512, 640 + 512)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_children_of_torchscript_are_unknown():
    found = own(fit(Net(torch.jit.script(nn.Sequential(nn.Linear(16, 16), nn.Tanh()))), loader(4)))
    assert (found["middle"]["type"], found["middle"]["forward_macs"], found["middle"]["backward_macs"]) == (
        "Sequential",
        1024,
        2048,
    )
    assert [found["middle.0"][column] for column in ("calls", "total_ms", "forward_macs", "params")] == [
        None,
        None,
        None,
        272,
    ]


def test_a_training_step_that_skips_the_root_call():
    class Direct(Net):
        def training_step(self, batch, batch_idx):
            return (self.first(batch) @ torch.ones(16, 1)).sum()

    found = rows(fit(Direct(), loader(1)))
    assert (found[""]["calls"], found[""]["forward_macs"], found["(outside layers)"]["forward_macs"]) == (0, 512, 64)


@pytest.mark.filterwarnings("ignore:You're resuming")
@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 4}])
def test_resuming_keeps_the_samples_and_warms_up_again(saving):
    if saving and lightning.__version__.startswith("2.4."):
        pytest.skip("Lightning 2.4 repeats the logger's step after such a checkpoint")
    first, second = (LayerProfiler(1, warmup_steps=2, summary=False) for _ in range(2))
    checkpoints = ModelCheckpoint("checkpoints", **saving)
    trainer_with(first, checkpoints, enable_checkpointing=True).fit(Net(), loader(4))
    trainer_with(second, max_epochs=2).fit(Net(), loader(4), ckpt_path=checkpoints.best_model_path)
    assert second.profile.steps == [2, 3, 6, 7]
    assert second.profile.table(step=3).rows == first.profile.table(step=3).rows


def test_validating_an_earlier_checkpoint_loses_no_sample():
    class Validating(Net):
        def validation_step(self, batch, batch_idx):
            pass

    callback, model = every_step(), Validating()
    trainer = trainer_with(
        callback, ModelCheckpoint("saved", "{epoch}", save_top_k=-1), enable_checkpointing=True, max_epochs=2
    )
    trainer.fit(model, loader(2), loader(1))
    trainer.validate(model, loader(1), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert callback.profile.steps == [0, 1, 2, 3]


def test_a_second_fit_goes_on_or_starts_afresh():
    callback, model = LayerProfiler(100, warmup_steps=1, summary=False), Net()
    trainer = trainer_with(callback)
    trainer.fit(model, loader(4))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(4))
    assert callback.profile.steps == [1, 5]
    trainer_with(callback).fit(Net(nn.Tanh()), loader(4))
    assert (callback.profile.steps, rows(callback.profile)["middle"]["type"]) == ([1], "Tanh")


def test_the_tuner_takes_no_samples(capsys):
    class Tunable(Net):
        lr = 0.01

    callback, model = LayerProfiler(2), Tunable()
    trainer = trainer_with(callback)
    Tuner(trainer).lr_find(model, loader(30), num_training=20, update_attr=False)
    assert callback.profile.steps == []
    assert "Layer profile" not in capsys.readouterr().out
    trainer.fit(model, loader(8))
    assert len(callback.profile.steps) == 3


def test_fast_dev_run_says_that_it_was_too_short_and_leaves_no_file(capsys):
    trainer_with(LayerProfiler(), fast_dev_run=True, logger=True).fit(Net(), loader())
    assert (
        capsys.readouterr().out == "Layer profile: no sample, as the run had 1 step and the first is due at step 3.\n"
    )
    assert list(Path().iterdir()) == []


def test_barebones():
    assert fit(Net(), loader(2), barebones=True).total("forward_macs") == 640


def test_lightning_cli_yaml(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    Path("config.yaml").write_text("""
trainer:
  max_epochs: 1
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_layerprof.LayerProfiler
      init_args: {every_n_steps: null, at_steps: [1, 2], ignore: [mid*], dirpath: out, summary: false}
""")
    cli = LightningCLI(Net, args=["--config", "config.yaml"], run=False, seed_everything_default=False)
    cli.trainer.fit(cli.model, loader(4))
    assert load("out").steps == [1, 2]
    assert "middle" not in rows(load("out"))
    again = LightningCLI(Net, args=["--config", "lightning_logs/version_0/config.yaml"], run=False)
    assert any(isinstance(callback, LayerProfiler) for callback in again.trainer.callbacks)


def test_the_standalone_package():
    methods = {name: vars(Net)[name] for name in ("forward", "training_step", "configure_optimizers")}
    model = type("Standalone", (pytorch_lightning.LightningModule,), methods)()
    model.first, model.middle, model.last = nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)
    trainer_with(every_step(), package=pytorch_lightning, logger=True).fit(model, loader(2))
    assert load("lightning_logs").total("forward_macs") == 640
    assert len(list(Path("lightning_logs/version_0").glob("events.*"))) == 1


@pytest.mark.parametrize("by_logger", [True, False])
def test_a_remote_folder(by_logger, tmp_path):
    folder = f"memory://{tmp_path.name}"
    callback = every_step(dirpath=None if by_logger else folder)
    trainer_with(callback, logger=by_logger and TensorBoardLogger(folder)).fit(Net(), loader(2))
    assert load(folder) == callback.profile
    assert any("tfevents" in name for name in fsspec.filesystem("memory").find(f"/{tmp_path.name}"))
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_steps": 0},
        {"every_n_steps": 1.5},
        {"every_n_steps": True},
        {"every_n_steps": None},
        {"warmup_steps": -1},
        {"at_steps": 5},
        {"at_steps": [-1]},
        {"ignore": [3]},
        {"ignore": [int]},
        {"tensor_stats": "yes"},
        {"dirpath": 3},
        {"summary": None},
        {"peak_flops": float("nan")},
        {"max_events": 0},
    ],
)
def test_bad_arguments_raise_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        LayerProfiler(**options)


@pytest.mark.parametrize(
    "hook", [f"on_train_{span}_{edge}" for span in ("batch", "epoch") for edge in ("start", "end")]
)
def test_a_subclass_can_pass_a_hook_its_arguments_by_name(hook):
    ours, lightnings = (
        list(inspect.signature(getattr(c, hook)).parameters) for c in (LayerProfiler, lightning.Callback)
    )
    assert ours == lightnings
