"""What the tests on a real GPU share. `tox -e gpu` runs them, one at a time, as some of them time kernels."""

import gc

import torch
from torch import nn

from tests.support import named, own

MIB = 2**20


def heavy(width=4096, rows=8192):
    """A model whose kernels take far longer than their launches, and its input."""
    model = named(first=nn.Linear(width, width), act=nn.GELU(), last=nn.Linear(width, width))
    return model.cuda(), torch.randn(rows, width, device="cuda")


def start_afresh():
    """Frees what earlier tests have left, and resets the allocator's peaks."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def assert_all_kernels_have_a_row(result):
    assert result.total("kernel_coverage", stat="min") == 1
    assert not own(result).get("(unattributed)", {}).get("device_ms")
    for by in ("layer", "phase"):
        assert abs(sum(row["total_ms"] or 0 for row in own(result, by).values()) - result.total("total_ms")) < 1e-6
