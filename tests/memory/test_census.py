"""PYTEST_DONT_REWRITE: its assertions call `locals()`, and the census leaves such a function's variables alone."""

import gc
import weakref
from collections import deque
from dataclasses import dataclass

import lightning
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_layerprof import LayerProfiler, Recorder, load, profile
from lightning_layerprof._cli import main
from tests.support import Net, loader, named, rows, trainer_with

KIB = 1024
HAS_SAVED_DATA = hasattr(torch._C._autograd.SavedTensor, "data")
sees_graphs = pytest.mark.skipif(not HAS_SAVED_DATA, reason="this torch shows saved tensors only by unpacking them")


def kib(count):
    return torch.ones(count * 256)


def census(model=None):
    """The holders after one step, by their name without its line."""
    model = model or nn.Linear(2, 2)
    with Recorder(model, warmup_steps=0, summary=False) as recorder, recorder.step():
        torch.ones(1).add_(1)
    return {name.partition(":")[0]: row for name, row in rows(recorder.profile, "holder").items()}


def test_the_models_state_and_a_sum_that_is_the_process(capsys):
    model = named(linear=nn.Linear(256, 256, bias=False), norm=nn.BatchNorm1d(256, affine=False))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with Recorder(model, warmup_steps=0, dirpath="run") as recorder, recorder.step():
        model(torch.ones(2, 256)).sum().backward()
        optimizer.step()
    found = rows(load("run"), "holder")
    expected = {"parameters": 256 * KIB, "gradients": 256 * KIB, "optimizer state": 256 * KIB, "buffers": 2 * KIB + 8}
    assert {name: found[name]["bytes"] for name in expected} == expected
    assert sum(row["bytes"] for row in found.values()) == pytest.approx(recorder.profile.total("rss_bytes"), rel=0.1)
    assert "Live tensors" in capsys.readouterr().out
    assert main(["show", "run", "--by", "holder", "--name", "grad*"]) == 0
    assert "gradients  256 KiB" in capsys.readouterr().out


def test_variables_have_the_users_names_and_a_storage_counts_once():
    @dataclass(slots=True)
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    model = named(a=nn.Sequential(nn.Tanh(), nn.Tanh()))
    model.outputs = [{"secret key": kib(300)}, deque([kib(100)])]
    model.a[0].cache, model.a[1].cache = kib(200), kib(200)
    pair, teacher = Pair(kib(500), kib(600)), nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    views = [pair.left[:10], pair.left.view(-1, 2)]
    found = census(model)
    assert (found["Sequential.outputs[...]"]["bytes"], found["Sequential.outputs[...]"]["tensors"]) == (400 * KIB, 2)
    assert found["Sequential.a.*.cache"]["bytes"] == 400 * KIB
    assert [found[f"pair.{side} at test_census.py"]["bytes"] for side in ("left", "right")] == [500 * KIB, 600 * KIB]
    assert found["teacher at test_census.py"]["bytes"] == sum(4 * each.numel() for each in teacher.parameters())
    assert not any("views" in name or "secret" in name for name in found), views


@sees_graphs
def test_one_scalar_holds_what_its_graph_has_saved():
    weight = kib(400).requires_grad_()
    loss = weight.tanh().exp().sum()
    row = census()["loss at test_census.py"]
    assert (row["bytes"], row["graph_bytes"]) == (800 * KIB + 4, 800 * KIB), loss


@sees_graphs
def test_nothing_is_recomputed_or_unpacked():
    calls = []

    def region(x):
        calls.append(1)
        return x.tanh().exp()

    loss = checkpoint(region, kib(400).requires_grad_() * 2, use_reentrant=False).sum()
    assert census()["loss at test_census.py"]["bytes"] >= 400 * KIB
    assert calls == [1]
    loss.backward()


def test_no_code_of_the_users_runs():
    ran = []

    class Meta(type):
        def __getattribute__(cls, name):
            ran.append(name)
            return super().__getattribute__(name)

        def __hash__(cls):
            ran.append("hash")
            return 1

    class Proxy(list, metaclass=Meta):
        __iter__ = __len__ = __getitem__ = __getattribute__ = __eq__ = __bool__ = lambda *_: ran.append("proxy")

    class Lazy:
        __dict__ = __class__ = property(lambda _: ran.append("lazy"))

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            ran.append("tensor")

    proxy, lazy, spy = Proxy([kib(300)]), Lazy(), kib(200).as_subclass(Spy)
    ran.clear()
    found = census()
    assert ran == []
    assert [found[f"{name} at test_census.py"]["bytes"] for name in ("proxy[...]", "spy")] == [300 * KIB, 200 * KIB]
    del proxy, lazy, spy


def test_it_keeps_no_reference():
    gc.disable()
    try:
        tensor = kib(100).requires_grad_().tanh()
        alive = weakref.ref(tensor.untyped_storage())
        assert "tensor at test_census.py" in census()
        del tensor
        assert alive() is None
    finally:
        gc.enable()


def test_a_callback_goes_by_its_class():
    class Keeper(lightning.Callback):
        def on_train_start(self, *_):
            self.best = kib(700)

    profiler = LayerProfiler(summary=False)
    trainer_with(profiler, Keeper()).fit(Net(), loader(5))
    assert rows(profiler.profile, "holder")["Keeper.best"]["bytes"] == 700 * KIB


def test_a_census_that_fails_leaves_the_error_alone(monkeypatch, lenient):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr("lightning_layerprof._sampling.sampler.take_census", fail)
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    recorder = Recorder(nn.Linear(2, 2), summary=False)
    with (
        pytest.warns(match="count the live tensors"),
        pytest.raises(torch.OutOfMemoryError) as raised,
        recorder,
        recorder.step(),
    ):
        raise error
    assert raised.value is error
    assert recorder.profile.findings()[0].message.startswith("Out of memory at step 0")


def test_a_single_call_has_no_census():
    assert len(profile(nn.Linear(2, 2), (1, 2)).table("holder")) == 0
