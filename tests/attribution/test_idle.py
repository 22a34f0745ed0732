"""Our own time on the host is not the device's idle time. The spans are hand-built, in ms, in a step of 100."""

from lightning_layerprof._data.records import DATA, FORWARD, Layer, Model
from lightning_layerprof._events import (
    LAUNCH,
    OP,
    OWN,
    PHASE,
    Kernel,
    PhaseRange,
    Recording,
    RecordingCosts,
    TimeSource,
)
from tests.attribution.test_overhead import MS, span
from tests.synthetic import profile_of


def operator(start, end, call="cudaLaunchKernel", inner_events=0):
    """It calls the runtime as it ends. That time is also its correlation id."""
    made, runtime_call = span(OP, start, end, span(LAUNCH, end, end, detail=end, name=call), name="aten::tanh")
    made.children, made.inner_events = [runtime_call], inner_events
    return [made]


def step(spans, kernels, event_cost_ms=0):
    model, window = Model((Layer("", "Module", -1),), ()), span(PHASE, 0, 100, detail=PhaseRange(FORWARD))
    recording = Recording(
        model, window[0], spans, "cuda:0", TimeSource.KERNELS, costs=RecordingCosts(event_cost_ms * MS)
    )
    recording.device_work.kernels = [Kernel("tanh", start * MS, end * MS, start) for start, end in kernels]
    result = profile_of(recording)
    return {column: result.total(f"{column}_ms") for column in ("idle", "data", "total")}


def test_our_work_while_the_device_waits():
    found = step(span(OWN, 0, 30) + operator(30, 40), [(40, 100)])
    assert (found["idle"], found["total"]) == (10, 70)


def test_our_work_while_the_device_is_busy_delays_the_next_launch():
    # Without our 20 the second launch would be at 50, 10 after the first kernel has ended.
    found = step(operator(0, 10) + span(OWN, 15, 35) + operator(60, 70), [(10, 40), (70, 100)])
    assert (found["idle"], found["total"]) == (10 + 10, 80)


def test_it_closes_several_gaps_until_it_is_used_up():
    # Without our 15 the launches would be at 10, 25, 45 and 65, and the kernels would start at 10, 30, 45 and 65.
    spans = operator(0, 10) + span(OWN, 10, 25) + operator(35, 40) + operator(55, 60) + operator(75, 80)
    found = step(spans, [(10, 30), (40, 50), (60, 70), (80, 100)])
    assert (found["idle"], found["total"]) == (10 + 0 + 5 + 10, 85)


def test_it_closes_no_gap_after_the_host_has_waited_for_the_device():
    waiting = operator(35, 40, "cudaStreamSynchronize")
    found = step(operator(0, 10) + span(OWN, 15, 35) + waiting + operator(60, 70), [(10, 40), (70, 100)])
    assert (found["idle"], found["total"]) == (10 + 30, 100)


def test_it_closes_no_earlier_gap():
    found = step(operator(0, 40) + span(OWN, 50, 90), [(40, 100)])
    assert (found["idle"], found["total"]) == (40, 100)


def test_the_cost_of_recording_events_counts_as_our_work():
    # A fifth of the operators' time is ours. So the launches would be at 8 and 40, and the first kernel end at 38.
    spans = operator(0, 10) + operator(10, 50, inner_events=20) + operator(50, 100, "cudaEventQuery")
    found = step(spans, [(10, 40), (50, 100)], event_cost_ms=1)
    assert (found["idle"], found["total"]) == (8 + 2, 90)


def test_a_fetch_that_the_queue_would_have_hidden():
    fetch = span(PHASE, 40, 70, detail=PhaseRange(DATA))
    found = step(operator(0, 10) + span(OWN, 20, 40) + fetch + operator(70, 75), [(10, 40), (75, 100)])
    assert (found["data"], found["idle"]) == (10, 10 + 5)
