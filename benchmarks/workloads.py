"""Models, built from configs with nothing to download. Each comes with a function that gives its loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module], torch.Tensor]


def _classifier(model, shape, device):
    images, labels = torch.randn(shape, device=device), torch.zeros(shape[0], dtype=torch.long, device=device)
    return Workload(model.to(device), lambda model: functional.cross_entropy(model(images), labels))


def _language_model(kind, config, device, shape=(4, 128), **settings):
    import transformers

    model = getattr(transformers, kind)(getattr(transformers, config)(vocab_size=1000, **settings))
    tokens = torch.randint(3, 1000, shape, device=device)
    return Workload(model.to(device).train(), lambda model: model(input_ids=tokens, labels=tokens).loss)


def _torchvision(name, shape, device, **settings):
    import torchvision

    return _classifier(torchvision.models.get_model(name, **settings), shape, device)


def _timm(name, device):
    import timm

    return _classifier(timm.create_model(name), (2, 3, 224, 224), device)


def resnet18(device="cpu", batch=8):
    return _torchvision("resnet18", (batch, 3, 64, 64), device)


_DECODER = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "use_cache": False}


def llama(device="cpu", layers=4):
    return _language_model("LlamaForCausalLM", "LlamaConfig", device, num_hidden_layers=layers, **_DECODER)


def tiny_layers(device="cpu", layers=400):
    model = nn.Sequential(*(layer for _ in range(layers // 2) for layer in (nn.Linear(32, 32), nn.Tanh())))
    inputs = torch.randn(8, 32, device=device)
    return Workload(model.to(device), lambda model: model(inputs).square().mean())


def narrow_llama(device="cpu"):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 32}
    return _language_model("LlamaForCausalLM", "LlamaConfig", device, (1, 8), use_cache=False, **sizes)


def narrow_resnet50(device="cpu", width=2):
    """torchvision's blocks, as its own ResNet cannot be made this narrow."""
    from torchvision.models.resnet import Bottleneck

    stages, channels = [], width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        planes, stride = width * 2**stage, 1 + (stage > 0)
        shortcut = nn.Sequential(nn.Conv2d(channels, 4 * planes, 1, stride, bias=False), nn.BatchNorm2d(4 * planes))
        first, channels = Bottleneck(channels, planes, stride, shortcut), 4 * planes
        stages.append(nn.Sequential(first, *(Bottleneck(channels, planes) for _ in range(blocks - 1))))
    stem = (nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    model = nn.Sequential(*stem, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    return _classifier(model, (2, 3, 16, 16), device)


def vit(device="cpu"):
    return _timm("vit_tiny_patch16_224", device)


def detector(device="cpu"):
    from torchvision.models import detection

    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=3).to(device)
    images = [torch.rand(3, 160, 160, device=device) for _ in range(2)]
    box = {"boxes": torch.tensor([[20.0, 20, 90, 120]], device=device), "labels": torch.tensor([1], device=device)}
    return Workload(model, lambda model: sum(model(images, [box, box]).values()))


def t5(device="cpu"):
    sizes = {"d_model": 256, "d_ff": 512, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    return _language_model("T5ForConditionalGeneration", "T5Config", device, **sizes)


def mixtral(device="cpu"):
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "num_local_experts": 4, **_DECODER}
    return _language_model("MixtralForCausalLM", "MixtralConfig", device, **sizes)


def bert(device="cpu"):
    return _language_model("BertForMaskedLM", "BertConfig", device, num_hidden_layers=2, **_DECODER)


def _in_bfloat16(workload, device):
    return workload._replace(loss=torch.autocast(torch.device(device).type, torch.bfloat16)(workload.loss))


def resnet50(device):
    return _in_bfloat16(_torchvision("resnet50", (256, 3, 224, 224), device), device)


def llama_1b(device):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 16}
    with torch.device(device):
        workload = _language_model("LlamaForCausalLM", "LlamaConfig", device, (4, 2048), use_cache=False, **sizes)
    return _in_bfloat16(workload, device)


def bert_base(device):
    with torch.device(device):
        return _in_bfloat16(_language_model("BertForMaskedLM", "BertConfig", device, (32, 128)), device)


# These are for a GPU with 80 GB.
FULL_SIZE = {"ResNet-50": resnet50, "Llama 1B": llama_1b, "BERT-base": bert_base}
TIMED = {"ResNet-18": resnet18, "Llama": llama, "400 tiny layers": tiny_layers}
# Their steps are all dispatch, as on a fast GPU. They train with fused AdamW.
HOST_BOUND = {"Narrow Llama": narrow_llama, "Narrow ResNet-50": narrow_resnet50}
ARCHITECTURES = {
    "ResNet-18": resnet18,
    "MobileNetV3": lambda device: _torchvision("mobilenet_v3_small", (4, 3, 128, 128), device),
    "Faster R-CNN": detector,
    "ViT-Ti": vit,
    "ConvNeXt-A": lambda device: _timm("convnext_atto", device),
    "Swin-T": lambda device: _timm("swin_tiny_patch4_window7_224", device),
    "Llama": llama,
    "BERT": bert,
    "T5": t5,
    "Mixtral": mixtral,
}
