import pytest
import torch
from torch import nn

from lightning_layerprof import Recorder, profile
from lightning_layerprof import _events as events
from lightning_layerprof._analysis.overview import memory_peak
from lightning_layerprof._data.records import FORWARD, PARAMETERS, Layer, Model
from lightning_layerprof._events import Span
from tests.support import named, own, record, rows
from tests.synthetic import profile_of

WEIGHTS = 4 * (1024 * 1024 + 1024)


def mlp():
    return named(first=nn.Linear(1024, 1024), relu=nn.ReLU(), last=nn.Linear(1024, 1024))


def test_activations_are_what_is_alive_when_backward_starts():
    found = rows(profile(mlp(), (32, 1024), backward=True))
    assert [found[name]["activation_bytes"] for name in ("first", "relu", "last")] == [0, 131_072, 0]
    assert found["relu"]["allocated_bytes"] == 2 * 131_072  # Its output, and its input's gradient.
    assert found["relu"]["peak_bytes"] == 2 * 131_072


def test_activations_are_unknown_without_a_backward_pass():
    result = profile(mlp(), (32, 1024))
    assert rows(result)["relu"]["activation_bytes"] is None
    assert result.total("peak_bytes") == 2 * WEIGHTS + 3 * 131_072  # The input, and two results.


def test_activations_are_the_largest_micro_batchs():
    model = mlp()
    with Recorder(model, every_n_steps=1, warmup_steps=0, summary=False) as recorder, recorder.step():
        for batch in (8, 32, 16):
            model(torch.ones(batch, 1024)).sum().backward()
    assert rows(recorder.profile)["relu"]["activation_bytes"] == 131_072


def test_a_small_models_peak_is_in_the_optimizer_and_holds_no_activations():
    model, x = mlp(), torch.ones(32, 1024)
    result = record(model, lambda: model(x).sum(), optimizer=torch.optim.Adam(model.parameters(), foreach=False))
    peak = memory_peak(result._all)
    assert peak.phase == "optimizer"
    assert (peak.by_kind["parameters"], peak.by_kind["gradients"]) == (2 * WEIGHTS, 2 * WEIGHTS)
    assert peak.by_kind["optimizer state"] == 4 * WEIGHTS + 4 * 4
    assert "activations" not in peak.by_kind
    assert result.total("activation_bytes") == pytest.approx(131_072, abs=16)


def test_the_last_steps_gradients_count_until_they_are_cleared():
    model, x = mlp(), torch.ones(1, 1024)
    result = record(model, lambda: model(x).sum())
    assert result.total("peak_bytes") == pytest.approx(4 * WEIGHTS, abs=20_000)
    assert rows(result, "phase")["forward"]["peak_bytes"] == pytest.approx(2 * WEIGHTS, abs=20_000)
    assert own(result)["first"]["held_at_peak_bytes"] == pytest.approx(2 * WEIGHTS, abs=20_000)


def test_the_same_batch_gives_the_same_readings_100_times():
    model, x = named(conv=nn.Conv2d(2, 4, 3), norm=nn.BatchNorm2d(4), relu=nn.ReLU()), torch.randn(2, 2, 8, 8)
    result = record(model, lambda: model(x).sum(), samples=100, optimizer=torch.optim.AdamW(model.parameters()))
    assert len(result.steps) == 100
    for low, high in zip(*(result.table(stat=stat).rows for stat in ("min", "max")), strict=True):
        columns = [column for column in low if column.endswith(("bytes", "flops", "macs"))]
        assert [low[column] for column in columns] == [high[column] for column in columns]
    assert result.total("peak_bytes", stat="std") == 0


def test_the_process_is_measured_too():
    result = profile(mlp(), (32, 1024))
    assert result.total("rss_bytes") > 2 * WEIGHTS
    assert result.total("cpu_percent") > 0


def test_on_a_gpu_the_known_state_has_its_owners_and_the_rest_is_untracked():
    def allocation(time, address, nbytes, total):
        return events.Allocation(time, 1, address, nbytes, "cuda:0", total)

    window = Span(events.PHASE, "", 10, 20, 1, events.PhaseRange(FORWARD))
    warm_up = [Span(events.OWN, "", 0, 5, 1, None), allocation(1, 7, 512, 5512), allocation(2, 7, -512, 5000)]
    spans = [
        *warm_up,
        Span(events.OWN, "", 11, 11, 1, [events.Held(1, 4096, PARAMETERS, 0, "cuda:0")]),
        allocation(15, 2, 1024, 6024),
    ]
    model = Model((Layer("", "Linear", -1),), ())
    recording = events.Recording(model, window, spans, device="cuda:0", time_source=events.TimeSource.KERNELS)
    found = own(profile_of(recording))
    assert [found[name]["held_at_peak_bytes"] for name in ("", "(outside layers)", "(unattributed)")] == [
        4096,
        1024,
        904,
    ]
