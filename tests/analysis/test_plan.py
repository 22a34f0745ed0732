"""Plans against figures worked by hand, and against runs that are really made."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn

from lightning_layerprof import Recorder, load, profile
from lightning_layerprof._cli import main

from ..support import HOSTILE_NAMES, ROOT, Net, fit, named, record, succeeds

MIB = 2**20


class Residual(nn.Module):
    def __init__(self, width=64, hidden=256):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(), nn.Linear(hidden, width))

    def forward(self, x):
        return x + self.body(x)


def blocks(count=6):
    return named(blocks=nn.Sequential(*(Residual() for _ in range(count))))


class Tied(nn.Module):
    """Its weights' gradients come in parts, and it starts from a state of zeros and a token that is repeated."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(512, 64), nn.GRUCell(64, 64)
        self.start = nn.Parameter(torch.ones(1, 64))

    def forward(self, x):
        hidden = torch.zeros(len(x), 64) + self.start.repeat(len(x), 1)
        for column in (x[:, :4] > 0).long().T:
            hidden = self.cell(self.embed(column), hidden)
        return hidden @ self.embed.weight.T


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        stage = [nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
        self.blocks = nn.Sequential(*(nn.Sequential(*copy.deepcopy(stage)) for _ in range(4)))

    def forward(self, x):
        return self.blocks(x.view(-1, 16, 2, 2))


def depthwise():
    """On some CPUs its backward pass needs 256 copies of the filters, whatever the batch."""
    layers = nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 16, 1), nn.Conv2d(16, 16, 7, padding=3, groups=16)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def transformer():
    return named(blocks=nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 64, batch_first=True) for _ in range(3))))


MODELS = {
    "residual": blocks,
    "tied": Tied,
    "convolutional": Convolutional,
    "depthwise": depthwise,
    "transformer": transformer,
}


def run(build, size, plan=None, accumulate=1, autocast=False):
    model = build() if plan is None else plan.apply(build())
    optimizer = torch.optim.Adam(model.parameters())
    with Recorder(model, optimizer=optimizer, at_steps=[1], every_n_steps=None, summary=False) as recorder:
        for _ in range(2):
            with recorder.step():
                optimizer.zero_grad()
                for _ in range(accumulate):
                    with torch.autocast("cpu", enabled=autocast):
                        loss = (
                            model(torch.randn(size, *(8, 8) if build is transformer else (64,))).float().square().mean()
                        )
                    loss.backward()
                optimizer.step()
    return recorder.profile


@pytest.fixture(scope="module")
def sampled():
    return run(blocks, 256)


def test_the_peak_moves_between_phases_as_worked_by_hand():
    model, batch = nn.Sequential(nn.Linear(8, 1024, bias=False), nn.Tanh()), torch.ones(4, 8)
    result = record(model, lambda: model(batch).sum())
    # 32 KiB of weights, and 4 KiB an example in each of two tensors, or in one beside the weights' gradient.
    # An example itself has 32 bytes.
    for size, kib in ((1, 32 + 32 + 4), (4, 32 + 32 + 16), (64, 32 + 2 * 256)):
        assert result.plan(batch_size=size).peak_bytes == pytest.approx(1024 * kib + 32 * size, abs=16)
    # 1.5% is set aside for error, so 32 KiB + 1.015 x 8,224 bytes an example.
    assert result.plan(memory="1MiB").batch_size == 121
    assert result.plan(memory="1 MB").batch_size == 115


@pytest.mark.parametrize("name", MODELS)
def test_other_batch_sizes_from_one_at_which_activations_look_like_weights(name):
    result = run(MODELS[name], 64)
    assert result.plan().peak_bytes == pytest.approx(result.total("peak_bytes"), abs=256)
    for size in (32, 256):
        real = run(MODELS[name], size).total("peak_bytes")
        assert result.plan(batch_size=size).peak_bytes == pytest.approx(real, rel=0.015)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("residual", {}),
        ("residual", {"accumulate": 3}),
        ("residual", {"autocast": True}),
        ("convolutional", {}),
        ("transformer", {}),
    ],
)
def test_checkpointing(name, options, monkeypatch):
    if options.get("autocast"):
        # With AMX, oneDNN's scratch space is so large a part of this small model that the plan is rightly refused.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    result = run(MODELS[name], 64, **options)
    plan = result.plan(batch_size=256, checkpoint=["blocks.*"])
    assert plan.peak_bytes < 0.9 * result.plan(batch_size=256).peak_bytes
    assert plan.peak_bytes == pytest.approx(run(MODELS[name], 256, plan, **options).total("peak_bytes"), rel=0.03)


