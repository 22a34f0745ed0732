"""Real operators through the live profiler. Each expected value is worked out from the shapes."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lightning_layerprof import profile, register_flops
from tests.support import Apply, named, own, rows


def counted(model, *shapes, needs_grad=True, backward=True):
    inputs = tuple(torch.randn(shape, requires_grad=needs_grad) for shape in shapes)
    model = model if isinstance(model, nn.Module) else Apply(model)
    return rows(profile(model, inputs, backward=backward, repeat=1))[""]


def macs(model, *shapes, **options):
    row = counted(model, *shapes, **options)
    assert not row["incomplete"]
    return row["forward_macs"], row["backward_macs"]


@pytest.mark.parametrize(
    ("function", "shapes", "forward"),
    [
        (torch.mm, [(3, 4), (4, 5)], 60),
        (torch.bmm, [(2, 3, 4), (2, 4, 5)], 120),
        (torch.matmul, [(6, 2, 3, 4), (4, 5)], 720),
        (torch.matmul, [(6, 1, 3, 4), (1, 2, 4, 5)], 720),
        (torch.addmm, [(5,), (3, 4), (4, 5)], 60),
        (torch.baddbmm, [(5,), (2, 3, 4), (2, 4, 5)], 120),
        (torch.addbmm, [(5,), (2, 3, 4), (2, 4, 5)], 120),
        (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 3, 4), (2, 5, 4)], 120),
        (lambda a, b: torch.tensordot(a, b, dims=2), [(3, 4, 5), (4, 5, 6)], 360),
        (functional.linear, [(2, 3, 4), (5, 4), (5,)], 120),
    ],
)
def test_a_product_and_both_its_gradients(function, shapes, forward):
    assert macs(function, *shapes) == (forward, 2 * forward)


@pytest.mark.parametrize(
    ("function", "shapes", "forward"),
    [
        (torch.mv, [(3, 4), (4,)], 12),
        (torch.dot, [(4,), (4,)], 4),
        (torch.addmv, [(3,), (3, 4), (4,)], 12),
        (torch.addr, [(3, 4), (3,), (4,)], 12),
    ],
)
def test_products_with_vectors(function, shapes, forward):
    assert macs(function, *shapes)[0] == forward


@pytest.mark.parametrize(
    ("layer", "shape", "forward"),
    [
        (nn.Conv2d(8, 8, 3, padding=1, groups=8), (1, 8, 8, 8), 4_608),
        (nn.Conv1d(4, 6, 3, stride=2), (2, 4, 11), 2 * 5 * 6 * 4 * 3),
        (nn.Conv1d(4, 6, 3), (4, 11), 9 * 6 * 4 * 3),
        (nn.Conv2d(4, 6, 3, dilation=2, groups=2), (1, 4, 9, 9), 25 * 6 * 2 * 9),
        (nn.Conv2d(2, 3, 3, padding="same"), (1, 2, 5, 5), 25 * 3 * 2 * 9),
        (nn.Conv3d(2, 3, (1, 2, 3)), (1, 2, 4, 4, 4), 4 * 3 * 2 * 3 * 2 * 6),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1, groups=2), (2, 4, 5, 5), 2 * 25 * 4 * 3 * 9),
    ],
)
def test_convolutions_count_only_the_gradients_that_were_asked_for(layer, shape, forward):
    assert macs(layer, shape) == (forward, 2 * forward)
    assert macs(layer, shape, needs_grad=False) == (forward, forward)


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_agrees_fused_or_not(backend, causal):
    with sdpa_kernel(backend):
        attention = Apply(lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=causal))
        assert macs(attention, *[(1, 12, 64, 64)] * 3) == (6_291_456, 12_582_912)


def test_attention_written_out():
    assert macs(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *[(1, 12, 64, 64)] * 3) == (6_291_456, 12_582_912)


def test_grouped_query_attention_counts_the_query_heads():
    attention = Apply(lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, enable_gqa=True))
    assert macs(attention, (1, 8, 5, 16), (1, 2, 7, 16), (1, 2, 7, 16))[0] == 8 * 5 * 7 * 32


@pytest.mark.parametrize("training", [True, False])
def test_encoder_layer_counts_the_same_on_its_fast_path(training):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).train(training)
    result = profile(layer, (3, 5, 16), repeat=1)
    assert ("aten::_transformer_encoder_layer_fwd" in rows(result, "op")) is not training
    assert result.total("forward_macs") == 15 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * 3 * 25 * 16


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("layer", "shape", "forward"),
    [
        (nn.LSTM(12, 128), (250, 1, 12), 17_920_000),
        (nn.GRU(4, 8), (5, 2, 4), 10 * 3 * 8 * 12),
        (nn.RNN(4, 8), (5, 2, 4), 10 * 8 * 12),
        (nn.LSTM(4, 8, 2, bidirectional=True, batch_first=True), (2, 5, 4), 10 * 2 * 32 * (12 + 24)),
        (nn.LSTMCell(4, 8), (2, 4), 2 * 32 * 12),
    ],
)
def test_recurrent_layers(layer, shape, forward, fused, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", fused)
    ahead, back = macs(layer, shape)
    assert ahead == forward
    # Unfused, the zero initial state needs no gradient.
    assert forward < back <= 2 * forward


@pytest.mark.parametrize(
    ("layer", "shapes", "forward", "backward"),
    [
        (nn.Linear(4, 5), [(3, 4)], 2 * 60 + 15, 4 * 60 + 15),
        (nn.Conv2d(2, 3, 3), [(1, 2, 5, 5)], 2 * 9 * 54 + 27, 4 * 9 * 54 + 27),
        (nn.ReLU(), [(3, 4)], 12, 12),
        (nn.GELU(), [(3, 4)], 12, 2 * 12),
        (torch.add, [(3, 1, 4), (5, 1)], 60, 2 * 60),  # Each gradient is summed to its operand's shape.
        (nn.LayerNorm(4), [(3, 4)], 7 * 12, 10 * 12),
        (nn.GroupNorm(2, 4), [(3, 4, 2)], 7 * 24, 10 * 24),
        (nn.BatchNorm1d(4), [(3, 4)], 7 * 12 + 1, 10 * 12),  # And one for its counter.
        (nn.BatchNorm1d(4).eval(), [(3, 4)], 4 * 12, 10 * 12),
        (nn.Softmax(-1), [(3, 4)], 5 * 12, 4 * 12),
        (nn.MaxPool2d(3, 2, 1), [(1, 2, 8, 8)], 2 * 16 * 9, 2 * 16),
        (nn.MaxPool2d(2, ceil_mode=True), [(1, 1, 5, 5)], 9 * 4, 9),
        (nn.AvgPool1d(2), [(1, 2, 8)], 2 * 4 * 2, 2 * 4 * 2),
        (nn.AdaptiveAvgPool2d(2), [(1, 2, 4, 4)], 32, 32),
        (nn.Upsample(scale_factor=2, mode="bilinear"), [(1, 1, 4, 4)], 64 * 8, 64 * 8),
        (nn.MSELoss(), [(3, 4), (3, 4)], 3 * 12, 2 * 3 * 12),
        (lambda x: functional.cross_entropy(x, torch.zeros(3, dtype=torch.long)), [(3, 4)], 5 * 12 + 2 * 3, 4 * 12 + 3),
        (lambda x: x.reshape(4, 3).t().contiguous(), [(3, 4)], 0, 0),
    ],
)
def test_flops_forward_and_backward(layer, shapes, forward, backward):
    row = counted(layer, *shapes)
    assert (row["forward_flops"], row["backward_flops"], row["incomplete"]) == (forward, backward, [])


def test_autocast_counts_a_product_once():
    with torch.autocast("cpu", torch.bfloat16):
        assert macs(torch.mm, (3, 4), (4, 5), backward=False) == (60, 0)


def test_views_move_no_bytes_and_in_place_operators_write_their_operand():
    model = named(view=nn.Flatten(0), relu=nn.ReLU(inplace=True), cat=Apply(lambda x: torch.cat([x, x])))
    found = own(profile(model, (3, 4), repeat=1))
    assert [(found[n]["read_bytes"], found[n]["written_bytes"]) for n in ("view", "relu", "cat")] == [
        (0, 0),
        (48, 48),
        (96, 96),
    ]


def custom_operator(name):
    @torch.library.custom_op(
        f"layerprof_test::{name}", mutates_args=(), schema="(Tensor x, int[] sizes, int scale) -> Tensor"
    )
    def operator(x, sizes, scale):
        return torch.from_numpy(x.numpy() * scale)

    return named(custom=Apply(lambda x: operator(x, [2, 5], 3)), linear=nn.Linear(4, 2, bias=False))


def test_an_operator_without_a_formula_is_unknown_and_listed(capsys):
    result = profile(custom_operator("unknown"), (3, 4), repeat=1)
    found = rows(result)
    assert (found["custom"]["forward_flops"], found["custom"]["forward_macs"]) == (None, None)
    assert found[""]["forward_flops"] == 48
    assert "forward_flops" in found[""]["incomplete"]
    assert rows(result, "op")["layerprof_test::unknown"]["has_formula"] is False
    result.show()
    assert "No FLOP formula for layerprof_test::unknown (" in capsys.readouterr().out


def test_a_registered_formula_gets_shapes_dtypes_and_scalars():
    @register_flops("layerprof_test::known")
    def formula(x, sizes, scale):
        assert (x, x.shape, x.dtype) == ((3, 4), (3, 4), "float32")
        return {"macs": x.numel() * sizes[1], "flops": 100 * scale}

    row = rows(profile(custom_operator("known"), (3, 4), repeat=1))["custom"]
    assert (row["forward_macs"], row["forward_flops"], row["incomplete"]) == (60, 300, [])


def test_a_failing_formula_gives_unknown_and_a_note(capsys):
    register_flops("layerprof_test::broken")(lambda *_: 1 // 0)
    result = profile(custom_operator("broken"), (3, 4), repeat=1)
    assert rows(result)["custom"]["forward_flops"] is None
    result.show()
    assert "ZeroDivisionError" in capsys.readouterr().out


def test_register_flops_needs_a_qualified_name():
    with pytest.raises(ValueError, match="mylib::my_op"):
        register_flops("my_op")


def test_a_sparse_product_is_not_counted_as_dense():
    matrix = torch.eye(50).to_sparse()
    assert counted(lambda x: torch.mm(matrix, x), (50, 4), backward=False)["forward_macs"] is None


@torch.library.custom_op("layerprof_test::tensors_only", mutates_args=())
def tensors_only(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() @ y.numpy())


def test_a_custom_operator_of_tensors_alone_is_seen():
    model, entry = Apply(lambda x: tensors_only(x, y=x.T)), torch.ops.layerprof_test.tensors_only.default._op
    assert profile(model, (3, 4)).total("forward_macs") is None
    register_flops("layerprof_test::tensors_only")(lambda x, y: {"macs": x.numel() * y[1]})
    assert profile(model, (3, 4)).total("forward_macs") == 36
    assert torch.ops.layerprof_test.tensors_only.default._op is entry


@pytest.mark.parametrize("function", [torch.add, torch.matmul, torch.mm])
def test_a_result_that_is_passed_in_is_written_and_not_read(function):
    out = torch.empty(10, 10)
    result = profile(Apply(lambda x: function(x, x, out=out)), (10, 10))
    assert (result.total("read_bytes"), result.total("written_bytes")) == (800, 400)


@torch.library.custom_op("layerprof_test::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    return x @ x


squared.register_autograd(lambda _, gradient: gradient @ gradient)


def test_a_checkpointed_custom_operator_keeps_its_backward_pass():
    model = named(layer=Apply(lambda x: checkpoint(squared, x, use_reentrant=True)))
    assert own(profile(model, torch.ones(4, 4, requires_grad=True), backward=True))["layer"]["backward_macs"] == 64
