"""What the kernel tracer can do to a sample, and timing by events in its place."""

from unittest import mock

import pytest
import torch
from torch import nn

from lightning_layerprof import LayerProfiler, Recorder, load, profile
from lightning_layerprof._capture import piece_size
from tests.standin import device
from tests.standin.device.lightning import one_device
from tests.standin.support import (
    FIRST,
    MIDDLE,
    Chain,
    adds_up,
    batch,
    fit_on_device,
    ns,
    on_another_thread,
    our_warnings,
    passes,
    planted,
    summary,
    work,
)
from tests.support import FakeClock, every_step, loader, own, record, trainer_with


@pytest.mark.parametrize("call", ["cudaHostAlloc", "cudaEventQuery", "cudaStreamSynchronize"])
def test_another_threads_runtime_call_across_the_start_of_a_layer(call):
    model, pending = Chain(), []
    model.first.register_forward_hook(lambda *_: pending.append(device.begin_foreign_call(call)))
    model.middle.register_forward_pre_hook(lambda *_: pending.pop()())
    result = fit_on_device(model)
    assert work(result) == passes()
    assert "host-sync" not in [finding.code for finding in result.findings()]


def test_another_threads_runtime_call_across_the_start_of_a_backward_node():
    def meddle(_layer, _inputs, output):
        leave = device.begin_foreign_call("cudaEventQuery")
        output.register_hook(lambda _: leave())

    model = Chain()
    model.middle.register_forward_hook(meddle)
    assert work(fit_on_device(model)) == passes()


def test_another_threads_kernel_is_no_layers():
    model = Chain()
    model.middle.register_forward_pre_hook(lambda *_: on_another_thread(device.launch, "prefetch", 7000))
    found, alone = fit_on_device(model), own(fit_on_device(Chain()))["(outside layers)"]
    outside = own(found)["(outside layers)"]
    assert work(found) == passes()
    assert ns(outside["device_ms"] - alone["device_ms"]) == 7000
    assert outside["incomplete"] == ["total_flops", "read_bytes", "written_bytes"]  # No operator tells its work.


@pytest.mark.parametrize("fault", [{"delivers_nothing": True}, {"loses_named": "e"}], ids=["nothing", "no kernel"])
def test_a_tracer_that_delivers_nothing_gives_way_to_events(fault):
    device.plant(events_see_waits=False, ns_per_mac=1000, **fault)
    with our_warnings() as warned:
        result = fit_on_device(Chain(), 3)
    assert len(warned) == 1
    assert "Nsight" in warned[0]

    blind = own(result, step=0)["middle"]
    assert [blind[column] for column in ("forward_ms", "device_ms", "backward_macs")] == [None, None, 2 * MIDDLE]
    assert result.total("idle_ms", step=0) is None
    assert ns(own(result)["middle"]["forward_ms"]) == 1000 * (1 + MIDDLE)  # The mean is of the samples that know.
    assert "delivered no kernels" in summary(result)
    for step in (1, 2):
        row = own(result, step=step)["middle"]
        assert ns(row["forward_ms"]) == 1000 * (1 + MIDDLE)
        assert "forward_ms" in row["estimated"]
    assert device.times_traced() == {"runtime calls": 1, "kernels": 1}


def test_events_that_tell_nothing_give_way_to_the_hosts_times():
    device.plant(delivers_nothing=True, events_see_waits=False, kernel_ns=0, ns_per_mac=0)
    with our_warnings():
        result = fit_on_device(Chain(), 3)
    assert [result.total("total_ms", step=step) for step in (0, 1)] == [None, None]
    row = own(result, step=2)["middle"]
    assert (row["total_ms"], row["device_ms"], row["forward_macs"]) == (row["host_ms"], None, MIDDLE)
    assert "total_ms" in row["estimated"]


def test_steps_that_are_slower_once_the_tracer_has_run_get_a_warning():
    model, clock, callback = Chain(), FakeClock(), LayerProfiler(sample_slow_steps=False, summary=False)
    model.register_forward_hook(lambda *_: clock.spend(20 if device.times_traced()["kernels"] else 10))
    callback._engine.now = clock
    with our_warnings() as warned:
        trainer_with(callback, **one_device()).fit(model, loader(26))
    assert len(warned) == 1
    assert "Try cuda_events=True" in warned[0]


def test_a_lost_warm_up_kernel_is_no_loss():
    device.plant(loses_first=1)
    result = fit_on_device(Chain())  # A warning would fail the test.
    assert (work(result), result.total("kernel_coverage")) == (passes(), 1)


def test_a_lost_kernel_marks_its_layer_alone():
    device.plant(loses_named="kernel_relu")
    with our_warnings() as warned:
        result = fit_on_device(Chain(nn.Sequential(nn.Linear(16, 32), nn.ReLU())))
    found = own(result)
    assert len(warned) == 1
    assert result.total("kernel_coverage") < 1
    assert found["middle.1"]["forward_ms"] is None
    assert (ns(found["first"]["forward_ms"]), found["first"]["incomplete"]) == (1000 + FIRST, [])


