"""`layerprof run` on loops that are out of the ordinary, or that have a profiler already."""

import textwrap
from pathlib import Path

import pytest

from lightning_layerprof import load
from tests.launching import LOOPBACK
from tests.support import own, run_python

HEADER = """
import torch
from torch import nn

def make(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 2))

def train(model, optimizer=None, steps=6):
    optimizer = optimizer or torch.optim.SGD(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
"""


def run(body, *options, code=0):
    """Returns the script's output and ours."""
    Path("script.py").write_text(HEADER + textwrap.dedent(body))
    done = run_python("-m", "lightning_layerprof", "run", "--every-n-steps", 2, *options, "script.py", env=LOOPBACK)
    assert done.returncode == code, done.stderr
    return done.stdout, done.stderr


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("make()(torch.ones(8))", "the script ran no Trainer and made no torch.optim optimizer"),
        ("train(make(), steps=2)", "the newest optimizer stepped fewer than 4 times"),
        (
            "weight = torch.ones(8, requires_grad=True)\ntrain(lambda x: x @ weight, torch.optim.SGD([weight]))",
            "the steps called no torch.nn.Module with parameters, and updated none",
        ),
    ],
)
def test_one_line_says_why_nothing_was_sampled(body, why):
    assert run(body) == ("", f"Layer profile: no sample, as {why}.\n")
    assert not Path("layerprof_logs").exists()


def test_a_teacher_is_part_of_the_step_and_the_student_is_what_is_evaluated():
    run("""
        student, teacher = make(), make(32).eval().requires_grad_(False)
        optimizer = torch.optim.SGD(student.parameters())
        for _ in range(2):
            train(lambda x: student.train()(x) - teacher(x), optimizer, steps=5)
            with torch.no_grad():
                for _ in range(2):
                    student.eval()(torch.ones(3, 8))
    """)
    result = load("layerprof_logs")
    assert [own(result)[f"{name}.0"]["forward_macs"] for name in ("student", "teacher")] == [4 * 8 * 16, 4 * 8 * 32]
    assert result.total("forward_macs", stage="validate") == 3 * (8 * 16 + 16 * 2)


def test_looking_for_the_models_names_leaves_the_scripts_locals_alone():
    printed, _ = run("""
        def main(rate):
            settings = locals()
            body, head = make(), nn.Linear(2, 1)
            train(lambda x: head(body(x)), torch.optim.SGD([*body.parameters(), *head.parameters()]))
            print(settings)

        main(0.1)
    """)
    assert printed == "{'rate': 0.1}\n"
    assert own(load("layerprof_logs"))["Linear"]["forward_macs"] == 4 * 2


def test_each_fold_has_its_own_profile_and_its_model_is_freed():
    printed, ours = run("""
        import gc, weakref
        for width in (16, 32):
            model = make(width)
            train(model)
            model = weakref.ref(model)
            gc.collect()
            gc.collect()
            print(model())
    """)
    assert printed == "None\nNone\n"
    assert ours.count("Layer profile of") == 2
    found = [own(load(f"layerprof_logs/{folder}layerprof.json"))["0"] for folder in ("", "training_2/")]
    assert [row["forward_macs"] for row in found] == [4 * 8 * 16, 4 * 8 * 32]


def test_sampling_stops_if_the_script_keeps_making_optimizers():
    printed, ours = run("model = make()\nfor _ in range(13):\n    train(model, steps=3)\nprint('done')", "--no-summary")
    assert printed == "done\n"
    assert ours.count("lightning_layerprof: Sampling stopped, as the script keeps making new optimizers") == 1


def test_an_optimizer_around_another_steps_once():
    run("""
        class Outer(torch.optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {})
                self.inner = torch.optim.SGD(self.param_groups[0]["params"])

            def step(self):
                self.inner.step()

        model = make()
        train(model, Outer(model.parameters()), steps=7)
    """)
    assert (load("layerprof_logs").steps, own(load("layerprof_logs"))["0"]["calls"]) == ([3, 6], 1)


def test_an_update_inside_a_compiled_function():
    printed, ours = run(
        """
        graphs = []
        model = make()
        optimizer = torch.optim.Adam(model.parameters())

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        def update():
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(8):
            model(torch.randn(4, 8)).sum().backward()
            update()
        print(len(graphs))
    """,
        "--every-n-steps",
        1,
    )
    result = load("layerprof_logs")
    assert (printed, result.steps) == ("1\n", [3, 5, 7])  # Never two in a row, as a range of Dynamo's spans the edge.
    assert own(result)["0"]["forward_macs"] == 4 * 8 * 16
    assert "Compiled Region" not in ours


def test_a_label_around_the_update_may_span_two_samples():
    run(
        """
        model = make()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(6):
            with torch.profiler.record_function("step"):
                train(model, optimizer, steps=1)
    """,
        "--every-n-steps",
        1,
    )
    result = load("layerprof_logs")
    assert (result.steps, own(result, "label")["step"]["total_macs"]) == ([3, 4, 5], 2 * 512 + 3 * 128)


@pytest.mark.parametrize("steps", [1, 6])
def test_running_out_of_memory_is_reported_and_the_error_is_the_scripts(steps):
    body = f"""
        model = make()
        optimizer = torch.optim.SGD(model.parameters())
        train(model, optimizer, {steps})
        model[1].forward = lambda x: torch.empty(2**60, dtype=torch.uint8)
        train(model, optimizer)
    """
    _, ours = run(body, code=1)
    assert "RuntimeError" in ours
    assert "out-of-memory" in [finding.code for finding in load("layerprof_logs").findings()]


def test_ranks_that_the_script_spawns():
    _, ours = run("""
        def main(rank, store):
            torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
            train(nn.parallel.DistributedDataParallel(make()), steps=7)
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            import os
            torch.multiprocessing.spawn(main, (os.path.abspath("store"),), nprocs=2)
    """)
    assert ours.count("Layer profile") == 1
    assert (load("layerprof_logs").ranks, load("layerprof_logs").steps) == ([0, 1], [3, 6])


def test_lightning_without_a_logger_saves_all_the_same():
    run("""
        import pytorch_lightning

        class Module(pytorch_lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = make()

            def training_step(self, batch):
                return self.net(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False)
        trainer.fit(Module(), iter(torch.ones(6, 4, 8)))
    """)
    assert own(load("layerprof_logs"))["net.0"]["forward_macs"] == 4 * 8 * 16


def test_a_script_that_has_a_profiler_keeps_its_own():
    printed, ours = run("""
        from lightning_layerprof import Recorder
        from tests import support as lightning
        from tests.integrations.huggingface import support as hugging_face

        model = make()
        optimizer = torch.optim.SGD(model.parameters())
        with Recorder(model, optimizer=optimizer, every_n_steps=1, warmup_steps=0, summary=False) as recorder:
            for _ in range(5):
                with recorder.step():
                    train(model, optimizer, steps=1)
        lightning.trainer_with(first := lightning.every_step()).fit(lightning.Net(), lightning.loader(5))
        trainer = hugging_face.trainer_with(max_steps=5)
        trainer.add_callback(second := hugging_face.every_step())
        trainer.train()
        print([each.profile.steps for each in (recorder, first, second)])
    """)
    assert printed.splitlines()[-1] == str([[0, 1, 2, 3, 4]] * 3)
    assert "Layer profile" not in ours
    assert "lightning_layerprof:" not in ours
    assert not Path("layerprof_logs").exists()
