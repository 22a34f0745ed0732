import contextlib
import copy
import gc
import io
import pickle
import random
import weakref
from collections import UserDict
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from torch import nn

from lightning_layerprof import LayerProfiler
from tests.support import Net, attachments, every_step, fit, loader, succeeds, trainer_with


def trained(callbacks, **options):
    lightning.seed_everything(0)
    model = Net(nn.Sequential(nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.5)))
    trainer_with(*callbacks, max_epochs=2, **options).fit(model, loader())
    return model.state_dict(), torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16-mixed"}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}]
)
@pytest.mark.parametrize("tensor_stats", [False, True])
def test_training_is_bit_identical(options, tensor_stats):
    callback = every_step(tensor_stats=tensor_stats, dirpath="out")
    (weights, rng, *others), (plain_weights, plain_rng, *plain_others) = (
        trained([callback], **options),
        trained([], **options),
    )
    assert len(callback.profile.steps) >= 6
    assert list(weights) == list(plain_weights)
    assert all(torch.equal(weights[key], plain_weights[key]) for key in weights)
    assert torch.equal(rng, plain_rng)
    assert others == plain_others


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_nothing_is_attached_between_samples_or_afterwards(ending, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning ignores Ctrl-C for good once it has seen one.
    clean, attached = attachments(), []

    class Watch(nn.Module):
        def forward(self, x):
            attached.append(attachments(in_a_run=True) != clean or "start" in vars(trainer.profiler))
            if ending and len(attached) == 5:
                raise ending
            return x

    listeners = list(torch._dynamo.callback_handler.start_callbacks)
    trainer = trainer_with(LayerProfiler(None, at_steps=[1, 4, 7], summary=False))
    with pytest.raises((ValueError, SystemExit)) if ending else contextlib.nullcontext():
        trainer.fit(Net(Watch()), loader())
    assert attached == [False, True, False, False, True, False, False, True][: 5 if ending else 8]
    assert attachments() == clean
    assert not {"start", "stop"} & vars(trainer.profiler).keys()
    assert torch._dynamo.callback_handler.start_callbacks == listeners


class Copying(Net):
    def training_step(self, batch, batch_idx):
        file = io.BytesIO()
        torch.save(self.middle, file)
        Copying.seen = copy.deepcopy(self.middle), file.getvalue(), set(vars(self.middle))
        return super().training_step(batch, batch_idx)


def test_a_model_copied_or_saved_in_a_sampled_step_is_clean():
    layer = nn.Linear(16, 16)
    attributes = set(vars(layer))
    assert fit(Copying(layer), loader(1)).steps == [0]
    duplicate, saved, meanwhile = Copying.seen
    assert set(vars(duplicate)) == meanwhile == attributes
    assert not duplicate._forward_hooks
    assert not duplicate._forward_pre_hooks
    assert b"layerprof" not in saved


def test_a_checkpoint_loads_without_the_package():
    trainer = trainer_with(every_step())
    trainer.fit(Net(), loader(2))
    trainer.save_checkpoint("run.ckpt")
    script = """
import sys, torch
sys.modules["lightning_layerprof"] = None
print(torch.load("run.ckpt", weights_only=True)["callbacks"]["LayerProfiler"]["profile"][:32])
"""
    assert "lightning-layerprof" in succeeds("-c", script).stdout


def test_a_pickled_callback_keeps_its_samples_and_leaves_the_model_behind():
    callback = every_step()
    trainer_with(callback).fit(Net(), loader(2))
    pickled = pickle.dumps(callback)
    assert pickle.loads(pickled).profile == callback.profile
    assert b"torch._utils" not in pickled


@pytest.mark.parametrize("tensor_stats", [False, True])
def test_no_tensor_lives_longer(tensor_stats):
    def lifetimes(callbacks):
        references, alive = [], []

        class Watch(nn.Module):
            def forward(self, x):
                if model.first.weight.grad is not None:
                    references.append(weakref.ref(model.first.weight.grad.untyped_storage()))
                references.append(weakref.ref(x.untyped_storage()))
                return x.relu()

        class Count(lightning.Callback):
            def note(self, *_):
                alive.append([reference() is not None for reference in references])

            on_before_backward = on_after_backward = on_train_batch_start = on_train_end = note

        model = Net(Watch())
        trainer_with(*callbacks, Count()).fit(model, loader(3))
        return alive

    gc.disable()
    try:
        assert lifetimes([every_step(tensor_stats=tensor_stats)]) == lifetimes([])
    finally:
        gc.enable()


def test_the_callback_does_not_keep_the_model_after_fit():
    callback, model = every_step(), Net()
    trainer_with(callback).fit(model, loader(2))
    weight = weakref.ref(model.first.weight)
    del model, callback.log, callback.log_dict  # Lightning's own references.
    gc.collect()
    assert weight() is None


def test_without_a_logger_or_dirpath_no_file_is_left():
    fit(Net())
    assert list(Path().iterdir()) == []


def test_only_the_users_own_lines_reach_the_terminal():
    script = """
import logging, os, warnings
from tests.support import *
logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="lightning[.]")
class Noisy(Net):
    def training_step(self, batch, index):
        if index == 3:
            warnings.warn("mine")
            os.write(2, b"mine too\\n")
        return super().training_step(batch, index)
model = Noisy(nn.Sequential(*(nn.Linear(16, 16) for _ in range(100))))
trainer_with(LayerProfiler(2, warmup_steps=1, summary=False)).fit(model, loader(16))
"""
    done = succeeds("-c", script)
    assert done.stdout == ""
    # The CPU allocator's own line has no switch; docs/troubleshooting.md explains it.
    lines = [line for line in done.stderr.splitlines() if "Memory block of unknown size" not in line]
    assert [line.split(": ")[-1] for line in lines] == ["mine", "mine too"]


def test_a_trainer_can_be_pickled_for_spawned_workers_at_any_time():
    copies = []

    class Batches(list):
        def __iter__(self):
            copies.append(pickle.loads(pickle.dumps(trainer.profiler)))
            return super().__iter__()

    trainer = trainer_with(every_step(), max_epochs=2)
    trainer.fit(
        Net(),
        torch.utils.data.DataLoader(range(2), batch_sampler=Batches([[0], [1]]), collate_fn=lambda _: torch.ones(4, 8)),
    )
    assert len(copies) >= 2
    assert all(duplicate.start.__self__ is duplicate for duplicate in copies)


def test_an_input_is_never_looked_up():
    class Lazy(UserDict):
        def __getitem__(self, key):
            raise AssertionError("the profiler ran the user's code")

    class Ignoring(Net):
        def forward(self, x, extra=None):
            return super().forward(x)

        def training_step(self, batch, batch_idx):
            return self(batch, Lazy(mask=torch.ones(3))).sum()

    assert fit(Ignoring(), loader(1)).table().rows[0]["input_shapes"] == [(4, 8), (3,)]
