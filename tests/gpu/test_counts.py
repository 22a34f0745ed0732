"""The arithmetic of operators that exist only on a GPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_layerprof import profile
from tests.random_models import BLOCKS, WAYS, disagreements
from tests.support import Apply, record

pytestmark = pytest.mark.gpu


def macs(result):
    return result.total("forward_macs"), result.total("backward_macs")


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("way", WAYS)
def test_random_models(way):
    assert disagreements(way, range(len(BLOCKS)), "cuda") == {}


@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("width", [64, 20])
def test_attention_has_one_count_whatever_its_kernel(backend, width):
    if width % 8 and backend in ("EFFICIENT_ATTENTION", "CUDNN_ATTENTION"):
        pytest.skip("torch pads heads only for flash attention")
    x = torch.randn(1, 12, 128, width, device="cuda", dtype=torch.float16, requires_grad=True)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        result = profile(Apply(functional.scaled_dot_product_attention), (x, x, x), backward=True)
    computed = 24 if (width, backend) == (20, "FLASH_ATTENTION") else width
    assert macs(result) == (2 * 12 * 128 * 128 * computed, 4 * 12 * 128 * 128 * computed)
    assert result.total("formula_coverage") == 1


@pytest.mark.parametrize(("kind", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
def test_recurrent_layers_of_cudnn(kind, gates):
    x = torch.randn(250, 1, 12, device="cuda", requires_grad=True)
    result = profile(kind(12, 128).cuda(), x, backward=True, loss_fn=lambda output: output[0].sum())
    forward = 250 * gates * 128 * (12 + 128)
    assert macs(result) == (forward, 2 * forward)
    assert result.total("formula_coverage") == 1


def test_products_in_eight_bits():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8")
    one = torch.ones((), device="cuda")

    def multiply(left, right):
        torch._int_mm(left.to(torch.int8), right.to(torch.int8).t())
        left, right = (each.to(torch.float8_e4m3fn) for each in (left, right))
        return torch._scaled_mm(left, right.t(), one, one, out_dtype=torch.bfloat16)

    inputs = torch.ones(32, 64, device="cuda"), torch.ones(128, 64, device="cuda")
    assert profile(Apply(multiply), inputs).total("forward_macs") == 2 * 32 * 64 * 128


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_an_optimizer_has_the_flops_of_its_plain_form(kind, option):
    def flops(device, **options):
        model, x = nn.Linear(100, 100).to(device), torch.ones(4, 100, device=device)
        result = record(model, lambda: model(x).sum(), optimizer=kind(model.parameters(), **options))
        return result.total("optimizer_flops")

    assert flops("cuda", **{option: True}) == pytest.approx(flops("cpu", foreach=False), rel=0.1)
