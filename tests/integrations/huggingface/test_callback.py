"""How the run's time is counted, where the output goes, and what happens when something is wrong."""

import gc
import inspect
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainerCallback
from transformers.integrations import TensorBoardCallback

from lightning_layerprof import HFLayerProfiler, LayerProfiler, load
from tests import support as lightning_support
from tests.support import FakeClock, attachments, own, rows, succeeds

from .support import Regressor, assert_same_weights, every_step, points, trainer_with


class Calls(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        self.action(self)
        return x


@pytest.mark.parametrize("has_own_evaluation", [False, True])
def test_data_evaluation_and_checkpoints_each_have_their_own_time(has_own_evaluation, monkeypatch):
    clock, profiler = FakeClock(), HFLayerProfiler(stages=(), summary=False)
    profiler._engine.now = clock

    class Slow(list):
        def __getitem__(self, index):
            clock.spend(1)
            return super().__getitem__(index)

    class Spending(Trainer):
        def save_model(self, *args, **kwargs):
            clock.spend(1000)
            super().save_model(*args, **kwargs)

        def evaluate(self, *args, **kwargs):
            if not has_own_evaluation:
                return super().evaluate(*args, **kwargs)
            clock.spend(3 * 100 + 6)
            self.control.should_evaluate = False
            return {}

    model = Regressor(Calls(lambda layer: clock.spend(10 if layer.training else 100)))
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 4}
    options |= {"max_steps": 4, "gradient_accumulation_steps": 2, "remove_unused_columns": False}
    trainer_with(
        profiler, model=model, data=Slow(points(64)), validation=Slow(points(6)), kind=Spending, **options
    ).train()
    # Accelerate's loader is one batch of 4 ahead.
    steps = [(row["data_ms"], row["step_ms"]) for row in profiler.profile.table("step").rows]
    assert steps == [(12, 32), (8, 28), (8, 28), (8, 28)]
    spent = {name: row["total_ms"] for name, row in rows(profiler.profile, "stage").items() if row["total_ms"]}
    assert spent == {"train": 32 + 3 * 28, "validate": 2 * (3 * 100 + 6), "checkpoint": 1000}


def test_other_callbacks_have_their_own_row_wherever_they_stand():
    class Busy(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.first(torch.ones(4, 8))

    class AlsoBusy(Busy):
        pass

    trainer_with(Busy(), profiler := every_step(), AlsoBusy()).train()
    found = own(profiler.profile)
    assert (found["first"]["calls"], found["first"]["forward_macs"]) == (1, 512)
    assert found["(callbacks)"]["total_ms"] > 0


@pytest.mark.parametrize(("method", "stage"), [("evaluate", "validate"), ("predict", "predict")])
def test_a_stage_alone(method, stage, capsys):
    getattr(trainer_with(profiler := HFLayerProfiler(4)), method)(points(18))
    result = profiler.profile
    assert (result.stages, result.steps, result.total("forward_macs")) == ([stage], [3, 8], 2 * 160)
    assert f"Layer profile of Regressor ({stage})" in capsys.readouterr().out


def test_an_evaluation_after_training_loses_nothing():
    trainer = trainer_with(every_step())
    trainer.train()
    trainer.evaluate(points(4))
    assert (load("out").steps, load("out").stages) == ([0, 1, 2], ["train", "validate"])


def test_an_evaluation_before_the_first_step_and_the_best_model_at_the_end(capsys):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"eval_on_start": True, "load_best_model_at_end": True, "save_total_limit": 1}
    trainer_with(profiler := every_step(summary=True), validation=points(4), **options).train()
    assert profiler.profile.steps == [0, 1, 2]
    assert rows(profiler.profile, "stage")["validate"]["count"] == 4 * 2
    assert capsys.readouterr().out.count("Layer profile") == 1


def test_it_logs_into_tensorboards_own_file_outside_the_output_folder(capsys):
    board = TensorBoardCallback(SummaryWriter("logs"))
    trainer_with(every_step(summary=True), board, logging_steps=1).train()
    (events,) = Path("logs").rglob("events.out.tfevents*")
    logged = EventAccumulator(str(events)).Reload()
    assert [event.step for event in logged.Scalars("layerprof_time/step_ms")] == [0, 1, 2]
    assert [event.step for event in logged.Scalars("train/loss")] == [1, 2, 3]
    assert load(events.parent).steps == [0, 1, 2]
    assert capsys.readouterr().out.count("Layer profile of Regressor") == 1


