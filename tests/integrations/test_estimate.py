"""Estimates on fake tensors, against real runs and against figures worked by hand."""

import copy
import json
import re
import sys
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.advice import Function
from lightning_layerprof import estimate, load
from lightning_layerprof._cli import main
from tests.support import Net, fit, named, record, rows

MIB = 2**20


def mlp():
    return named(up=nn.Linear(64, 512), act=nn.GELU(), norm=nn.LayerNorm(512), down=nn.Linear(512, 64))


def frozen():
    model = mlp()
    model.up.requires_grad_(False)
    return model


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.SGD, lr=0.1, momentum=0.9)])
@pytest.mark.parametrize("build", [mlp, frozen, Checkpointed])
def test_it_agrees_with_a_real_run(build, optimizer, autocast):
    model, batch = build(), torch.ones(2048, 64)
    estimated = estimate(model, batch, optimizer=optimizer, autocast=autocast)

    def loss():
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return model(batch).sum()

    real = record(model, loss, optimizer=optimizer([each for each in model.parameters() if each.requires_grad]))
    assert estimated.total("peak_bytes") == pytest.approx(real.total("peak_bytes"), rel=0.01)
    assert estimated.total("total_macs") == real.total("total_macs")
    assert estimated.total("total_ms") is None


@pytest.mark.parametrize("side", [2, 32])
@pytest.mark.parametrize("groups", [1, 128])
def test_a_convolutions_scratch_space_is_this_cpus(side, groups):
    model, batch = (
        nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1, groups=groups) for _ in range(2))),
        torch.ones(8, 128, side, side),
    )
    estimated = estimate(model, batch, optimizer=partial(torch.optim.SGD, lr=0.1))
    real = record(model, lambda: model(batch).sum())
    assert estimated.total("peak_bytes") == pytest.approx(real.total("peak_bytes"), rel=0.01)


def test_a_model_far_larger_than_this_machine():
    with torch.device("meta"):
        model = nn.Linear(2**20, 2**20, bias=False)
    result = estimate(model, (2, 2**20), optimizer=partial(torch.optim.SGD, lr=0.1))
    assert result.total("peak_bytes") == pytest.approx(2 * 4 * 2**40, rel=1e-4)  # The weight and its gradient.
    assert result.total("forward_macs") == 2 * 2**40
    assert result.plan(batch_size=2, memory="80GiB").fits is False
    assert model.weight.is_meta


def test_the_model_and_the_random_numbers_are_left_as_they_were():
    model = named(linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), drop=nn.Dropout()).eval()
    weight, before, random_state = model.linear.weight, copy.deepcopy(model.state_dict()), torch.get_rng_state()
    estimate(model, torch.ones(8, 4))
    assert (model.linear.weight is weight, weight.grad, model.training, model.drop.training) == (
        True,
        None,
        False,
        False,
    )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_lightning_module_uses_its_own_step_and_optimizer():
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := super().training_step(batch, batch_idx))
            return loss

    module, batch = Logging(), torch.ones(4096, 8)
    estimated = estimate(module, batch)
    assert module._trainer is None
    real = fit(module, torch.utils.data.DataLoader([batch] * 3, None))
    assert estimated.total("peak_bytes") == pytest.approx(real.total("peak_bytes", step=2), rel=0.01)
    assert rows(estimated)["first"]["optimizer_bytes"] == 2 * 4 * (8 * 16 + 16) + 2 * 4  # Adam's, with its counters.


def test_manual_optimization_with_two_optimizers():
    class Adversarial(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = nn.Linear(8, 8), nn.Linear(8, 1)

        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                self.manual_backward(self.critic(self.generator(batch)).mean())
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)], []

    assert estimate(Adversarial(), torch.ones(4, 8)).total("forward_macs") == 2 * 4 * (64 + 8)


