"""The ways to train with the real Trainer. Each is also run without the profiler, and gives the same weights."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.utils import counters

from lightning_layerprof import HFLayerProfiler, load
from tests.support import own

from .support import Regressor, assert_same_weights, every_step, llama, points, texts, trainer_with

COUNTS = ("calls", "forward_macs", "backward_macs")


def profiled(make_model=Regressor, **options):
    plain, profiler = trainer_with(model=make_model(), **options), every_step()
    plain.train()
    random_state = torch.get_rng_state()
    trainer = trainer_with(profiler, model=make_model(), **options)
    trainer.train()
    assert_same_weights(trainer.model, plain.model)
    assert torch.equal(torch.get_rng_state(), random_state)
    return profiler.profile


def counts(row):
    return [row[column] for column in COUNTS]


def test_a_step_has_all_its_micro_batches_and_an_epochs_last_has_the_rest():
    result = profiled(gradient_accumulation_steps=3, max_steps=4, eval_strategy="epoch", validation=points(4))
    assert result.steps == [0, 1, 2, 3]
    for step, batches in enumerate([3, 3, 2, 3]):  # An epoch has 8.
        found = own(result, step=step)
        assert counts(found["first"]) == [batches, batches * 512, batches * 512]  # The input needs no gradient.
        assert counts(found["last"]) == [batches, batches * 128, batches * 256]
        assert min(found["first"]["optimizer_ms"], found["(data)"]["total_ms"]) > 0
    assert own(result, stage="validate")["first"]["forward_macs"] == 2 * 8 * 16


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_is_recomputation(is_reentrant):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": is_reentrant}}
    found = own(profiled(llama, data=texts(), **options))
    up, head = found["model.layers.0.mlp.up_proj"], found["lm_head"]
    assert [*counts(up), up["recompute_macs"]] == [1, 24 * 8 * 16, 2 * 24 * 8 * 16, 24 * 8 * 16]
    assert [*counts(head), head["recompute_macs"]] == [1, 24 * 8 * 32, 2 * 24 * 8 * 32, 0]


def test_lora_counts_only_the_gradients_that_are_computed():
    def adapted():
        return get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1))

    found = own(profiled(adapted, data=texts(), label_names=["labels"], remove_unused_columns=False))
    query = "base_model.model.model.layers.0.self_attn.q_proj"
    assert counts(found[f"{query}.base_layer"]) == [1, 24 * 8 * 8, 0]  # Nothing before it learns.
    assert counts(found[f"{query}.lora_A.default"]) == [1, 24 * 8 * 2, 24 * 8 * 2]
    assert counts(found[f"{query}.lora_B.default"]) == [1, 24 * 2 * 8, 2 * 24 * 2 * 8]
    assert counts(found["base_model.model.lm_head"]) == [1, 24 * 8 * 32, 24 * 8 * 32]


def test_mixed_precision():
    assert own(profiled(bf16=True))["first"]["compute_dtype"] == "bfloat16"


def test_torch_compile_makes_the_same_graphs():
    graphs = []

    def fresh():
        graphs.append(counters["stats"]["unique_graphs"])
        torch.compiler.reset()
        counters.clear()
        return Regressor(torch.nn.Identity())

    result = profiled(fresh, torch_compile=True)
    assert counters["stats"]["unique_graphs"] == graphs[1] == 1
    assert result.steps == [1, 2]  # The first compiles.
    assert result.total("forward_macs") == 512 + 128
    if torch.torch_version.TorchVersion(torch.__version__) >= "2.14":
        assert own(result)["first"]["forward_macs"] == 512


@pytest.mark.parametrize(("checkpoint", "steps"), [("out/checkpoint-3", [1, 4, 7, 8]), (True, [1, 4, 5, 7])])
def test_a_resumed_run_keeps_the_checkpoints_samples_and_warms_up_again(checkpoint, steps):
    def train(*callbacks, resume=None, **options):
        trainer = trainer_with(*callbacks, max_steps=9, **options)
        trainer.train(resume)
        return trainer.model

    plain = train(folder="plain")
    first, second = (HFLayerProfiler(2, warmup_steps=1, summary=False) for _ in range(2))
    train(first, save_strategy="steps", save_steps=3)
    if checkpoint is True:
        shutil.rmtree("out/checkpoint-9")
    assert_same_weights(train(second, resume=checkpoint), plain)
    assert second.profile.steps == load("out").steps == steps
