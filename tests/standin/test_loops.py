"""The cases of docs/training.md, with each layer's MACs and time to the nanosecond."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_layerprof import load
from tests.standin.device.lightning import one_device
from tests.standin.support import (
    FIRST,
    LAST,
    MIDDLE,
    PHASES,
    Chain,
    adds_up,
    batch,
    fit_on_device,
    ns,
    passes,
    planted,
    work,
)
from tests.support import InBackward, every_step, fit, loader, loop_while_recorded, own, record, succeeds, trainer_with


def macs(profile):
    found = {(name, phase): row[f"{phase}_macs"] for name, row in own(profile).items() for phase in PHASES}
    return {key: count for key, count in found.items() if count != 0}


def run(make, batches=2, **options):
    """Trains on the stand-in, and checks what holds in every loop."""
    result = fit_on_device(make(), batches, **options)
    assert macs(result) == macs(fit(make(), loader(batches), **options))
    assert result.total("kernel_coverage", stat="min") == 1
    assert not own(result)["(unattributed)"]["device_ms"]
    assert adds_up(result)
    return result


def test_a_plain_step():
    result = run(Chain)
    found = own(result)
    assert work(result) == passes()
    assert [ns(found[name]["optimizer_ms"]) for name in ("first", "middle", "last")] == [2000] * 3
    assert ns(found["middle"]["device_ms"]) == ns(found["middle"]["total_ms"]) == 6000 + 3 * MIDDLE
    assert ns(found["(data)"]["device_ms"]) == 1000  # The batch's copy.
    assert (found["middle"]["device"], found["middle"]["estimated"]) == ("standin:0", [])


def test_the_second_device():
    result = fit_on_device(Chain(), **one_device(1))
    assert work(result) == passes()
    assert own(result)["middle"]["device"] == "standin:1"


def test_accumulation():
    result = run(Chain, 8, accumulate_grad_batches=4)
    assert work(result) == passes(4, added=3)
    assert (own(result)["middle"]["backward_macs"], own(result)["(outside layers)"]["backward_macs"]) == (16_384, 0)


def test_manual_optimization_with_two_optimizers():
    class Manual(Chain):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.zero_grad()
                self.manual_backward(self(batch).square().mean())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), lr=0.01, foreach=False) for layer in (self.first, self.last)]

    result = run(Manual)
    assert work(result) == passes(2)
    assert [ns(own(result)[name]["optimizer_ms"]) for name in ("first", "middle", "last")] == [2000, 0, 2000]


def test_lbfgs():
    closures = []

    class Closures(Chain):
        def training_step(self, batch, batch_idx):
            closures.append(batch.device.type)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=4)

    result = run(Closures, 1)
    assert closures.count("standin") == 4
    assert work(result) == passes(4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_checkpointing(reentrant, accumulate):
    class Checkpointed(Chain):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x):
            return self.last(checkpoint(lambda h: self.act(self.middle(h)), self.first(x), use_reentrant=reentrant))

    result = run(Checkpointed, accumulate_grad_batches=accumulate)
    repeated = {("middle", "recompute"): planted(accumulate, accumulate * MIDDLE)}
    act = {("act", phase): planted(accumulate) for phase in PHASES}
    assert work(result) == passes(accumulate, added=accumulate - 1) | repeated | act
    assert own(result)["middle"]["calls"] == accumulate


class Penalized(Chain):
    def __init__(self):
        super().__init__()
        for layer in self.children():
            layer.bias = None

    def training_step(self, batch, batch_idx):
        (slope,) = torch.autograd.grad(self(batch.requires_grad_()).sum(), batch, create_graph=True)
        return slope.square().mean()


def test_double_backward():
    # The first pass has each layer's product for its input. The second has that product's two gradients, but for the
    # last layer, whose other operand is a constant.
    found = work(run(Penalized))
    assert {name: found[name, "backward"] for name in ("first", "middle", "last")} == {
        "first": planted(3, 3 * FIRST),
        "middle": planted(3, 3 * MIDDLE),
        "last": planted(2, 2 * LAST),
    }


def test_a_gradient_taken_inside_forward():
    class Forces(Chain):
        def forward(self, x):
            hidden = self.first(x)
            torch.autograd.grad(hidden.sum(), self.first.weight, retain_graph=True)
            return self.last(self.middle(hidden))

    found = work(run(Forces))
    assert found.pop(("", "forward")) == planted(2)  # The sum, and the 1 that its gradient starts from.
    assert found == passes() | {("first", "backward"): planted(3, 2 * FIRST)}


def test_frozen_layers():
    def frozen():
        model = Chain()
        model.first.requires_grad_(False)
        model.last.requires_grad_(False)
        return model

    expected = passes() | {("middle", "backward"): planted(2, MIDDLE), ("last", "backward"): planted(1, LAST)}
    del expected["first", "backward"]
    assert work(run(frozen)) == expected


def test_validation_inside_a_step():
    class Validating(Chain):
        def validation_step(self, batch, batch_idx):
            self(batch)

    result = run(Validating, 4, validation=loader(1), val_check_interval=2, accumulate_grad_batches=4)
    assert work(result) == passes(4, added=3)


def test_training_is_bit_identical():
    def trained(*callbacks):
        torch.manual_seed(0)
        model = Chain(nn.Sequential(nn.Dropout(), nn.Linear(16, 32), nn.BatchNorm1d(32)))
        trainer_with(*callbacks, **one_device()).fit(model, loader(3))
        return [tensor.tolist() for tensor in model.state_dict().values()]

    assert trained(every_step(tensor_stats=True)) == trained(every_step(cuda_events=True)) == trained()


def test_two_ranks():
    succeeds("-m", "tests.standin.ranks_script", env={"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"})
    result = load("returned.json")
    assert result.ranks == [0, 1]
    for rank in result.ranks:
        found = own(result, rank=rank)
        assert work(result, rank=rank) == passes()
        assert found["middle"]["device"] == f"standin:{rank}"
        # Six gradients go into the bucket and come back, and the bucket is divided and reduced.
        assert ns(found["(communication)"]["device_ms"]) == 14_000


def test_a_long_loop_on_the_backward_thread_is_not_recorded_without_bound():
    model, loops = Chain().to("standin"), iter([list, loop_while_recorded, list])
    with pytest.warns(UserWarning, match="one call had too many operators"):
        result = record(model, lambda: InBackward.apply(model(batch()), next(loops)).sum(), samples=2)
    assert result.steps == [2]
    assert work(result)["middle", "backward"] == planted(3, 2 * MIDDLE)
