"""Real allocation failures, under a limit on the process."""

import sys
from pathlib import Path

import pytest

from lightning_layerprof import load
from tests.memory.runs_out import MIB, ROOM
from tests.support import run_python, succeeds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
RESERVE = 48 * MIB
SCRIPT = Path(__file__).with_name("runs_out.py")
# Large blocks then always go back to the system, so that one way leaves the next its whole room.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(MIB)}
SAYS = {
    "large": ["(forward)", "activations of ", "smaller batch, or checkpointing", "estimate()"],
    "long": ["at step 6", "with a batch of 2x50000, 2 where the usual one is 2x1024, 2", "longer than the others"],
    "undetached": [".losses[...] keeps autograd's graphs alive", ".detach() or .item()"],
    "adam": ["in optimizer", "optimizer state (", "a smaller batch will not help"],
    "validation": ["total at runs_out.py:", "A graph is being built in validation"],
    "logits": ["all_preds", "preprocess_logits_for_metrics", "eval_accumulation_steps"],
}
COMMON = ["large", "long", "undetached", "adam"]


def check(way):
    result = load(way)
    finding = result.findings()[0]
    assert finding.code == "out-of-memory"
    assert [text for text in SAYS[way] if text not in finding.message] == [], finding.message
    named = sum(row["bytes"] for row in result.table("holder").rows if row["kind"] != "unknown")
    # What was held and what was asked for did not fit into the room, and all but a tenth of it has a holder.
    assert named <= ROOM + MIB  # Small tensors may fill gaps in the heap from before the limit.
    assert named + (result._data.run.out_of_memory.requested or 0) >= 0.9 * (ROOM - RESERVE), finding.message


@pytest.mark.parametrize(
    ("loop", "ways"),
    [("recorder", [*COMMON, "validation"]), ("lightning", COMMON), ("hugging_face", [*COMMON, "logits"])],
)
def test_the_finding_names_the_holder_and_what_to_do(loop, ways):
    printed = succeeds(SCRIPT, loop, *ways, env=MALLOC).stdout
    for way in ways:
        assert f"{way} raised RuntimeError: [enforce fail at alloc_cpu.cpp" in printed
        check(way)
    assert printed.count("Holders of memory on cpu") == len(ways)


@pytest.mark.parametrize("way", ["large", "undetached", "adam", "validation"])
def test_under_layerprof_run(way):
    done = run_python("-m", "lightning_layerprof", "run", "--dirpath", way, SCRIPT, "launcher", way, env=MALLOC)
    assert done.returncode == 1
    assert "can't allocate memory" in done.stderr
    check(way)
