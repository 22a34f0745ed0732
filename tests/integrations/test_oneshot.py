import dataclasses
import io
import math
import random

import pytest
import rich
import torch
import torchvision
from rich.console import Console
from torch import nn

from lightning_layerprof import profile
from lightning_layerprof._events import TimeSource
from tests.support import Sleep, attachments, named, own, rows


def test_resnet18():
    result = profile(torchvision.models.resnet18(), (1, 3, 224, 224), train=False, repeat=1)
    row = rows(result)["layer4.0.conv2"]
    assert (row["params"], row["forward_macs"]) == (2_359_296, 115_605_504)
    assert (row["read_bytes"], row["written_bytes"]) == (4 * 2_384_384, 4 * 25_088)
    assert row["intensity"] == pytest.approx(2 * 115_605_504 / (4 * (2_384_384 + 25_088)))
    assert row["flops_per_s"] == pytest.approx(2 * 115_605_504 / row["forward_ms"] * 1000)
    assert len(result.table().where(type=nn.Conv2d)) == 20
    assert result.total("total_macs") == 1_814_073_344


class Pair(nn.Linear):
    def forward(self, x, scale=1):
        return super().forward(x) * scale


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (torch.ones(3, 4), {}),
        ((torch.ones(3, 4), 2), {}),
        ({"x": torch.ones(3, 4)}, {}),
        ((), {"kwargs": {"x": torch.ones(3, 4), "scale": 2}}),
        ((3, 4), {}),
        (torch.Size([3, 4]), {}),
        (torch.ones(4), {"call": lambda model, x: model(x.expand(3, 4))}),
    ],
)
def test_forms_of_input(inputs, options):
    assert profile(Pair(4, 5), inputs, **options).total("forward_macs") == 60


def test_a_shape_follows_the_models_type():
    assert profile(nn.Linear(4, 5).double(), (3, 4)).total("read_bytes") == 8 * (12 + 20 + 5)


def test_a_loss_function_is_outside_the_layers():
    found = rows(profile(nn.Linear(4, 5), (3, 4), backward=True, loss_fn=lambda output: (output @ output.T).sum()))
    assert (found[""]["backward_macs"], found["(outside layers)"]["backward_macs"]) == (60, 90)


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_as_found(fails):
    model = named(relu=nn.ReLU(inplace=True), linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), drop=nn.Dropout())
    model.drop.eval()
    model.linear.weight.grad = gradient = torch.ones(4, 4)
    x, buffer = torch.randn(3, 4), model.norm.running_mean

    def state():
        values = [tensor.tolist() for tensor in (*model.state_dict().values(), x, gradient, torch.get_rng_state())]
        return (
            values,
            [module.training for module in model.modules()],
            random.getstate(),
            attachments(),
            torch.is_grad_enabled(),
        )

    def loss(output):
        random.random()
        return 1 / 0 if fails else output.sum()

    before = state()
    try:
        profile(model, x, backward=True, train=True, loss_fn=loss)
    except ZeroDivisionError:
        assert fails
    assert state() == before
    assert model.linear.weight.grad is gradient
    assert model.linear.bias.grad is None
    assert model.norm.running_mean is buffer


@pytest.mark.parametrize("backward", [False, True])
def test_under_inference_mode(backward):
    model = named(linear=nn.Linear(4, 5), norm=nn.BatchNorm1d(5))
    with torch.inference_mode():
        result = profile(model, torch.ones(3, 4), backward=backward)
    assert (result.total("forward_macs"), result.total("backward_macs")) == (60, 60 * backward)


def test_the_meta_device_counts_a_model_too_large_to_run(capsys):
    with torch.device("meta"):
        model = named(conv=nn.Conv1d(10**5, 10**5, 1), linear=nn.Linear(10**6, 10**6, bias=False))
    result = profile(model, (1, 10**5, 10**6), backward=True)
    assert (rows(result)["conv"]["forward_macs"], rows(result)["linear"]["backward_macs"]) == (10**16, 2 * 10**17)
    assert [result.total(column) for column in ("total_ms", "latency_ms", "peak_bytes")] == [None] * 3
    for view in ("summary", "tree", "table", "flow", "ops"):
        result.show(view)
    assert "time and memory are unknown" in capsys.readouterr().out


def test_a_device_without_kernel_tracing_gives_the_hosts_time(monkeypatch, capsys):
    monkeypatch.setattr("lightning_layerprof._capture.devices.Device.time_source", lambda *_: TimeSource.HOST_ONLY)
    result = profile(nn.Linear(4, 5), (3, 4))
    row = rows(result)[""]
    assert (row["device_ms"], row["forward_macs"], "forward_ms" in row["estimated"]) == (None, 60, True)
    assert row["host_ms"] > 0
    result.show()
    assert "Device time is unavailable" in capsys.readouterr().out


def test_each_call_and_each_sample_has_its_own_time():
    pauses = iter([0, 0, 0, 0.1, 0, 0, 0, 0.3])  # Without the profiler, then with it, twice.
    sleep = Sleep(lambda: next(pauses))
    result = profile(nn.Sequential(sleep, sleep), (1,), warmup=0, repeat=2)
    _, first, second = result.table("call").rows
    assert [(row["name"], row["call"], row["device"]) for row in (first, second)] == [("0", 0, "cpu"), ("0", 1, "cpu")]
    assert first["forward_ms"] < 99 < 199 < second["forward_ms"]
    assert 99 < result.total("total_ms", step=0) < 299 < result.total("total_ms", step=1)
    assert result.total("latency_ms", stat="median") < 99


