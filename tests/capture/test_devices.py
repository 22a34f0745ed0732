"""What the stand-in cannot reach: the names by which CUDA and MPS are asked."""

from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity

from lightning_layerprof._capture import devices
from lightning_layerprof._capture.devices import Device
from lightning_layerprof._events import TimeSource


@pytest.mark.parametrize(
    ("name", "traced", "avoided", "expected"),
    [
        ("cuda:0", ProfilerActivity.CUDA, (), TimeSource.KERNELS),
        ("cuda:0", ProfilerActivity.PrivateUse1, (), TimeSource.EVENTS),
        ("cuda:0", ProfilerActivity.CUDA, (TimeSource.KERNELS,), TimeSource.EVENTS),
        ("cuda:0", ProfilerActivity.CUDA, (TimeSource.KERNELS, TimeSource.EVENTS), TimeSource.HOST_ONLY),
        ("mps:0", ProfilerActivity.PrivateUse1, (), TimeSource.HOST_ONLY),
    ],
)
def test_the_best_clock(monkeypatch, name, traced, avoided, expected):
    monkeypatch.setattr(devices, "supported_activities", lambda: {ProfilerActivity.CPU, traced})
    assert Device(torch.device(name)).time_source(avoided) is expected


def test_cudas_events_are_read_by_the_method_that_torch_has_for_them():
    method = Device(torch.device("cuda:0")).elapsed_method
    assert method.startswith("cuda")
    assert hasattr(torch.autograd._KinetoEvent, method)


def test_each_gpu_of_the_model_is_synchronized():
    gpus = [torch.device("cuda", index) for index in (0, 2)]
    with mock.patch.object(torch.cuda, "synchronize", autospec=True) as synchronize:
        Device(gpus[0], [torch.device("cpu"), gpus[1]]).synchronize()
    assert sorted(call.args[0].index for call in synchronize.call_args_list) == [0, 2]


def test_mps_is_synchronized_without_an_argument_and_reports_no_memory():
    mps = Device(torch.device("mps:0"))
    with mock.patch.object(torch.mps, "synchronize", autospec=True) as synchronize:
        mps.synchronize()
    synchronize.assert_called_once_with()
    assert (mps.allocator(), mps.foreign_bytes()) == (None, None)


@pytest.mark.parametrize("stream", [0, 0x7F00])
def test_the_largest_cached_block_is_one_that_a_large_tensor_can_have(stream, monkeypatch):
    def segment(size, state="inactive", **differences):
        blocks = [{"size": size, "state": state}]
        owner = {"device": 1, "stream": stream, "segment_pool_id": (0, 0)}
        return owner | {"segment_type": "large", "blocks": blocks} | differences

    others = [segment(9, "active_allocated"), segment(9, device=0), segment(9, segment_type="small")]
    others += [segment(9, segment_pool_id=(0, 1)), segment(9, stream=0x7E00)]
    current = mock.Mock(_as_parameter_=torch.cuda.Stream._as_parameter_.fget(mock.Mock(cuda_stream=stream)))
    monkeypatch.setattr(torch.cuda, "current_stream", {torch.device("cuda:1"): current}.get)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: [*others, segment(5)])
    gpu = Device(torch.device("cuda:1"))
    assert [gpu.largest_cached_block(at_most) for at_most in (4, 100)] == [4, 5]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", mock.Mock(side_effect=RuntimeError))
    assert gpu.largest_cached_block(100) == 100
