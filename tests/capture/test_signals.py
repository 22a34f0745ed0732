"""Signals and deep recursion in a sampled step."""

import gc
import os
import random
import signal
import sys
import weakref

import pytest
import torch
from torch import nn

from lightning_layerprof import Recorder
from tests.support import Net as LightningNet
from tests.support import attachments, every_step, loader, record, trainer_with

INTERRUPTS = int(os.environ.get("LAYERPROF_INTERRUPTS", "60"))


class StopError(Exception):
    pass


def stop(*_):
    raise StopError


@pytest.fixture(
    params=[(signal.SIGINT, signal.default_int_handler, KeyboardInterrupt), (signal.SIGTERM, stop, StopError)]
)
def interruption(request, lenient):
    number, handler, error = request.param
    before = signal.signal(number, handler)
    yield number, handler, error
    signal.signal(number, before)


def send_soon(number, seconds):
    """From another process, as a thread of this one could send only while the training has let go of the lock."""
    return os.posix_spawnp("sh", ["sh", "-c", f"sleep {seconds:.4f}; kill -{int(number)} {os.getpid()}"], os.environ)


def test_every_interrupt_reaches_the_user_and_leaves_nothing_attached(interruption):
    number, handler, error = interruption
    model, x, draw = nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))), torch.ones(2, 4), random.Random(0).uniform
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    record(model, lambda: model(x).sum())
    gc.collect()  # Python ignores what is raised in a finalizer, and other tests' garbage has some.
    clean, limit = attachments(), sys.getrecursionlimit()
    for _ in range(INTERRUPTS):
        with pytest.raises(error), Recorder(model, every_n_steps=1, warmup_steps=0, summary=False) as recorder:  # noqa: PT012
            sender = send_soon(number, draw(0.002, 0.04))
            for _ in range(1000):
                with recorder.step():
                    optimizer.zero_grad()
                    model(x).sum().backward()
                    optimizer.step()
        os.wait()
        assert (attachments(), signal.getsignal(number), sys.getrecursionlimit()) == (clean, handler, limit), sender


def test_lightning_stops_at_every_interrupt(lenient):
    class Interrupted(LightningNet):
        def on_train_batch_start(self, batch, index):
            if index == 1:
                send_soon(signal.SIGINT, draw(0.002, 0.04))

        def on_train_end(self):
            pytest.fail("It trained on")

    draw, before, clean = random.Random(0).uniform, signal.getsignal(signal.SIGINT), attachments()
    try:
        for _ in range(INTERRUPTS // 4):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            trainer = trainer_with(every_step())
            gc.collect()  # Between two samples, the last Trainer's own finalizer could swallow it.
            with pytest.raises((SystemExit, NameError)):  # Lightning 2.4 calls `exit`, which not every Python has.
                trainer.fit(Interrupted(), loader(1000))
            os.wait()
            assert (trainer.interrupted, attachments()) == (True, clean)
            assert not {"start", "stop", "save_checkpoint"} & {*vars(trainer.profiler), *vars(trainer)}
    finally:
        signal.signal(signal.SIGINT, before)


def test_collecting_a_used_callback_runs_none_of_our_code_in_which_an_interrupt_would_be_lost():
    callback, called = every_step(), []
    trainer_with(callback).fit(LightningNet(), loader(2))
    gc.collect()
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code) if event == "call" else None)
    try:
        del callback
        gc.collect()
    finally:
        sys.setprofile(None)
    assert [code for code in called if "/lightning_layerprof/" in code.co_filename] == []


@pytest.mark.parametrize("kind", ["__del__", "finalize"])
def test_an_interrupt_inside_anyones_finalizer_waits(interruption, kind):
    number, _, error = interruption
    model = nn.Linear(4, 4)

    class Garbage:
        def __del__(self):
            if kind == "__del__":
                signal.raise_signal(number)

    with pytest.raises(error), Recorder(model, warmup_steps=0, summary=False) as recorder, recorder.step():
        weakref.finalize(Garbage(), lambda: kind == "finalize" and signal.raise_signal(number))


def test_an_interrupt_inside_anyones_callback_of_the_collector_waits(interruption):
    number, _, error = interruption

    def removed_at_once(*_):
        try:
            signal.raise_signal(number)
        finally:
            gc.callbacks.remove(removed_at_once)

    recorder = Recorder(nn.Linear(4, 4), warmup_steps=0, summary=False)
    with pytest.raises(error), recorder, recorder.step():  # noqa: PT012
        gc.callbacks.append(removed_at_once)
        gc.collect()


def test_a_module_that_calls_itself_as_deep_as_python_allows():
    class Deep(nn.Linear):
        def forward(self, x, depth):
            return self(super().forward(x), depth - 1) if depth else x

    model, limit = Deep(2, 2), sys.getrecursionlimit()
    # While sampled, 205 nested calls need more than Python's default limit of 1,000 frames.
    # The depth must stay under 213, the most that Python 3.12.1 allows even without the profiler.
    result = record(model, lambda: model(torch.ones(1, 2), 205).sum())
    assert (result.total("calls"), result.total("forward_macs"), sys.getrecursionlimit()) == (206, 820, limit)
