import warnings

import lightning
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.torch_version import TorchVersion

from lightning_layerprof import LayerProfiler, Recorder, profile
from lightning_layerprof._torch.inductor import split_source
from tests.support import Net, every_step, loader, named, own, record, rows, succeeds, trainer_with

needs_a_map = pytest.mark.skipif(TorchVersion(torch.__version__) < "2.11", reason="older versions may only fall back")
COUNTS = ("calls", "forward_macs", "backward_macs")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.gate, self.down = nn.Linear(16, 32), nn.Tanh(), nn.Sigmoid(), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(self.gate(self.act(self.up(x)))) + x


class Breaking(Block):
    def forward(self, x):
        x = self.up(x)
        torch._dynamo.graph_break()
        return self.down(self.gate(self.act(x)))


class Manual(Net):
    def __init__(self, middle):
        super().__init__(middle)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self(batch).square().mean())
        self.optimizers().step()
        self.optimizers().zero_grad()


def build(way, **options):
    """`way` says what is compiled."""
    torch.manual_seed(0)
    model = (Manual if way == "manual" else Net)(
        nn.Sequential(*((Breaking if way == "break" else Block)() for _ in range(2)))
    )
    options |= {"fullgraph": way not in ("break", "manual"), "dynamic": way == "dynamic" or None}
    if way in ("submodule", "dynamic", "break"):
        model.middle = torch.compile(model.middle, **options)
    elif way == "in place":
        model.middle.compile(**options)
    elif way == "blocks":
        model.middle = nn.Sequential(*(torch.compile(block, **options) for block in model.middle))
    return torch.compile(model, **options) if way in ("whole", "manual") else model


WAYS = ["whole", "submodule", "in place", "blocks", "dynamic", "break"]


def batches():
    generator = torch.Generator().manual_seed(0)
    return iter([torch.randn(size, 8, generator=generator) for size in (4, 4, 4, 6, 6, 5)])


