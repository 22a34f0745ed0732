import errno
import os
import signal
import time
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from torch import nn

from lightning_layerprof import load
from lightning_layerprof._storage import saver
from tests.support import Net, attachments, every_step, loader, run_python, trainer_with


def our_warnings(callback, model=None, others=(), **options):
    clean = attachments()
    trainer = trainer_with(callback, *others, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model or Net(), loader())
    assert trainer.global_step == 8
    assert attachments() == clean
    return [str(warning.message) for warning in caught if "lightning_layerprof" in str(warning.message)]


def broken(*_, **__):
    raise ZeroDivisionError("planted")


PLACES = [
    "_capture.inventory.Inventory._visit",
    "_capture.capture.Capture._attach",
    "_capture.layer_calls.tensors_in",
    "_capture.model_state.ModelState.after_update",
    "_capture.model_state.ModelState.after",
    "_capture.reading.ranges.EventReader.read",
    "_attribution.walk.Walk.run",
    "_integrations.lightning.loop.phase_of_action",
    "_integrations.lightning.loop.LightningLoop.step_completes",
    "_integrations.lightning.callback.destination_of",
    "_outputs.tensorboard.log.TensorBoardLog.entry",
    "_outputs.terminal.summary.Summary._files",
]


@pytest.mark.parametrize("place", PLACES)
def test_an_error_of_ours_gives_one_warning(place, lenient, monkeypatch):
    monkeypatch.setattr(f"lightning_layerprof.{place}", broken)
    (message,) = our_warnings(every_step(dirpath="out", summary=True))
    assert "ZeroDivisionError: planted" in message


def test_strict_mode_raises_it(monkeypatch):
    monkeypatch.setattr("lightning_layerprof._attribution.walk.Walk.run", broken)
    with pytest.raises(ZeroDivisionError):
        our_warnings(every_step())


def test_warnings_as_errors_do_not_stop_training(lenient, monkeypatch, caplog):
    monkeypatch.setattr("lightning_layerprof._attribution.walk.Walk.run", broken)
    trainer = trainer_with(every_step())
    trainer.fit(Net(), loader())  # The project's settings turn our warnings into errors.
    assert trainer.global_step == 8
    assert "planted" in caplog.text


def test_an_unwritable_folder(lenient):
    Path("file").touch()
    callback = every_step(dirpath="file/folder")
    assert len(our_warnings(callback)) == 1
    assert len(callback.profile.steps) == 8


