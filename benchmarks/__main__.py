"""Measures overhead, fidelity, growth and coverage, and prints the tables of docs/performance.md."""

import argparse
import logging
import os
import platform
import warnings

import lightning
import torch

from . import (
    advice,
    coverage,
    estimates,
    fidelity,
    gate,
    gpu,
    growth,
    host_bound,
    large_steps,
    leaks,
    overhead,
    plan,
    standin,
)

PARTS = {
    "cost": overhead.sample_cost,
    "host-bound": host_bound.sample_cost,
    "auto": host_bound.automatic,
    "budget": host_bound.budget,
    "memory": host_bound.memory,
    "large-steps": large_steps.growth,
    "ranks": host_bound.ranks,
    "unsampled": overhead.unsampled_step,
    "fidelity": fidelity.fidelity,
    "gpu": gpu.on_a_gpu,
    "standin": standin.launch_bound,
    "layers": growth.with_layers,
    "samples": growth.with_samples,
    "breadth": coverage.breadth,
    "compiled": coverage.compiled,
    "gate": gate.gate,
    "advice": advice.savings,
    "leaks": leaks.rates,
    "plan": plan.accuracy,
    "architectures": plan.breadth,
    "planning": plan.speed,
    "estimating": estimates.speed,
    "estimates": estimates.accuracy,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    os.environ["LAYERPROF_STRICT"] = "1"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}")
    for part in options.only:
        torch.manual_seed(0)
        PARTS[part](options.device, options.rounds)


if __name__ == "__main__":
    main()
