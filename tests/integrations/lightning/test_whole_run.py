"""Stalls, stages, lines of code and running out of memory, with a real Trainer."""

import gc
import os
import shutil
import time
import weakref
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.profiler import record_function

from lightning_layerprof import LayerProfiler, Recorder, load
from tests.support import FakeClock, Net, every_step, fit, loader, named, own, record, rows, trainer_with


def finding(result, code):
    (found,) = (each for each in result.findings() if each.code == code)
    return found


def line_of(function, offset):
    return f"{Path(__file__).name}:{function.__code__.co_firstlineno + offset}"


class Stalls(nn.Module):
    """Steps are timed on its clock, as a hiccup would use up the one slow sample. The recording needs the sleep."""

    def __init__(self, place):
        super().__init__()
        self.place, self.step, self.clock = place, -1, FakeClock()

    def stall(self, place):
        ms = 400 * (place == self.place and 20 <= self.step <= 22)
        time.sleep(ms / 1000)
        self.clock.spend(1 + ms)

    def forward(self, x):
        self.stall("middle")
        return x


@pytest.mark.parametrize("place", ["middle", "(data)", "(callbacks)"])
def test_a_stall_is_named(place):
    stalls, callback = Stalls(place), LayerProfiler(summary=False)
    callback._engine.now = stalls.clock

    def batches():
        for stalls.step in range(30):
            stalls.stall("(data)")
            yield torch.ones(4, 8)

    class Other(lightning.Callback):
        def on_train_batch_end(self, *_):
            stalls.stall("(callbacks)")

    # A sized loader, as Lightning fetches one batch ahead from any other.
    sized = type("Sized", (), {"__len__": lambda _: 30, "__iter__": lambda _: batches()})()
    trainer_with(callback, Other()).fit(Net(stalls), sized)
    found = finding(callback.profile, "slow-steps")
    assert (found.layer, callback.profile.steps) == (place, [3])
    assert found.message.startswith("Steps 20 to 22 took ")
    assert line_of(Stalls.stall, 2) in found.message
    assert callback.profile.total("total_ms") == callback.profile.total("total_ms", step=3)
    assert own(callback.profile, step=21)[place]["total_ms"] > 399


class Evaluated(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch)

    test_step = predict_step = validation_step


def batches_of(size, count):
    return torch.utils.data.DataLoader(torch.ones(size * count, 8), batch_size=size)


def sampled(result, stage):
    return [(s.step, s.batch[0][0]) for s in result._data.samples if s.stage == stage]


def test_validation_is_sampled_after_each_new_training_sample_and_never_in_the_sanity_check():
    callback = LayerProfiler(None, at_steps=[1, 17], summary=False)
    trainer = trainer_with(callback, max_epochs=4, num_sanity_val_steps=2)
    trainer.fit(Evaluated(), loader(8), [batches_of(2, 3), batches_of(5, 1)])
    result = callback.profile
    # Each epoch has four batches. The first loader's second is sampled in epoch 0, and the other's only one in epoch 2.
    assert (result.steps, sampled(result, "validate")) == ([1, 17], [(1, 2), (11, 5)])
    assert result.total("forward_macs", stage="validate", step=11) == 5 * 160
    assert result.total("forward_macs") == 640
    assert [(name, row["count"]) for name, row in rows(result, "stage").items()][:2] == [
        ("train", 32),
        ("validate", 16),
    ]


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
@pytest.mark.parametrize(("count", "expected"), [(1, [0]), (2, [1]), (9, [3, 8])])
def test_a_stage_alone_is_sampled_by_batch_and_summarized(stage, count, expected, capsys):
    callback = LayerProfiler(4)
    getattr(trainer_with(callback), stage)(Evaluated(), batches_of(3, count))
    result = callback.profile
    assert (result.stages, result.steps, result.total("forward_macs")) == ([stage], expected, 480)
    assert f"Layer profile of Evaluated ({stage})" in capsys.readouterr().out


