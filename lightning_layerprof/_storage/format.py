"""The versioned JSON format of a profile. docs/format.md describes it."""

from __future__ import annotations

import json
from array import array
from collections.abc import Sequence
from dataclasses import MISSING, asdict, fields, replace
from functools import cache
from typing import Any, get_type_hints

import msgspec

from .._data.records import FOOTPRINT_TABLES, LISTS, TABLES, Finite, Footprint, Model, ProfileData, Run, Sample, Timing
from .files import ProfileError
from .migrations import MIGRATIONS
from .validation import check_footprint, check_model, check_sample, check_timing

FORMAT = "lightning-layerprof"
VERSION = 3


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class Encoder:
    """Remembers the text of what it wrote last, so that saving a growing profile encodes only the new samples."""

    def __init__(self) -> None:
        self._texts: dict[int, tuple[object, str]] = {}

    def encode(self, profile: ProfileData, stamp: str | None = None) -> str:
        """Returns the profile's text. `stamp` marks the file of a run that is being written: see `run_file`."""
        known, self._texts = self._texts, {}
        positions: dict[int, int] = {}

        def pooled(part: object) -> int:
            key = id(part)
            if key not in positions:
                positions[key] = len(positions)
                self._texts[key] = known.get(key) or (part, _dumps(_plain(part)))
            return positions[key]

        def stored(record: Sample | Footprint, tables: Sequence[str]) -> dict[str, object]:
            return (
                {name: value for name, value in vars(record).items() if name != "weight"}
                | {"facts": {name: value for name, value in vars(record.facts).items() if value is not None}}
                | {name: pooled(getattr(record, name)) for name in LISTS if hasattr(record, name)}
                | {table: {name: pooled(col) for name, col in getattr(record, table).items()} for table in tables}
            )

        samples = [stored(sample, TABLES) for sample in profile.samples]
        footprint = profile.footprint and stored(profile.footprint, FOOTPRINT_TABLES)
        steps = {name: pooled(column) for name, column in profile.timing.steps.items()}
        timing = asdict(replace(profile.timing, steps={})) | {"steps": steps}
        body = {"run": asdict(profile.run), "timing": timing, "samples": samples, "footprint": footprint}
        head = _dumps({"format": FORMAT, "version": VERSION, **({"stamp": stamp} if stamp else {}), **body})
        pool = ",\n".join(text for _, text in self._texts.values())
        return f'{head[:-1]},"pool":[\n{pool}\n]}}\n'


def _plain(part: object) -> object:
    if isinstance(part, array):
        return part.tolist()
    if isinstance(part, Model):
        layers = [layer if layer.is_time_first else layer[:-1] for layer in part.layers]
        return {"layers": layers, "parameters": part.parameters}
    return part


def encode(profile: ProfileData) -> str:
    """Returns the profile's text."""
    return Encoder().encode(profile)


def is_profile(document: object) -> bool:
    """Returns whether parsed JSON claims to be a saved profile."""
    return isinstance(document, dict) and document.get("format") == FORMAT


def decode(document: dict[str, Any], source: str) -> ProfileData:
    """Returns the profile in parsed JSON of any format version. Raises a ProfileError that begins with `source`."""
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ProfileError(
            f"{source} has format version {version}, but this release reads up to {VERSION}: upgrade the package"
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"unknown format version {version!r}")
        for older in range(version, VERSION):
            document = MIGRATIONS[older](document)
        return _Decoder(document["pool"]).profile(document)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ProfileError(f"{source} is a damaged profile: {cause}") from error


class _Decoder:
    """Builds each part of the pool once, so that samples share in memory what they share in the file."""

    def __init__(self, pool: list[Any]) -> None:
        self._pool = pool
        self._built: dict[tuple[int, object], Any] = {}

    def profile(self, document: dict[str, Any]) -> ProfileData:
        stored = msgspec.convert(document, _Document)
        check_timing(timing := self._record(Timing, stored.timing, ("steps",)))
        samples = tuple(self._record(Sample, sample, TABLES) for sample in stored.samples)
        for sample in samples:
            check_sample(sample)
        if footprint := stored.footprint and self._record(Footprint, stored.footprint, FOOTPRINT_TABLES):
            check_footprint(footprint)
        return ProfileData(stored.run, samples, timing, footprint)

    def _record(self, kind: Any, stored: msgspec.Struct, tables: Sequence[str]) -> Any:
        values = msgspec.structs.asdict(stored)
        values |= {name: self._part(name, values[name], _types(kind)[name]) for name in LISTS if name in values}
        for table in tables:
            values[table] = {name: self._part(f"{table}.{name}", at, array) for name, at in values[table].items()}
        return kind(**values)

    def _part(self, name: str, position: int, kind: Any) -> Any:
        if (position, kind) not in self._built:
            try:
                value = self._pool[position]
                self._built[position, kind] = part = _numbers(value) if kind is array else msgspec.convert(value, kind)
            except (IndexError, OverflowError, ValueError) as error:
                raise ValueError(f"{name}: {error}") from error
            if kind is Model:
                check_model(part)
        return self._built[position, kind]


def _numbers(values: object) -> Any:
    try:
        return array("q", msgspec.convert(values, list[int]))
    except msgspec.ValidationError:
        return array("d", msgspec.convert(values, list[Finite]))


@cache
def _types(record: Any) -> dict[str, Any]:
    return get_type_hints(record, include_extras=True)


def _as_stored(record: Any, tables: Sequence[str]) -> Any:
    """Returns the type of a record in the file, where its lists and columns are positions in the pool."""
    types = _types(record) | dict.fromkeys(LISTS, int) | dict.fromkeys(tables, dict[str, int])
    specifications: list[Any] = []
    for field in fields(record):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        is_required = default is MISSING or field.name in LISTS
        specifications.append((field.name, types[field.name], *([] if is_required else [default])))
    return msgspec.defstruct(record.__name__, specifications, kw_only=True)


_Document: Any = msgspec.defstruct(
    "Document",
    [
        ("run", Run),
        ("timing", _as_stored(Timing, ("steps",))),
        ("samples", list[_as_stored(Sample, TABLES)]),  # type: ignore[misc]
        ("footprint", _as_stored(Footprint, FOOTPRINT_TABLES) | None),
    ],
)
