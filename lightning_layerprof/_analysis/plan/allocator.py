"""Models how much memory torch's CUDA caching allocator reserves for a step's blocks: default settings, one stream.

The rules are those of c10/cuda/CUDACachingAllocator.cpp, and the sizes those of c10/core/AllocatorConfig.h.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict, deque

import numpy as np

from ..tables.cube import Array

_MIB = 2**20
_BLOCK_UNIT = 512  # kMinBlockSize
_LARGEST_SMALL_BLOCK = _MIB  # kSmallSize
_SMALL_SEGMENT = 2 * _MIB  # kSmallBuffer
_LARGE_SEGMENT = 20 * _MIB  # large_segment_size
_OWN_SEGMENT_FROM = 10 * _MIB  # kMinLargeAlloc
_SEGMENT_UNIT = 2 * _MIB  # kRoundLarge
_STEPS = 3


class _Pool:
    """Holds segments and their free blocks. Sizes are multiples of 512 bytes, and a block is `(size, address)`."""

    def __init__(self, largest_unsplit_rest: int) -> None:
        self._largest_unsplit_rest = largest_unsplit_rest
        self._segments: set[tuple[int, int]] = set()
        self._next_address = 0
        self._free: list[tuple[int, int]] = []  # Sorted.
        self._free_by_edge: dict[int, tuple[int, int]] = {}  # By start and by end. Free blocks never touch.

    def take(self, size: int) -> tuple[int, int] | None:
        """Allocates from the smallest free block that fits, and among equals from the one with the lowest address."""
        free, by_edge = self._free, self._free_by_edge
        at = bisect_left(free, (size, 0))
        if at == len(free):
            return None
        found, address = free.pop(at)
        del by_edge[address]
        if found - size <= self._largest_unsplit_rest:
            del by_edge[address + found]
            return found, address
        by_edge[address + size] = by_edge[address + found] = rest = (found - size, address + size)
        insort(free, rest)
        return size, address

    def give_back(self, block: tuple[int, int]) -> None:
        """Frees a block and merges it with its free neighbours."""
        free, by_edge = self._free, self._free_by_edge
        size, start = block
        end = start + size
        if before := by_edge.pop(start, None):
            del free[bisect_left(free, before)]
            start = before[1]
        if after := by_edge.pop(end, None):
            del free[bisect_left(free, after)]
            end += after[0]
        by_edge[start] = by_edge[end] = merged = (end - start, start)
        insort(free, merged)

    def add_segment(self, size: int) -> None:
        """Adds a segment of `size` bytes, as one free block."""
        segment = (size, self._next_address)
        self._next_address += size + _BLOCK_UNIT  # The gap keeps blocks of different segments from merging.
        self._segments.add(segment)
        self.give_back(segment)

    def release_free_segments(self) -> int:
        """Drops the segments of which nothing is in use, and returns their bytes."""
        released = self._segments.intersection(self._free)
        self._segments -= released
        self._free = [block for block in self._free if block not in released]
        for size, address in released:
            del self._free_by_edge[address], self._free_by_edge[address + size]
        return sum(size for size, _ in released)


class _Allocator:
    """Simulates the allocator's small and large pools, and tracks the peak of reserved bytes."""

    def __init__(self, limit: int | None) -> None:
        self.small, self.large = _Pool(0), _Pool(_LARGEST_SMALL_BLOCK)
        self.peak = self.segments_made = self._reserved = 0
        self._limit = float("inf") if limit is None else limit

    def grow(self, pool: _Pool, size: int) -> bool:
        """Adds a segment for a block of that size. Returns False if it cannot, and `peak` then includes the segment."""
        if size >= _OWN_SEGMENT_FROM:
            segment = -(-size // _SEGMENT_UNIT) * _SEGMENT_UNIT
        else:
            segment = _SMALL_SEGMENT if pool is self.small else _LARGE_SEGMENT
        self._reserved += segment
        if self._reserved > self._limit:
            self._reserved -= self.small.release_free_segments() + self.large.release_free_segments()
        self.peak = max(self.peak, self._reserved)
        if self._reserved > self._limit:
            return False
        pool.add_segment(segment)
        self.segments_made += 1
        return True


def reserved_bytes(nbytes: Array, born: Array, died: Array, moments: int, limit: int | None = None) -> int:
    """Returns the most that is reserved at once while the step repeats, starting from an empty cache.

    A result above `limit` means that the run fails, and is what the failing request would have needed.
    A block that outlives the step becomes the next step's pre-existing block of the same size. Without such a partner,
    a pre-existing block is allocated just before each step, and one that outlives the step is freed just after it.
    """
    is_real = (nbytes > 0) & (born < died)
    sizes = np.ceil(nbytes[is_real] / _BLOCK_UNIT).astype(np.int64) * _BLOCK_UNIT
    born, died = born[is_real], died[is_real]
    is_permanent = (born < 0) & (died >= moments)
    successors = _find_successors(sizes, born, died, moments)
    allocated, freed = ~is_permanent, ~is_permanent
    allocated[list(successors.values())] = freed[list(successors)] = False
    # An event is a block's index for its allocation, and the complement of that for its free.
    events = np.concatenate([~np.flatnonzero(freed), np.flatnonzero(allocated)])
    step = events[np.argsort(np.concatenate([died[freed], born[allocated]]), kind="stable")].tolist()

    allocator, size_of = _Allocator(limit), sizes.tolist()
    pool_of = [allocator.small if size <= _LARGEST_SMALL_BLOCK else allocator.large for size in size_of]
    held: list[tuple[int, int] | None] = [None] * len(size_of)
    for number in range(_STEPS):
        segments_before = allocator.segments_made
        for event in step if number else np.flatnonzero(is_permanent).tolist() + step:
            if event >= 0:
                pool, size = pool_of[event], size_of[event]
                while not (block := pool.take(size)):
                    if not allocator.grow(pool, size):
                        return allocator.peak
                held[event] = block
            elif block := held[~event]:  # The first step inherits nothing.
                pool_of[~event].give_back(block)
        if allocator.segments_made == segments_before:
            break
        for survivor, successor in successors.items():
            held[successor] = held[survivor]
    return allocator.peak


def _find_successors(sizes: Array, born: Array, died: Array, moments: int) -> dict[int, int]:
    """Maps each block that outlives the step to the pre-existing block that it is in the next step, if there is one."""
    waiting: defaultdict[int, deque[int]] = defaultdict(deque)
    for block in np.flatnonzero((born < 0) & (died < moments)).tolist():
        waiting[sizes[block]].append(block)
    survivors = np.flatnonzero((born >= 0) & (died >= moments)).tolist()
    return {block: waiting[sizes[block]].popleft() for block in survivors if waiting[sizes[block]]}
