"""How the view behaves, in the offline report. The tab runs the same code."""

import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from lightning_layerprof import Recorder
from tests.support import FakeClock, Sleep, named, record
from tests.synthetic import Trace, as_ranks, attention_blocks, timed_profile, with_peaks, with_times


def show(page, result, width=1440, address=""):
    result.save("report.html")
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(Path("report.html").absolute().as_uri() + address)
    expect(page.locator(".layers")).to_be_visible()


def names(view):
    return [cell.get_attribute("title") for cell in view.locator(".layers td.name").all()]


def row(page, name):
    return page.locator(f'.layers tr:has(td[title="{name}"])')


def cell(page, name, heading):
    return row(page, name).locator("td").nth(page.locator(".layers th").all_text_contents().index(heading))


def block(page, path):
    return page.locator(f'.block[title^="{path}:"]')


def scrolled(page):
    return page.locator(".table .scroll").evaluate("box => [box.scrollLeft, box.scrollTop]")


class Block(nn.Module):
    def __init__(self, act, skips_up):
        super().__init__()
        self.up, self.act, self.skips_up = nn.Linear(4, 4), act, skips_up

    def forward(self, x):
        return self.act(x if self.skips_up else self.up(x))


def blocks(count=4):
    """Each `up` has 20 parameters, and that of block 2 is never used. The `act` of block 1 is of another class."""
    model = named(
        blocks=nn.Sequential(*(Block(nn.ReLU() if index == 1 else nn.Tanh(), index == 2) for index in range(count))),
        head=nn.Linear(4, 1),
    )
    return record(model, lambda: model(torch.ones(2, 4)).sum(), samples=2)


def test_the_table_by_keyboard(page):
    show(page, attention_blocks())
    page.get_by_role("button", name="Calls").focus()
    for key in ("Enter", "Enter"):
        page.keyboard.press(key)
    expect(page.locator('th[aria-sort="ascending"] button')).to_be_focused()

    page.keyboard.press("Tab")
    expect(row(page, "Block_*.Attention_*").locator(".pick")).to_be_focused()
    for key in ("ArrowUp", "Enter", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(".detail h2")).to_have_text("Block_*")
    assert "Block_*.Attention_*" not in names(page)
    expect(row(page, "Block_*").locator(".pick")).to_be_focused()

    arrow = page.get_by_role("button", name="Layers in Block_*")
    arrow.press("Enter")
    expect(arrow).to_be_focused()
    expect(arrow).to_have_attribute("aria-expanded", "true")


def test_the_chart_by_keyboard(page):
    show(page, attention_blocks())
    page.get_by_label("Fold repeated blocks").focus()
    for key in ("Tab", "ArrowUp", "Enter", "+"):
        page.keyboard.press(key)
    expect(page.locator(".detail h2")).to_have_text("Block_*")
    expect(page.locator(".block")).to_have_count(2)
    expect(block(page, "Block_*")).to_be_focused()
    for key in ("-", "-"):
        page.keyboard.press(key)
    expect(block(page, "(idle)")).to_be_visible()


def test_gpu_times_are_named_and_stand_beside_the_hosts(page):
    show(page, attention_blocks())
    for tile in ("100 msGPU time, idle included", "9.00 mskernels", "100 mshost time", "while the GPU is busy"):
        expect(page.locator(".tiles")).to_contain_text(tile)
    expect(page.locator(".step")).to_contain_text("FLOP/s leaves idle time out")
    expect(page.locator(".table")).to_contain_text("Times are the GPU's")
    expect(cell(page, "Block_*.Attention_*", "Host")).to_have_text("6.00 ms")
    page.locator(".findings").get_by_role("button", name="(idle)").click()
    expect(page.locator(".detail")).to_contain_text("the GPU ran no kernel")


