"""The run of docs/fit.md: trains once on a small batch, plans a larger one, and checks the prediction."""

import lightning
import torch
from train_transformer import ByteTransformer, quiet_lightning, standard_library_text

from lightning_layerprof import LayerProfiler


def train(model, batch_size):
    profiler = LayerProfiler(summary=False)
    quiet = dict.fromkeys(("enable_checkpointing", "enable_model_summary", "enable_progress_bar", "logger"), False)
    trainer = lightning.Trainer(max_steps=4, devices=1, callbacks=[profiler], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(standard_library_text(), batch_size))
    return profiler.profile


if __name__ == "__main__":
    quiet_lightning()
    plan = train(ByteTransformer(), batch_size=8).plan(batch_size=32, memory="100MiB")
    plan.show()
    real = train(plan.apply(ByteTransformer()), plan.batch_size).total("peak_bytes")
    print(f"Predicted {plan.peak_bytes / 2**20:.1f} MiB, and the run took {real / 2**20:.1f} MiB.")
