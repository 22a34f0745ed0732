"""Printing through rich. Everything is `Text`, so a layer's name is never read as markup."""

from __future__ import annotations

import io
import time
from collections.abc import Iterator, Sequence

import rich
from rich.console import Console, RenderableType

_EIGHTHS = " ▏▎▍▌▋▊▉"
_SLOW_S = 2.0


def emit(renderable: RenderableType) -> None:
    """Prints to rich's global console, and escapes what an ASCII-only stream cannot encode."""
    # A console of our own would garble Lightning's RichProgressBar.
    console = rich.get_console()
    if not console.options.ascii_only:
        console.print(renderable, crop=False)
        return
    with console.capture() as captured:
        console.print(renderable, crop=False)
    console.file.write(captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding))


def as_html(renderable: RenderableType) -> str:
    """Returns the terminal output as HTML, for a notebook."""
    console = Console(file=io.StringIO(), record=True, width=100, force_jupyter=False, color_system=None)
    console.print(renderable)
    return console.export_html(inline_styles=True, code_format='<pre style="line-height:1.25">{code}</pre>')


def bar(share: float | None, width: int, ascii_only: bool = False) -> str:
    """Returns a bar of text that fills `share` of `width` characters."""
    whole, eighths = divmod(round(8 * width * max(0.0, min(1.0, share or 0))), 8)
    return "#" * (whole + (eighths >= 4)) if ascii_only else ("█" * whole + _EIGHTHS[eighths]).rstrip()


def progress_when_slow(items: Sequence[int]) -> Iterator[int]:
    """Shows a bar in a terminal or notebook, once the first item suggests that the rest will take a while."""
    began, console = time.monotonic(), rich.get_console()
    for done, item in enumerate(items):
        if (
            done
            and (time.monotonic() - began) / done * (len(items) - done) > _SLOW_S
            and (console.is_terminal or console.is_jupyter)
        ):
            from rich.progress import Progress

            # It is drawn between items only: a thread that redraws it would disturb the timings.
            with Progress(console=console, auto_refresh=False, transient=True) as progress:
                task = progress.add_task("Profiling", total=len(items))
                for position in range(done, len(items)):
                    progress.update(task, completed=position, refresh=True)
                    yield items[position]
            return
        yield item
