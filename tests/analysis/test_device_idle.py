import pytest

from tests.synthetic import attention_blocks, with_unsampled_steps


def messages(result):
    return [finding.message for finding in result.findings() if finding.code == "device-idle"]


@pytest.mark.parametrize(("step_ms", "saving"), [(100, "91.0 ms"), (15, "6.00 ms")])
def test_a_gpu_that_works_for_9_ms_is_idle_for_the_rest(step_ms, saving):
    (message,) = messages(attention_blocks(step_ms))
    assert message.endswith(f"That saves at most {saving} a step.")


def test_a_quarter_of_the_step_is_no_finding():
    assert messages(attention_blocks(12)) == []


def test_idle_time_that_only_sampled_steps_have_does_not_count():
    assert messages(with_unsampled_steps(attention_blocks(100), ms=10)) == []
    (message,) = messages(with_unsampled_steps(attention_blocks(100), ms=18))
    assert message.startswith("The GPU is idle for 50% of an unsampled step")
    assert message.endswith("That saves at most 9.00 ms a step.")
