"""FFTs, complex numbers, optimizers, quantized layers and look-ups, through the live profiler."""

import pytest
import torch
from torch import fft, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence

from lightning_layerprof import profile
from lightning_layerprof._costs import Tensor, packed_cost, rule_for, traffic_of
from tests.costs.test_formulas import counted
from tests.support import Apply, record, rows

COMPLEX = torch.complex64


def forward(model, *inputs):
    return rows(profile(model if isinstance(model, nn.Module) else Apply(model), inputs, repeat=1))[""]


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "flops"),
    [
        (fft.fft, (3, 8), COMPLEX, 3 * 5 * 8 * 3),
        (fft.ifft, (10,), COMPLEX, 166),  # 50 x 3.32
        (lambda x: fft.fft(x, n=16, dim=0), (3, 2), COMPLEX, 2 * 5 * 16 * 4),
        (fft.fft2, (3, 4, 8), COMPLEX, 3 * 5 * 32 * 5),
        (fft.rfft, (3, 8), torch.float32, 3 * 20 * 3),
        (fft.rfft2, (4, 8), torch.float32, 80 * 5),
        (fft.irfft, (3, 5), COMPLEX, 3 * 20 * 3),
        (fft.irfft2, (4, 5), COMPLEX, 80 * 5),
        (lambda x: x @ x, (4, 4), COMPLEX, 8 * 64),
        (lambda x: x + x, (5,), COMPLEX, 10),
        (lambda x: x * x, (5,), COMPLEX, 30),
        (lambda x: x * 2.0, (5,), COMPLEX, 10),
        (lambda x: x.real / x, (5,), COMPLEX, 55),
        (lambda x: x / x, (5,), COMPLEX, 55),
    ],
)
def test_transforms_and_complex_numbers(function, shape, dtype, flops):
    row = forward(function, torch.ones(shape, dtype=dtype))
    assert (row["forward_flops"], row["incomplete"]) == (flops, [])


def test_a_complex_multiply_add_is_one_mac_and_eight_flops():
    row = forward(nn.Linear(8, 8, bias=False, dtype=COMPLEX), torch.ones(4, 8, dtype=COMPLEX))
    assert (row["forward_macs"], row["forward_flops"]) == (256, 2048)


def test_the_gradient_of_a_transform_has_formulas():
    row = counted(lambda x: fft.irfft(fft.rfft(x)).flip(0), (3, 8))  # torch 2.6 fails on an expanded gradient.
    # A real transform, the doubling of 3 x 3 inner frequencies, and a complex transform.
    assert (row["backward_flops"], row["incomplete"]) == (180 + 18 + 360, [])


@pytest.mark.parametrize(
    ("mode", "size", "taps"),
    [("bilinear", (4, 4), 16 * 4 * 4), ("bicubic", (2, 8), 16 * 16 * 4), ("bilinear", (16, 16), 256 * 2 * 2)],
)
def test_antialiasing_widens_the_filter(mode, size, taps):
    row = counted(lambda x: functional.interpolate(x, size, mode=mode, antialias=True), (1, 3, 8, 8))
    assert (row["forward_flops"], row["backward_flops"], row["incomplete"]) == (6 * taps, 6 * taps, [])


def optimizer_step(kind, **options):
    """Its operators are run in a forward pass, on 100 parameters, after a first step has made the state."""
    parameters = [torch.ones(size, requires_grad=True) for size in (60, 40)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = kind(parameters, **options)
    optimizer.step()
    step = kind.step.__wrapped__  # Without the range that marks the optimizer's phase.
    result = profile(Apply(lambda x: step(optimizer) or x), (1,), repeat=1)
    assert not rows(result)[""]["incomplete"]
    return result


@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(
    ("kind", "options", "operations"),
    [
        (torch.optim.Adam, {}, 10),
        (torch.optim.AdamW, {"amsgrad": True}, 12),
        (torch.optim.SGD, {}, 1),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, 5),
        (torch.optim.Adagrad, {}, 6),
    ],
)
def test_an_optimizer_counts_the_same_however_it_runs(kind, options, operations, how):
    if kind is torch.optim.Adagrad and how.get("foreach"):
        operations += 1  # It scales the gradients in a pass of their own.
    counters = 0 if kind is torch.optim.SGD else 2
    assert optimizer_step(kind, **options, **how).total("forward_flops") == 100 * operations + counters


