"""By default nothing of ours is uploaded, and no run replaces another's profile."""

import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from lightning_layerprof import load
from tests.support import ROOT

from .support import Regressor, every_step, trainer_with


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint", "all_checkpoints"])
def test_nothing_of_ours_is_pushed(strategy, monkeypatch):
    uploaded = {}

    def upload_folder(*_, folder_path, ignore_patterns=None, **__):
        names = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, ignore_patterns=ignore_patterns):
            uploaded[folder_path, name] = Path(folder_path, name).read_bytes()
        return mock.Mock()

    create_repo = mock.Mock(return_value=mock.Mock(repo_id="someone/model"))
    for name, stand_in in (("upload_folder", upload_folder), ("create_repo", create_repo)):
        monkeypatch.setattr(f"transformers.trainer.{name}", stand_in, raising=False)
        monkeypatch.setattr(huggingface_hub.HfApi, name, stand_in)
    options = {"save_strategy": "steps", "save_steps": 1, "report_to": "tensorboard", "hub_always_push": True}
    trainer = trainer_with(every_step(), push_to_hub=True, hub_strategy=strategy, **options)
    monkeypatch.setattr(trainer, "create_model_card", lambda **_: None)
    monkeypatch.setattr(trainer, "_finish_current_push", lambda: None)
    trainer.train()
    trainer.push_to_hub()
    assert any(name.startswith("runs/") for _, name in uploaded)
    assert any("checkpoint" in str(folder) for folder, _ in uploaded) == (strategy != "every_save")
    assert [key for key, content in uploaded.items() if "layerprof" in key[1] or b"layerprof" in content] == []
    assert load("out").steps == [0, 1, 2]


def test_each_trial_of_a_search_has_its_own_profile():
    trainer = trainer_with(every_step())
    for steps in (2, 3):  # As `hyperparameter_search` does, with one Trainer and one callback.
        trainer.args.max_steps, trainer.model_init = steps, lambda: Regressor()
        trainer.train()
    assert [load(path).steps for path in ("out/_layerprof/layerprof.json", "out")] == [[0, 1], [0, 1, 2]]


def test_a_checkpoint_of_the_second_format_resumes_whole():
    trainer_with(max_steps=4, save_strategy="steps", save_steps=4).train()
    shutil.copy(ROOT / "tests/storage/fixtures/version2.json", "out/checkpoint-4/layerprof_state.json")
    trainer_with(profiler := every_step(), max_steps=5).train(True)
    assert (profiler.profile.steps, profiler.profile.stages) == ([1, 3, 4], ["train", "validate"])