@pytest.mark.parametrize("way", [*WAYS, "manual"])
@pytest.mark.parametrize("warmup_steps", [0, 1])
def test_the_graphs_weights_and_warnings_are_the_same(way, warmup_steps):
    def run(*callbacks):
        torch.compiler.reset()
        counters.clear()
        graphs = []

        def backend(graph, _inputs):
            graphs.append([node.target for node in graph.graph.nodes if node.op == "call_function"])
            return graph

        model = build(way, backend=backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer_with(*callbacks).fit(model, batches())
        weights = [parameter.tolist() for parameter in model.parameters()]
        outcome = (graphs, sum(counters["graph_break"].values()), weights)
        return outcome, counters["frames"]["total"], {str(warning.message) for warning in caught}

    callback = every_step(warmup_steps=warmup_steps)
    (plain, plain_frames, plain_warnings), (profiled, frames, new_warnings) = run(lightning.Callback()), run(callback)
    assert profiled == plain
    assert frames <= plain_frames  # Dynamo may remember to skip some from the first run.
    assert new_warnings <= plain_warnings
    assert 0 not in callback.profile.steps
    assert (3 in callback.profile.steps) == (way == "dynamic")  # The batch's size changes there.
    assert {2, 4, 5} <= set(callback.profile.steps)


@needs_a_map
@pytest.mark.parametrize("way", WAYS)
def test_inductor_gives_each_layer_its_eager_counts(way):
    callback = every_step()
    model = build(way)
    trainer_with(callback).fit(model, loader(3))
    found = own(callback.profile)
    assert callback.profile.steps == [1, 2]
    for block in ("middle.0", "middle.1"):
        for name in ("up", "down"):
            assert [found[f"{block}.{name}"][column] for column in COUNTS] == [1, 2048, 4096]
        for name in ("act", "gate"):
            row = found[f"{block}.{name}"]
            assert row["forward_ms"] > 0
            assert row["backward_ms"] > 0
            assert "forward_ms" in row["estimated"]
    assert [found["first"][column] for column in COUNTS] == [1, 512, 512]
    assert found["middle"]["calls"] == found[""]["calls"] == 1


@needs_a_map
def test_inductor_trains_to_the_same_weights_and_is_left_as_found(capsys):
    from torch._inductor import codecache, config, ir
    from torch._inductor.codegen import cpp

    def state():
        methods = (
            ir.ExternKernel.codegen_comment,
            cpp.CppScheduling.codegen_comment,
            codecache.FxGraphHashDetails.__init__,
        )
        return methods, config.save_config_portable()

    def run(*callbacks):
        torch.compiler.reset()
        model = build("whole")
        trainer_with(*callbacks).fit(model, loader(3))
        return [parameter.tolist() for parameter in model.parameters()]

    plain, before, callback = run(), state(), every_step()
    assert run(callback) == plain
    assert state() == before
    callback.profile.show()
    callback.profile.show("ops")
    text = " ".join(capsys.readouterr().out.split())
    assert "Step 0 left out: it compiled." in text
    whole = text.partition("Shared among layers, whole")[2]
    assert "middle.0.act" in whole
    assert "cpp_fused" in whole


@needs_a_map
def test_dynamic_shapes_give_each_steps_own_counts():
    callback = every_step()
    trainer_with(callback).fit(build("dynamic"), batches())
    assert [own(callback.profile, step=step)["middle.1.up"]["forward_macs"] for step in (2, 3, 5)] == [2048, 3072, 2560]
    assert [own(callback.profile, step=step)["middle.1.act"]["forward_flops"] for step in (2, 3, 5)] == [128, 192, 160]


@needs_a_map
def test_convolutions_and_attention_go_to_their_own_layers():
    class Attend(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    def counts(compiling):
        model = named(
            conv=nn.Conv2d(2, 4, 3), norm=nn.BatchNorm2d(4), v=nn.Linear(8, 8), attend=Attend(), o=nn.Linear(8, 8)
        )
        run = torch.compile(model) if compiling else model
        found = own(record(model, lambda: run(torch.ones(2, 2, 10, 10)).sum()))
        return {name: [row[column] for column in COUNTS] for name, row in found.items()}

    assert counts(True) == counts(False)


CACHED = """
import sys, torch
from torch._dynamo.utils import counters
from tests.support import *
from lightning_layerprof import profile
for names in sys.argv[1:]:
    torch.compiler.reset()
    first, second = names
    model = torch.compile(named(**{first: nn.Linear(4, 8), second: nn.Linear(8, 1)}))
    found = own(profile(model, (2, 4), backward=True, repeat=1))
    print(found["a"]["forward_macs"], found["a"]["backward_macs"], counters["aot_autograd"]["autograd_cache_hit"])
"""


@needs_a_map
def test_a_warm_cache_has_the_map_and_never_another_models():
    assert succeeds("-c", CACHED, "ab").stdout.split()[:2] == ["64", "64"]
    warm, renamed = succeeds("-c", CACHED, "ab", "ba").stdout.splitlines()
    assert warm == "64 64 1"
    assert renamed.split()[:2] == ["16", "32"]


@pytest.mark.parametrize("why", ["backend", "switched off", "compiled before", "old torch"])
def test_without_a_map_the_compiled_module_has_the_cost(why, capsys):
    if why == "old torch" and TorchVersion(torch.__version__) >= "2.7":
        pytest.skip("needs torch 2.6")
    model = build("submodule", backend="aot_eager" if why == "backend" else "inductor")
    if why == "compiled before":
        trainer_with().fit(model, loader(1))
    callback = LayerProfiler(1, warmup_steps=1, compiled_layers=why != "switched off")
    trainer_with(callback).fit(model, loader(3))
    found = own(callback.profile)
    assert [found["middle"][column] for column in COUNTS] == [1, 4 * 2048, 4 * 4096]
    assert [found["middle.0.up"][column] for column in (*COUNTS, "total_ms", "params")] == [None] * 4 + [544]
    assert sum(row["total_ms"] or 0 for row in found.values()) == pytest.approx(callback.profile.total("total_ms"))
    assert capsys.readouterr().out.count("Compiled code has no map") == 1


@needs_a_map
def test_a_layer_that_cannot_be_compiled_is_unknown_not_zero():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.eager = nn.Linear(4, 4), nn.Linear(4, 4)
            self.eager.forward = torch.compiler.disable(self.eager.forward)

        def forward(self, x):
            return self.eager(self.before(x).sin()).cos()

    found = own(profile(torch.compile(Mixed()), (2, 4)))
    assert [found[name]["forward_macs"] for name in ("before", "eager", "")] == [32, None, 32]


def test_a_compiled_loss_hides_no_layer_that_ran():
    loss = torch.compile(lambda output: output.square().sum(), backend="aot_eager")
    found = rows(profile(named(linear=nn.Linear(4, 2)), (3, 4), backward=True, loss_fn=loss))
    assert [found["linear"][column] for column in COUNTS] == [1, 24, 24]


@pytest.mark.parametrize(
    ("source", "variable", "path"),
    [
        ("L['self']", "L.self", ""),
        ("L['self'].layers.0.mlp", "L.self", "layers.0.mlp"),
        ("L['self']._modules['layers']._modules['0']", "L.self", "layers.0"),
        ("getattr(L['fn'].blocks, '3').attn", "L.fn", "blocks.3.attn"),
        ("L['self'].layers[slice(None, 4, None)]._modules['1']", "L.self", "layers.1"),
        ("L['self'].forward._torchdynamo_inline.__self__.first", "L.self", "first"),
        ("G['model']._orig_mod.head", "G.model", "head"),
    ],
)
def test_dynamos_spellings_of_a_path(source, variable, path):
    assert split_source(source) == (variable, path)


def test_a_profiler_started_after_a_compilation_keeps_its_trace():
    model = torch.compile(nn.Linear(2, 2), backend="eager")
    with Recorder(model, warmup_steps=0, summary=False) as recorder, recorder.step():
        model(torch.ones(2))
        other = torch.profiler.profile()
        other.start()
    torch.ones(1).neg()
    other.stop()
    assert "aten::neg" in {event.name for event in other.events()}