def test_the_search_takes_no_more_than_it_needs_and_the_run_fits(sampled):
    unaided = sampled.plan(batch_size=1024).peak_bytes
    assert sampled.plan(batch_size=1024, memory=1.02 * unaided).checkpoint == ()
    # A block saves three tensors of 1024 x 256 floats, 3 MiB, so two are needed for 4 MiB.
    plan = sampled.plan(batch_size=1024, memory=unaided - 4 * MIB)
    assert plan.fits
    assert len(plan.checkpoint) == 2
    assert run(blocks, 1024, plan).total("peak_bytes") <= unaided - 4 * MIB


def test_the_largest_batch_fits_and_checkpointing_adds_to_it(sampled, capsys):
    plan = sampled.plan(memory="16MiB")
    assert 0.98 * 16 * MIB < run(blocks, plan.batch_size).total("peak_bytes") <= 16 * MIB
    assert sampled.plan(memory="16MiB", checkpoint="blocks").batch_size <= plan.batch_size
    assert sampled.plan(memory="16MiB", checkpoint="blocks.*").batch_size > 2 * plan.batch_size
    plan.show()
    assert "makes room for" in capsys.readouterr().out


@pytest.mark.parametrize(("memory", "obstacle"), [("1MiB", "does not shrink"), ("6MiB", "largest part")])
def test_what_is_in_the_way(sampled, capsys, memory, obstacle):
    plan = sampled.plan(batch_size=4096, memory=memory)
    plan.show()
    assert plan.fits is False
    assert obstacle in capsys.readouterr().out
    assert sampled.plan().fits is None


def test_recomputation_costs_what_the_table_says(sampled):
    forward_ms = sampled.table("group").where(name="blocks.[*]").rows[0]["forward_ms"]
    assert sampled.plan().step_ms == pytest.approx(sampled.total("total_ms"))
    assert sampled.plan(checkpoint=["blocks.*"]).step_ms == pytest.approx(sampled.total("total_ms") + forward_ms)


def test_varying_shapes_are_planned_from_the_highest_peak(capsys):
    model, lengths = blocks(1), iter((4, 4, 32, 8))
    result = record(model, lambda: model(torch.ones(16, next(lengths), 64)).sum(), samples=3)
    plan = result.plan()
    plan.show()
    assert plan.peak_bytes == pytest.approx(result.total("peak_bytes", stat="max"), abs=256)
    assert "shapes vary" in " ".join(capsys.readouterr().out.split())


def test_a_first_step_is_planned_with_the_optimizers_state_throughout():
    model = blocks()
    first = record(
        model,
        lambda: model(torch.randn(256, 64)).square().mean(),
        optimizer=torch.optim.Adam(model.parameters()),
        warmup=0,
    )
    assert first.plan().peak_bytes == pytest.approx(run(blocks, 256).total("peak_bytes"), rel=0.001)


def test_the_batch_size_comes_from_lightnings_batch():
    assert fit(Net()).plan().batch_size == 4


def test_an_ambiguous_batch_size_is_asked_for():
    model = nn.GRU(8, 64)
    result = record(model, lambda: model(torch.ones(12, 16, 8), torch.zeros(1, 16, 64))[0].sum())
    with pytest.raises(ValueError, match=r"12x16x8, 1x16x64.*sampled_batch_size"):
        result.plan(batch_size=32)
    real = record(model, lambda: model(torch.ones(12, 32, 8), torch.zeros(1, 32, 64))[0].sum())
    plan = result.plan(batch_size=32, sampled_batch_size=16)
    assert plan.peak_bytes == pytest.approx(real.total("peak_bytes"), rel=0.015)


@pytest.mark.parametrize(
    "compare", [lambda z: z @ z.T, lambda z: z[:, None] - z[None], lambda z: torch.cdist(z, z, p=1)]
)
def test_memory_that_grows_faster_than_the_batch_is_not_guessed(compare):
    model = nn.Linear(8, 4)
    result = record(model, lambda: compare(model(torch.randn(256, 8))).tanh().sum())
    assert result.plan().peak_bytes == pytest.approx(result.total("peak_bytes"), abs=64)
    with pytest.raises(ValueError, match="grows faster than the batch"):
        result.plan(batch_size=512)


def test_a_sequence_as_long_as_the_batch_is_no_square():
    def masked(size):
        model = nn.Linear(8, 32)

        def loss():
            positions = torch.arange(32)
            return (model(torch.randn(size, 32, 8)) * (positions[:, None] <= positions)).tanh().sum()

        return record(model, loss)

    assert masked(32).plan(batch_size=128).peak_bytes == pytest.approx(masked(128).total("peak_bytes"), rel=0.015)


