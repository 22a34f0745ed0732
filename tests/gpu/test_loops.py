"""Real loops on a GPU: their weights stay the same, and each kernel reaches a row."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_layerprof import Recorder, load, profile
from tests.gpu.support import assert_all_kernels_have_a_row, heavy
from tests.launching import LOOPBACK, accelerate_forgets
from tests.support import (
    EVERY_STEP,
    Apply,
    InBackward,
    Net,
    every_step,
    loader,
    loop_while_recorded,
    named,
    own,
    record,
    succeeds,
    trainer_with,
)

pytestmark = pytest.mark.gpu


def weights(model):
    return [tensor.tolist() for tensor in model.state_dict().values()]


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16-mixed"}, {"precision": "16-mixed"}, {"accumulate_grad_batches": 2}], ids=str
)
def test_lightning(options):
    def trained(*callbacks):
        torch.manual_seed(0)
        model = Net(nn.Dropout(0.5))
        data = torch.utils.data.DataLoader(loader().dataset, batch_size=4, num_workers=2, pin_memory=True)
        trainer_with(*callbacks, accelerator="cuda", devices=1, **options).fit(model, data)
        return weights(model)

    callback = every_step(tensor_stats=True)
    assert trained(callback) == trained(every_step(cuda_events=True)) == trained()
    found, passes = own(callback.profile), options.get("accumulate_grad_batches", 1)
    assert (found["first"]["forward_macs"], found["last"]["backward_macs"]) == (512 * passes, 256 * passes)
    assert min(found["first"]["backward_ms"], found["(data)"]["device_ms"]) > 0
    assert_all_kernels_have_a_row(callback.profile)


def fit_with_strategy(name):
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Sharded(Net):
        def configure_model(self):
            for layer in (self.first, self.last, self) if name == "fsdp2" else ():
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    callback, strategy = every_step(), ModelParallelStrategy(1, 1) if name == "fsdp2" else name
    trainer_with(callback, accelerator="cuda", devices=1, strategy=strategy).fit(Sharded(), loader())
    callback.profile.save("result.json")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fsdp2"])
def test_one_rank_under_nccl(strategy):
    script = f"from tests.gpu.test_loops import fit_with_strategy; fit_with_strategy({strategy!r})"
    succeeds("-c", script, env=LOOPBACK | {"NCCL_SOCKET_IFNAME": "lo"})
    result = load("result.json")
    found = own(result)
    assert (found["first"]["forward_macs"], found["last"]["backward_macs"], found["last"]["params"]) == (512, 256, 34)
    assert_all_kernels_have_a_row(result)


@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"bf16": True, "gradient_checkpointing": True}], ids=str)
def test_hugging_face(options):
    pytest.importorskip("transformers")
    from tests.integrations.huggingface import support

    def trained(*callbacks):
        with accelerate_forgets():
            model = support.llama()
            support.trainer_with(*callbacks, model=model, data=support.texts(), use_cpu=False, **options).train()
        return weights(model)

    callback = support.every_step()
    assert trained(callback) == trained()
    assert own(callback.profile)["lm_head"]["forward_macs"] == 24 * 8 * 32
    assert_all_kernels_have_a_row(callback.profile)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, x = heavy(256, 64)
    model.act = named(linear=nn.Linear(256, 256), tanh=nn.Tanh()).cuda()
    result = record(model, lambda: model.last(checkpoint(model.act, model.first(x), use_reentrant=reentrant)).sum())
    row = own(result)["act.linear"]
    assert [row[f"{phase}_macs"] // (64 * 256 * 256) for phase in ("forward", "recompute", "backward")] == [1, 1, 2]
    assert min(row["recompute_ms"], row["backward_ms"]) > 0
    assert_all_kernels_have_a_row(result)


def test_compiled_kernels_reach_their_layers():
    torch.compiler.reset()
    model, x = heavy(1024)
    compiled = torch.compile(model)
    result = record(compiled, lambda: compiled(x).sum(), samples=3, warmup=3)
    found = own(result)
    assert found["last"]["forward_macs"] == 8192 * 1024 * 1024
    assert min(found["act"]["forward_ms"], found["act"]["backward_ms"], found["last"]["backward_ms"]) > 0
    assert_all_kernels_have_a_row(result)


def test_compiled_code_that_is_replayed_as_a_graph_has_a_time_and_no_count():
    torch.compiler.reset()
    model, x = heavy(1024)
    compiled = torch.compile(model, mode="reduce-overhead")
    result = record(compiled, lambda: compiled(x).sum(), samples=3, warmup=3)
    assert result.total("device_ms") > 0
    assert result.total("total_macs") is None


def test_a_graph_can_be_captured_in_a_step_that_is_due_and_its_replay_is_timed():
    model, x = heavy(1024)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        expected = model(x).sum().item()
    with Recorder(model, **EVERY_STEP) as recorder:
        for step in range(4):
            with recorder.step():
                if step == 1:
                    with torch.cuda.graph(graph):
                        output = model(x).sum()
                graph.replay() if step else model(x)
    assert output.item() == expected
    assert recorder.profile.steps == [0, 2, 3]
    eager, replayed = (recorder.profile.total("device_ms", step=step) for step in (0, 3))
    assert replayed == pytest.approx(eager, rel=0.5)
    assert recorder.profile.total("total_macs", step=3) is None


def test_a_loop_that_forbids_waiting_for_the_gpu():
    model, x = heavy(1024)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = record(model, lambda: model(x).sum(), samples=2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.steps == [1, 2]


def test_torchs_own_profiler_works_between_samples():
    model, x = heavy(1024)
    for _ in range(2):
        assert own(profile(model, x))["first"]["forward_ms"] > 0
        with torch.profiler.profile() as theirs:
            model(x)
        assert sum(event.self_device_time_total for event in theirs.key_averages()) > 0


def test_no_kernel_is_lost_in_many_samples():
    model, x = heavy(256, 64)
    result = record(model, lambda: model(x).sum(), samples=150)
    assert_all_kernels_have_a_row(result)


def test_a_step_of_many_pieces():
    model, x = named(**{f"layer{n}": nn.Linear(8, 8) for n in range(100)}).cuda(), torch.ones(4, 8, device="cuda")
    with Recorder(model, **EVERY_STEP) as recorder, recorder.step():
        for _ in range(40):
            model(x).sum().backward()
    assert recorder.profile.total("forward_macs") == 40 * 100 * 256
    assert_all_kernels_have_a_row(recorder.profile)


def test_a_long_loop_on_the_backward_thread_is_not_recorded_without_bound():
    (model, x), loops = heavy(256, 64), iter([list, loop_while_recorded, list])
    with pytest.warns(UserWarning, match="one call had too many operators"):
        result = record(model, lambda: InBackward.apply(model(x), next(loops)).sum(), samples=2)
    assert result.steps == [2]
    assert_all_kernels_have_a_row(result)


def test_a_triton_kernel_reaches_its_layer():
    pytest.importorskip("triton")
    from tests.gpu.kernels import double

    result = profile(named(own=Apply(lambda x: double[(1,)](x) and x)), torch.ones(64, device="cuda"))
    assert own(result)["own"]["forward_ms"] > 0
    assert own(result)["own"]["forward_flops"] is None
    assert_all_kernels_have_a_row(result)
