"""The runs of docs/tutorial.md: trains ResNet-18 or a small Llama on random data. Needs torchvision or transformers."""

import argparse

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.nn import functional

from lightning_layerprof import LayerProfiler

STEPS = 20


class Llama(lightning.LightningModule):
    def __init__(self, changed):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
        self.net = LlamaForCausalLM(LlamaConfig(vocab_size=1000, use_cache=False, **sizes))
        if changed:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})

    def training_step(self, tokens):
        return self.net(input_ids=tokens, labels=tokens).loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randint(1000, (8 * STEPS, 256)), batch_size=8)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class ResNet(lightning.LightningModule):
    def __init__(self, changed):
        from torchvision.models import resnet18

        super().__init__()
        self.net, self.changed = resnet18(), changed

    def training_step(self, batch):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def train_dataloader(self):
        images = torch.utils.data.TensorDataset(torch.randn(2 * STEPS, 3, 32, 32), torch.randint(1000, (2 * STEPS,)))
        return torch.utils.data.DataLoader(images, batch_size=2)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=self.changed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["llama", "resnet"])
    parser.add_argument("run", choices=["before", "after"], help="after follows the finding")
    options = parser.parse_args()
    lightning.Trainer(
        max_epochs=1,
        devices=1,
        logger=TensorBoardLogger("lightning_logs", options.model, options.run),
        callbacks=[LayerProfiler(every_n_steps=3)],
        enable_checkpointing=False,
    ).fit({"llama": Llama, "resnet": ResNet}[options.model](changed=options.run == "after"))
