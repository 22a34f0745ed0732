"""Plays a step's blocks through again, with some of its calls under activation checkpointing.

What such a call made for its backward pass is freed after its last use, and its inputs are kept instead. Where its
backward pass begins, new moments are inserted in which its forward pass allocates everything a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._data.records import (
    ACTIVATIONS,
    BACKWARD,
    GROWING_AT_LARGE_BATCH,
    LARGE_BATCH,
    MEMORY_KINDS,
    PHASES,
    RECOMPUTE,
    TEMPORARIES,
    Footprint,
)
from ..tables.cube import Array
from .allocator import reserved_bytes

_POWERS = GROWING_AT_LARGE_BATCH + 1
_CPU_GENERATOR_BYTES = 5056  # Each checkpoint keeps the state of the random generator.


class Powers(NamedTuple):
    """By block: the power of the batch size that it grows with, at least and at most."""

    least: Array
    most: Array


class Lives(NamedTuple):
    """A column for each property of the blocks."""

    nbytes: Array
    least_power: Array
    power: Array
    device: Array
    kind: Array
    born: Array
    died: Array


class Breakdown(NamedTuple):
    """What makes up the peak of the fullest device."""

    phase: str  # Of the peak.
    by_kind: dict[str, int]  # At the peak.
    by_phase: dict[str, int]  # The highest point of each.


class Curve:
    """Memory over a step on each device, at any multiple of the sampled batch, which is called the scale."""

    def __init__(self, lives: Lives, phases: Array, large_scale: float) -> None:
        self._lives = lives
        self._large_scale = large_scale  # From which on the blocks of a LARGE_BATCH are there.
        self._phases = phases
        self._devices = int(lives.device.max()) + 1
        self._polynomials: dict[bool, Array] = {}

    def as_plain_data(self) -> dict[str, Any]:
        """Returns all that a curve is made of, for the web view's copy of this class."""
        columns = {name: column.astype(np.int64).tolist() for name, column in self._lives._asdict().items()}
        starts = np.flatnonzero(np.diff(self._phases, prepend=-1)).tolist()
        return columns | {
            "moments": len(self._phases),
            "phases": [(start, PHASES[self._phases[start]]) for start in starts],
            "large_scale": None if np.isinf(self._large_scale) else self._large_scale,
        }

    def peak(self, scale: float) -> int:
        """Returns the highest point of the fullest device. What may or may not grow counts as the larger."""
        return round(float(self._in_use(scale, scale >= 1).max()))

    def peak_on_main_device(self, scale: float) -> int:
        """Returns what a sample's peak would be."""
        return round(float(self._in_use(scale, scale >= 1)[0].max()))

    def fixed_peak(self) -> int:
        """Returns the highest point of what does not grow with the batch."""
        return round(float(self._in_use(0, True).max()))

    def doubt(self, scale: float) -> float:
        """Returns how much lower the peak is if what may or may not grow counts as the smaller."""
        return float(self.peak(scale) - self._in_use(scale, scale < 1).max())

    def by_square(self, scale: float) -> float:
        """Returns how much of the peak is there because some blocks grow faster than the batch."""
        in_proportion = self._factors(scale) / [1, 1, scale, 1, 1]
        return float(abs(self.peak(scale) - np.tensordot(in_proportion, self._polynomial(scale >= 1), 1).max()))

    def reserved(self, scale: float, limit: int | None) -> int:
        """Returns the most that a caching allocator reserves on any device. See `reserved_bytes` for the limit."""
        lives, sizes = self._lives, self._sizes(scale)
        on_devices = (lives.device == device for device in range(self._devices))
        return max(
            reserved_bytes(sizes[on], lives.born[on], lives.died[on], len(self._phases), limit) for on in on_devices
        )

    def breakdown(self, scale: float) -> Breakdown:
        """Returns the peak by kind and by phase."""
        lives, totals = self._lives, self._in_use(scale, scale >= 1)
        device, moment = np.unravel_index(totals.argmax(), totals.shape)
        is_alive = (lives.born <= moment) & (moment < lives.died) & (lives.device == device)
        by_kind = np.bincount(lives.kind, self._sizes(scale) * is_alive, len(MEMORY_KINDS))
        by_phase = np.zeros(len(PHASES))
        np.maximum.at(by_phase, self._phases, totals[device])
        return Breakdown(PHASES[self._phases[moment]], _named(MEMORY_KINDS, by_kind), _named(PHASES, by_phase))

    def _sizes(self, scale: float) -> Array:
        lives = self._lives
        sizes: Array = lives.nbytes * self._factors(scale)[lives.power if scale >= 1 else lives.least_power]
        return sizes

    def _in_use(self, scale: float, grows_most: bool) -> Array:
        return np.tensordot(self._factors(scale), self._polynomial(grows_most), 1)

    def _factors(self, scale: float) -> Array:
        """Returns by how much a block of each power has grown."""
        is_large = scale >= self._large_scale
        return np.array([1, scale, scale**2, is_large, is_large * scale], dtype=float)

    def _polynomial(self, grows_most: bool) -> Array:
        """Returns the bytes in use by power, device and moment."""
        if grows_most not in self._polynomials:
            lives, length = self._lives, len(self._phases) + 2
            row = (lives.power if grows_most else lives.least_power) * self._devices + lives.device
            edges = np.concatenate([lives.born, lives.died]) + 1 + np.tile(row * length, 2)
            changes = np.bincount(
                edges, np.concatenate([lives.nbytes, -lives.nbytes]), _POWERS * self._devices * length
            )
            self._polynomials[grows_most] = np.cumsum(changes.reshape(_POWERS, self._devices, length), axis=2)[
                ..., 1:-1
            ]
        return self._polynomials[grows_most]


