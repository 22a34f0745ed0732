"""The report and the Layers tab, in real Chromium, the tab against a real TensorBoard on loopback."""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from lightning_layerprof import Profile, load, profile
from lightning_layerprof._data.records import FORWARD, integers
from tests.outputs.web.test_view import names
from tests.storage.test_files import FIXTURES
from tests.support import HOSTILE_NAMES, hostile_model, named, record
from tests.synthetic import timed_profile


def trained(pause_ms=20, samples=3, dirpath=None):
    """A real run with planted times: `pause` takes that long between its operators, and all else 10 µs a row."""
    blocks = nn.Sequential(*(named(linear=nn.Linear(4, 4), act=nn.Tanh()) for _ in range(3)))
    model = named(odd=hostile_model(), blocks=blocks, pause=nn.Identity())
    model.pause.spare = nn.Linear(2, 2)
    data = record(model, lambda: model(torch.ones(2, 4)).sum(), samples=samples, dirpath=dirpath)._data

    def timed(sample):
        pause = (sample.model.owner_names.index("pause"), FORWARD)
        rows = zip(sample.work["owner"], sample.work["phase"], strict=True)
        ns = integers(10**6 * pause_ms if row == pause else 10_000 for row in rows)
        return replace(sample, work={**sample.work, "ns": ns}, facts=replace(sample.facts, cpu_percent=100))

    result = Profile(replace(data, samples=tuple(map(timed, data.samples))))
    if dirpath:
        result.save(f"{dirpath}/layerprof.json")
    return result


def explore(view):
    expect(view.locator(".step h2")).to_have_text("One step of Sequential")
    expect(view.locator(".findings")).to_contain_text("no-gradient")
    expect(view.locator(".memory svg rect").first).to_be_attached()
    assert names(view)[:2] == ["(model)", "pause"]
    assert {f"odd.{name}" for name in HOSTILE_NAMES} <= set(names(view))
    assert view.locator("main img, main script, .layers b").count() == 0

    view.get_by_role("button", name="Params").click()
    assert names(view)[1] == "odd"
    view.locator('td[title="odd"] .opener').click()
    assert "odd.<b>" not in names(view)

    view.get_by_label("Search").fill("tanh")
    assert names(view) == ["blocks.*.act"]
    view.get_by_label("Fold repeated blocks").uncheck()
    assert names(view) == ["blocks.0.act", "blocks.1.act", "blocks.2.act"]
    view.locator('td[title="blocks.1.act"]').click()
    for text in ("blocks.1.act", "2x4 → 2x4", "tanh_backward"):
        expect(view.locator(".detail")).to_contain_text(text)
    assert view.locator(".detail circle").count() == 3

    view.get_by_label("Width shows").select_option("forward_flops")
    block = view.locator('.block[title^="blocks:"]')
    assert block.get_attribute("title").startswith(f"blocks: {3 * (2 * 32 + 8 + 8)},")
    block.dblclick()
    expect(view.locator('.block[title^="odd:"]')).to_have_count(0)


def background(view):
    return view.locator("section").first.evaluate("element => getComputedStyle(element).backgroundColor")


def test_the_report(page):
    trained(pause_ms=70).save("report.html", baseline=trained())
    page.goto(Path("report.html").absolute().as_uri())
    explore(page)
    expect(page.locator(".changes tr", has_text="pause").first).to_contain_text("slower")
    assert background(page) == "rgb(255, 255, 255)"
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_class("dark")
    assert background(page) == "rgb(42, 45, 51)"


def test_a_large_model_makes_few_elements(page):
    profile(nn.Sequential(*(nn.Tanh() for _ in range(5000))), (1,), warmup=0, repeat=1).save("report.html")
    page.goto(Path("report.html").absolute().as_uri())
    page.get_by_label("Fold repeated blocks").uncheck()
    assert page.locator("main *").count() < 8000
    page.get_by_label("Search").fill("4999")
    assert names(page) == ["4999"]