@pytest.mark.parametrize("width", [390, 1440])
def test_no_name_is_cut(page, width):
    layers = nn.Sequential(*(named(self_attention=named(query_projection=nn.Linear(4, 4))) for _ in range(2)))
    model = named(bidirectional_transformer=named(encoder=named(layer=layers)), head=nn.Linear(4, 1))
    show(page, record(model, lambda: model(torch.ones(2, 4)).sum()), width, "#layers.own=true")
    path = "bidirectional_transformer.encoder.layer.*.self_attention.query_projection"
    for name in (row(page, path).locator("td.name"), page.locator(".memory td", has_text=path)):
        expect(name).to_contain_text(path)
        assert name.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        assert name.bounding_box()["x"] + name.bounding_box()["width"] < width
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_names_stay_in_sight_and_sideways_scrolling_stays(page):
    result = timed_profile([{"Linear_0": 1}])
    show(page, as_ranks(result, result), width=390)
    name = row(page, "Linear_0").locator("td.name")
    left = name.bounding_box()["x"]
    page.locator(".table .scroll").evaluate("box => box.scrollLeft = 60")
    assert name.bounding_box()["x"] == left
    page.get_by_role("button", name="Total").dispatch_event("click")
    assert scrolled(page) == [60, 0]
    page.get_by_label("Rank").select_option("1")  # New data, as with a new sample.
    assert scrolled(page) == [60, 0]


def test_the_peak_is_the_highest_and_its_chart_is_of_that_step(page):
    show(page, with_peaks(7, 22, 6))
    expect(page.locator(".tiles")).to_contain_text("22.0 MiBhighest peak, step 1")
    expect(page.locator(".memory")).to_contain_text("The median peak is 7.00 MiB")
    expect(page.locator(".memory figcaption")).to_have_text("Memory over step 1, which took 10.0 ms")
    expect(page.locator(".memory svg > text")).to_have_text(
        ["0", "22.0 MiB", "Memory in use", "Time into the step", "0", "10.0 ms"]
    )


def test_a_link_to_one_layer_shows_that_layer(page):
    show(page, blocks())
    page.locator(".findings").get_by_role("button", name="blocks.2.up").click()
    expect(page.locator(".detail h2")).to_have_text("blocks.2.up")
    expect(page.locator("tr.selected td.name")).to_have_attribute("title", "blocks.2.up")
    expect(cell(page, "blocks.2.up", "Params")).to_have_text("20")


def test_a_link_to_a_group_shows_the_group_even_when_unfolded(page):
    show(page, blocks(), address="#layers.folded=false&layers.selected=head")
    page.locator(".memory").get_by_role("button", name="blocks.*.up").click()
    expect(page.locator(".detail h2")).to_have_text("blocks.*.up")
    expect(page.locator("tr.selected")).to_have_count(4)


def test_a_search_gives_what_was_asked_for(page):
    show(page, blocks())
    for words, expected in {
        "blocks.3.up": ["blocks.3.up"],
        "blocks.3.up ": ["blocks.3.up"],
        "blocks.*.up": ["blocks.*.up"],
        ".up": ["blocks.*.up"],
        "relu": ["blocks.1.act"],
    }.items():
        page.get_by_label("Search").fill(words)
        assert names(page) == expected, words
    page.get_by_label("Search").fill("blocks.3.up")
    expect(cell(page, "blocks.3.up", "Params")).to_have_text("20")


def test_a_zoomed_chart_has_its_path_and_a_way_back(page):
    show(page, attention_blocks(), address="#layers.folded=false")
    block(page, "Block_1.Attention_1").dblclick()
    expect(page.locator(".block")).to_have_text(["Block_1.Attention_1 2.00 ms"])
    page.get_by_label("Width shows").select_option("backward_ms")
    expect(page.locator(".tree")).to_contain_text("There is none here.")
    page.get_by_role("button", name="Whole step").click()
    page.get_by_label("Width shows").select_option("total_ms")
    expect(block(page, "(idle)")).to_be_visible()


def test_a_sort_or_a_search_starts_at_the_top(page):
    show(page, timed_profile([{f"Linear_{index}": 1 for index in range(100)}]), address="#layers.folded=false")
    for reorder in (page.get_by_role("button", name="Forward").click, lambda: page.get_by_label("Search").fill("lin")):
        page.locator(".table .scroll").evaluate("box => box.scrollTop = 500")
        assert scrolled(page) == [0, 500]
        reorder()
        assert scrolled(page) == [0, 0]


