"""The model of the CUDA caching allocator, against figures worked out from the rules in torch's source."""

import numpy as np
import pytest

from lightning_layerprof._analysis.plan.allocator import reserved_bytes

MIB = 2**20
UNIT = 512 / MIB
END = 10


def reserved(*blocks, limit=None):
    """Takes blocks as (MiB, born, died), and returns MiB."""
    mib, born, died = np.array(blocks, float).reshape(-1, 3).T
    return reserved_bytes(mib * MIB, born.astype(int), died.astype(int), END, limit and int(limit * MIB)) / MIB


def permanent(*sizes):
    return [(size, -1, END) for size in sizes]


def test_empty_blocks_and_empty_lives_reserve_nothing():
    assert reserved() == reserved((0, -1, END), (0, 1, 2), (30, 3, 3)) == 0


@pytest.mark.parametrize(("nbytes", "per_segment"), [(0.25, 4096), (1, 4096), (512, 4096), (512.5, 2048), (513, 2048)])
def test_sizes_round_up_to_512_bytes(nbytes, per_segment):
    blocks = permanent(nbytes / MIB)
    assert reserved(*blocks * per_segment) == 2
    assert reserved(*blocks * (per_segment + 1)) == 4


@pytest.mark.parametrize(
    ("size", "segment"), [(1, 2), (1 + 1 / MIB, 20), (10 - UNIT, 20), (10 - 1 / MIB, 10), (10, 10), (10 + UNIT, 12)]
)
def test_segment_size_follows_the_rounded_request(size, segment):
    assert reserved((size, 0, 1)) == segment


def test_the_pools_share_nothing():
    assert reserved((30, 0, 1), (1, 1, 2)) == 32


def test_a_small_block_is_split_for_a_rest_of_512_bytes():
    assert reserved(*permanent(1, 1 - UNIT, UNIT)) == 2


@pytest.mark.parametrize(("size", "expected"), [(9, 40), (9 - UNIT, 20)])
def test_a_large_block_is_split_only_for_a_rest_above_one_mib(size, expected):
    # The block goes into a hole of 10. Only a rest that was split off can join the 5 that is freed behind it.
    assert reserved((5, 0, 1), (5, 0, 1), (5, 0, 3), (5, 0, 5), (size, 2, 5), (6, 3, 5)) == expected


def test_the_smallest_block_that_fits_is_taken():
    assert reserved((30, 0, 1), (12, 0, 1), (11, 1, 2), (30, 1, 2)) == 42


def test_of_equal_blocks_the_lowest_is_taken():
    # The first and third quarters are free. Taking the first leaves the third to merge with the fourth.
    assert reserved((5, 0, 1), (5, 0, 4), (5, 0, 1), (5, 0, 2), (5, 1, 4), (10, 2, 4)) == 20


@pytest.mark.parametrize("deaths", [(1, 2, 3), (3, 2, 1), (1, 3, 2)])
def test_free_neighbours_merge(deaths):
    assert reserved(*((6, 0, died) for died in deaths), (20, 3, 4)) == 20


def test_segments_do_not_merge():
    assert reserved((12, 0, 1), (12, 0, 1), (24, 1, 2)) == 48


def test_frees_come_before_allocations():
    assert reserved((30, 1, 2), (30, 0, 1)) == 30


def test_permanent_blocks_come_first_and_in_order():
    assert reserved((12, 0, 1), *permanent(8)) == 20
    assert reserved(*permanent(12, 8)) == 32


def test_fragmentation_fails_a_limit_that_the_tensors_would_fit():
    blocks = (40, 0, 1), (18, 1, 2), (4, 1, 4), (30, 2, 3)  # The 4 leaves holes of 18 on either side.
    assert reserved(*blocks, limit=50) == 70
    assert reserved(*blocks, limit=70) == 70


def test_the_retry_releases_free_segments_of_both_pools():
    blocks = (1, 0, 1), (30, 0, 1), (40, 1, 2)
    assert reserved(*blocks) == reserved(*blocks, limit=72) == 72
    assert reserved(*blocks, limit=41) == 40
    assert reserved(*blocks, limit=39) == 40


def test_a_failure_reports_the_first_request_that_fails():
    assert reserved((30, 0, 2), (100, 1, 2), limit=20) == 30


def test_a_gradient_is_counted_once():
    assert reserved((30, -1, 2), (30, 5, END)) == 30


def test_a_block_and_its_successor_may_overlap():
    assert reserved((30, -1, 6), (30, 5, END)) == 60


def test_a_later_step_meets_the_gradient_where_the_last_left_it():
    # The gradient splits the segment of 40, and is still there when the next step asks for 40.
    assert reserved((12, -1, 2), (40, 0, 1), (12, 5, END)) == 80


def test_unpaired_blocks_do_not_pile_up():
    assert reserved((30, 5, END)) == reserved((30, -1, 5)) == 30
    assert reserved((30, -1, 2), (30, 5, END), (30, 6, END)) == 60
    assert reserved((30, -1, 2), (30, -1, 3), (30, 6, END)) == 60
    assert reserved((30, -1, 6), (12, 5, END)) == 42


@pytest.mark.parametrize("seed", range(20))
def test_random_steps_stay_within_bounds(seed):
    random = np.random.default_rng(seed)
    nbytes = random.choice(2 ** random.uniform(0, 27, 12), 80)
    born = random.integers(-1, END, 80)
    died = random.integers(born + 1, END + 1)
    in_use = max(nbytes[(born <= moment) & (moment < died)].sum() for moment in range(END))
    unlimited = reserved_bytes(nbytes, born, died, END)
    assert unlimited >= in_use
    assert unlimited % (2 * MIB) == 0
    assert reserved_bytes(nbytes, born, died, END, unlimited) == unlimited
    for limit in np.linspace(0, unlimited, 8).astype(int).tolist():
        assert reserved_bytes(nbytes, born, died, END, limit) >= min(in_use, limit + 1)