def test_parameters():
    weight, bias = profile(nn.Linear(3, 5).bfloat16(), (1, 3)).table("parameter").rows
    assert [weight[c] for c in ("name", "shape", "dtype", "params", "param_bytes")] == [
        "weight",
        (5, 3),
        "bfloat16",
        15,
        30,
    ]
    assert (weight["params_share"], bias["params_share"]) == (0.75, 0.25)


def test_tensor_stats_are_right_and_cost_the_layers_nothing():
    model = named(linear=nn.Linear(2, 2, bias=False), last=nn.Identity())
    model.linear.weight.data = torch.tensor([[3.0, 0], [0, -4]])
    x = torch.tensor([[1.0, 2], [math.inf, 0]])
    with_stats, without = (own(profile(model, x, backward=True, tensor_stats=flag)) for flag in (True, False))
    row = with_stats["linear"]
    assert [row[f"weight_{name}"] for name in ("rms", "min", "max", "mean", "nonfinite")] == [2.5, -4, 3, -0.25, 0]
    assert [row[f"output_{name}"] for name in ("min", "max", "mean", "nonfinite")] == [-8, 3, -2.5, 2]
    assert [row[f"grad_{name}"] for name in ("rms", "nonfinite")] == [2, 2]
    assert with_stats["last"]["weight_rms"] is None
    for name, plain in without.items():
        columns = [column for column in plain if column.endswith(("bytes", "flops"))]
        assert [with_stats[name][column] for column in columns] == [plain[column] for column in columns]


def test_a_long_profile_shows_progress(monkeypatch):
    monkeypatch.setattr(rich, "_console", Console(file=io.StringIO(), force_terminal=True))
    monkeypatch.setattr("lightning_layerprof._outputs.terminal.console._SLOW_S", 0)
    assert profile(nn.ReLU(), (1,), repeat=2).steps == [0, 1]
    assert "Profiling" in rich.get_console().file.getvalue()


@pytest.mark.parametrize(
    "options",
    [{"repeat": 0}, {"warmup": -1}, {"backward": 1}, {"loss_fn": sum}, {"call": 3}, {"train": "eval"}, {"kwargs": []}],
)
def test_bad_arguments_raise_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        profile(nn.ReLU(), (1,), **options)


def test_inputs_that_are_one_tensor_stay_one():
    x, attention = torch.ones(1, 3, 8), nn.MultiheadAttention(8, 2, batch_first=True)
    assert "aten::_native_multi_head_attention" in rows(profile(attention, (x, x, x), train=False), "op")


def test_a_cache_that_grows_goes_back_with_its_length():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 2
            self.register_buffer("table", torch.zeros(2))

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.zeros(len(x))
            return x + self.table[: len(x)]

    model = Cached()
    profile(model, (8,))
    assert (model.length, len(model.table), len(model(torch.ones(8)))) == (2, 2, 8)


def test_lazy_statistics_and_rescaled_embeddings_are_as_new():
    model = named(table=nn.Embedding(2, 4, max_norm=0.01), norm=nn.LazyBatchNorm1d())
    weight = model.table.weight.tolist()
    profile(model, (3,))
    assert (model.table.weight.tolist(), model.norm.running_mean.tolist()) == (weight, [0] * 4)


def test_a_layer_that_builds_itself_keeps_what_it_built():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.projection, self.unused = None, nn.LazyBatchNorm1d()
            self.register_buffer("scale", None)

        def forward(self, x):
            if self.projection is None:
                self.projection, self.scale = nn.Linear(len(x), 2), torch.ones(2)
            return self.projection(x) * self.scale

    model = Late()
    profile(model, (3,))
    assert model(torch.ones(3)).shape == (2,)


def test_a_tensor_in_a_dataclass_is_left_alone():
    holder = dataclasses.make_dataclass("Holder", ["content"], frozen=True, slots=True)
    x = torch.zeros(2)
    x.step = 1
    batch = holder(holder([x]))

    def call(model, first, second):
        assert first is second
        (tensor,) = first.content.content
        return model(tensor.add_(tensor.step))

    profile(nn.Identity(), (batch, batch), call=call)
    assert x.tolist() == [0, 0]


def test_an_input_that_is_no_leaf_may_be_changed_in_place():
    x = torch.ones(3, requires_grad=True) * 2
    assert rows(profile(nn.ReLU(inplace=True), x, backward=True))[""]["backward_flops"] == 3


def test_a_complex_output_has_a_default_loss():
    model = nn.Linear(4, 5, dtype=torch.cfloat)
    assert profile(model, torch.ones(3, 4, dtype=torch.cfloat), backward=True).total("backward_macs") == 60


def test_a_loss_function_that_returns_nothing_is_named():
    with pytest.raises(TypeError, match="loss_fn must return the loss"):
        profile(nn.Linear(2, 2), (1, 2), backward=True, loss_fn=lambda _: None)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs packed floats")
def test_packed_floats_have_no_statistics():
    packed = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert rows(profile(nn.Identity(), packed, tensor_stats=True))[""].get("output_rms") is None