def test_the_history_has_a_title_and_follows_own_costs_only(page):
    trace = Trace()
    for step, start in enumerate((0, 5000)):
        trace.step(step, start, start + 5000)
        trace.layer("Block_0", start, start + 5000)
        trace.layer("Linear_0", start, start + 3000)
        trace.op("aten::relu", start, start + 3000, [[8]])
    show(page, trace.load(), address="#layers.selected=Block_0")
    title, dots = page.locator(".detail figcaption"), page.locator(".detail circle")
    expect(title).to_have_text("Its time in each sample, with the layers below it")
    expect(dots).to_have_text(["step 0: 5 ms", "step 1: 5 ms"])
    page.get_by_label("Own costs only").check()
    expect(title).to_have_text("Its own time in each sample")
    expect(dots).to_have_text(["step 0: 2 ms", "step 1: 2 ms"])


def test_unfolding_keeps_the_chosen_layer(page):
    show(page, attention_blocks())
    row(page, "Block_*").click()
    page.get_by_label("Fold repeated blocks").uncheck()
    expect(page.locator(".detail h2")).to_have_text("Block_*")
    expect(page.locator("tr.selected td.name")).to_contain_text(["Block_0", "Block_1", "Block_2"])


def test_the_ranks_are_named_and_a_reload_keeps_the_view(page):
    show(page, as_ranks(*(timed_profile([{"Linear_0": ms}]) for ms in (30, 10))))
    expect(page.locator(".step")).to_contain_text("10.0 ms (rank 1) to 30.0 ms (rank 0)")
    page.get_by_label("Rank").select_option("1")
    page.get_by_label("Width shows").select_option("total_flops")
    row(page, "(model)").click()
    page.reload()
    expect(page.locator(".tiles")).to_contain_text("10.0 ms")
    expect(page.get_by_label("Width shows")).to_have_value("total_flops")
    expect(page.locator(".detail h2")).to_have_text("(model)")


def test_an_address_from_another_profile_shows_the_usual_view(page):
    wrong = "&".join(f"layers.{key}=%zz" for key in ("rank", "measure", "sort", "selected", "zoom"))
    show(page, attention_blocks(), address=f"#{wrong}")
    expect(page.locator(".detail h2")).to_have_text("Block_*.Attention_*")
    expect(block(page, "step")).to_be_visible()


def stalled_run():
    """Step 20 of 30 sleeps for 0.3 s in `pause`, and so do the next two. Then one batch is validated."""
    model, clock = named(pause=Sleep(0), head=nn.Linear(4, 1)), FakeClock()
    recorder = Recorder(model, at_steps=[3], summary=False)
    recorder._engine.now = clock
    with recorder:
        for step in range(30):
            model.pause.seconds = 0.3 * (20 <= step <= 22)
            with recorder.step():
                clock.spend(1 + round(1000 * model.pause.seconds))
                model(torch.ones(2, 4)).sum().backward()
        for _ in range(2):
            with recorder.step("validate"), torch.no_grad():
                model(torch.ones(7, 4))
    return recorder.profile


def test_a_click_on_the_curve_shows_that_step(page):
    show(page, stalled_run())
    page.get_by_role("button", name="slow step 21").click()
    expect(page.locator(".chosen-step tbody tr").first).to_contain_text(re.compile(r"^pause[3-9]\d\d ms"))
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page.locator(".chosen-step")).to_contain_text(re.compile("Step 20 took 3.*not sampled"))
    page.reload()
    expect(page.get_by_role("button", name="slow step 20")).to_have_attribute("aria-pressed", "true")
    page.get_by_label("Stage").select_option("validate")
    row(page, "head").click()
    expect(page.locator(".detail")).to_contain_text("7x4 → 7x1")


def test_lines_of_code_lead_to_their_layer(page):
    model = named(pause=Sleep(0.05), head=nn.Linear(4, 1))
    show(page, record(model, lambda: model(torch.ones(2, 4)).sum()))
    expect(page.locator(".run tbody tr").first).to_contain_text(re.compile(r"^support\.py:\d+forwardpause~"))


