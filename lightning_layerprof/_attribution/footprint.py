"""Keeps of one step's ledger what a plan needs: each block's life and growth, and where each call lies in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._data import records
from .._data.records import BACKWARD, UNTRACKED, Columns, Footprint, Sample, integers
from .._events import Operation, View
from .growth import Addresses, Dataflow, batch_sizes, growth_of
from .ledger import BEFORE, OURS, Array, Blocks, Ledger, joined, rows_of
from .memory import Stretch, untracked

HIGHER = 1.001  # A peak that is higher by less is so only by a few stray numbers.
_MOST_OPERATIONS = 150_000  # Each takes about 1.5 KB until the step ends.
_MOST_WITHOUT_LAYERS = 25_000  # Operations. That is enough for the update of 2,000 weights, one by one.
_VECTOR = 16  # Numbers, with AVX-512. Other CPUs have fewer, and need less.
_LARGEST_NUMBER = 8  # Bytes. A third of all blocks are numbers that live for one operator.


class _Kind(NamedTuple):
    """Stretches of one kind call the same layers. Each stretch that calls none is a kind of its own."""

    layers: frozenset[int]
    number: int = 0


class FootprintBuilder:
    """Keeps those stretches of a step that could hold the peak at some batch size.

    Of stretches that call the same layers, as micro-batches do, the highest stands for all. Those that call none, such
    as the parts of the optimizer's update, are all kept. Reading a piece's flow of data is costly, and only possible
    until the piece is released.

    Args:
        peak_to_beat: The peak of the footprint that there is already. A step below it is of no interest.
        reads_ahead: Whether to read the flow also of a piece that is not known to reach that peak.
    """

    def __init__(self, peak_to_beat: int, reads_ahead: bool) -> None:
        self._peak_to_beat, self._reads_ahead = peak_to_beat, reads_ahead
        self._operations: list[Operation] | None = []  # Of the open stretch so far, or None if some were not read.
        self._kept: dict[_Kind, tuple[Stretch, list[Operation]]] = {}  # By kind, in order of time.
        self._kinds: set[_Kind] = set()  # Of all stretches, kept or not.

    def add(self, ended: Stretch | None, read_flow: Callable[[], list[Operation]]) -> None:
        """Takes in any piece but the last, with the stretch that it has ended, if any."""
        earlier, self._operations = self._operations, None if ended is None else []
        held = len(earlier or ()) + sum(len(operations) for _, operations in self._kept.values())
        if ended is None:
            if earlier is not None and self._reads_ahead and held < _MOST_OPERATIONS:
                self._operations = earlier + read_flow()
            return
        layers = frozenset(call.layer for call in ended.ledger.calls.values())
        kind = _Kind(layers, 0 if layers else len(self._kinds))
        self._kinds.add(kind)
        if kind in self._kept:
            is_wanted = ended.peak_bytes > HIGHER * self._kept[kind][0].peak_bytes
        else:
            is_of_interest = self._reads_ahead or bool(self._kept) or ended.peak_bytes > HIGHER * self._peak_to_beat
            without_layers = sum(len(operations) for its, (_, operations) in self._kept.items() if not its.layers)
            has_room = held < 2 * _MOST_OPERATIONS if layers else without_layers < _MOST_WITHOUT_LAYERS
            is_wanted = is_of_interest and has_room
        if earlier is not None and is_wanted:
            self._kept.pop(kind, None)
            self._kept[kind] = ended, earlier + read_flow()

    def finish(
        self, sample: Sample, last: Stretch, read_flow: Callable[[], list[Operation]], devices: Iterable[str]
    ) -> Footprint | None:
        """Returns the sample's footprint, or None if the flow of a stretch that it needs was not read."""
        stretches = [*(stretch for stretch, _ in self._kept.values()), last]
        has_peak = HIGHER * max(each.peak_bytes for each in stretches) >= (sample.facts.peak_bytes or 0)
        if self._operations is None or not has_peak or self._kinds - self._kept.keys():
            return None
        operations = [each for _, its in self._kept.values() for each in its] + self._operations + read_flow()
        return _footprint(sample, reduce(joined, (each.ledger for each in stretches)), operations, devices)