@pytest.mark.parametrize(
    "function", [lambda x: x[x > 0], lambda x: x if x.sum() > 0 else -x, lambda x: x * max(x[0].tolist())]
)
def test_what_depends_on_values_is_refused_with_its_layer(function):
    model = named(linear=nn.Linear(4, 4), router=Function(function))
    with pytest.raises(ValueError, match=r"what router \(Function\) does depends on the values"):
        estimate(model, torch.ones(2, 4))
    assert type(model.linear.weight) is nn.Parameter


def test_for_cuda_dropout_keeps_a_mask_of_bytes_and_the_budget_has_the_context():
    model = named(linear=nn.Linear(1024, 1024), drop=nn.Dropout())
    on_cpu, on_cuda = (
        estimate(model, (1024, 1024), loss_fn=lambda y: y.sum(), device=name) for name in ("cpu", "cuda")
    )
    saved = [rows(each)["drop"]["activation_bytes"] for each in (on_cpu, on_cuda)]
    assert saved[0] - saved[1] == 3 * MIB
    assert [each.plan(batch_size=1024, memory="1GiB").fits for each in (on_cpu, on_cuda)] == [True, False]


def test_the_summary_ranks_layers_by_what_they_hold_at_the_peak(capsys):
    # Of 4,096 rows the product makes 1 MiB. `repeated` has no FLOPs, and makes 64 MiB.
    model = named(product=nn.Linear(64, 64), repeated=Function(lambda x: x.repeat(1, 64)))
    estimate(model, torch.ones(4096, 64)).show()
    assert re.search(r"at peak +of peak.*\nrepeated Function +64.0 MiB", capsys.readouterr().out)


def test_every_output_says_that_it_is_an_estimate(capsys):
    estimate(mlp(), (4, 64)).save("estimate.json")
    result = load("estimate.json")
    for view in ("summary", "tree", "table", "flow", "ops"):
        result.show(view)
        assert "an estimate" in " ".join(capsys.readouterr().out.split()), view
    result.plan(batch_size=8).show()
    assert "an estimate" in " ".join(capsys.readouterr().out.split())
    for name in ("table.md", "table.tex"):
        result.table().save(name)
        assert "an estimate" in Path(name).read_text()


@pytest.fixture
def config():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 100, **sizes}))
    return ["estimate", "config.json", "--length", "256", "--device", "cpu"]


def test_the_command_leads_with_the_answer(config, capsys):
    assert main([*config, "--batch-size", "1", "--memory", "64MiB"]) == 0
    first, *_ = lines = capsys.readouterr().out.splitlines()
    assert first == "A batch of 1 fits in 64.0 MiB."
    for start in ("checkpointing ", "weights in bfloat16", "LoRA of rank 16"):
        assert any(line.startswith(start) for line in lines)
    largest = int(next(line for line in lines if line.startswith("The largest batch")).split()[6].rstrip("."))
    for size, verdict in ((largest - 1, "fits"), (largest + 2, "does not fit")):
        main([*config, "--batch-size", str(size), "--memory", "64MiB"])
        assert capsys.readouterr().out.startswith(f"A batch of {size} {verdict}")


def test_checkpointing_is_said_to_fit_wherever_a_plan_fits(config, capsys):
    main([*config, "--batch-size", "8", "--lora", "4"])
    peaks = re.findall(r"^(?:as given|checkpointing).*?([\d.]+) MiB", capsys.readouterr().out, re.MULTILINE)
    plain, least = map(float, peaks)
    main([*config, "--batch-size", "8", "--lora", "4", "--memory", f"{(plain + least) / 2}MiB"])
    out = capsys.readouterr().out
    assert re.search(r"^as given .* does not fit, by [\d.]+ MiB", out, re.MULTILINE)
    assert re.search(r"^checkpointing .* fits", out, re.MULTILINE)


def test_a_missing_library_is_named(config, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main([*config, "--batch-size", "1", "--lora", "4"]) == 2
    assert "pip install peft" in capsys.readouterr().err


def test_remote_code_is_not_run(capsys):
    Path("config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    Path("own.py").write_text("open('ran', 'w')")
    assert main(["estimate", ".", "--batch-size", "1", "--length", "8"]) == 2
    assert "custom code" in capsys.readouterr().err
    assert not Path("ran").exists()
