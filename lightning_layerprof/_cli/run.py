"""`layerprof run`."""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn, get_args, get_origin

from .._integrations.launcher.startup import DEFAULT_FOLDER, environment_for
from .._sampling.options import AUTO, Options

HELP = "profile a training script without editing it"

_METAVARS = {int: "N", float: "X", str: "NAME"}
_OWN_HELP = {"dirpath": f"Where the profile is saved. By default beside a Trainer's logs, or in {DEFAULT_FOLDER}."}


def add_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the arguments of `layerprof run`: a flag for each field of `Options`, and the script."""
    command.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    command.allow_abbrev = False  # Or else the script's `--max` would be an ambiguous option of ours.
    helps = dict(re.findall(r"^\s+(\w+): (.+)$", Options.__doc__ or "", re.MULTILINE)) | _OWN_HELP
    for field in fields(Options):
        text = helps.get(field.name, "").replace("%", "%%")
        text += "" if field.default in (None, ()) else f" Default: {_as_typed(field.default)}."
        flag = f"--{field.name.replace('_', '-')}"
        command.add_argument(flag, default=argparse.SUPPRESS, help=text, **_parsing_of(field.name, field.type))
    command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="Runs a module, as `python -m` does.")
    command.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="The script, and its arguments.")


def run(options: argparse.Namespace) -> NoReturn:
    """Replaces this process with a Python that runs the script, as if the shell had started it, and profiles it."""
    given = {field.name: getattr(options, field.name) for field in fields(Options) if field.name in options}
    checked = Options(**given)
    target = options.script[1:] if options.script[:1] == ["--"] else options.script
    # argparse hands what follows a `--` among the module's arguments to the script's.
    target = ["-m", *options.module, *options.script] if options.module else target
    if not target:
        raise ValueError("name the script to run, as in: layerprof run train.py")
    command = [sys.executable, *_interpreter_flags(), *target]
    marker = os.path.join(tempfile.gettempdir(), f"layerprof-{uuid.uuid4().hex}")
    environment = environment_for({name: getattr(checked, name) for name in given}, marker)
    if os.name == "nt":  # There `exec` would hand the prompt back at once.
        # The console sends Ctrl-C and Ctrl-Break to the script too, which alone decides what follows.
        # On a KeyboardInterrupt here, `call` would kill it if it still ran, and drop its exit code.
        for number in (signal.SIGINT, getattr(signal, "SIGBREAK", signal.SIGINT)):
            signal.signal(number, lambda *_: None)
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _interpreter_flags() -> list[str]:
    """Returns Python's flags before `-m lightning_layerprof`, such as the `-u` of torchrun."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if not flags or not re.fullmatch(r"-[a-zA-Z]*m", flags[-1]):
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("a script cannot be profiled under Python's -E, -I or -S")
    return [flag for flag in (*flags[:-1], flags[-1][:-1]) if flag != "-"]


def _parsing_of(name: str, annotation: Any) -> dict[str, Any]:
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    is_list = get_origin(annotation) is Sequence
    annotation = get_args(annotation)[0] if is_list else annotation
    kind, *others = get_args(annotation) or (annotation,)

    def parse(text: str) -> Any:
        if text == AUTO and name == "every_n_steps":
            return text
        if is_list:
            return [kind(item) for item in text.split(",") if item]
        return None if text.lower() == "none" and kind is not str and type(None) in others else kind(text)

    parse.__name__ = kind.__name__  # argparse names it in its complaint.
    metavar = "D" if name == "dirpath" else _METAVARS[kind] + ",..." * is_list
    return {"type": parse, "metavar": metavar, "action": "extend" if is_list else "store"}


def _as_typed(default: object) -> str:
    return (
        ",".join(default)
        if isinstance(default, tuple)
        else {"True": "on", "False": "off"}.get(str(default), str(default))
    )