def _footprint(sample: Sample, ledger: Ledger, operations: list[Operation], devices: Iterable[str]) -> Footprint:
    """Returns the footprint of a sample, from a ledger of it and the operators that ran during that ledger."""
    names, moments = tuple(devices), ledger.moments
    unseen = [int(untracked(ledger, device).max(initial=0)) for device in range(len(names))]
    ledger = ledger._replace(blocks=(blocks := rows_of(ledger.blocks, ledger.blocks.kind != OURS)))
    dataflow = Dataflow(ledger, operations)
    batch = sample.batch
    growth = {str(size): growth_of(blocks, dataflow, batch, size) for size in batch_sizes(batch)}
    used, written, is_cached = _uses(dataflow, blocks, sample)
    # Moments cannot tell a call's last operator from the next one outside it, so the calls' ends are counted too.
    ends = np.array([call.end for call in ledger.calls.values()], dtype=np.int64)
    in_order = np.sort(ends)
    columns = {
        "bytes": blocks.nbytes,
        "device": blocks.device,
        "born": _as_in_later_steps(blocks, len(moments.time)),
        "died": blocks.died,
        "kind": blocks.kind,
        "used": np.searchsorted(moments.time, used),
        "ends_before_use": np.searchsorted(in_order, used, side="right"),
        "cached": is_cached,
    }
    kept = (blocks.nbytes > _LARGEST_NUMBER) | (blocks.kind != records.TEMPORARIES)
    calls, inputs = _calls(ledger, dataflow.addresses, written)
    calls["ends_before"] = np.searchsorted(in_order, ends)
    inputs = inputs[:, kept[inputs[1]]]
    all_older = max((each.older_bytes for each in growth.values()), default=0)
    added = [*_untracked_blocks(unseen, all_older, len(moments.time)), *_copies_at_large_batches(dataflow, blocks)]
    added = added if growth else added[: 1 + len(names)]
    rest = {name: [block.get(name, 0) for block in added] for name in (*columns, "growth")}
    changes = np.flatnonzero(np.diff(moments.phase, prepend=-1))
    return Footprint(
        sample.step,
        sample.model,
        sample.facts,
        batch,
        len(moments.time),
        _stored({name: np.append(column[kept], rest[name]) for name, column in columns.items()}),
        _stored(calls),
        _stored({"call": inputs[0], "block": (np.cumsum(kept) - 1)[inputs[1]]}),
        _stored({"start": changes, "phase": moments.phase[changes]}),
        _stored({size: np.append(each.least[kept], rest["growth"]) for size, each in growth.items()}),
        _stored({size: np.append(each.most[kept], rest["growth"]) for size, each in growth.items()}),
        names,
        all_older if names[0] == "cpu" else 0,
    )


def _untracked_blocks(unseen: list[int], older_bytes: int, never: int) -> Iterator[dict[str, int]]:
    """What no block accounts for is one more block on each device, and the part of that which grows is another."""
    growing, whole_step = min(unseen[0], older_bytes), {"born": BEFORE, "died": never, "kind": UNTRACKED}
    yield whole_step | {"bytes": growing, "growth": 1}
    for device, nbytes in enumerate(unseen):
        yield whole_step | {"bytes": nbytes - growing * (device == 0), "device": device}


