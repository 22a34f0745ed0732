"""Profiles a plain PyTorch training loop, and writes TensorBoard logs to layerprof_logs/."""

import torch
from torch import nn

from lightning_layerprof import Recorder

model = nn.Sequential(
    *(nn.Sequential(nn.Conv2d(width, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()) for width in (3, 32, 32)),
    nn.Flatten(),
    nn.Linear(32 * 7 * 7, 10),
)
optimizer = torch.optim.AdamW(model.parameters())
images = torch.utils.data.TensorDataset(torch.randn(480, 3, 64, 64), torch.randint(10, (480,)))
loader = torch.utils.data.DataLoader(images, batch_size=16)
batches = iter(loader)

with Recorder(model, optimizer=optimizer, every_n_steps=5, dirpath="layerprof_logs") as recorder:
    for _ in range(len(loader)):
        with recorder.step():
            inputs, labels = next(batches)  # Fetched inside the step, so that the wait for data is measured.
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