@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_test_after_fit_loses_nothing(is_new_process):
    callback, model = every_step(dirpath="out"), Evaluated()
    trainer = trainer_with(callback, ModelCheckpoint("saved", every_n_train_steps=5), enable_checkpointing=True)
    trainer.fit(model, loader())
    if is_new_process:
        trainer_with(every_step(dirpath="out")).test(model, batches_of(3, 1))
    else:
        trainer.test(model, batches_of(3, 1), ckpt_path="best")
    result = load("out/layerprof.json")
    assert (result.stages, result.steps) == (["train"] if is_new_process else ["train", "test"], list(range(8)))
    assert load("out").stages[-1] == "test"
    assert rows(result, "stage")["checkpoint"]["total_ms"] > 0


def test_stages_that_are_not_asked_for_are_timed_and_not_sampled():
    callback = every_step(stages=["train"])
    trainer_with(callback).fit(Evaluated(), loader(2), batches_of(2, 3))
    assert (callback.profile.stages, rows(callback.profile, "stage")["validate"]["count"]) == (["train"], 3)


def test_slow_validation_names_its_layer():
    class SlowInEvaluation(nn.Module):
        def forward(self, x):
            time.sleep(0.5 * (not self.training))
            return x

    found = finding(fit(Evaluated(SlowInEvaluation()), loader(2), validation=batches_of(2, 2)), "validation-time")
    assert found.layer == "middle"


def test_a_plain_loop_has_stages_and_its_wait_for_data():
    model = Net()
    with Recorder(model, every_n_steps=100, warmup_steps=1, summary=False) as recorder:
        for stage in ("train", "validate", "train", "validate"):
            for batch in batches_of(3, 2):
                with recorder.step(stage), torch.inference_mode(stage != "train"):
                    model(batch)
    result = recorder.profile
    assert (result.steps, sampled(result, "validate")) == ([1], [(0, 3)])
    assert all(0 < row["data_ms"] < row["step_ms"] for row in result.table("step").rows[1:])


def slow_loss(output):
    time.sleep(0.05)
    return output.sum()


class SleepsEverywhere(Net):
    def forward(self, x):
        time.sleep(0.05)
        return super().forward(x)

    def training_step(self, batch, batch_idx):
        time.sleep(0.15)
        return slow_loss(self(batch))


def test_time_leads_to_its_line(capsys):
    result = fit(SleepsEverywhere(), max_steps=3)
    found = rows(result, "line", stat="median")
    for function, layer, ms in (
        (SleepsEverywhere.training_step, "(outside layers)", 150),
        (SleepsEverywhere.forward, "", 50),
        (slow_loss, "(outside layers)", 50),
    ):
        row = found[line_of(function, 1)]
        assert (row["function"], row["layer"], row["estimated"]) == (function.__name__, layer, ["total_ms"])
        assert row["total_ms"] >= 0.8 * ms
    # A sleep can overrun, so the step is the upper limit.
    assert sum(row["total_ms"] for row in result.table("line").rows) <= result.total("total_ms")
    result.show()
    assert line_of(SleepsEverywhere.training_step, 1) in finding(result, "outside-layers").message
    assert line_of(SleepsEverywhere.training_step, 1) in capsys.readouterr().out


def test_a_costly_callback_is_named():
    class Plotter(lightning.Callback):
        def on_train_batch_end(self, *_):
            time.sleep(0.1)

    assert "Plotter.on_train_batch_end" in finding(fit(Net(), callbacks=[Plotter()], max_steps=2), "callbacks").message


def test_labels_have_the_backward_work_of_what_they_computed():
    model, extra = named(first=nn.Linear(8, 16), last=nn.Linear(16, 2)), torch.ones(2, 5, requires_grad=True)

    def loss():
        hidden = model.first(torch.ones(4, 8))
        with record_function("mine::head"):
            output = model.last(hidden)
            for _ in range(2):
                with record_function("inner"):
                    total = (output @ extra).sum()
        return total

    result = record(model, loss)
    found = {name: (r["calls"], r["forward_macs"], r["backward_macs"]) for name, r in rows(result, "label").items()}
    assert found == {"mine::head": (1, 128 + 80, 256 + 80), "inner": (2, 80, 80)}
    assert own(result)["last"]["forward_macs"] == 128


