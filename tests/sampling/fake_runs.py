"""Real trainings on a clock that only the test moves."""

import torch
from torch import nn

from lightning_layerprof import Recorder
from tests.support import FakeClock


def train(steps, work, waits=lambda step: 0, epoch=10**9, model=None, **options):
    """`work` and `waits` give each step's milliseconds. `work` may also do things, and gets the clock for that."""
    clock, model = FakeClock(), model or nn.Linear(2, 2)

    class Waiting(torch.utils.data.Dataset):
        def __getitem__(self, step):
            clock.spend(waits(step))
            return step

    recorder = Recorder(model, summary=False, **options)
    recorder._engine.now = clock
    with recorder:
        for first in range(0, steps, epoch):
            for step in torch.utils.data.DataLoader(Waiting(), None, sampler=range(first, min(first + epoch, steps))):
                with recorder.step():
                    model(torch.ones(2, 2))
                    clock.spend(work(step, clock))
    return recorder.profile


def found(result):
    """A sample's own times are real, so a busy machine can cause the two findings that are left out."""
    return [(each.code, each.message) for each in result.findings() if each.code not in ("outside-layers", "headroom")]
