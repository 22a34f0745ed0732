"""Under torch.func an operator shows one sample's shapes, and hides the tangent's work."""

import pytest
import torch
from torch import func, nn

from lightning_layerprof import profile
from tests.support import named, own


def row(layer, call, shape=(10, 8)):
    return own(profile(named(layer=layer), torch.ones(shape), call=call))["layer"]


@pytest.mark.parametrize(
    "transform",
    [
        func.vmap,
        lambda model: func.vmap(model, chunk_size=3),
        lambda model: lambda x: func.vmap(model, in_dims=1)(x.T),
        lambda model: lambda x: func.vmap(func.vmap(model))(x.view(2, 5, 8)),
        func.functionalize,
    ],
)
def test_vmap_counts_the_whole_batch(transform):
    found = row(nn.Linear(8, 4), lambda model, x: transform(model)(x))
    assert (found["forward_macs"], found["forward_flops"]) == (320, 640 + 40)
    assert not found["incomplete"]


@pytest.mark.parametrize(("layer", "flops"), [(nn.ReLU(), 80), (nn.Softmax(-1), 5 * 80), (nn.GELU(), 80)])
def test_vmap_counts_the_whole_batchs_elementwise_work(layer, flops):
    found = row(layer, lambda model, x: func.vmap(model)(x))
    assert (found["forward_flops"], found["read_bytes"], found["written_bytes"]) == (flops, 320, 320)


def test_per_sample_gradients():
    def gradients(model, x):
        gradient = func.grad(lambda weights, sample: func.functional_call(model, weights, sample).square().sum())
        return func.vmap(gradient, (None, 0))(dict(model.named_parameters()), x)

    found = row(nn.Linear(8, 4), gradients)
    assert (found["forward_macs"], found["backward_macs"]) == (320, 320)


@pytest.mark.parametrize("bias", [False, True])
def test_jvp_counts_the_tangents_that_exist(bias):
    assert row(nn.Linear(8, 4, bias), lambda model, x: func.jvp(model, (x,), (x,)))["forward_macs"] == 640


def test_jvp_with_a_tangent_for_the_weight_too():
    def both(model, x):
        primals = dict(model.named_parameters()), x
        return func.jvp(lambda weights, x: func.functional_call(model, weights, x), primals, primals)

    assert row(nn.Linear(8, 4, bias=False), both)["forward_macs"] == 960
