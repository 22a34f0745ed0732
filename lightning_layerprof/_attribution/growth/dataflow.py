"""Links each operator of a step to the blocks that it read and made."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from ..._events import Batch, Made, Operation, View
from ..ledger import Blocks, Ledger, Moments


class Addresses:
    """Finds the block that lay at an address at some time."""

    def __init__(self, blocks: Blocks, moments: Moments) -> None:
        edges = np.concatenate([[-(2**62)], moments.time, [2**62]])
        self._deaths = edges[blocks.died + 1].tolist()
        self._history: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        addresses, births = blocks.address.tolist(), edges[blocks.born + 1].tolist()
        for block in np.argsort(blocks.born, kind="stable").tolist():
            times, numbers = self._history[addresses[block]]
            times.append(births[block])
            numbers.append(block)

    def find(self, address: int, time: int) -> int | None:
        """Returns the block's row in the ledger, or None if the ledger has none there."""
        times, numbers = self._history.get(address, ((), ()))
        position = bisect_right(times, time)
        return numbers[position - 1] if position and time <= self._deaths[numbers[position - 1]] else None


class Linked(NamedTuple):
    """An operation with the ledger's rows of its operands and of what it allocated."""

    operation: Operation
    operands: list[int | None]
    made: list[tuple[int, Made]]


class Dataflow:
    """The operators and batches of a ledger, in order of time.

    torch does not record an operator's results. So a result's shape is taken from the next operator that reads it.
    """

    def __init__(self, ledger: Ledger, operations: list[Operation]) -> None:
        self.addresses = Addresses(ledger.blocks, ledger.moments)
        self.operations: list[Linked] = []
        self.results: dict[int, View] = {}  # By block. One that no later operator reads is scratch space.
        find, finished_at = self.addresses.find, dict[int | None, int]()
        for operation in sorted(operations, key=attrgetter("start")):
            operands = [find(view.address, operation.start) for view in operation.operands]
            for block, view in zip(operands, operation.operands, strict=True):
                if block is not None and finished_at.get(block, operation.end + 1) <= operation.start:
                    self.results[block] = view
                    del finished_at[block]
            made = [(block, each) for each in operation.made if (block := find(each.address, each.time)) is not None]
            # A transposed convolution reads its own result, to return a copy of it.
            reads_own = operation.name == "aten::_convolution"
            finished_at |= {block: each.time if reads_own else operation.end for block, each in made}
            self.operations.append(Linked(operation, operands, made))
        timed: list[tuple[int, Linked | Batch]] = [(each.operation.start, each) for each in self.operations]
        self.events = sorted([*ledger.batches, *timed], key=itemgetter(0))
