"""Timing, and ratios with their spread."""

import itertools
import logging
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch


def clock(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed(function, device="cpu"):
    began = clock(device)
    function()
    return clock(device) - began


def _prepare():
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)


def in_new_process(function, *arguments):
    """For what depends on the heap, which earlier parts have left in some state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare) as pool:
        return pool.submit(function, *arguments).result()


def spread(values, digits=2):
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4) if len(values) > 1 else values * 3
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_table(title, headings, rows):
    print(f"\n{title}\n")
    for cells in itertools.chain((headings, ["---"] * len(headings)), rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def training_step(workload, fused=None):
    optimizer = torch.optim.AdamW(workload.model.parameters(), lr=1e-5, fused=fused)

    def step():
        optimizer.zero_grad()
        workload.loss(workload.model).backward()
        optimizer.step()

    return step, optimizer