def test_the_roofline_leads_to_a_layer(page):
    model = named(wide=nn.Linear(512, 512), relu=nn.ReLU())
    show(page, record(model, lambda: model(torch.ones(512, 512)).sum()), width=390)
    wide, relu = (page.locator(f'.roofline circle[aria-label^="{name}:"]') for name in ("wide", "relu"))
    assert wide.bounding_box()["x"] > relu.bounding_box()["x"]
    relu.click()
    expect(page.locator(".detail h2")).to_have_text("relu")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_planner_follows_the_batch_size_and_the_budget(page):
    # 32 KiB of weights, and 8 KiB and 32 bytes an example.
    model, batch = nn.Sequential(nn.Linear(8, 1024, bias=False), nn.Tanh()), torch.ones(16, 8)
    show(page, record(model, lambda: model(batch).sum()))
    planner = page.locator(".planner")
    expect(planner).to_contain_text("none161 KiB")
    planner.get_by_label("Unit").select_option("MiB")
    planner.get_by_label("Memory budget").fill("0.17")
    expect(planner.locator("tbody tr").first).to_contain_text("none17161 KiByes")
    planner.get_by_label("Batch size").fill("20")
    expect(planner.locator("tbody tr").first).to_contain_text("none17193 KiBno")
    planner.get_by_label("Batch size").fill("2.5")
    expect(planner).to_contain_text("a whole batch size")


def test_without_a_plan_the_planner_says_why(page):
    show(page, with_peaks(7))
    expect(page.locator(".planner")).to_contain_text("a trace file does not say")
    expect(page.get_by_label("Memory budget")).to_be_hidden()


def test_the_page_follows_its_address_and_the_back_button(page):
    show(page, as_ranks(*(timed_profile([{"Linear_0": ms, "Tanh_0": 1}]) for ms in (30, 10))))
    row(page, "Tanh_0").click()
    page.get_by_label("Rank").select_option("1")
    page.go_back()
    expect(page.locator(".step h2")).to_contain_text("mean of 2 ranks")
    page.go_back()
    expect(page.locator(".detail h2")).to_have_text("Linear_0")
    page.evaluate("location.hash = 'layers.search=tanh&layers.rank=7'")
    expect(page.get_by_role("status")).to_contain_text('no rank "7"')
    expect(page.get_by_label("Search")).to_have_value("tanh")
    assert names(page) == ["Tanh_0"]


def test_whatever_has_the_focus_keeps_it_through_a_redraw(page):
    show(page, stalled_run(), address="#layers.step=21&layers.budget=1")
    lost = page.evaluate("""() => {
        const all = () => [...document.querySelectorAll("button, input, select, [role=button]")];
        return all().flatMap((_, at) => {
            all()[at].focus();
            if (document.activeElement !== all()[at]) return [];  // It is hidden.
            dispatchEvent(new HashChangeEvent("hashchange"));
            return document.activeElement === all()[at] ? [] : [all()[at].outerHTML];
        });
    }""")
    assert lost == []


def test_a_very_deep_name_stays_in_sight_and_controls_suit_a_finger(page):
    model = named(deepest=nn.Linear(4, 4))
    for _ in range(50):
        model = named(inner=model)
    show(page, record(model, lambda: model(torch.ones(2, 4)).sum()), width=390)
    box = page.locator(".pick", has_text="deepest").bounding_box()
    assert box["x"] + box["width"] < 300
    controls = page.locator("input:visible, select:visible, .opener:is(button), th button").all()
    assert min(min(each.bounding_box()[side] for side in ("width", "height")) for each in controls) >= 24


def test_dots_that_hide_each_other_can_each_be_chosen(page):
    model = named(first=nn.Linear(256, 256), second=nn.Linear(256, 256), third=nn.Linear(256, 256))
    result = with_times(record(model, lambda: model(torch.ones(256, 256)).sum()), forward=1, backward=1)
    show(page, result, address="#layers.selected=third")
    page.locator(".roofline li").get_by_role("button", name="second:").click()
    expect(page.locator(".detail h2")).to_have_text("second")
