"""Profiles a transformer encoder on one input, without training it."""

import argparse

import torch
from torch import nn

from lightning_layerprof import profile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", help="cpu, cuda, mps, or meta for the counts alone")
parser.add_argument("--repeat", type=int, default=5)
parser.add_argument("--backward", action="store_true")
options = parser.parse_args()

with torch.device(options.device):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), num_layers=2)

result = profile(model, (4, 64, 256), backward=options.backward, repeat=options.repeat)
result.show("tree")
result.show()
print("MACs:", result.total("total_macs"))
print("Median latency in ms:", result.total("latency_ms", stat="median"))