class TooLarge(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: torch.ones(2**60, dtype=torch.uint8))


class RunsOut(nn.Module):
    """On a batch of more than 4."""

    def __init__(self, in_backward=False):
        super().__init__()
        self.in_backward = in_backward

    def forward(self, x):
        self.seen = weakref.ref(x)
        return x if len(x) <= 4 else TooLarge.apply(x) if self.in_backward else torch.ones(2**60, dtype=torch.uint8)


def run_out(callback, step, in_backward=False, *others, **options):
    model = Net(nn.Sequential(RunsOut(in_backward)))
    model.hoard = nn.Linear(1024, 1024, bias=False)
    batches = torch.utils.data.DataLoader([torch.ones(4, 8)] * step + [torch.ones(9, 8)], batch_size=None)
    with pytest.raises(RuntimeError, match="allocate") as raised:
        trainer_with(callback, *others, **options).fit(model, batches)
    assert raised.value.__context__ is None
    return model.middle[0].seen


@pytest.mark.parametrize(
    ("step", "in_backward", "where"),
    [
        (0, False, "at step 0 in middle.0 (forward), with a batch of 9x8. "),
        (6, False, "at step 6 in middle.0 (forward), with a batch of 9x8 where the usual one is 4x8. "),
        (6, True, "at step 6 in backward, with a batch of 9x8 where the usual one is 4x8. "),
    ],
)
def test_out_of_memory_on_a_step_that_is_not_sampled(step, in_backward, where, capsys):
    callback = LayerProfiler(None, at_steps=[3], dirpath="out")
    seen = run_out(callback, step, in_backward)
    first = load("out").findings()[0]
    assert (first.code, first.message.partition("The largest holders were parameters (4.00 MiB)")[0]) == (
        "out-of-memory",
        f"Out of memory {where}",
    )
    assert f"Out of memory at step {step}" in " ".join(capsys.readouterr().out.split())[:200]
    gc.collect()
    assert seen() is None


def test_the_report_survives_a_resume_and_not_a_fresh_start():
    run_out(
        LayerProfiler(dirpath="out"),
        6,
        False,
        ModelCheckpoint("saved", every_n_train_steps=5),
        enable_checkpointing=True,
    )
    for checkpoint, codes in ((next(Path("saved").iterdir()), ["out-of-memory"]), (None, [])):
        model = Net(nn.Sequential(RunsOut()))
        model.hoard = nn.Linear(1024, 1024, bias=False)
        trainer_with(every_step(dirpath="out")).fit(model, loader(), ckpt_path=checkpoint)
        assert [found.code for found in load("out").findings() if found.code == "out-of-memory"] == codes


class At(lightning.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == self.step:
            self.action()


def test_a_relative_folder_stays_where_it_was(tmp_path):
    os.mkdir("elsewhere")
    trainer_with(every_step(dirpath="out"), At(4, lambda: os.chdir("elsewhere"))).fit(Net(), loader())
    assert (load(tmp_path / "out").steps, os.listdir()) == (list(range(8)), [])


def test_a_loggers_folder_that_is_deleted_comes_back():
    logger = TensorBoardLogger("logs")
    trainer_with(every_step(), At(4, lambda: shutil.rmtree("logs")), logger=logger).fit(Net(), loader())
    assert load(logger.log_dir).steps == list(range(8))


def test_a_second_profiler_stands_down_and_says_what_to_do():
    first, second = every_step(), every_step()
    with pytest.warns(UserWarning, match="Keep one"):
        trainer_with(first, second).fit(Net(), loader(2))
    assert (first.profile.steps, second.profile.steps) == ([0, 1], [])
