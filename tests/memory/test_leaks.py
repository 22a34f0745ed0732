import re

import pytest

from benchmarks import leaks
from lightning_layerprof._data.records import Census, Holder
from lightning_layerprof._sampling.leaks import HEAP, LeakWatch
from tests.support import rows

MIB = 2**20


@pytest.mark.parametrize("way", leaks.LEAKS)
def test_a_leak_is_named_within_300_steps_and_warned_of_once(way):
    (message,), (warning,), _ = leaks.train(way)
    assert leaks.LEAKS[way] in message
    assert leaks.LEAKS[way] in warning
    assert re.search(r"memory runs out at about step [\d,]+", message)


def test_the_growth_is_the_holders():
    (message,), _, result = leaks.train("a list of outputs")
    rows_, width = result._data.samples[0].batch[0]
    assert f"grown by {4 * rows_ * width / 1024:.1f} KiB a step" in message
    assert rows(result, "holder")["Model.outputs[...]"]["growth_bytes"] == 4 * rows_ * width


@pytest.mark.parametrize("way", leaks.HEALTHY)
def test_memory_that_settles_raises_no_alarm(way):
    assert leaks.train(way)[:2] == ([], [])


def watched(held, steps):
    """The leak after each reading, and the steps of the censuses. `held` gives a variable's bytes at a step."""
    censuses = []

    def take(_, step):
        censuses.append(step)
        return Census(step, "cpu", (Holder("kept", "variable", held(step), 1),))

    watch, found = LeakWatch(10, take), {}
    for step in range(10, steps + 1, 10):
        watch.record(step, {HEAP: 100 * MIB + held(step)})
        found[step] = watch.leak
    return found, censuses


def test_three_censuses_are_enough():
    found, censuses = watched(lambda step: step * MIB, 5000)
    assert censuses == [90, 170, 250]
    assert (found[240], found[5000].bytes_per_step, found[5000].last_step) == (None, MIB, 5000)


def test_a_leak_that_stops_is_taken_back():
    found, _ = watched(lambda step: min(step, 400) * MIB, 600)
    assert found[400] is not None
    assert found[600] is None


def test_growth_that_slows_down_is_no_leak():
    found, _ = watched(lambda step: int(200 * MIB * (1 - 0.99**step)), 2000)
    assert not any(found.values())


def test_a_level_that_an_earlier_epoch_reached_is_not_looked_into_again():
    _, censuses = watched(lambda step: step % 200 * MIB, 5000)
    assert censuses == [90, 170]
