"""A step that is recorded in pieces has the figures of the same step recorded whole."""

import pytest
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint

from lightning_layerprof import Recorder
from lightning_layerprof._attribution.step import StepAttribution
from lightning_layerprof._capture import piece_size
from tests.support import Net, attachments, fit, loader, named, own, record, rows

EXACT = ("calls", "macs", "flops", "bytes")


class Block(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.body, self.reentrant = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), reentrant

    def forward(self, x):
        with record_function("block"):
            inner = self.body(x) if self.reentrant is None else checkpoint(self.body, x, use_reentrant=self.reentrant)
            return x + inner


def accumulating(reentrant=None, sizes=(32, 64, 32)):
    model = named(stem=nn.Linear(64, 64), blocks=nn.Sequential(*(Block(reentrant) for _ in range(3))))
    optimizer, batches = torch.optim.Adam(model.parameters()), [torch.ones(size, 64) for size in sizes]
    with Recorder(model, optimizer=optimizer, every_n_steps=None, at_steps=[1], summary=False) as recorder:
        for _ in range(2):
            with recorder.step():
                optimizer.zero_grad()
                for batch in batches:
                    model(batch).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
    return recorder.profile


@pytest.fixture
def in_pieces(monkeypatch):
    """Runs a function with pieces of a few events. Returns its result, and how many pieces there were."""

    def run(function, events=1):
        pieces, add = [], StepAttribution.add
        with monkeypatch.context() as patched:
            patched.setattr(piece_size, "USUAL_EVENTS", events)
            patched.setattr(StepAttribution, "add", lambda *given: (pieces.append(1), add(*given)))
            return function(), len(pieces)

    return run


def counts(result, by):
    table = result.table(by, inclusive=False, step=1).rows
    kept = [{column: value for column, value in row.items() if column.endswith((*EXACT, "shapes"))} for row in table]
    return dict(zip(((row["name"], row.get("call")) for row in table), kept, strict=True))


@pytest.mark.parametrize("events", [1, 600])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_every_count_and_every_byte_is_the_same(in_pieces, reentrant, events):
    clean, whole = attachments(), accumulating(reentrant)
    cut, pieces = in_pieces(lambda: accumulating(reentrant), events)
    assert pieces >= (18 if events == 1 else 3)
    assert attachments() == clean
    for by in ("layer", "call", "op", "phase", "label", "parameter"):
        assert counts(cut, by) == counts(whole, by)
    assert cut.total("peak_bytes") == whole.total("peak_bytes")
    assert rows(cut, "label")["block"]["calls"] == 9
    assert sum(row["total_ms"] for row in own(cut).values()) == pytest.approx(cut.total("total_ms"))


def test_lightnings_phases_go_on_from_piece_to_piece(in_pieces):
    def run():
        return fit(Net(), loader(6), accumulate_grad_batches=3, gradient_clip_val=1)

    (cut, pieces), whole = in_pieces(run), run()
    assert pieces > 18
    assert [counts(cut, by) for by in ("layer", "phase")] == [counts(whole, by) for by in ("layer", "phase")]


@pytest.mark.parametrize("events", [1, 600])
def test_a_plan_comes_from_the_highest_micro_batch_and_the_update(in_pieces, events):
    cut, _ = in_pieces(lambda: accumulating(sizes=(64, 64, 64, 64)), events)
    for size in (2, 512):  # The peak is in the optimizer, and in backward.
        real = accumulating(sizes=(size,) * 4).total("peak_bytes")
        # All four batches are older than the step, and a CPU shows each only from its first use on.
        assert cut.plan(batch_size=size).peak_bytes == pytest.approx(real, rel=0.02)


def test_a_cut_in_the_update_does_not_lose_the_pass_before_it():
    """At the sampled batch the update has the peak, and at a large one the backward pass does."""

    class Interrupted(torch.optim.Adam):
        def step(self):
            torch.vmap(torch.neg)(torch.ones(1))  # The recording is cut around a transform.
            torch.ones(2**20)
            torch.vmap(torch.neg)(torch.ones(1))
            super().step()

    def run(size):
        batch = torch.ones(size, 64)
        return record(model, lambda: model(batch).square().mean(), optimizer=Interrupted(model.parameters()))

    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8))
    assert run(8).plan(batch_size=8192).peak_bytes == pytest.approx(run(8192).total("peak_bytes"), rel=0.02)


def test_the_time_between_pieces_is_the_profilers(monkeypatch):
    ns, add = [0], StepAttribution.add
    monkeypatch.setattr(piece_size, "USUAL_EVENTS", 1)
    monkeypatch.setattr(StepAttribution, "add", lambda *given: (ns.append(ns[-1] + 10**12), add(*given)))
    model = named(first=nn.Linear(2, 2), last=nn.Linear(2, 2))
    recorder = Recorder(model, warmup_steps=0, summary=False)
    recorder._engine.now = lambda: ns[-1]
    with recorder, recorder.step():
        model(torch.ones(2)).sum().backward()
    assert len(ns) > 3
    assert recorder.profile.table("step").rows[0]["step_ms"] == 0
    assert rows(recorder.profile, "stage")["profiler"]["total_ms"] == ns[-1] / 1e6


def test_a_cut_under_a_range_that_we_cannot_end_gives_the_sample_up(in_pieces):
    model = named(first=nn.Linear(2, 2), last=nn.Linear(2, 2))

    def run():
        unseen = torch._C._profiler._RecordFunctionFast("unseen")
        with Recorder(model, warmup_steps=0, summary=False) as recorder, recorder.step(), unseen:
            model(torch.ones(2))
        return recorder.profile

    with pytest.warns(UserWarning, match="Step 0 ran as usual, but was not recorded"):
        result, _ = in_pieces(run)
    assert result.steps == []
    assert not torch.autograd._profiler_enabled()
