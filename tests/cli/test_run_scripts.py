"""`layerprof run` on whole scripts. Their `#:` comments are what a user would add to profile them by hand."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
import torch

import lightning_layerprof
from lightning_layerprof import Recorder, load
from tests.launching import LOOPBACK, TORCHRUN, accelerate_forgets
from tests.support import own, succeeds

SCRIPTS = Path(__file__).with_name("scripts")
RUN = ("-m", "lightning_layerprof", "run", "--every-n-steps", 2)

# A layer, and its forward MACs in a step: calls x rows x inputs x outputs.
WORKED_BY_HAND = {
    "top_level": ("0", 4 * 8 * 16),
    "accumulating": ("margin.centres", 3 * 4 * 16 * 5),
    "gan": ("critic.0", (5 * 2 + 1) * 4 * 8 * 6),
    "averaged": ("0", (4 * 2 * 2) * 9 * 2),
    "closure": ("encoder", 2 * 4 * 8 * 2),
    "compiled": ("1", 4 * 16 * 2),
    "with_fabric": ("1", (2 * 3) * 8 * 10),
    "with_accelerate": ("0", 2 * 4 * 8 * 4),
    "with_lightning": ("hidden", 2 * 4 * 8 * 16),
    "with_hugging_face": ("lm_head", (2 * 6) * 8 * 32),
}


class ByHand:
    """What the comments call."""

    def __init__(self):
        self.profiler = self.block = None

    def callback(self, name):
        self.profiler = getattr(lightning_layerprof, name)(every_n_steps=2, summary=False)
        return self.profiler

    def watch(self, model, optimizer):
        self.profiler = Recorder(model, optimizer=optimizer, every_n_steps=2, summary=False)

    def begin(self):
        if self.block is None:
            self.block = self.profiler.step()
            self.block.__enter__()

    def end(self):
        self.block.__exit__(None, None)
        self.block = None


def run_here(source, folder, monkeypatch):
    """In this process, which saves importing torch again."""
    hand = ByHand()
    names = {name: getattr(hand, name) for name in ("callback", "watch", "begin", "end")}
    os.mkdir(folder)
    with monkeypatch.context() as patch, accelerate_forgets(), contextlib.ExitStack() as stack:
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["script.py"])
        stack.callback(torch.compiler.reset)
        exec(source, {"__name__": "__main__", **names})
        if isinstance(hand.profiler, Recorder):
            hand.profiler.close()
    return hand.profiler


def macs(profile, **options):
    columns = ("type", "calls", "forward_macs", "backward_macs")
    found = own(profile, **options).items()
    return {name: [row[column] for column in columns] for name, row in found if not name.startswith("(")}


@pytest.mark.parametrize("name", WORKED_BY_HAND)
def test_an_unedited_script_is_profiled_as_by_hand_and_trains_the_same(name, monkeypatch, capsys):
    source = (SCRIPTS / f"{name}.py").read_text()
    run_here(source, "plain", monkeypatch)
    printed = capsys.readouterr().out
    expected = run_here(re.sub(r"#: ", "", source), "by_hand", monkeypatch).profile
    os.mkdir("run")
    done = succeeds(*RUN, SCRIPTS / f"{name}.py", cwd="run")

    found, (layer, forward_macs) = load("run"), WORKED_BY_HAND[name]
    assert found.steps == expected.steps
    assert found.steps[:3] == [3, 6, 7]
    assert macs(found) == macs(expected)
    assert own(found)[layer]["forward_macs"] == forward_macs
    weights, plain = (torch.load(f"{folder}/weights.pt") for folder in ("run", "plain"))
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
    assert done.stderr.count("Layer profile") == 1
    assert "lightning_layerprof:" not in done.stderr
    assert "Layer profile" not in done.stdout
    assert name != "compiled" or done.stdout == printed
    if name == "top_level":
        assert own(found, stage="validate")["0"]["forward_macs"] == 8 * 8 * 16
        assert own(found, "stage")["checkpoint"]["total_ms"] > 0
        assert own(found)["(data)"]["total_ms"] > 0
        assert b"layerprof" not in Path("run/net.pt").read_bytes()


@pytest.mark.parametrize(
    ("command", "layer", "forward_macs"),
    [
        ((*TORCHRUN, *RUN, SCRIPTS / "distributed.py"), "0", 4 * 8 * 16),
        ((*RUN, SCRIPTS / "with_lightning.py", 2), "hidden", 2 * 4 * 8 * 16),
        ((*RUN, *TORCHRUN, SCRIPTS / "with_hugging_face.py"), "lm_head", (2 * 6) * 8 * 32),
    ],
    ids=["under torchrun", "the ranks that Lightning launches", "around torchrun, with Hugging Face"],
)
def test_two_ranks_give_one_profile(command, layer, forward_macs):
    done = succeeds(*command, env=LOOPBACK)
    (path,) = Path().rglob("layerprof.json")
    found = load(path)
    assert (found.ranks, found.steps) == ([0, 1], [3, 6, 7])
    assert [own(found, rank=rank)[layer]["forward_macs"] for rank in (0, 1)] == [forward_macs] * 2
    assert done.stderr.count("Layer profile") == 1
