"""Hand-built spans, so that the times are exact."""

import pytest

from lightning_layerprof import _events as events
from lightning_layerprof._data.records import FORWARD, Layer, Model
from lightning_layerprof._events import Allocation, Call, Span
from tests.support import own
from tests.synthetic import profile_of

MS = 10**6


def span(kind, start, end, *children, detail=None, name="", inner_events=0):
    made = Span(kind, name, start * MS, end * MS, 1, detail)
    made.inner_events = inner_events
    return [made, *(each for child in children for each in (child if isinstance(child, list) else [child]))]


def own_ms(spans, event_cost_ms=0, wrapper_ms=(0, 0)):
    model = Model((Layer("", "Sequential", -1), Layer("inner", "Tanh", 0)), ())
    window = span(events.PHASE, 0, 100, detail=events.PhaseRange(FORWARD))
    costs = events.RecordingCosts(*(round(ms * MS) for ms in (event_cost_ms, *wrapper_ms)))
    recording = events.Recording(model, window[0], spans, costs=costs)
    found = own(profile_of(recording))
    return [found[name]["total_ms"] for name in ("", "inner", "(outside layers)")]


def test_the_wrappers_time_is_taken_from_the_layer_and_from_its_caller():
    inner = span(events.LAYER, 20, 50, detail=Call(1, inner_ns=26 * MS, outer_ns=40 * MS))
    outer = span(events.LAYER, 10, 90, inner, detail=Call(0, inner_ns=77 * MS, outer_ns=85 * MS))
    assert own_ms(outer) == [77 - 40, 26, 100 - 85]


@pytest.mark.parametrize(
    ("warm_ms", "lost_ms", "untimed_ms"),
    [
        (10, 0, 1),  # The wrapper was no slower than in warm caches.
        (4, 6, 1 * 10 / 4),
        (2, 2 * 2 * 24 / 30, 1 * 6 / 2),  # Twice the warm time counts at most, and a layer of over 24 ms is large.
    ],
)
def test_a_layer_is_taken_to_lose_what_the_wrapper_lost(warm_ms, lost_ms, untimed_ms):
    layer = span(events.LAYER, 20, 50, detail=Call(1, inner_ns=30 * MS, outer_ns=40 * MS))
    assert own_ms(layer, wrapper_ms=(warm_ms, 1)) == pytest.approx([0, 30 - lost_ms, 60 - untimed_ms])


def test_each_event_is_taken_off_where_it_was_recorded():
    operator = span(events.OP, 20, 40, name="aten::tanh", inner_events=3)
    free = Allocation(45 * MS, 1, 7, -4, "cpu", 0)
    assert own_ms(span(events.LAYER, 10, 60, operator, free, detail=Call(1)), event_cost_ms=2) == [0, 50 - 5 * 2, 50]


def test_an_estimate_never_makes_an_operator_vanish():
    operator = span(events.OP, 10, 60, name="aten::tanh", inner_events=1000)
    assert own_ms(span(events.LAYER, 10, 60, operator, detail=Call(1)), event_cost_ms=1)[1] == 10


def test_our_own_work_is_in_no_row():
    assert own_ms(span(events.LAYER, 10, 60, span(events.OWN, 20, 50), detail=Call(1))) == [0, 20, 50]
