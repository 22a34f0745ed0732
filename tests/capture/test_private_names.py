"""A change in torch costs one feature at most."""

import pkgutil
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_layerprof import Recorder, profile
from lightning_layerprof._analysis.overview import notes
from lightning_layerprof._torch import names
from tests.support import Net, attachments, named, own, record, succeeds

EVERY_NAME = [(feature, short) for feature, about in names.FEATURES.items() for short in about.names]
# These are used only by a compilation, by several ranks, by `profile()` or by `estimate()`.
SILENT_HERE = ("compiled layers", "ranks", "copied inputs", "fake tensors")


def train(steps=2):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    recorder = Recorder(model, every_n_steps=1, warmup_steps=0, summary=False, tensor_stats=True)
    with warnings.catch_warnings(record=True) as caught, recorder:
        warnings.simplefilter("always")
        for _ in range(steps):
            with recorder.step():
                model(torch.ones(4, 8)).sum().backward()
                optimizer.step()
    return recorder.profile, [str(w.message) for w in caught if "lightning_layerprof" in str(w.message)]


def hide(monkeypatch, feature, short):
    """From us alone, as torch itself needs most of them."""
    monkeypatch.setitem(names.FEATURES[feature].names, short, f"{names.FEATURES[feature].names[short]}_gone")


@pytest.mark.parametrize(("feature", "short"), EVERY_NAME)
def test_each_name_exists_and_its_loss_is_survived(feature, short, monkeypatch, lenient):
    path = names.FEATURES[feature].names[short]
    if feature != "compiled layers":  # Importing Inductor takes long, and tests/capture/test_compiled.py uses them.
        assert pkgutil.resolve_name(path) is not None
    clean = attachments()
    hide(monkeypatch, feature, short)
    result, warned = train()
    assert attachments() == clean
    missing = f"torch {torch.__version__} has no {path.replace(':', '.')}"
    if feature == names.CORE:
        assert (result.steps, [missing in text for text in warned]) == ([], [True])
    elif feature == "census":
        assert (result.steps, [missing in text for text in warned]) == ([0, 1], [True])
    else:
        assert (result.steps, warned, result.total("forward_macs")) == ([0, 1], [], 640)
        assert sum(missing in note for note in notes(result._all)) == (feature not in SILENT_HERE)


def test_a_name_that_raises_costs_its_feature_alone(monkeypatch):
    monkeypatch.setattr(torch._library.custom_ops, "OPDEFS", None)
    result, warned = train()
    (note,) = notes(result._all)
    assert (result.steps, warned) == ([0, 1], [])
    assert "AttributeError" in note
    assert "custom operator" in note


def test_a_name_that_is_gone_before_the_import():
    script = """
import torch.utils.checkpoint
del torch.utils.checkpoint._CheckpointFrame
from tests.support import Net, fit
print(fit(Net(), max_steps=2).total("forward_macs"))"""
    assert succeeds("-c", script).stdout.split() == ["640"]


@pytest.mark.parametrize(("is_lost", "expected"), [(False, (512, 1024)), (True, (0, 1536))])
def test_without_the_checkpoints_frame_bare_functions_recompute_in_backward(is_lost, expected, monkeypatch):
    class Functional(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda x: (x @ self.weight.t()).tanh(), x, use_reentrant=False)

    if is_lost:
        hide(monkeypatch, "recomputation", "CheckpointFrame")
    model = named(layer=Functional(8, 16))
    row = own(record(model, lambda: model(torch.ones(4, 8, requires_grad=True)).sum()))["layer"]
    assert (row["recompute_macs"], row["backward_macs"]) == expected


def test_without_its_own_operators_the_statistics_and_the_ideal_are_unknown(monkeypatch):
    hide(monkeypatch, "own operators", "DisableTorchFunction")
    row = own(train()[0])["first"]
    assert (row.get("weight_rms"), row["forward_macs"]) == (None, 512)


def test_without_the_trees_the_inputs_are_not_copied(monkeypatch):
    hide(monkeypatch, "copied inputs", "tree_flatten")
    x = -torch.ones(4)
    assert profile(nn.ReLU(inplace=True), x).total("total_flops") == 4
    assert x.tolist() == [0] * 4


def test_the_warning_filters_are_left_as_they_were():
    before, model = list(warnings.filters), Net()
    record(model, lambda: model(torch.ones(4, 8)).sum())
    assert warnings.filters == before
