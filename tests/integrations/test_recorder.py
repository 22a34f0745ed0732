import inspect
from concurrent.futures import ThreadPoolExecutor

import lightning
import pytest
import torch
from torch import nn

from lightning_layerprof import LayerProfiler, Recorder, load, profile
from tests.support import Net, attachments, loader, rows, succeeds


def train(recorder, model, optimizer, steps, backward=torch.Tensor.backward):
    batches = iter(loader(steps))
    for _ in range(steps):
        with recorder.step():
            backward(model(next(batches)).sum())
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()


def test_a_plain_loop_has_the_callbacks_schedule_files_and_summary(capsys):
    model = Net()
    with Recorder(model, every_n_steps=2, dirpath="out") as recorder:
        train(recorder, model, model.configure_optimizers(), 8)
    result = recorder.profile
    assert (result.steps, load("out")) == ([3, 6, 7], result)
    assert capsys.readouterr().out.count("Layer profile of Net") == 1
    assert [rows(result)["last"][c] for c in ("forward_macs", "backward_macs", "grad_bytes", "optimizer_bytes")] == [
        128,
        256,
        136,
        280,
    ]
    assert result.total("data_ms") > 0
    assert rows(result, "op")["aten::linalg_vector_norm"]["forward_ms"] == 0  # Clipping is no part of the forward pass.


def test_a_fetch_outside_the_step_is_unknown():
    model = Net()
    with Recorder(model, warmup_steps=0, summary=False) as recorder, recorder.step():
        model(torch.ones(4, 8))
    assert recorder.profile.total("data_ms") is None
    assert "(data)" not in rows(recorder.profile)


def test_fabric():
    fabric, net = lightning.Fabric(accelerator="cpu", precision="bf16-mixed"), Net()
    model, optimizer = fabric.setup(net, net.configure_optimizers())
    with Recorder(model, optimizer=optimizer, summary=False) as recorder:
        train(recorder, model, optimizer, 4, fabric.backward)
    assert [rows(recorder.profile)["first"][c] for c in ("calls", "forward_macs", "optimizer_bytes")] == [1, 512, 1160]
    assert rows(recorder.profile)[""]["calls"] == 1


def test_reset_forgets_and_warms_up_again():
    model = Net()
    with Recorder(model, every_n_steps=1, warmup_steps=1, summary=False) as recorder:
        train(recorder, model, model.configure_optimizers(), 4)
        recorder.reset()
        assert recorder.profile.steps == []
        train(recorder, model, model.configure_optimizers(), 2)
    assert recorder.profile.steps == [1]


def test_an_exception_passes_and_later_steps_are_sampled():
    clean, model = attachments(), Net()
    with Recorder(model, every_n_steps=1, warmup_steps=0, summary=False) as recorder:
        with pytest.raises(RuntimeError, match="shapes"), recorder.step():
            model(torch.ones(3))
        assert attachments(in_a_run=True) == clean
        train(recorder, model, model.configure_optimizers(), 1)
    assert recorder.profile.steps == [1]


def test_misuse_is_named():
    with pytest.raises(TypeError, match="model"):
        Recorder("model")
    with pytest.raises(TypeError, match="optimizer"):
        Recorder(Net(), optimizer="adam")
    with (
        Recorder(Net(), summary=False) as recorder,
        recorder.step(),
        pytest.raises(RuntimeError, match="nested"),
        recorder.step(),
    ):
        pass


def test_a_recorder_that_is_never_closed_reports_at_exit():
    script = """
import sys, torch
from lightning_layerprof import Recorder
model = torch.nn.Linear(2, 2)
recorder = Recorder(model, every_n_steps=1, dirpath="out")
for _ in range(6):
    with recorder.step():
        model(torch.ones(2)).sum().backward()
assert "lightning" not in sys.modules
"""
    assert "Mean of 3 samples" in succeeds("-c", script).stdout
    assert load("out").steps == [3, 4, 5]


def test_closing_keeps_the_schedule():
    model = Net()
    with Recorder(model, every_n_steps=10, summary=False) as recorder:
        train(recorder, model, model.configure_optimizers(), 8)
        recorder.close()
        train(recorder, model, model.configure_optimizers(), 8)
    assert recorder.profile.steps == [3, 14]


def test_a_worker_forked_in_a_sampled_step_records_nothing():
    clean = nn.Module.__call__
    state = lambda _: (torch.autograd._profiler_enabled(), nn.Module.__call__ is clean)  # noqa: E731
    workers = torch.utils.data.DataLoader(range(1), num_workers=1, collate_fn=state, multiprocessing_context="fork")
    with Recorder(Net(), warmup_steps=0, summary=False) as recorder, recorder.step():
        assert [tuple(batch) for batch in workers] == [(False, True)]
    assert recorder.profile.steps == []


def test_a_layer_on_another_thread_is_unknown():
    model = Net()
    with Recorder(model, warmup_steps=0, summary=False) as recorder, recorder.step(), ThreadPoolExecutor() as pool:
        model.last(pool.submit(model.first, torch.ones(4, 8)).result())
    assert [rows(recorder.profile)[name]["forward_macs"] for name in ("first", "last")] == [None, 128]


def test_the_entry_points_agree_on_their_defaults():
    callback, recorder, one_shot = (inspect.signature(entry).parameters for entry in (LayerProfiler, Recorder, profile))
    for name, parameter in callback.items():
        assert parameter.default == recorder[name].default == one_shot.get(name, parameter).default
