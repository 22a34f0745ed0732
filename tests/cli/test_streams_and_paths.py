import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_layerprof import load
from lightning_layerprof._cli import main, show
from lightning_layerprof._storage.files import absolute
from tests.support import ROOT
from tests.synthetic import timed_profile

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and file names")
SAVED = str(ROOT / "tests/storage/fixtures/version1.json")


def layerprof(*arguments, first="", **streams):
    command = [
        sys.executable,
        "-c",
        f"{first}\nimport sys\nfrom lightning_layerprof._cli import main\nsys.exit(main())",
    ]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([*command, *arguments], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False, **streams)


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--help"], 0),
        (["show", SAVED], 0),
        (["show", "missing"], 2),
        (["compare", "b.json", "a.json", "--threshold=5", "--format=json"], 0),
        (["compare", "a.json", "b.json", "--threshold=5"], 1),
    ],
)
def test_a_reader_that_leaves_changes_no_exit_code(arguments, code, closed_pipe):
    for name, ms in (("a.json", 10), ("b.json", 30)):
        timed_profile([{"Linear_0": ms}] * 3).save(name)
    assert layerprof(*arguments, stdout=closed_pipe, stderr=closed_pipe).returncode == code


ONE_CHECK = """
import os, warnings
from lightning_layerprof._check import report
report.CHECKS = {{"only": lambda _: report.judged({}, "")}}
"""


@pytest.mark.parametrize(("holds", "code"), [("not warnings.warn('noted')", 0), ("False", 1)])
def test_a_check_runs_to_its_end_without_a_reader(holds, code, closed_pipe):
    done = layerprof("check", "--device=cpu", first=ONE_CHECK.format(holds), stdout=closed_pipe, stderr=closed_pipe)
    assert done.returncode == code


def test_a_check_that_ends_the_process_leaves_the_earlier_lines():
    done = layerprof("check", "--device=cpu", first=ONE_CHECK.format("os._exit(9)"))
    assert (done.returncode, done.stdout.split()[0]) == (9, b"lightning_layerprof")


def test_a_complaint_follows_the_output_that_it_is_about():
    for name, ms in (("a.json", 10), ("b.json", 30)):
        timed_profile([{"Linear_0": ms}] * 3).save(name)
    done = layerprof("compare", "a.json", "b.json", "--threshold=5", stderr=subprocess.STDOUT)
    lines = done.stdout.splitlines()
    assert [line.startswith(b"layerprof: ") for line in (lines[0], lines[-1])] == [False, True]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_is_lost_is_an_error():
    with open("/dev/full", "wb") as full:
        done = layerprof("compare", SAVED, SAVED, "--format=json", stdout=full)
    assert (done.returncode, done.stderr) == (2, b"layerprof: [Errno 28] No space left on device\n")


def test_a_crash_is_no_regression(monkeypatch, capsys):
    monkeypatch.setattr(show, "open_profile", lambda _: 1 // 0)
    assert main(["show", SAVED]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("command", ["show {}", "export {} out.csv", "compare {} {saved}", "compare {0} {0}"])
def test_every_command_reads_a_pipe(command, pack):
    reader, writer = os.pipe()
    with open(writer, "wb") as file:
        file.write(pack(Path(SAVED).read_bytes()))  # It fits the pipe's buffer.
    with open(reader, "rb"):
        assert main([part.format(f"/dev/fd/{reader}", saved=SAVED) for part in command.split()]) == 0


@pytest.mark.parametrize("name", ["c::d", "file:x", "data:,x", "zip::a/b", "[a]*?", "a b#%20", "~nobody_", "x" * 250])
def test_a_name_is_taken_as_it_is_written(name):
    assert main(["export", SAVED, f"{name}.json"]) == 0
    assert [str(path) for path in Path().rglob("*") if path.is_file()] == [f"{name}.json"]
    assert load(f"{name}.json") == load(f"file://{Path.cwd()}/{name}.json") == load(SAVED)
    load(SAVED).save(f"{name}/run/layerprof.json")
    assert load(name) == load(SAVED)


def test_urls_work_and_a_false_chain_is_refused(capsys):
    assert main(["export", SAVED, "memory://paths/run/layerprof.json"]) == 0
    assert load("memory://paths") == load("simplecache::memory://paths/run/layerprof.json") == load(SAVED)
    assert main(["export", SAVED, "memory://paths/c::d.csv"]) == 2
    assert "chains file systems" in capsys.readouterr().err
    assert main(["export", "memory://paths", "memory:///paths/run/layerprof.json"]) == 2
    assert "is being read" in capsys.readouterr().err


def test_links_and_pipes_are_written_through():
    Path("link.csv").symlink_to("real.csv")
    os.mkfifo("pipe.csv")
    with open(os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert [main(["export", SAVED, name, "--top=1"]) for name in ("link.csv", "pipe.csv")] == [0, 0]
        assert pipe.read() == Path("real.csv").read_bytes() != b""


def test_a_linked_folder_is_searched():
    load(SAVED).save("elsewhere/layerprof.json")
    Path("logs").mkdir()
    Path("logs/latest").symlink_to("../elsewhere")
    assert load("logs") == load(SAVED)


def test_absolute_pins_local_paths_only(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    paths = ["a::b", "", "~/x", "/x/../y", "s3://bucket/x", "simplecache::s3://bucket/x"]
    assert [absolute(path) for path in paths] == [f"{Path.cwd()}/a::b", str(Path.cwd()), "/home/someone/x", *paths[3:]]
