import re

import pytest

from lightning_layerprof import load
from tests.support import ROOT, succeeds


def test_the_transformer():
    printed = succeeds(ROOT / "examples/train_transformer.py", "--steps", 7, "--every", 2).stdout
    assert "blocks.*" in printed
    assert load("lightning_logs").steps == [3, 6]


def test_the_slow_run():
    succeeds(ROOT / "examples/slow_run.py", "before")
    result = load("lightning_logs")
    # A pause of the machine adds slow steps and findings, and may become the main cause of one of these steps.
    waited = {int(row["name"]) for row in result.table("step").rows if row["slow"] and row["data_ms"] >= 1000}
    assert waited >= {57, 58, 59, 60, 61}
    assert ("slow-steps", "(data)") in [(finding.code, finding.layer) for finding in result.findings()]
    # Whether its share is enough for a finding depends on the CPU.
    costliest = result.table("line", stat="median").rows[0]
    assert (costliest["name"], costliest["layer"]) == ("slow_run.py:42", "(outside layers)")


def test_the_plan_comes_true():
    printed = succeeds(ROOT / "examples/plan.py").stdout
    predicted, real = map(float, re.search(r"Predicted (\S+) MiB, and the run took (\S+) MiB", printed).groups())
    assert real == pytest.approx(predicted, rel=0.03)
    assert real <= 100


def test_the_leak():
    done = succeeds(ROOT / "examples/leak.py")
    assert "in tensors that Leaking.predictions[...] holds" in " ".join(done.stdout.split())
    assert load("lightning_logs").table("holder").top("growth_bytes", 1).rows[0]["name"] == "Leaking.predictions[...]"


def test_the_plain_loop():
    assert "Costliest layers" in succeeds(ROOT / "examples/plain_loop.py").stdout
    assert load("layerprof_logs").steps == [3, 9, 15, 21, 27, 28]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_one_shot(device):
    printed = succeeds(ROOT / "examples/one_shot.py", "--device", device, "--repeat", 2).stdout
    assert f"MACs: {2 * (256 * (4 * 256 * 256 + 2 * 256 * 1024) + 2 * 4 * 64 * 64 * 256)}" in printed


def test_hugging_face():
    assert "Layer profile of LlamaForCausalLM" in succeeds(ROOT / "examples/hugging_face.py", "--steps", 4).stdout
    assert load("layerprof_logs").steps == [3]


def test_the_unedited_script():
    done = succeeds("-m", "lightning_layerprof", "run", "--every-n-steps", 5, ROOT / "examples/unedited.py")
    assert "critic.0" in done.stderr
    assert load("layerprof_logs").steps == [3, 9, 15]