def test_a_dataset_without_a_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(points(16))

    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainer_with(profiler := every_step(), data=Stream(), validation=Stream(), **options).train()
    assert [own(profiler.profile, step=step)["first"]["calls"] for step in range(3)] == [2, 2, 2]
    assert own(profiler.profile, stage="validate")["first"]["forward_macs"] == 256


@pytest.mark.parametrize("error", [ValueError("the user's"), KeyboardInterrupt()])
def test_an_exception_passes_through_and_leaves_nothing_attached(error, capsys):
    def fail_in_third_step(_):
        if trainer.state.global_step == 2:
            raise error

    trainer = trainer_with(every_step(summary=True), model=Regressor(Calls(fail_in_third_step)))
    before = attachments()
    with pytest.raises(type(error)) as raised:
        trainer.train()
    assert raised.value is error
    assert attachments() == before
    for owner in (trainer, trainer.accelerator, trainer.callback_handler):
        assert not [value for value in vars(owner).values() if "layerprof" in type(value).__module__]
    assert load("out").steps == [0, 1]
    assert "Costliest layers" in capsys.readouterr().out


def test_auto_find_batch_size_begins_again():
    def refuse_large_batches(_):
        if trainer._train_batch_size > 3:
            raise RuntimeError("CUDA out of memory.")

    profiler = every_step()
    trainer = trainer_with(profiler, model=Regressor(Calls(refuse_large_batches)), auto_find_batch_size=True)
    trainer.train()
    assert profiler.profile.steps == [0, 1, 2]
    assert own(profiler.profile)["first"]["forward_macs"] == trainer._train_batch_size * 8 * 16
    assert f"began again with a batch of {trainer._train_batch_size}." in profiler.profile._data.run.notes[-1]


def test_our_failure_is_one_warning(lenient, monkeypatch):
    monkeypatch.setattr("lightning_layerprof._attribution.walk.Walk.run", lambda *_: 1 / 0)
    plain = trainer_with()
    plain.train()
    trainer = trainer_with(every_step())
    with pytest.warns(UserWarning, match="Could not take a sample") as caught:
        trainer.train()
    assert sum("layerprof" in str(each.message) for each in caught) == 1
    assert_same_weights(trainer.model, plain.model)


def test_a_second_profiler_says_that_it_is_idle():
    first, second = every_step(), every_step()
    with pytest.warns(UserWarning, match="This HFLayerProfiler takes no samples"):
        trainer_with(first, second).train()
    assert (first.profile.steps, second.profile.steps) == ([0, 1, 2], [])


def test_a_subclass_can_still_inspect_its_methods():
    seen = set()
    trainer = trainer_with(
        every_step(), model=Regressor(Calls(lambda _: seen.update(inspect.signature(trainer.compute_loss).parameters)))
    )
    trainer.train()
    assert "num_items_in_batch" in seen


def test_it_can_be_pickled_and_keeps_no_model_alive():
    trainer = trainer_with(profiler := every_step(ignore=["last"]))
    trainer.train()
    copy, model = pickle.loads(pickle.dumps(profiler)), weakref.ref(trainer.model)
    assert (copy.profile, copy.ignore) == (profiler.profile, ("last",))
    del trainer
    gc.collect()
    assert model() is None


def test_both_callbacks_have_the_same_options():
    assert inspect.signature(HFLayerProfiler) == inspect.signature(LayerProfiler)


def test_lightnings_callback_names_the_right_one():
    with pytest.raises(TypeError, match=r"use lightning_layerprof\.HFLayerProfiler"):
        trainer_with(LayerProfiler())
    (trainer := trainer_with()).add_callback(LayerProfiler())
    with pytest.raises(TypeError, match=r"use lightning_layerprof\.HFLayerProfiler"):
        trainer.train()


def test_in_lightnings_trainer_it_names_the_right_one():
    with pytest.raises(TypeError, match=r"use lightning_layerprof\.LayerProfiler"):
        lightning_support.trainer_with(HFLayerProfiler()).fit(lightning_support.Net(), lightning_support.loader())


def test_only_this_name_imports_transformers():
    succeeds("-c", "import sys; from lightning_layerprof import Recorder; assert 'transformers' not in sys.modules")