def _copies_at_large_batches(dataflow: Dataflow, blocks: Blocks) -> Iterator[dict[str, int]]:
    """oneDNN would copy the images and the filters of each convolution that ran without it. See LARGE_BATCH."""
    for operation, _, made in dataflow.operations:
        results = [dataflow.results[block] for block, _ in made if block in dataflow.results]
        if operation.name.startswith("aten::_slow_conv2d") and results and operation.operands[0].itemsize <= 4:
            is_backward = operation.name.endswith("backward")
            images = [operation.operands[0], operation.operands[1] if is_backward else results[0]]
            born = max(blocks.born[block] for block, _ in made)
            life = {"born": born, "died": born + 1, "used": born, "kind": records.TEMPORARIES}
            yield life | {"bytes": sum(map(_bytes_in_vectors, images)), "growth": records.GROWING_AT_LARGE_BATCH}
            filters = operation.operands[2 if is_backward else 1]
            yield life | {"bytes": filters.nbytes, "growth": records.FIXED_AT_LARGE_BATCH}


def _bytes_in_vectors(image: View) -> int:
    """Returns the size of an image whose channels are filled up to whole vectors."""
    channels = max(image.sizes[1], 1)
    return image.nbytes // channels * (channels + -channels % _VECTOR)


def _stored(columns: dict[str, Array]) -> Columns:
    return {name: integers(column.astype(np.int64).tolist()) for name, column in columns.items()}


def _as_in_later_steps(blocks: Blocks, never: int) -> Array:
    """Returns the births. An optimizer makes its state at the end of its first step, and later steps begin with it."""
    is_state = blocks.kind == records.OPTIMIZER_STATE
    return np.where(is_state & (blocks.died[is_state] == never).all(), BEFORE, blocks.born)


def _uses(dataflow: Dataflow, blocks: Blocks, sample: Sample) -> tuple[Array, Array, Array]:
    """Returns by block when forward last read it, when it last changed it, and whether autocast's cache holds it."""
    used, written, is_cached = (np.zeros(len(blocks.born), dtype=np.int64) for _ in range(3))
    trainable = {parameter.layer for parameter in sample.model.parameters or () if parameter.trainable}
    for operation, operands, made in dataflow.operations:
        if operation.in_backward:
            continue
        for block in operands:
            if block is not None:
                used[block] = operation.start
        if operands and (first := operands[0]) is not None:
            if operation.name.endswith("_") and not operation.name.endswith(("detach_", "__")):
                written[first] = operation.start
            if operation.name == "aten::_to_copy" and blocks.kind[first] == records.PARAMETERS:
                is_cached[[cast for cast, _ in made]] = blocks.owner[first] in trainable
    return used, written, is_cached


def _calls(ledger: Ledger, addresses: Addresses, written: Array) -> tuple[dict[str, Array], Array]:
    """Returns the calls' columns, and the pairs of a call and a block that it was given."""
    moments, calls, count = ledger.moments, list(ledger.calls.values()), len(ledger.calls)
    position = {row: index for index, row in enumerate(ledger.calls)}
    in_backward = np.flatnonzero((moments.phase == BACKWARD) & np.isin(moments.call, [*position]))
    whose = np.array([position[row] for row in moments.call[in_backward].tolist()], dtype=np.int64)
    first, last = np.full(count, len(moments.time)), np.full(count, -1)
    np.minimum.at(first, whose, in_backward)
    np.maximum.at(last, whose, in_backward)
    overwritten, pairs = np.zeros(count, dtype=np.int64), list[Sequence[int | None]]()
    for index, call in reversed(list(enumerate(calls))):
        if (parent := position.get(call.parent)) is not None:
            first[parent], last[parent] = min(first[parent], first[index]), max(last[parent], last[index])
        for block in {addresses.find(address, call.start) for address in call.input_addresses} - {None}:
            if ledger.blocks.kind[block] >= records.ACTIVATIONS:
                pairs.append((index, block))
                overwritten[index] |= written[block] > call.start
    intervals = np.searchsorted(moments.time, np.array([(call.start, call.end) for call in calls]).reshape(-1, 2))
    columns = {
        "layer": np.array([call.layer for call in calls]),
        "start": intervals[:, 0],
        "end": intervals[:, 1],
        "backward_start": np.minimum(first, last + 1),
        "backward_end": last + 1,
        "overwritten": overwritten,
    }
    return columns, np.array(pairs, dtype=np.int64).reshape(-1, 2).T
