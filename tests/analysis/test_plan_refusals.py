"""A budget covers the whole run, and a plan that cannot be trusted is refused wherever it would be quoted."""

from dataclasses import replace

import lightning
import pytest
import torch
from torch import nn

from lightning_layerprof import LayerProfiler, Profile, Recorder
from lightning_layerprof._data.records import integers
from lightning_layerprof._outputs.web.plans import plans
from tests.analysis.test_plan import MIB, blocks, run
from tests.support import named, record, trainer_with


def wide():
    """An example of one token has 16 KiB in each of two results."""
    return nn.Sequential(nn.Linear(4, 4096, bias=False), nn.Tanh())


def train(batches, validation=None, model=None, **options):
    model = model or wide()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Recorder(model, optimizer=optimizer, summary=False, **options) as recorder:
        for shape in batches:
            with recorder.step():
                optimizer.zero_grad()
                model(torch.ones(*shape, 4)).sum().backward()
                optimizer.step()
        for shape in validation or ():
            with recorder.step("validate"), torch.no_grad():
                model(torch.ones(*shape, 4))
    return recorder.profile


def shown(plan, capsys):
    plan.show()
    return " ".join(capsys.readouterr().out.split())


def test_a_budget_covers_validation_and_names_it(capsys):
    result = train([(8, 1)] * 5, validation=[(1024, 1)])  # 32 MiB.
    assert result.plan(batch_size=8, memory="33MiB").fits
    for plan in (result.plan(batch_size=8, memory="16MiB"), result.plan(memory="16MiB")):
        assert plan.fits is False
        assert "The stage validate is in the way: it needs 32.1 MiB" in shown(plan, capsys)


def test_a_stage_that_ran_unsampled_allows_no_budget():
    result = train([(8, 1)] * 5, validation=[(1024, 1)], stages="train")
    assert result.plan(batch_size=16).peak_bytes < MIB
    with pytest.raises(ValueError, match="validate ran but was not sampled"):
        result.plan(memory="16MiB")


LONG_AT_7 = [(8, 4)] * 7 + [(8, 32)] + [(8, 4)] * 2


def test_a_longer_batch_is_sampled_and_planned_from(capsys):
    result = train(LONG_AT_7)
    assert result.steps == [3]
    assert result.plan(batch_size=16).peak_bytes == pytest.approx(train([(16, 32)] * 4).total("peak_bytes"), rel=0.01)
    result.show()
    assert "Peak, step 7" in capsys.readouterr().out


