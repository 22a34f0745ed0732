"""The run of docs/memory.md: it keeps the logits of every step for a metric, and never lets go of them."""

import lightning
import torch
from torch.nn import functional
from train_transformer import ByteTransformer, quiet_lightning, standard_library_text

from lightning_layerprof import LayerProfiler


class Leaking(ByteTransformer):
    def __init__(self):
        super().__init__(depth=1)
        self.predictions = []

    def training_step(self, batch):
        logits = self(batch[:, :-1])
        self.predictions.append(logits.detach())
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


if __name__ == "__main__":
    quiet_lightning()
    quiet = dict.fromkeys(("enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_steps=300, devices=1, callbacks=[LayerProfiler()], **quiet)
    trainer.fit(Leaking(), torch.utils.data.DataLoader(standard_library_text(), batch_size=4))
