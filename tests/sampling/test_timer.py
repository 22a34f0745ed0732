import pytest

from lightning_layerprof._data.records import TRAIN, Timing
from lightning_layerprof._sampling.timer import StepTimer
from lightning_layerprof._storage.step_log import StepLog
from tests.support import FakeClock


@pytest.mark.parametrize("noticed_after_ms", [0, 3, 20])
def test_only_waits_for_a_core_within_the_step_count(noticed_after_ms):
    clock, queue, log = FakeClock(), FakeClock(), StepLog(Timing())
    timer = StepTimer(log, clock, lambda: (-1, -1, -1), queue)

    def wait(ms):
        clock.spend(ms)
        queue.spend(ms)

    step = timer.new_step(TRAIN, 0, 0)
    wait(4)
    timer.run_step(step)
    clock.spend(10)
    wait(8)
    ended = clock()
    wait(noticed_after_ms)
    timer.end_step(step, ended)
    assert [log.timing.steps[name][0] for name in ("ns", "queued_ns")] == [18 * 10**6, 8 * 10**6]