def test_lightning_samples_a_longer_batch_too():
    class Training(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = wide()

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    trainer_with(callback := LayerProfiler(summary=False)).fit(Training(), (torch.ones(*s, 4) for s in LONG_AT_7))
    assert callback.profile.total("forward_macs", step=7) == 8 * 32 * 4 * 4096
    assert callback.profile.plan().peak_bytes > 8 * MIB


def test_a_longer_batch_that_the_budget_left_out_is_refused_everywhere():
    result = train([(64, 16)] * 5 + [(64, 32)], max_overhead=1e-6)
    with pytest.raises(ValueError, match=r"step 5 had a longer batch \(64x32x4\).*at_steps=\[5\]"):
        result.plan(memory="1GiB")
    assert list(plans(result._all)) == ["title", "notes"]
    assert not any("saves" in finding.message for finding in result.findings() if finding.code == "activation-memory")


def test_a_slightly_longer_batch_is_allowed_for():
    result = train([(8, 100)] * 5 + [(8, 110)], max_overhead=1e-6)
    size = result.plan(memory="64MiB").batch_size
    assert size == 16  # 3.125 MiB an example, with 21% for the length and 1.5% for error.
    assert train([(size, 110)] * 4).total("peak_bytes") < 64 * MIB


def scaled_training(steps, skipped):
    model = nn.Linear(512, 512)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    with Recorder(model, optimizer=optimizer, summary=False) as recorder:
        for step in range(steps):
            with recorder.step():
                optimizer.zero_grad()
                scaler.scale(model(torch.ones(2, 512)).mean() * (float("inf") if step < skipped else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
    return recorder.profile


def test_a_step_without_an_update_is_no_basis_and_another_is_sampled_soon():
    with pytest.raises(ValueError, match="no sampled step updated the weights"):
        scaled_training(5, skipped=5).plan()
    result = scaled_training(20, skipped=5)
    assert result.steps == [3, 4, 6]
    assert result.plan().peak_bytes == pytest.approx(scaled_training(5, skipped=0).total("peak_bytes"), rel=0.001)


def test_a_batch_of_one_plans_only_itself():
    result = train([(1, 8)] * 4)
    assert result.plan().peak_bytes == pytest.approx(result.total("peak_bytes"), abs=64)
    with pytest.raises(ValueError, match="Profile a batch of 2 or more"):
        result.plan(batch_size=2)


class ByExample(nn.Sequential):
    def forward(self, x):
        return torch.stack([nn.Sequential.forward(self, example).sum() for example in x])


def test_a_second_batch_size_settles_what_was_in_doubt():
    def by_example(*sizes):
        return train([(size, 4) for size in sizes], model=ByExample(*wide()), every_n_steps=1, warmup_steps=1)

    with pytest.raises(ValueError, match="does not show whether some of its memory grows"):
        by_example(200, 200).plan(batch_size=400)
    doubtful = train([(8, 4), (8, 4), (6, 4)], every_n_steps=1, warmup_steps=1)._data
    never = {size: integers([0] * len(column)) for size, column in doubtful.footprint.least_growth.items()}
    settled = Profile(replace(doubtful, footprint=replace(doubtful.footprint, least_growth=never)))
    assert settled.plan(batch_size=32).peak_bytes == pytest.approx(train([(32, 4)] * 4).total("peak_bytes"), rel=0.01)


def test_a_short_last_batch_that_contradicts_the_plan_refuses_it():
    class Chunked(nn.Sequential):
        def forward(self, x):
            return super().forward(x[:4])  # It looks like half of the batch.

    result = train([(8, 4), (8, 4), (6, 4)], model=Chunked(*wide()), every_n_steps=1, warmup_steps=1)
    with pytest.raises(ValueError, match="step 2 had a batch of 6 and took"):
        result.plan(batch_size=32)


def test_the_searchs_limit_is_no_answer():
    with pytest.raises(ValueError, match="hardly any memory was seen to grow"):
        train([(8, 1)] * 4).plan(memory="1000TiB")


@pytest.mark.parametrize("mebibytes", [4, 7, 16])
def test_the_room_that_checkpointing_makes_is_what_a_plan_for_that_size_says(mebibytes, capsys):
    result, memory = run(blocks, 64), mebibytes * MIB
    room = int(shown(result.plan(memory=memory), capsys).partition("makes room for a batch of ")[2].partition(".")[0])
    assert [result.plan(batch_size=size, memory=memory).fits for size in (room, room + 1)] == [True, False]


def test_every_printed_choice_of_layers_can_be_given_back(capsys):
    model, x = named(net=named(body=blocks(14))), torch.ones(1024, 64)
    result = record(model, lambda: model(x).sum())
    (advice,) = [finding.message for finding in result.findings() if finding.code == "activation-memory"]
    advised = advice.partition("Try checkpointing ")[2].partition(", which")[0]
    assert advised.startswith("net.body.blocks.*")
    assert len(result.plan(checkpoint=advised.split(", ")).checkpoint) == 14
    for share in (0.3, 0.6, 0.9):
        plan = result.plan(batch_size=1024, memory=share * result.total("peak_bytes"))
        printed = shown(plan, capsys).partition("Checkpoint ")[2].partition(" Peak")[0]
        assert result.plan(checkpoint=printed.split(", ")).checkpoint == plan.checkpoint


def test_data_parallel_has_a_note_and_no_memory(monkeypatch):
    model = wide()
    parallel = nn.DataParallel(model)
    parallel.device_ids = [0, 1]
    monkeypatch.setattr(parallel, "forward", lambda x: nn.functional.linear(x, model[0].weight))  # There is no GPU.
    result = record(parallel, lambda: parallel(torch.ones(8, 4)).sum())
    assert result.total("peak_bytes") is None
    assert "nn.DataParallel runs copies" in result._data.samples[0].notes[0]
    with pytest.raises(ValueError, match=r"as under nn\.DataParallel"):
        result.plan()


def test_the_step_time_is_given_only_for_the_sampled_batch():
    result = train([(8, 4)] * 4)
    assert (result.plan().step_ms, result.plan(batch_size=16).step_ms) == (result.total("total_ms"), None)


class TimeFirst(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def test_a_layer_that_takes_time_first_makes_the_batch_size_ambiguous():
    with pytest.raises(ValueError, match="Give sampled_batch_size"):
        train([(32, 8)] * 4, model=TimeFirst(4, 16)).plan(batch_size=32)
    assert train([(32, 8)] * 4, model=TimeFirst(4, 16, batch_first=True)).plan().batch_size == 32


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 16, 3, padding=1), nn.ConvTranspose2d(16, 16, 2, 2)

    def forward(self, x):
        x = self.down(x)
        return torch.cat([x, self.up(nn.functional.max_pool2d(x, 2))], 1)


@pytest.mark.parametrize(("make", "channels"), [(Skip, 3), (lambda: nn.Conv2d(16, 4, 1), 16)])
def test_convolutions_that_copy_their_images_are_not_planned_too_low(make, channels):
    small, large = (train([(size, channels, 1024)] * 4, model=make()) for size in (5, 20))
    real = large.total("peak_bytes")
    assert small.plan(batch_size=20).peak_bytes >= 0.98 * real


def test_a_printed_list_of_patterns_can_be_given_again():
    result = train([(8, 1)] * 4, model=nn.Sequential(wide(), nn.Linear(4096, 4), wide()))
    assert result.plan(checkpoint="0, 2").checkpoint == ("0", "2")


def test_a_plan_says_when_a_step_that_was_not_sampled_had_other_lengths(capsys):
    result = train([(8, 100)] * 4 + [(8, 102)])
    assert "this plan is for the lengths in 8x100x4" in shown(result.plan(batch_size=16), capsys)
