"""What the command hands back to the shell: its output, its complaints and its exit code."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator

from .._data import units

REGRESSION = 1
BAD_INPUT = 2


def complain(*lines: str) -> None:
    """Prints a message to standard error, after the command's name."""
    if sys.stderr is not None:
        # If there is nowhere left to say it, the exit code still does.
        with contextlib.suppress(OSError), held_back("stderr"):
            print("layerprof:", "\n".join(map(units.label, filter(None, lines))), file=sys.stderr)


def write_utf8(text: str) -> None:
    """Prints a document as UTF-8, whatever the locale."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(text, end="")


@contextlib.contextmanager
def held_back(name: str) -> Iterator[None]:
    """Writes to "stdout" or "stderr" only when the block ends, so that `| head` cannot cut the block short."""
    stream = getattr(sys, name)
    if not hasattr(stream, "buffer") or stream.isatty():
        yield
        return
    held = io.TextIOWrapper(io.BytesIO(), stream.encoding, stream.errors, write_through=True)
    setattr(sys, name, held)
    try:
        yield
    finally:
        setattr(sys, name, stream)
        try:
            stream.buffer.write(held.buffer.getvalue())
            stream.flush()
        except OSError as error:
            # Or else Python fails on the buffered rest as it exits, with a code of its own.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise
