"""Trains on two real processes, and leaves what the test needs in the working folder."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from lightning_layerprof import LayerProfiler
from lightning_layerprof._attribution.walk import Walk
from lightning_layerprof._ranks.exchange import Exchange
from tests.support import Net, Sleep, loader, trainer_with


def slow_on_rank_1():
    return 0.1 * torch.distributed.get_rank()


class Distributed(Net):
    def __init__(self, case):
        super().__init__(nn.Sequential(nn.Linear(16, 16), Sleep(slow_on_rank_1 if case != "compiled" else 0)))
        self.case = case
        if case == "compiled":
            self.middle = torch.compile(self.middle[:1])

    def configure_model(self):
        if self.case == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            for module in (self.first, self.middle, self.last):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def on_fit_start(self):
        if self.case == f"broken{self.global_rank}":
            Walk.run = Exchange.finish = None

    def on_train_end(self):
        whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in self.state_dict().items()}
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        torch.save((whole, graphs), f"weights{self.global_rank}.pt")


if __name__ == "__main__":
    case, profiled = sys.argv[1], sys.argv[2] == "profiled"
    torch.manual_seed(0)
    strategy = {"spawn": "ddp_spawn", "fsdp2": case == "fsdp2" and ModelParallelStrategy(2, 1)}.get(case, "ddp")
    callback = LayerProfiler(None, at_steps=[1, 3, 5, 7])
    trainer = trainer_with(*[callback] * profiled, strategy=strategy, devices=2, logger=case != "spawn")
    trainer.fit(Distributed(case), loader(16))
    if trainer.is_global_zero and profiled:
        callback.profile.save(Path("returned.json"))
