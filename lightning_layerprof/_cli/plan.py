"""`layerprof plan`."""

from __future__ import annotations

import argparse

from .opening import open_profile

HELP = "predict the memory peak at another batch size, or find what fits"


def add_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the arguments of `layerprof plan`."""
    command.add_argument("path", metavar="PATH", help="a saved profile or a log folder")
    command.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="the size to plan for; default: the largest that fits --memory, or else the sampled one",
    )
    command.add_argument("--memory", metavar="SIZE", help="the memory to fit into, such as 24GiB")
    command.add_argument(
        "--checkpoint",
        action="append",
        default=[],
        metavar="GLOB",
        help="layers to checkpoint, such as 'blocks.*'; may be repeated",
    )
    command.add_argument(
        "--sampled-batch-size",
        type=int,
        metavar="N",
        help="the profiled run's batch size, if its shapes do not tell it",
    )


def run(options: argparse.Namespace) -> int:
    """Prints the plan, and returns the exit code."""
    names = ("batch_size", "memory", "checkpoint", "sampled_batch_size")
    open_profile(options.path).plan(**{name: getattr(options, name) for name in names}).show()
    return 0
