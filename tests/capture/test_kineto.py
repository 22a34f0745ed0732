"""The live reader on a CPU. tests/standin runs its other branches."""

import torch

from lightning_layerprof._capture.devices import Device
from lightning_layerprof._capture.reading.operators import Source
from lightning_layerprof._capture.reading.ranges import EventReader
from lightning_layerprof._events import TimeSource
from lightning_layerprof._torch.names import CORE, look_up
from lightning_layerprof._torch.profiler import TorchProfiler


def test_the_casts_of_numbers_are_read_as_torch_lists_them():
    x, integers = torch.ones(4), torch.ones(4, dtype=torch.int32)
    recording = TorchProfiler(None, False, True, print)
    kept = [x.mul_(0.9), x / 2.0, x.double() + 1, integers * 0.5, x.half().add_(x), x + torch.ones(1).double()]
    raw = recording.stop()
    reader = EventReader(Source(raw, look_up(CORE), {}, Device(torch.device("cpu")), TimeSource.HOST, True), 10**6)
    reader.read(all_operators=False)

    def sizes(spans):
        return [size for span in spans for size in ([span.nbytes] if span.name == "[memory]" else sizes(span.children))]

    listed = sorted(raw.events(), key=lambda event: event.start_ns())
    assert sizes(reader.spans) == [event.nbytes() for event in listed if event.name() == "[memory]"]
    assert reader.operators.events == len(listed) > len(kept)