@pytest.mark.parametrize(
    ("kind", "options", "name", "states"),
    [
        (torch.optim.AdamW, {}, "adamw", 2),
        (torch.optim.Adam, {"amsgrad": True}, "adam", 3),
        (torch.optim.SGD, {}, "sgd", 0),
        (torch.optim.SGD, {"momentum": 0.9}, "sgd", 1),
        (torch.optim.Adagrad, {}, "adagrad", 1),
    ],
)
def test_a_fused_optimizer_writes_its_state_too(kind, options, name, states):
    row = rows(optimizer_step(kind, fused=True, **options), "op")[f"aten::_fused_{name}_"]
    assert (row["read_bytes"], row["written_bytes"]) == (400 * (states + 2), 400 * (states + 1))


@pytest.mark.parametrize(
    ("function", "flops"),
    [
        (lambda xs: torch._foreach_pow(2.0, xs), 8),
        (lambda xs: torch._foreach_addcdiv(xs, xs, xs, torch.ones(2)), 16),
        (torch._foreach_norm, 16),
        (lambda xs: torch._amp_foreach_non_finite_check_and_unscale_(xs, torch.zeros(1), torch.ones(1)), 16),
    ],
)
def test_operators_on_lists(function, flops):
    assert forward(lambda *xs: function(list(xs)) or xs, torch.ones(3), torch.ones(5))["forward_flops"] == flops


def test_what_an_old_trace_lacks_is_not_guessed():
    tensors = [Tensor((3,))]
    with pytest.raises(ValueError, match="not recorded"):
        rule_for("aten::_fused_sgd_").formula(tensors, tensors, tensors, *[None] * 9)
    with pytest.raises(ValueError, match="not all recorded"):
        traffic_of("aten::index_select", [Tensor((3, 4)), None, Tensor((2,))])


@pytest.mark.parametrize(
    ("layer", "read"),
    [
        (nn.Embedding(1000, 8), 6 * 32 + 6 * 8),
        (Apply(lambda index: torch.empty(8, 1000).index_select(1, index.view(-1))), 6 * 32 + 6 * 8),
        (Apply(lambda index: torch.empty(2, 1000).gather(1, index)), 6 * 4 + 6 * 8),
        (nn.EmbeddingBag(1000, 8), 6 * 32 + 6 * 8 + 2 * 8),
    ],
)
def test_a_look_up_reads_only_what_it_finds(layer, read):
    assert forward(layer, torch.zeros(2, 3, dtype=torch.long))["read_bytes"] == read


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("layer", "x", "dtype", "macs"),
    [
        (nn.Linear(16, 8), torch.ones(4, 16), torch.qint8, 512),
        (nn.Linear(16, 8), torch.ones(2, 3, 16), torch.float16, 768),
        (nn.LSTM(4, 8, 2, bidirectional=True), torch.ones(5, 2, 4), torch.qint8, 10 * 2 * 32 * (12 + 24)),
        (nn.GRU(4, 8), torch.ones(5, 2, 4), torch.qint8, 10 * 24 * 12),
        (nn.GRU(4, 8), pack_sequence([torch.ones(5, 4), torch.ones(2, 4)]), torch.qint8, 7 * 24 * 12),
        (nn.LSTMCell(4, 8), torch.ones(2, 4), torch.qint8, 2 * 32 * 12),
        (nn.RNNCell(4, 8), torch.ones(2, 4), torch.qint8, 2 * 8 * 12),
    ],
)
def test_dynamically_quantized_layers(layer, x, dtype, macs):
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        pytest.skip("needs FBGEMM")
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype)
    assert type(quantized[0]) is not type(layer)
    row = forward(lambda _: quantized(x), torch.ones(1))
    assert (row["forward_macs"], "forward_macs" in row["incomplete"]) == (macs, False)


@pytest.mark.parametrize(("result_bytes", "macs"), [(32, 512), (0, None), (33, None)])
def test_a_packed_weight_is_counted_only_if_the_result_shows_its_width(result_bytes, macs):
    x = Tensor((4, 16))
    x.itemsize = 1
    cost = packed_cost("quantized::linear", [x, None, 1.0, 0], result_bytes)
    assert (cost and cost.macs) == macs


@pytest.mark.parametrize("name", ["Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"])
@pytest.mark.parametrize("foreach", [False, True])
def test_every_optimizers_arithmetic_is_counted_in_its_phase(name, foreach):
    model = nn.Linear(8, 8, bias=False)
    optimizer = getattr(torch.optim, name)(model.parameters(), foreach=foreach)
    row = rows(record(model, lambda: model(torch.ones(2, 8)).sum(), optimizer=optimizer), "phase")["optimizer"]
    assert row["optimizer_flops"] >= 2 * 64
    assert "optimizer_flops" not in row["incomplete"]
