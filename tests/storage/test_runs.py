"""No run replaces another's profile, and a resumed run goes on with its own."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_layerprof import LayerProfiler, Recorder, load
from lightning_layerprof._cli import main
from lightning_layerprof._outputs.tensorboard.saved_runs import SavedRuns
from tests.support import ROOT, Net, every_step, loader, named, record, run_python, trainer_with

FIXTURES = Path(__file__).with_name("fixtures")


def train(width, folder="logs", **options):
    model = nn.Linear(width, 1, bias=False)
    return record(model, lambda: model(torch.ones(width)).sum(), dirpath=folder, **options)


def width_in(path):
    return load(path).total("params")


@pytest.mark.parametrize("folder", ["logs", f"memory://{uuid.uuid4().hex}"], ids=["local", "fsspec"])
def test_each_run_has_its_own_place_and_load_gives_the_newest(folder):
    for width in (1, 2, 3):
        train(width, folder)
    assert [width_in(f"{folder}/{place}") for place in ("layerprof.json", "run_2", "run_3")] == [1, 2, 3]
    assert width_in(folder) == 3


def test_the_summary_the_command_line_and_tensorboard_name_each_run(capsys):
    train(1)
    train(2, summary=True)
    assert "Files: logs/run_2 " in capsys.readouterr().out
    assert main(["show", "logs"]) == 0
    assert "opened logs/run_2/layerprof.json, the newest of 2 runs" in capsys.readouterr().err
    assert main(["compare", "logs/layerprof.json", "logs/run_2"]) == 0
    with_events = [str(path.parent.relative_to("logs")) for path in Path("logs").rglob("events.out.*")]
    assert sorted(run["name"] for run in SavedRuns("logs", with_events).list()) == [".", "run_2"]


def test_a_run_without_a_sample_says_so(capsys):
    train(1)
    with Recorder(nn.Tanh(), dirpath="logs", summary=False) as recorder, recorder.step():
        pass
    with pytest.warns(UserWarning, match=r"newest run, logs/run_2/layerprof.json, has no sample"):
        newest = load("logs")
    newest.show()
    assert "no sample, as the run had 1 step and the first is due at step 3" in capsys.readouterr().out


def test_a_profile_of_an_earlier_release_and_the_users_folder_stay():
    Path("logs/run_2").mkdir(parents=True)
    Path("logs/layerprof.json").write_bytes(old := (FIXTURES / "version2.json").read_bytes())
    train(5)
    assert (Path("logs/layerprof.json").read_bytes(), os.listdir("logs/run_2")) == (old, [])
    assert width_in("logs") == width_in("logs/run_3") == 5


def test_reset_keeps_its_file_until_the_next_sample():
    model = nn.Linear(2, 1)
    with Recorder(model, every_n_steps=1, warmup_steps=0, dirpath="logs", summary=False) as recorder:
        for steps in (3, 1):
            for _ in range(steps):
                with recorder.step():
                    model(torch.ones(2))
            recorder.reset()
            assert load("logs").steps == list(range(steps))
    assert list(Path("logs").rglob("*.json")) == [Path("logs/layerprof.json")]


class Validated(Net):
    def validation_step(self, batch):
        self(batch)


def test_another_model_is_never_merged_in():
    callback = every_step(dirpath="logs")
    trainer_with(callback).fit(Validated(), loader(2))
    trainer_with(callback).validate(Validated(), loader(1), verbose=False)
    for profiler in (callback, every_step(dirpath="logs")):
        trainer_with(profiler).validate(Validated(nn.Linear(16, 16)), loader(1), verbose=False)
    stages = [load(f"logs/{place}").stages for place in ("layerprof.json", "run_2", "run_3")]
    assert stages == [["train", "validate"], ["validate"], ["validate"]]


def test_a_second_fit_from_the_start_is_another_run():
    callback = every_step(dirpath="logs")
    for batches in (3, 2):
        trainer_with(callback).fit(Net(), loader(batches))
    assert [load(path).steps for path in ("logs/layerprof.json", "logs")] == [[0, 1, 2], [0, 1]]


def large():
    return Net(named(**{f"layer_{n}": nn.Linear(16, 16) for n in range(500)}))


def fit_for(model, epochs, folder, checkpoint=None):
    saving = ModelCheckpoint("checkpoints", "{epoch}", save_top_k=-1, enable_version_counter=False)
    callback = every_step(dirpath=folder)
    trainer = trainer_with(callback, saving, max_epochs=epochs, enable_checkpointing=True)
    trainer.fit(model, loader(4), ckpt_path=checkpoint)
    return callback.profile


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("folder", ["logs", "elsewhere"])
def test_a_large_profile_stays_out_of_the_checkpoint_and_is_resumed_from_its_file(folder):
    fit_for(large(), 2, "logs")
    state = torch.load("checkpoints/epoch=1.ckpt", weights_only=True)["callbacks"]["LayerProfiler"]
    assert sum(map(len, state.values())) < 1000 < 10**6 < Path("logs/layerprof.json").stat().st_size
    assert fit_for(large(), 3, folder, "checkpoints/epoch=1.ckpt").steps == load(folder).steps == list(range(12))
    assert sorted(Path().rglob("layerprof*.json")) == sorted(
        {Path(name, "layerprof.json") for name in ("logs", folder)}
    )


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_going_back_to_an_earlier_checkpoint_keeps_what_came_after_it():
    first = fit_for(Net(), 3, "logs")
    assert fit_for(Net(), 2, "logs", "checkpoints/epoch=0.ckpt").steps == load("logs").steps == list(range(8))
    assert load("logs/layerprof_before_resume_1.json").table().rows == first.table().rows


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_an_earlier_format_resumes_whole(version):
    (trainer := trainer_with()).fit(Net(), loader(4))
    trainer.save_checkpoint("old.ckpt")
    checkpoint = torch.load("old.ckpt", weights_only=True)
    checkpoint["callbacks"] = {"LayerProfiler": {"profile": (FIXTURES / f"version{version}.json").read_text()}}
    torch.save(checkpoint, "old.ckpt")
    callback = LayerProfiler(2, warmup_steps=0, dirpath="logs", summary=False)
    trainer_with(callback, max_epochs=2).fit(Net(), loader(4), ckpt_path="old.ckpt")
    assert load("logs").steps == [1, 3, 4, 7]
    earlier = load(FIXTURES / f"version{version}.json")
    assert load("logs")._data.select(0, 3).samples == earlier._data.select(0, 3).samples


SCRIPT = """
import sys, torch
model = torch.nn.Linear(int(sys.argv[1]), 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
print("ready", flush=True)
sys.stdin.read()
for _ in range(5):
    model(torch.ones(model.in_features)).sum().backward()
    optimizer.step()
"""


def test_launches_at_the_same_moment():
    Path("train.py").write_text(SCRIPT)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    command = [sys.executable, "-m", "lightning_layerprof", "run", "--no-summary", "train.py"]
    launches = [subprocess.Popen([*command, str(width)], **options) for width in (1, 2, 3)]
    assert [launch.stdout.readline().strip() for launch in launches] == [b"ready"] * 3
    for launch in launches:
        launch.stdin.close()
    assert [launch.wait(300) for launch in launches] == [0] * 3
    assert sorted(width_in(path) for path in Path("layerprof_logs").rglob("layerprof.json")) == [1, 2, 3]


def test_a_sweep_of_child_processes():
    Path("train.py").write_text(SCRIPT)
    Path("sweep.py").write_text(
        "import subprocess, sys\nfor width in '12':\n    subprocess.run([sys.executable, 'train.py', width], input=b'')"
    )
    assert run_python("-m", "lightning_layerprof", "run", "sweep.py").returncode == 0
    assert [width_in(f"layerprof_logs/{place}") for place in ("layerprof.json", "run_2")] == [1, 2]


def test_a_kill_during_a_save_leaves_every_profile_whole():
    train(1)
    script = """
import os, pathlib, signal, torch
from lightning_layerprof._storage import saver
from tests.support import record
saver.INTERVAL_S, write, writes = 0, pathlib.Path.write_bytes, []
def dying(path, content):
    writes.append(write(path, content[: len(content) // 2] if len(writes) == 2 else content))
    if len(writes) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = dying
model = torch.nn.Linear(2, 1, bias=False)
record(model, lambda: model(torch.ones(2)).sum(), samples=5, dirpath="logs")
"""
    assert run_python("-c", script).returncode == -9
    train(3)
    assert [width_in(f"logs/{place}") for place in ("layerprof.json", "run_2", "run_3")] == [1, 2, 3]
    assert load("logs/run_2").steps == [1, 2]


def test_a_run_whose_file_was_taken_over_moves_on():
    model = nn.Linear(7, 1, bias=False)
    with Recorder(model, warmup_steps=0, dirpath="logs", summary=False) as recorder:
        with recorder.step():
            model(torch.ones(7))
        train(2, None).save("logs/layerprof.json")
    assert [width_in(f"logs/{place}") for place in ("layerprof.json", "run_2")] == [2, 7]