def test_what_cannot_be_planned_says_why():
    with pytest.raises(ValueError, match="format version 1"):
        load(ROOT / "tests/storage/fixtures/version1.json").plan()
    with pytest.raises(ValueError, match="no memory events"):
        profile(nn.Linear(4, 4, device="meta"), (2, 4)).plan()
    with pytest.raises(ValueError, match="no training step"):
        Recorder(blocks()).profile.plan()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"memory": memory}, "is no size") for memory in ("24G", "", "-1GB", 0, True, float("nan"), "1,5 GB")),
        *(({"batch_size": size}, "whole number") for size in (0, 2.5, True, "8")),
        ({"checkpoint": ["*.bdoy"]}, "matches no layer"),
        ({"checkpoint": ["body"]}, r"try 'blocks\.\*\.body'"),
    ],
)
def test_bad_arguments(sampled, arguments, message):
    with pytest.raises(ValueError, match=message):
        sampled.plan(**arguments)


def test_an_output_that_the_very_next_operator_saves_stays_under_checkpointing():
    def sample(model):
        x = torch.ones(1024, 64)
        return record(model, lambda: model(x).pow(3).sum())

    def build():
        return named(block=nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.ReLU(inplace=True)))

    plan = sample(build()).plan(checkpoint=["block"])
    assert plan.peak_bytes == pytest.approx(sample(plan.apply(build())).total("peak_bytes"), rel=0.01)


def test_a_layer_whose_input_is_overwritten_is_refused():
    with pytest.raises(ValueError, match="changed in place"):
        run(Convolutional, 8).plan(checkpoint=["blocks.0.2"])


def test_a_saved_profile_is_planned_without_torch(sampled, tmp_path):
    sampled.save(path := tmp_path / "run.json")
    assert load(path) == sampled
    code = f"""
import sys
from lightning_layerprof._cli import main
assert main(["plan", {str(path)!r}, "--batch-size", "1024", "--memory", "24MiB"]) == 0 and "torch" not in sys.modules
"""
    assert "A batch of 1024 fits in 24.0 MiB" in succeeds("-c", code).stdout
    assert main(["plan", str(path), "--memory", "lots"]) == 2


def test_names_stay_text(capsys):
    def build():
        return named(**{name: Residual() for name in HOSTILE_NAMES})

    plan = run(build, 64).plan(checkpoint=HOSTILE_NAMES)
    plan.show()
    printed = capsys.readouterr().out
    assert plan.checkpoint == tuple(HOSTILE_NAMES)
    assert "[/x]" in printed
    assert "\x1b" not in printed
    assert "<img" not in plan._repr_html_()


class TestApply:
    def trained(self, model):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 64)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    def spectral():
        return named(blocks=nn.Sequential(*(nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)) for _ in "ab")))

    @pytest.mark.parametrize("build", [blocks, Convolutional, spectral])
    def test_weights_and_running_statistics_stay_bit_identical(self, build):
        plan, plain = run(build, 8).plan(checkpoint=["blocks.*"]), build()
        changed = plan.apply(plan.apply(copy.deepcopy(plain)))
        torch.testing.assert_close(self.trained(changed), self.trained(plain), rtol=0, atol=0)

    def test_a_copy_and_a_saved_model_use_their_own_weights(self, sampled):
        model = sampled.plan(checkpoint=["blocks.*"]).apply(blocks())
        torch.save(model, file := io.BytesIO())
        for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            calls = []
            other.blocks[0].body.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
            other(torch.ones(2, 64)).sum().backward()
            assert len(calls) == 2
            assert all(weight.grad is not None for weight in other.parameters())
        assert all(weight.grad is None for weight in model.parameters())
        assert list(inspect.signature(model.blocks[0].forward).parameters) == ["x"]

    def test_the_wrong_model_is_left_alone(self, sampled):
        model = blocks(3)
        with pytest.raises(ValueError, match=r"no layer 'blocks\.3'"):
            sampled.plan(checkpoint=["blocks.*"]).apply(model)
        assert "forward" not in vars(model.blocks[0])

    def test_a_language_model_with_its_cache_on(self):
        transformers = pytest.importorskip("transformers")
        config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0)
        plain, tokens = transformers.GPT2LMHeadModel(config), torch.randint(50, (2, 6))
        result = record(plain, lambda: plain(input_ids=tokens, labels=tokens).loss)
        changed = result.plan(checkpoint=["transformer.h.[12]"]).apply(copy.deepcopy(plain))

        def outcome(model):
            torch.manual_seed(0)
            loss = model.train()(input_ids=tokens, labels=tokens).loss
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            return gradients, model.eval().generate(tokens, max_new_tokens=3, pad_token_id=0)

        torch.testing.assert_close(outcome(changed), outcome(plain))