class Launching(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        device.launch("my_forward_kernel", 30_000)
        return torch.empty_like(x)

    @staticmethod
    def backward(context, gradient):
        device.launch("my_backward_kernel", 50_000)
        return torch.empty_like(gradient)


class Custom(nn.Module):
    def forward(self, x):
        return Launching.apply(x)


class Bare(nn.Module):
    """As a Triton kernel that is called straight from `forward`."""

    def forward(self, x):
        device.launch("triton_kernel", 70_000)
        return x


@pytest.mark.parametrize("cuda_events", [False, True])
def test_kernels_that_no_operator_launches(cuda_events):
    device.plant(events_see_waits=False)
    model = Chain(nn.Sequential(nn.Linear(16, 32), Custom(), Bare()))
    callback = every_step(cuda_events=cuda_events)
    trainer_with(callback, **one_device()).fit(model, loader(2))
    found = own(callback.profile)
    assert [ns(found["middle.1"][column]) for column in ("forward_ms", "backward_ms")] == [30_000, 50_000]
    assert ns(found["middle.2"]["forward_ms"]) == 70_000
    assert found["middle.1"]["forward_macs"] is None
    assert adds_up(callback.profile)


def test_events_find_a_kernel_between_a_layers_operators():
    class Mixed(nn.Module):
        def forward(self, x):
            x = x.sin()
            device.launch("triton_kernel", 5_000_000)
            return x.cos()

    class Gate(nn.Module):
        def forward(self, x):
            device.launch("gate", 500_000_000)  # The host is far ahead after this, so the events see no waits.
            return x

    result = profile(nn.Sequential(Gate(), Mixed()), batch(), cuda_events=True, warmup=0, repeat=1)
    assert own(result)["1"]["forward_ms"] == pytest.approx(5.002, abs=0.002)


def test_events_never_switch_the_tracer_on():
    device.plant(events_see_waits=False, ns_per_mac=1000)  # torch gives an event's time in whole microseconds.
    callback = every_step(cuda_events=True)
    trainer_with(callback, accumulate_grad_batches=2, **one_device()).fit(Chain(), loader(4))
    assert device.times_traced() == {"runtime calls": 0, "kernels": 0}
    slower = {key: (macs, time + 999 * macs) for key, (macs, time) in passes(2, added=1).items()}
    assert work(callback.profile) == slower
    assert "estimate" in summary(callback.profile)


@pytest.mark.parametrize("tensor_stats", [False, True])
def test_our_own_time_is_not_the_devices_idle_time(tensor_stats):
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(100))).to("standin"), batch()
    result = record(model, lambda: model(x).sum(), tensor_stats=tensor_stats)
    # The host's time is without ours. No step is longer than the host's and the device's work one after the other.
    assert result.total("total_ms") <= result.total("host_ms") + result.total("device_ms")
    assert work(result)["50", "backward"] == planted(3, 2 * 4 * 8 * 8)
    assert adds_up(result)


def test_accumulation_in_a_trace_file():
    model, x = Chain().to("standin"), batch()
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1]
    with torch.profiler.profile(activities=activities, record_shapes=True, with_stack=True) as recording:
        for _ in range(4):
            model(x).square().mean().backward()
    recording.export_chrome_trace("trace.json")
    found = work(load("trace.json"))
    assert [found["Chain_0.Linear_1", phase] for phase in ("forward", "backward")] == [
        planted(4, 4 * MIDDLE),
        planted(18, 8 * MIDDLE),
    ]


def test_one_shot():
    result = profile(Chain().to("standin"), (4, 8), backward=True)
    assert work(result) == passes()


@pytest.mark.parametrize("begins", ["before the step", "in the step"])
def test_nothing_touches_the_device_while_a_graph_is_captured(begins):
    class Graph:
        is_capturing = False

        def capture_begin(self):
            Graph.is_capturing, Graph.waits = True, device.synchronizations()

    model, x = Chain().to("standin"), batch()
    graphs = {"CUDAGraph": Graph, "is_current_stream_capturing": lambda: Graph.is_capturing}
    recorder = Recorder(model, every_n_steps=1, warmup_steps=0, tensor_stats=True, summary=False)
    with mock.patch.multiple(torch.standin, create=True, **graphs), recorder:
        if begins == "before the step":
            Graph().capture_begin()
        with recorder.step():
            if begins == "in the step":
                Graph().capture_begin()
            model(x)
            assert not torch.autograd._profiler_enabled()
        assert device.synchronizations() == Graph.waits
        Graph.is_capturing = False
        with recorder.step():
            model(x)
    assert (recorder.profile.steps, recorder.profile._data.run.skipped) == (
        [1],
        ((0, "a CUDA graph was being captured"),),
    )


def test_a_step_in_pieces_has_the_same_kernels():
    with mock.patch.object(piece_size, "USUAL_EVENTS", 1):
        assert work(fit_on_device(Chain(), 4, accumulate_grad_batches=4)) == passes(4, added=3)
