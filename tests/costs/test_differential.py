"""Our MACs against an independent count, on random models. LAYERPROF_SEEDS=500 makes a long run of it."""

import os

import pytest
import torch
from torch import nn

from tests.random_models import BLOCKS, WAYS, disagreements, independent_macs


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("way", WAYS)
def test_random_models(way):
    assert disagreements(way, range(int(os.environ.get("LAYERPROF_SEEDS", len(BLOCKS))))) == {}


@pytest.mark.parametrize(("way", "macs"), [("inference", 320), ("plain", 640), ("vmap", 1280), ("jvp", 640)])
def test_the_independent_count_agrees_with_one_by_hand(way, macs):
    assert independent_macs(WAYS[way][0], nn.Linear(8, 4), torch.ones(10, 8)) == macs
