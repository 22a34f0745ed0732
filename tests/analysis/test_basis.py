import pytest

from lightning_layerprof._analysis.basis import basis
from tests.synthetic import Trace, timed_profile, with_unsampled_steps


@pytest.mark.parametrize(
    ("unsampled_ms", "expected"),
    [
        (None, "There was no unsampled step to check the times against."),
        (100, "Times are within 10% of those of unsampled steps."),
        (55, "These times are 100% higher than in unsampled steps. Small layers are affected most."),
        (220, "These times are 50% lower than in unsampled steps of the same shape."),
    ],
)
def test_whether_a_step_of_110_ms_can_be_trusted(unsampled_ms, expected):
    result = timed_profile([{"Linear_0": 110}])
    assert basis((with_unsampled_steps(result, unsampled_ms) if unsampled_ms else result)._all).endswith(expected)


def test_a_step_that_lost_kernels_is_not_trusted_though_its_length_agrees():
    trace = Trace()
    trace.step(0, 0, 1000)
    trace.op("aten::relu", 0, 100, [[8]])
    trace.launch(10, (20, 500))
    trace.op("aten::relu", 100, 200, [[8]])
    trace.launch(110)
    assert basis(with_unsampled_steps(trace.load(), ms=1)._all).endswith("too low, as some kernels were not recorded.")
