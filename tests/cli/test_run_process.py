"""Under `layerprof run` a script is the process that it would be under `python`."""

import json
import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import lightning_layerprof
from lightning_layerprof import load
from lightning_layerprof._cli import main
from tests.support import ROOT, run_python, succeeds

RUN = ("-m", "lightning_layerprof", "run")
NO_TORCH = "Layer profile: no sample, as the script did not import torch.\n"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals")

LOOKS_AROUND = """
import json, signal, sys
main = sys.modules["__main__"]
print(json.dumps({
    "name": __name__, "file": __file__, "spec": __spec__ and __spec__.name, "is_main": vars(main) is globals(),
    "globals": sorted(globals()), "argv": sys.argv, "path": sys.path, "flags": repr(sys.flags),
    "input": sys.stdin.read(), "frames_above": sys._getframe().f_back is not None,
    "streams": [type(stream).__name__ for stream in (sys.stdin, sys.stdout, sys.stderr)],
    "unbuffered": sys.stdout.write_through, "signals": [str(signal.getsignal(each)) for each in signal.Signals],
    "heavy": sorted({"torch", "numpy", "rich", "fsspec", "lightning", "transformers"} & set(sys.modules)),
    "customized": getattr(sys.modules.get("sitecustomize"), "OWNER", None),
}))
"""


@pytest.mark.parametrize(
    ("flags", "target"),
    [((), ["tools/look.py"]), (("-u", "-O"), ["tools/look.py"]), ((), ["-m", "tools.look"]), ((), ["tools"])],
)
def test_the_script_sees_what_it_would_under_python(flags, target):
    os.mkdir("tools")
    for name in ("look", "__main__"):
        Path(f"tools/{name}.py").write_text(LOOKS_AROUND)
    arguments = ["--every-n-steps", "x", "-m", "a b", "--", "--help", ""]
    plain = succeeds(*flags, *target, *arguments, input="typed")
    profiled = succeeds(*flags, *RUN, "--every-n-steps", 2, *target, *arguments, input="typed")
    assert json.loads(profiled.stdout) == json.loads(plain.stdout)
    assert json.loads(plain.stdout)["argv"][1:] == arguments
    assert profiled.stderr == NO_TORCH


def test_the_users_own_sitecustomize_still_runs():
    os.mkdir("own")
    Path("own/sitecustomize.py").write_text("OWNER = 'user'")
    Path("look.py").write_text(LOOKS_AROUND)
    done = succeeds(*RUN, "look.py", input="", env={"PYTHONPATH": os.pathsep.join([str(ROOT), "own"])})
    assert json.loads(done.stdout)["customized"] == "user"


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('bad')", 1),
        ("raise OSError('full')", 1),
        ("def", 1),
        pytest.param("raise KeyboardInterrupt", -signal.SIGINT, marks=posix_only),
        (None, 2),
    ],
)
def test_the_exit_code_and_the_traceback_are_the_scripts(source, code):
    if source is not None:
        Path("fail.py").write_text(source)
    plain, profiled = run_python("fail.py"), run_python(*RUN, "fail.py")
    assert profiled.returncode == plain.returncode == code
    assert profiled.stderr == plain.stderr + NO_TORCH


WAITS_IN_A_SAMPLE = """
import signal, sys, torch
if sys.argv[1:]:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
for step in range(6):
    model(torch.ones(4)).sum().backward()
    if step == 5:
        print("waiting", flush=True)
        sys.stdin.read()
    optimizer.step()
"""


@posix_only
@pytest.mark.parametrize(
    ("number", "arguments", "code"),
    [(signal.SIGINT, [], -signal.SIGINT), (signal.SIGTERM, ["handled"], 42), (signal.SIGTERM, [], -signal.SIGTERM)],
)
def test_a_signal_reaches_the_script(number, arguments, code):
    Path("wait.py").write_text(WAITS_IN_A_SAMPLE)
    command = [sys.executable, *RUN, "--every-n-steps", "1", "wait.py", *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def as_from_a_terminal():  # A job in the background inherits "ignore".
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=environment, text=True, preexec_fn=as_from_a_terminal, **pipes) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(number)
        complaints = process.communicate(timeout=600)[1]
    assert process.returncode == code
    if code == -signal.SIGTERM:  # It dies at once, as it would without us.
        assert load("layerprof_logs").steps[0] == 3
    else:
        assert load("layerprof_logs").steps == [3, 4]
        assert "Costliest layers" in complaints


AS_ON_WINDOWS = """
import os, signal, sys, types
from lightning_layerprof._cli import main, run
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits "ignore".
run.os = types.SimpleNamespace(name="nt", path=os.path)
main(["run", "save.py"])
"""
SAVES_WHEN_INTERRUPTED = """
import sys
try:
    print("training", flush=True)
    sys.stdin.readline()
except KeyboardInterrupt:
    print("saving", flush=True)
    sys.stdin.readline()
    print("saved")
    sys.exit(7)
"""


@posix_only
def test_where_the_script_is_a_child_it_may_take_its_time_after_ctrl_c():
    Path("save.py").write_text(SAVES_WHEN_INTERRUPTED)
    Path("windows.py").write_text(AS_ON_WINDOWS)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, environment = [sys.executable, "windows.py"], os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "training\n"
        os.killpg(process.pid, signal.SIGINT)  # A console signals both processes.
        assert process.stdout.readline() == "saving\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)  # `subprocess` gives an interrupted child a quarter of a second.
        output, complaints = process.communicate("\n", timeout=600)
    assert (output, process.returncode) == ("saved\n", 7)
    assert "Traceback" not in complaints


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "name the script"), (["--every-n-steps", "0", "train.py"], "every_n_steps must be 1 or more")],
)
def test_bad_options_stop_it_before_the_script_starts(arguments, cause, capsys):
    assert main(["run", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_the_version():
    version = metadata.version("lightning-layerprof")
    assert lightning_layerprof.__version__ == version
    assert succeeds("-m", "lightning_layerprof", "--version").stdout == f"layerprof {version}\n"


def test_being_installed_attaches_to_nothing():
    groups = {entry.group for entry in metadata.distribution("lightning-layerprof").entry_points}
    assert groups == {"console_scripts", "tensorboard_plugins"}
    succeeds("-c", "import sys; assert not [name for name in sys.modules if name.startswith('lightning_layerprof')]")
