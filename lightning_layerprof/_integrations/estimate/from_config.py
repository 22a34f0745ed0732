"""Builds a text model of transformers on the meta device from its configuration alone, with a batch for it."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import nn

# The heads that can be trained on tokens alone. The first that a model has is used, unless its configuration names one.
_HEADS = {
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    "CausalLM": "CAUSAL_LM",
    "TokenClassification": "TOKEN_CLASSIFICATION",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
}


def _library(name: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{needed_by} needs {name}: pip install {name}") from error


class TextModel:
    """A model's configuration. No weights are fetched, and no code of the model's authors is run.

    Args:
        source: A name on the Hub, a folder, or a `config.json`.

    Raises:
        ImportError: If transformers is not installed.
        OSError, ValueError: If the configuration cannot be read, or is not of a text model.
    """

    def __init__(self, source: str) -> None:
        transformers = self._transformers = _library("transformers", "layerprof estimate")
        self.config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        self.config.get_text_config().use_cache = False
        names = transformers.models.auto.modeling_auto
        classes = {
            head: getattr(names, f"MODEL_FOR_{key}_MAPPING_NAMES").get(self.config.model_type)
            for head, key in _HEADS.items()
        }
        heads = sorted(
            filter(classes.get, classes), key=lambda head: classes[head] not in (self.config.architectures or ())
        )
        if not heads:
            raise ValueError(
                f"{source} is a {self.config.model_type} model, which takes no text. Use estimate() in Python."
            )
        self._head = heads[0]
        stored = self.config.to_dict()
        self.dtype: torch.dtype = getattr(torch, stored.get("dtype") or stored.get("torch_dtype") or "float32")

    def build(self, dtype: torch.dtype, lora_rank: int | None) -> nn.Module:
        """Returns the model. With a rank, it has LoRA adapters on all its linear layers, and only those are trained."""
        peft = _library("peft", "--lora") if lora_rank else None
        with torch.device("meta"):
            auto = getattr(self._transformers, f"AutoModelFor{self._head}")
            model: nn.Module = auto.from_config(self.config, trust_remote_code=False).to(dtype)
            if peft is not None:
                model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
        return model.train()

    def batch(self, size: int, length: int) -> dict[str, torch.Tensor]:
        """Returns a batch without padding."""
        text = self.config.get_text_config()
        special = {getattr(text, f"{name}_token_id", None) for name in ("pad", "bos")} - {None}
        tokens = torch.full((size, length), next(token for token in range(3, 9) if token not in special))
        if self._head == "SequenceClassification":
            return {"input_ids": tokens, "labels": torch.zeros(size, dtype=torch.long)}
        return {
            "input_ids": tokens,
            "labels": torch.zeros_like(tokens) if self._head == "TokenClassification" else tokens.clone(),
        }
