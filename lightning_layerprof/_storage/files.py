"""Reading and writing files, local or behind an fsspec URL, within fixed limits."""

from __future__ import annotations

import contextlib
import gzip
import inspect
import io
import json
import os
import re
import uuid
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

PathLike: TypeAlias = "str | os.PathLike[str]"

PROFILE_NAME = "layerprof.json"
MAX_BYTES = 512 * 2**20
MAX_NESTING = 32
_CHUNK = 2**24
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")


class ProfileError(ValueError):
    """Signals that a file cannot be read as a profile. The message is one line and names the cause."""


def is_remote(path: PathLike) -> bool:
    """Returns whether a path is an fsspec URL, such as `s3://bucket/logs`."""
    return _URL.match(os.fspath(path)) is not None


def absolute(path: str) -> str:
    """Pins a local path to the current directory, with `~` expanded. A URL is left alone."""
    # abspath would drop `link/..` without following the link.
    return path if is_remote(path) else str(Path(os.path.expanduser(path)).absolute())


def join(folder: PathLike, name: str) -> str:
    """Appends a name to a local folder or a URL."""
    return f"{os.fspath(folder).rstrip('/')}/{name}" if is_remote(folder) else os.path.join(folder, name)


def locate(path: PathLike) -> tuple[Any, str]:
    """Returns the file system of `path`, and the path within it."""
    import fsspec

    name = os.fspath(path).removeprefix("file://")
    if not is_remote(name):
        # fsspec would read `a::b` as a chain of file systems, and `data:x` as a URL.
        return fsspec.filesystem("file"), Path(absolute(name)).as_posix()
    outermost = name.partition(":")[0]
    if "::" in name and not is_remote(name.rpartition("::")[2]) and not _wraps_a_file(outermost):
        raise ValueError(f"{name} cannot be used: in a URL, '::' chains file systems and is no part of a name")
    filesystem, inner = fsspec.core.url_to_fs(name)
    return filesystem, inner


def _wraps_a_file(protocol: str) -> bool:
    """Returns whether a protocol reads from another file, as `zip` does in `zip://inner.json::outer.zip`."""
    import fsspec

    return "fo" in inspect.signature(fsspec.get_filesystem_class(protocol).__init__).parameters


def _is_local(filesystem: Any) -> bool:
    from fsspec.implementations.local import LocalFileSystem

    return isinstance(filesystem, LocalFileSystem)


def same_file(one: PathLike, other: PathLike) -> bool:
    """Returns whether two paths or URLs name one file. Local links are followed."""
    (filesystem, first), (other_filesystem, second) = locate(one), locate(other)
    if _is_local(filesystem) and _is_local(other_filesystem):
        return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
    return bool(filesystem == other_filesystem and first == second)


def write_atomically(path: PathLike, text: str) -> None:
    """Writes a file so that a reader sees the old one or the new one, whole, whenever the writer dies."""
    # A lone surrogate in a layer's name has no UTF-8 form.
    content = text.encode("utf-8", errors="backslashreplace")
    filesystem, target = locate(path)
    if folder := target.rpartition("/")[0]:
        filesystem.makedirs(folder, exist_ok=True)
    if not _is_local(filesystem):
        filesystem.pipe_file(target, content)  # Object stores publish a whole object at once, and have no rename.
    elif os.path.exists(target) and not os.path.isfile(target):
        Path(target).write_bytes(content)  # A pipe or a device, which must stay what it is.
    else:
        _replace(os.path.realpath(target), content)


def create_exclusively(path: PathLike, text: str) -> bool:
    """Writes a new file, and returns False if there is one already. Of two processes that try at once, one wins."""
    (filesystem, target), content = locate(path), text.encode("utf-8", errors="backslashreplace")
    filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
    try:
        if _is_local(filesystem):  # There fsspec looks first and writes then.
            with open(target, "xb") as file:
                file.write(content)
        else:
            filesystem.pipe_file(target, content, mode="create")
    except FileExistsError:
        return False
    return True


def _replace(target: str, content: bytes) -> None:
    draft = Path(target).with_name(f"layerprof.{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.write_bytes(content)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None  # The draft's name would mean nothing to a user.
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read_json(path: str) -> Any:
    """Returns the content of a JSON file, which may be gzipped. Raises ProfileError if it is none, or too large."""
    filesystem, inner = locate(path)
    if (filesystem.size(inner) or 0) > MAX_BYTES:
        raise _too_large(path)
    # fsspec seeks in a local file as it opens it, which a pipe does not allow.
    with (open if _is_local(filesystem) else filesystem.open)(inner, "rb") as file:
        content = _read_limited(file, path)
    try:
        if content.startswith(b"\x1f\x8b"):
            content = _read_limited(gzip.GzipFile(fileobj=io.BytesIO(content)), path)
    except (EOFError, OSError, zlib.error) as error:
        raise ProfileError(f"{path} is a truncated or damaged gzip file: {error}") from error
    return _parse(content, path)


def _too_large(path: str) -> ProfileError:
    return ProfileError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB")


def _read_limited(file: Any, path: str) -> bytes:
    chunks, size = [], 0
    while chunk := file.read(_CHUNK):
        size += len(chunk)
        if size > MAX_BYTES:
            raise _too_large(path)
        chunks.append(chunk)
    return b"".join(chunks)


def _parse(content: bytes, path: str) -> Any:
    # Kernel names in traces are not always valid UTF-8.
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not text.strip():
        raise ProfileError(f"{path} is empty")
    if not text.lstrip().startswith(("{", "[")):
        raise ProfileError(f"{path} is neither a saved profile nor a torch.profiler trace: it is not JSON")
    if _nesting(text) > MAX_NESTING:
        raise ProfileError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        raise ProfileError(f"{path} is truncated or is not valid JSON: {error}") from error


def _nesting(text: str) -> int:
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, bytes(set(range(256)) - set(b'"[]{}'))), np.uint8)
    depth = quotes = deepest = 0
    for start in range(0, len(marks), _CHUNK):
        chunk = marks[start : start + _CHUNK]
        in_text = (np.cumsum(chunk == ord('"'), dtype=np.int32) + quotes) % 2
        change = np.isin(chunk, list(b"[{")).astype(np.int32) - np.isin(chunk, list(b"]}"))
        depths = depth + np.cumsum(change * (1 - in_text), dtype=np.int32)
        depth, quotes, deepest = int(depths[-1]), int(in_text[-1]), max(deepest, int(depths.max()))
        if deepest > MAX_NESTING:
            break
    return deepest
