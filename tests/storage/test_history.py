import tracemalloc
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from benchmarks.workloads import tiny_layers
from lightning_layerprof import Profile
from lightning_layerprof._data.records import ProfileData, integers
from lightning_layerprof._ranks.exchange import Exchange
from lightning_layerprof._storage import format as file_format
from lightning_layerprof._storage import history
from lightning_layerprof._storage.collection import Collection
from tests.support import own, record


@pytest.fixture
def sample():
    model, loss = tiny_layers(layers=20)
    return record(model, lambda: loss(model), optimizer=torch.optim.Adam(model.parameters()))._data.samples[0]


def variant(sample, step, rank=0, slower=0):
    """Each row of work takes a millisecond, and those of layer "4" `slower` more."""
    ns = integers(10**6 * (1 + slower * (owner == 5)) + step + rank for owner in sample.work["owner"])
    return replace(sample, step=step, rank=rank, work={**sample.work, "ns": ns})


def test_an_endless_run_keeps_a_bounded_even_spread_with_both_ends(sample):
    kept, sizes = history.History(max_numbers=20_000), []
    for step in range(5000):
        kept.add(variant(sample, step))
        if step % 250 == 249:
            sizes.append(len(file_format.encode(ProfileData(samples=tuple(kept.samples)))))
    steps = [each.step for each in kept.samples]
    assert (steps[0], steps[-1], kept.taken) == (0, 4999, 5000)
    # One is kept from each stride, at a position that moves.
    assert max(after - before for before, after in pairwise(steps)) < 2.2 * 5000 / (len(steps) - 2)
    assert len({step % 4 for step in steps}) == 4
    assert len(steps) >= history.MIN_SAMPLES
    assert max(sizes) < 20_000 * 12


def test_merging_256_ranks_stays_bounded_and_finds_the_straggler(sample, monkeypatch):
    monkeypatch.setattr(history, "MAX_NUMBERS", 40_000)
    store, collection = torch.distributed.HashStore(), Collection()
    collection.join(0, 256)
    ranks = [Exchange(store, "run", rank, 256) for rank in range(256)]
    held = []
    for step in range(9):
        collection.add(variant(sample, step))
        for rank in range(1, 256):
            ranks[rank].send(variant(sample, step, rank, slower=10 * (rank == 77)))
        if step == 7:
            tracemalloc.start()
        for received in ranks[0].receive(everyone=step == 8):
            collection.add(received)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(held) < 2 * 255 * 12 * 2**10  # Two samples a rank, at 12 KiB each.
    assert len(collection.data.samples) <= 9 + 3 * 255
    assert store.num_keys() <= 256 * 11

    result = Profile(collection.data)
    assert (result.ranks, result.total("forward_macs", rank=200)) == (list(range(256)), 10 * 8 * 32 * 32)
    assert own(result, rank=77)["4"]["total_ms"] == pytest.approx(11 * own(result, rank=3)["4"]["total_ms"], rel=0.001)
    (finding,) = (finding for finding in result.findings() if finding.code == "straggler")
    assert (finding.layer, finding.message[:7]) == ("4", "Rank 77")