def test_a_full_disk_keeps_the_last_whole_file(lenient, monkeypatch):
    class Fill(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            def full(*_):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

            if index == 4:
                monkeypatch.setattr("lightning_layerprof._storage.files.os.replace", full)

    monkeypatch.setattr(saver, "INTERVAL_S", 0)
    (message,) = our_warnings(every_step(dirpath="out"), others=[Fill()])
    assert "No space left" in message
    assert load("out").steps == [0, 1, 2, 3]
    assert not list(Path("out").glob("*.tmp"))


class FailsAtStep(nn.Module):
    def __init__(self, step, action):
        super().__init__()
        self.left, self.action = step, action

    def forward(self, x):
        self.left -= 1
        return self.action(x) if self.left == -1 else x


def test_the_users_exception_passes_and_the_samples_are_saved_and_shown(capsys):
    mine = LookupError("mine")

    def fail(_):
        raise mine

    with pytest.raises(LookupError) as raised:
        trainer_with(every_step(dirpath="out", summary=True)).fit(Net(FailsAtStep(3, fail)), loader())
    assert raised.value is mine
    assert mine.__context__ is None
    assert load("out").steps == [0, 1, 2]
    assert "Mean of 3 samples" in capsys.readouterr().out


SIGNALLED = """
import os, signal, sys, time
from tests.support import *
from tests.integrations.lightning.test_failures import FailsAtStep
from lightning_layerprof._storage import saver
saver.BACKSTOP_S = 0.5
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
number = int(sys.argv[1])
def send(x):
    time.sleep(2 * (number == signal.SIGKILL))
    os.kill(os.getpid(), number)
    return x
trainer_with(every_step(dirpath="out", summary=True)).fit(Net(FailsAtStep(3, send)), loader())
print("went on")
"""


@pytest.mark.parametrize(("number", "steps"), [(signal.SIGINT, 3), (signal.SIGTERM, 4), (signal.SIGKILL, 3)])
def test_signals(number, steps):
    done = run_python("-c", SIGNALLED, int(number))
    assert "went on" not in done.stdout
    assert load("out").steps == list(range(steps))
    assert (f"Mean of {steps} samples" in done.stdout) == (number != signal.SIGKILL)


def test_a_sample_is_saved_within_a_minute_though_no_other_follows(monkeypatch):
    assert saver.INTERVAL_S < saver.BACKSTOP_S < 60
    monkeypatch.setattr(saver, "INTERVAL_S", 1)
    seen = []

    class Look(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            time.sleep(index == 3)
            seen.extend([load("out").steps] if index == 5 else [])

    trainer_with(every_step(every_n_steps=None, at_steps=[0, 1], dirpath="out"), Look()).fit(Net(), loader())
    assert seen == [[0, 1]]


class TooLargeBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: torch.ones(2**60, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("action", "phase"),
    [(lambda _: torch.ones(2**60, dtype=torch.uint8), "forward"), (TooLargeBackward.apply, "backward")],
)
def test_out_of_memory_names_the_layer_and_the_holders(action, phase, capsys):
    model = Net(nn.Sequential(FailsAtStep(2, action)))
    model.hoard = nn.Linear(1024, 1024, bias=False)
    with pytest.raises(RuntimeError, match="allocate"):
        trainer_with(every_step(summary=True)).fit(model, loader())
    text = " ".join(capsys.readouterr().out.split())
    assert f"Out of memory at step 2 in middle.0 ({phase})" in text
    assert "The largest holders were " in text
    assert "parameters (4.00 MiB)" in text


def addmm_calls(profiler):
    return sum(event.name == "aten::addmm" for event in profiler.events())


def test_a_profiler_around_the_run_keeps_its_trace():
    callback = every_step()
    with torch.profiler.profile() as other:
        (message,) = our_warnings(callback)
    assert "Another profiler" in message
    assert (addmm_calls(other), callback.profile.steps) == (16, [])


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_before_backward"])
def test_a_scheduled_profiler_keeps_its_trace(hook):
    counts = []
    schedule = torch.profiler.schedule(wait=2, warmup=2, active=2, repeat=1)
    stepper = type("Stepper", (lightning.Callback,), {hook: lambda *_: other.step()})()
    callback = every_step()
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda done: counts.append(addmm_calls(done))
    ) as other:
        assert len(our_warnings(callback, others=[stepper])) == 1
    assert counts == [4]
    assert callback.profile.steps == [0, 6, 7]


def test_lightnings_own_profiler_keeps_its_trace():
    callback = every_step()
    assert len(our_warnings(callback, profiler=PyTorchProfiler("traces", "run"))) == 1
    assert callback.profile.steps == []
    assert "aten::addmm" in next(Path("traces").glob("*.pt.trace.json")).read_text()


@pytest.mark.parametrize("in_layers", [True, False])
def test_a_step_with_too_many_events_is_dropped(in_layers):
    recording = []

    def flood(x):
        for _ in range(2000):
            model.spare(x) if in_layers else x.detach().neg()
        recording.append(torch.autograd._profiler_enabled())
        return x

    model = Net(FailsAtStep(2, flood))
    model.spare = nn.Tanh()
    callback = every_step(max_events=3000)
    (message,) = our_warnings(callback, model)
    assert "max_events=3,000" in message
    assert callback.profile.steps == [0, 1, 3, 4, 5, 6, 7]
    assert recording == [not in_layers]


def test_a_second_scheduled_profiler_is_noticed_too():
    for _ in range(2):
        callback = every_step()
        with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)) as other:
            assert len(our_warnings(callback)) == 1
            other.step()
        assert callback.profile.steps == []
