"""The forward calls of a step, and the backward nodes that each made. Both outlast the piece that recorded them."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from .._data.records import MODEL_PHASES, PHASES, Columns, Numbers, Shapes, integers
from .._events import Call

Labels: TypeAlias = tuple[str, ...]
"""The names of the user's own ranges around some work, outermost first."""

NO_CALL = -1


class CallTable:
    """A row for each forward call, in the order of entry. The rows are arrays, as a step can have 100,000 calls."""

    def __init__(self) -> None:
        self.layer, self.parent, self.flags = integers(()), integers(()), integers(())
        self.macs: dict[int, Numbers] = {phase: integers(()) for phase in MODEL_PHASES}
        self.ns: dict[int, Numbers] = {phase: integers(()) for phase in MODEL_PHASES}
        self.latest: dict[int, int] = {}  # By layer: the row of its last call.
        self._inputs, self._outputs = integers(()), integers(())
        self._shapes: dict[Shapes, int] = {}

    def add(self, call: Call, parent: int) -> int:
        """Returns the new row's index. Its costs are 0 until `make_room` has been called and they are added."""
        index = self.latest[call.layer] = len(self.layer)
        self.layer.append(call.layer)
        self.parent.append(parent)
        self._inputs.append(self._position(call.inputs))
        self._outputs.append(self._position(call.outputs))
        return index

    def finish(self, index: int, call: Call) -> None:
        """Notes the outputs of a call that began in an earlier piece."""
        self._outputs[index] = self._position(call.outputs)

    def make_room(self) -> None:
        """Gives each new row its cost columns."""
        zeros = integers([0]) * (len(self.layer) - len(self.flags))
        for column in (self.flags, *self.macs.values(), *self.ns.values()):
            column.extend(zeros)

    def columns(self, is_timed: bool) -> tuple[tuple[Shapes, ...], Columns]:
        """Returns the distinct shapes, and the columns, whose `inputs` and `outputs` are positions among those."""
        columns = {"layer": self.layer, "parent": self.parent, "inputs": self._inputs, "outputs": self._outputs}
        columns |= {"flags": self.flags} | {f"{PHASES[phase]}_macs": macs for phase, macs in self.macs.items()}
        columns |= {f"{PHASES[phase]}_ns": ns for phase, ns in self.ns.items() if is_timed}
        return tuple(self._shapes), columns

    def _position(self, shapes: Shapes | None) -> int:
        return -1 if shapes is None else self._shapes.setdefault(shapes, len(self._shapes))


class Maker(NamedTuple):
    """Who made a backward node, and so owns its work."""

    owner: int
    call: int  # A row of the CallTable, or NO_CALL.
    labels: Labels


class NodeMakers:
    """Who made the backward nodes of earlier pieces, by thread and by autograd's sequence number."""

    def __init__(self) -> None:
        self._threads: dict[int, tuple[Numbers, Numbers, Numbers, list[Labels]]] = defaultdict(_no_rows)

    def extend(self, thread: int, makers: Iterable[tuple[int, Maker]]) -> None:
        """Each maker comes with the sequence number from which on it made the nodes."""
        sequences, owners, calls, labels = self._threads[thread]
        previous = None
        for sequence, maker in makers:
            if maker != previous:
                previous = maker
                sequences.append(sequence)
                owners.append(maker.owner)
                calls.append(maker.call)
                labels.append(maker.labels)

    def find(self, thread: int, sequence: int) -> Maker | None:
        """Returns None for a node that was made before anything was recorded."""
        sequences, owners, calls, labels = self._threads[thread]
        row = bisect_right(sequences, sequence) - 1
        return Maker(owners[row], calls[row], labels[row]) if row >= 0 else None

    def forget_calls(self) -> None:
        """Keeps the owners alone, for another step whose backward pass begins with these nodes."""
        for _, _, calls, labels in self._threads.values():
            calls[:], labels[:] = integers([NO_CALL]) * len(calls), [()] * len(labels)


def _no_rows() -> tuple[Numbers, Numbers, Numbers, list[Labels]]:
    return integers(()), integers(()), integers(()), []
