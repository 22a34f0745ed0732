"""Models whose weights, inputs or layers lie out of plain sight."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized

from lightning_layerprof import profile
from tests.support import named, own, rows

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
with_scripts = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def totals(result, columns):
    return tuple(result.total(column) for column in columns.split())


@with_scripts
@pytest.mark.parametrize("train", [None, False, True])
@pytest.mark.parametrize("inputs", [(3, 8), torch.ones(3, 8)], ids=["shape", "tensor"])
def test_a_frozen_script_is_counted_and_left_without_a_mode(inputs, train):
    model = torch.jit.freeze(torch.jit.script(nn.Linear(8, 4).eval()))
    assert totals(profile(model, inputs, train=train), "forward_macs params") == (96, 36)
    assert not hasattr(model, "training")


@with_scripts
@pytest.mark.parametrize(("finish", "macs"), [("freeze", 4 * 9 * 18), ("optimize_for_inference", None)])
def test_a_frozen_part_of_a_model(finish, macs):
    x = torch.ones(1, 2, 5, 5)
    part = getattr(torch.jit, finish)(torch.jit.trace(nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU()).eval(), x))
    found = own(profile(named(part=part, head=nn.Linear(3, 2)), x))
    assert (found["part"]["forward_macs"], found["head"]["forward_macs"]) == (macs, 12 * 6)
    assert found["part"]["params"] == 72 + 4


def test_an_exported_model_has_the_cost_of_its_inlined_layers():
    x = torch.ones(3, 8)
    found = own(profile(torch.export.export(named(layer=nn.Linear(8, 4)).eval(), (x,)).module(), x))
    assert (found[""]["forward_macs"], found["layer"]["forward_macs"], found["layer"]["params"]) == (96, None, 36)


def dynamic(layer, dtype=torch.qint8):
    return quantization.quantize_dynamic(named(layer=layer), {type(layer)}, dtype)


@pytest.mark.parametrize("inputs", [(4, 16), torch.ones(2, 2, 16)], ids=["shape", "tensor"])
@pytest.mark.parametrize(("dtype", "nbytes"), [(torch.qint8, 128 + 32), (torch.float16, 256 + 32)])
def test_a_dynamically_quantized_linear(dtype, nbytes, inputs):
    result = profile(dynamic(nn.Linear(16, 8), dtype), inputs)
    assert totals(result, "params trainable_params param_bytes forward_macs forward_flops") == (
        136,
        0,
        nbytes,
        512,
        1056,
    )
    assert rows(result)["layer"]["params"] == 136


@pytest.mark.parametrize(
    ("layer", "shape", "macs"),
    [
        (nn.LSTM(8, 4, 2, bidirectional=True), (5, 3, 8), 15 * 2 * 2 * 16 * 12),
        (nn.GRU(8, 4), (5, 3, 8), 15 * 12 * 12),
        (nn.LSTMCell(8, 4), (3, 8), 3 * 16 * 12),
        (nn.GRUCell(8, 4), (3, 8), 3 * 12 * 12),
    ],
)
def test_a_quantized_recurrent_layer_has_the_figures_of_its_float_form(layer, shape, macs):
    params = sum(parameter.numel() for parameter in layer.parameters())
    assert totals(profile(dynamic(layer), shape), "params forward_macs") == (params, macs)


@pytest.mark.parametrize(
    ("make", "shape", "params", "macs"),
    [
        (lambda: quantized.Linear(16, 8), (4, 16), 136, 512),
        (lambda: quantized.Conv1d(4, 6, 3), (2, 4, 7), 78, 2 * 6 * 5 * 12),
        (lambda: quantized.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 7, 7), 114, 2 * 6 * 9 * 18),
        (lambda: quantized.ConvTranspose2d(4, 6, 2, stride=2), (2, 4, 3, 3), 102, 2 * 4 * 9 * 24),
    ],
)
def test_statically_quantized_layers(make, shape, params, macs):
    model = named(into=quantized.Quantize(0.1, 0, torch.quint8), layer=make(), back=quantized.DeQuantize())
    assert totals(profile(model, shape), "params forward_macs") == (params, macs)


def test_a_quantized_embedding_is_given_indices():
    assert totals(profile(named(layer=quantized.Embedding(10, 8)), (3,)), "params forward_macs") == (80, 0)


@with_scripts
def test_what_a_script_has_packed_is_unknown():
    result = profile(torch.jit.script(dynamic(nn.Linear(16, 8))), torch.ones(4, 16))
    assert totals(result, "params param_bytes forward_macs") == (None, None, 512)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_complex_layer_is_given_complex_numbers(dtype):
    result = profile(nn.Linear(8, 8, bias=False, dtype=dtype), (4, 8), backward=True)
    assert totals(result, "forward_macs backward_macs") == (256, 256)
    assert own(result)[""]["forward_flops"] == 2048


class Spectral(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.transform, self.weight = transform, nn.Parameter(torch.ones(5, 3, dtype=torch.complex64))

    def forward(self, x):
        return self.transform(x) @ self.weight


@pytest.mark.parametrize(("transform", "width"), [(torch.fft.rfft, 8), (torch.clone, 5)])
def test_a_complex_layer_of_the_users_gets_the_numbers_that_it_takes(transform, width):
    assert profile(Spectral(transform), (4, width)).total("forward_macs") == 60


@dataclass
class Holder:
    value: object


class Heads(nn.ModuleList):
    def __init__(self, pack):
        super().__init__(nn.Linear(8, 4) for _ in range(70))
        self.pack = pack

    def forward(self, x):
        return self.pack([head(x) for head in self])


@pytest.mark.parametrize(
    "pack",
    [tuple, lambda outputs: dict(enumerate(outputs)), lambda outputs: [[{"a": (Holder(SimpleNamespace(b=outputs)),)}]]],
)
def test_every_output_takes_part_in_the_default_loss(pack):
    assert profile(Heads(pack), (3, 8), backward=True).total("backward_macs") == 70 * 96


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_linear_on_a_nested_tensor(layout, capsys):
    x = torch.nested.nested_tensor([torch.ones(3, 8), torch.ones(5, 8)], layout=layout)
    result = profile(named(first=nn.Linear(8, 4), act=nn.ReLU(), last=nn.Linear(4, 2)), x, backward=True)
    found = own(result)
    assert (found["first"]["forward_macs"], found["first"]["backward_macs"]) == (256, 256)
    assert (found["last"]["forward_macs"], found["last"]["backward_macs"]) == (64, 128)
    assert found["act"]["forward_flops"] == 32
    assert (found["first"]["input_shapes"], found["first"]["output_shapes"]) == ([(2, -1, 8)], [(2, -1, 4)])
    result.show("flow")
    assert "2x*x8" in capsys.readouterr().out


def test_the_fused_transformer_path_hides_the_children(capsys):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    result = profile(named(layer=layer), torch.ones(3, 5, 8))
    found = own(result)
    assert found["layer"]["forward_macs"] == 15 * (4 * 64 + 2 * 128 + 2 * 5 * 8)
    for name, _ in layer.named_children():
        assert (found[f"layer.{name}"]["forward_ms"], found[f"layer.{name}"]["forward_macs"]) == (None, None)
    result.show()
    assert "fused transformer layer" in " ".join(capsys.readouterr().out.split())
