import logging

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERPROF_STRICT", "1")
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(f"{name}.utilities.rank_zero").setLevel(logging.WARNING)
    torch.manual_seed(0)


@pytest.fixture
def lenient(monkeypatch):
    """Our errors become warnings, as they do for users."""
    monkeypatch.delenv("LAYERPROF_STRICT")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