@contextlib.contextmanager
def tensorboard(*arguments):
    command = [sys.executable, "-m", "tensorboard.main", "--host", "127.0.0.1", "--port", "0", "--reload_interval", "1"]
    with subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(match[0] for line in process.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+/", line)))
        finally:
            process.terminate()


def open_tab(page, address, runs):
    has_runs = lambda: len(page.request.get(f"{address}data/plugin/layerprof/runs").json()) == runs  # noqa: E731
    assert any(has_runs() or page.wait_for_timeout(500) for _ in range(120))
    page.goto(address)
    page.get_by_text("Layers", exact=True).first.click()
    return page.frame_locator("iframe")


@pytest.mark.parametrize(
    "arguments", [("--logdir", "logs", "--load_fast", "auto"), ("--logdir_spec", "named:logs", "--load_fast", "false")]
)
def test_the_tab(page, arguments):
    prefix = "named/" * ("--logdir_spec" in arguments)
    trained(dirpath="logs/ranks")
    load(FIXTURES / "version1.json").save("logs/ranks/layerprof.json")
    trained(dirpath="logs/before")
    trained(pause_ms=70, dirpath="logs/<b>after")
    with tensorboard(*arguments) as address:
        view = open_tab(page, address, runs=3)
        explore(view)

        view.get_by_label("Baseline").select_option(f"{prefix}before")
        expect(view.locator(".changes tr", has_text="pause").first).to_contain_text("slower")
        trained(samples=4, dirpath="logs/<b>after")
        expect(view.locator(".step")).to_contain_text("Mean of 4 samples")
        expect(view.get_by_label("Search")).to_have_value("tanh")

        view.get_by_label("Run").select_option(f"{prefix}ranks")
        expect(view.locator(".step")).to_contain_text("ranks work")
        view.get_by_label("Rank", exact=True).select_option("1")
        expect(view.locator(".step")).not_to_contain_text("ranks work")

        page.emulate_media(color_scheme="dark")
        page.reload()
        expect(view.locator("html")).to_have_class("dark")
        assert page.request.get(f"{address}data/plugin/layerprof/view?run=../logs/before").status == 400


@pytest.fixture
def tab(page):
    """The runs `before` and `after`, with a step of 10 ms and of 30 ms. The tab shows the newer one."""
    for run, ms in (("before", 10), ("after", 30)):
        with SummaryWriter(f"logs/{run}") as writer:
            writer.add_scalar("loss", 1)
        timed_profile([{"Linear_0": ms}] * 3).save(f"logs/{run}/layerprof.json")
    os.utime("logs/before/layerprof.json", (1e9, 1e9))
    with tensorboard("--logdir", "logs") as address:
        view = open_tab(page, address, runs=2)
        expect(view.locator(".tiles")).to_contain_text("30.0 ms")
        yield view


def test_no_run_shows_under_the_name_of_another_while_tensorboard_is_away(page, tab):
    page.route("**/plugin/layerprof/*", lambda route: route.abort())
    expect(tab.get_by_role("status")).to_contain_text("does not answer")
    expect(tab.locator(".tiles")).to_contain_text("30.0 ms")
    tab.get_by_label("Run").select_option("before")
    expect(tab.locator(".tiles")).to_have_count(0)

    page.unroute("**/plugin/layerprof/*")
    expect(tab.locator(".tiles")).to_contain_text("10.0 ms")
    expect(tab.get_by_role("status")).to_be_empty()


def test_a_reload_keeps_the_run_the_baseline_and_the_view(page, tab):
    tab.get_by_label("Run").select_option("before")
    tab.get_by_label("Baseline").select_option("after")
    tab.get_by_label("Search").fill("a=b & c+d")
    for title in ("Scalars", "Layers"):  # TensorBoard rewrites the address for each of its tabs.
        page.get_by_role("tab", name=title).click()
    expect(page).to_have_url(re.compile(r"#layerprof.*layers\.search"))
    page.reload()
    expect(tab.locator(".changes tr", has_text="(step)")).to_contain_text("faster30.0 ms10.0 ms")
    for label, value in (("Run", "before"), ("Baseline", "after"), ("Search", "a=b & c+d")):
        expect(tab.get_by_label(label, exact=True)).to_have_value(value)


def test_a_new_sample_leaves_an_open_dropdown_alone(tab):
    baseline = tab.get_by_label("Baseline")
    baseline.click()
    option = baseline.locator("option").last.element_handle()
    timed_profile([{"Linear_0": 30}] * 4).save("logs/after/layerprof.json")
    expect(tab.locator(".step")).to_contain_text("Mean of 4 samples")
    expect(baseline).to_be_focused()
    assert option.evaluate("option => option.isConnected")


def test_a_request_that_is_never_answered_is_noticed(page, tab):
    held = []
    page.route("**/plugin/layerprof/runs", lambda route: held.append(route))
    expect(tab.get_by_role("status")).to_contain_text("Still waiting")
    assert len(held) == 1
    held[0].continue_()
    page.unroute("**/plugin/layerprof/runs")
    expect(tab.get_by_role("status")).to_be_empty()


def test_the_tab_follows_the_address_and_names_a_missing_run(page, tab):
    tab.get_by_label("Run", exact=True).select_option("before")
    expect(tab.locator(".tiles")).to_contain_text("10.0 ms")
    page.go_back()
    expect(tab.locator(".tiles")).to_contain_text("30.0 ms")
    page.evaluate("location.hash = 'layerprof&layers.run=gone'")
    expect(tab.locator("main")).to_contain_text('names the run "gone"')