def _named(names: Collection[str], sizes: Array) -> dict[str, int]:
    return {name: round(nbytes) for name, nbytes in zip(names, sizes.tolist(), strict=True) if nbytes}


class Replay:
    """Makes the curve of a footprint, as it was or with some layers checkpointed."""

    def __init__(self, footprint: Footprint, powers: Powers, batch_size: int) -> None:
        self._large_scale = LARGE_BATCH / batch_size if batch_size < LARGE_BATCH else np.inf
        blocks = {name: np.asarray(column) for name, column in footprint.blocks.items()} | powers._asdict()
        order = np.argsort(blocks["born"], kind="stable")
        self.lives = Lives(
            *(blocks[name][order] for name in ("bytes", "least", "most", "device", "kind", "born", "died"))
        )
        self._used, self._cached = blocks["used"][order], blocks["cached"][order] == 1
        self._ends_before_use = blocks["ends_before_use"][order]
        self.calls = {name: np.asarray(column) for name, column in footprint.calls.items()}
        self._input_of = np.asarray(footprint.inputs["call"])
        self._input = np.argsort(order)[np.asarray(footprint.inputs["block"])]
        self._generator_bytes = _CPU_GENERATOR_BYTES * (footprint.model.layers[0].device == "cpu")
        stretch = np.searchsorted(footprint.phases["start"], np.arange(footprint.moments), side="right") - 1
        self._phases = np.asarray(footprint.phases["phase"])[stretch]

    def curve(self, layers: Collection[int] = ()) -> Curve:
        """Returns the curve with every call of those layers checkpointed."""
        lives, calls = self.lives, self.calls
        chosen = self._outermost(np.flatnonzero(np.isin(calls["layer"], list(layers)) & (self.saved_bytes > 0)))
        if not len(chosen):
            return Curve(lives, self._phases, self._large_scale)
        start, end, backward = (calls[name][chosen] for name in ("start", "end", "backward_start"))
        block, at = self._made_in(chosen)
        born, died = lives.born[block], lives.died[block]
        is_saved = self._is_saved(block, chosen[at])

        # Recomputation stops as soon as it has all that is saved, and the last operator's result is none of that.
        last = start.copy()
        np.maximum.at(last, at[is_saved], born[is_saved])
        lengths = last - start + 1
        inserted = np.bincount(backward, lengths, len(self._phases) + 1).astype(np.int64)
        moved = np.append(np.arange(len(inserted)) + np.cumsum(inserted), -1)
        shift = moved[backward] - lengths - start
        again = born <= last[at]
        died_again = np.where(is_saved, moved[died], np.minimum(died, last[at] + 1) + shift[at])
        second = Lives(*(column[block] for column in lives))._replace(born=born + shift[at], died=died_again)

        new_died, kind = moved[lives.died], lives.kind.copy()
        forward_end = self._backward_starts[np.searchsorted(self._backward_starts, end)]
        let_go = np.where(
            self._cached[block], moved[forward_end[at] - 1] + 1, moved[np.maximum(born, self._used[block])] + 1
        )
        # What later layers read, they may have saved too.
        let_go = np.where(self._is_read_after(block, chosen[at]) & ~self._cached[block], (start + shift)[at], let_go)
        new_died[block[is_saved]] = let_go[is_saved]
        is_input = np.isin(self._input_of, chosen)
        kept = self._input[is_input]
        np.maximum.at(new_died, kept, moved[calls["backward_end"][self._input_of[is_input]] - 1] + 1)
        kind[kept] = ACTIVATIONS

        first = lives._replace(kind=kind, born=moved[lives.born], died=new_died)
        phases = np.full(moved[-2], RECOMPUTE)
        phases[moved[:-2]] = self._phases
        ones, ends = np.ones_like(chosen), moved[calls["backward_end"][chosen] - 1] + 1
        none = np.zeros_like(chosen)
        generators = Lives(ones * self._generator_bytes, none, none, none, ones * TEMPORARIES, moved[start], ends)
        columns = zip(first, second, generators, strict=True)
        return Curve(Lives(*(np.concatenate([a, b[again], c]) for a, b, c in columns)), phases, self._large_scale)

    @cached_property
    def saved_bytes(self) -> Array:
        """By call: what it makes and only its backward pass frees."""
        return self._sum_saved(lambda block, _: self.lives.nbytes[block])

    def net_savings(self, scale: float) -> Array:
        """Returns by call what checkpointing would free, less the inputs that it would keep and nothing keeps now."""
        lives, end = self.lives, self.calls["end"]
        sizes = lives.nbytes * float(scale) ** np.minimum(lives.power, 1)
        freed = self._sum_saved(lambda block, call: sizes[block] * ~self._is_read_after(block, call))
        is_new = lives.died[self._input] < self.calls["backward_start"][self._input_of]
        return freed - np.bincount(self._input_of, sizes[self._input] * is_new, len(end))

    def _sum_saved(self, amount: Callable[[Array, Array], Array]) -> Array:
        block, call = self._all_saved
        return np.bincount(call, amount(block, call), len(self.calls["layer"]))

    @cached_property
    def _all_saved(self) -> tuple[Array, Array]:
        block, call = self._made_in(np.arange(len(self.calls["layer"])))
        is_saved = self._is_saved(block, call)
        return block[is_saved], call[is_saved]

    @cached_property
    def _backward_starts(self) -> Array:
        is_backward = (self._phases == BACKWARD).astype(int)
        return np.append(np.flatnonzero(np.diff(is_backward, prepend=0) == 1), len(self._phases))

    def _made_in(self, calls: Array) -> tuple[Array, Array]:
        """Pairs of a block and the position in `calls` of one that it was made in."""
        first, beyond = (np.searchsorted(self.lives.born, self.calls[edge][calls]) for edge in ("start", "end"))
        counts = np.maximum(beyond - first, 0)
        at = np.repeat(np.arange(len(calls)), counts)
        return np.arange(len(at)) + (first - np.cumsum(counts) + counts)[at], at

    def _is_saved(self, block: Array, call: Array) -> Array:
        died = self.lives.died[block]
        is_saved: Array = (self.calls["backward_start"][call] <= died) & (died < self.calls["backward_end"][call])
        return is_saved

    def _is_read_after(self, block: Array, call: Array) -> Array:
        is_later: Array = self._ends_before_use[block] > self.calls["ends_before"][call]
        return is_later

    def _outermost(self, calls: Array) -> Array:
        """Calls are in the order of entry."""
        reached = np.maximum.accumulate(self.calls["end"][calls])
        outermost: Array = calls[self.calls["start"][calls] >= np.append(0, reached)[:-1]]
        return outermost
