"""Each answer on the offline page is the one that the command line gives."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from lightning_layerprof import Profile, Recorder, estimate, load
from lightning_layerprof._cli import main
from tests.outputs.web.test_view import blocks, cell, names, show, stalled_run
from tests.support import named, record
from tests.synthetic import as_ranks, timed_profile


@pytest.fixture
def layerprof(capsys, monkeypatch):
    """Runs a command on the saved profile, and returns what it prints with single spaces."""
    monkeypatch.setenv("COLUMNS", "300")

    def run(command, *arguments):
        capsys.readouterr()
        main([command, "profile.json", *map(str, arguments)])
        return " ".join(" ".join(capsys.readouterr()).split())

    return run


def show_saved(page, result, **options):
    result.save("profile.json")
    show(page, load("profile.json"), **options)


def table(view):
    return [row.locator("td").all_text_contents() for row in view.locator("tbody tr").all()]


def deep_model():
    layers = (nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.LayerNorm(256)) for _ in range(4))
    return named(blocks=nn.Sequential(*layers), head=nn.Linear(256, 10))


def on_cpu():
    model, batch = deep_model(), torch.ones(6, 50, 256)
    return record(model, lambda: model(batch).sum(), optimizer=torch.optim.Adam(model.parameters()))


def for_cuda():
    """Its plans go through the model of CUDA's allocator."""
    return estimate(deep_model(), (6, 500, 256), device="cuda")


@pytest.mark.parametrize(
    ("make", "budgets"), [(on_cpu, (20, 53, 64, 700, 24576)), (for_cuda, (900, 1777, 3000, 81920))]
)
def test_the_plans(page, layerprof, make, budgets):
    show_saved(page, make())
    planner = page.locator(".planner")
    planner.get_by_label("Unit").select_option("MiB")
    for budget in budgets:
        for batch in (3, 6, 37):
            planner.get_by_label("Memory budget").fill(str(budget))
            planner.get_by_label("Batch size").fill(str(batch))
            rows = table(planner)
            assert len(rows) > 1
            for layers, largest, peak, verdict, *_ in rows:
                choice = ["--memory", f"{budget}MiB", *["--checkpoint", layers] * (layers != "none")]
                assert f"peaks at {peak}" in layerprof("plan", "--batch-size", batch, *choice[2:])
                if batch == 3:
                    answer = "1 does not fit" if largest == "none" else f"{largest} is the largest"
                    assert layerprof("plan", *choice).startswith(f"A batch of {answer}")
                if layers != "none":
                    printed = layerprof("plan", "--batch-size", batch, *choice)
                    assert ("does not fit" in printed) == verdict.startswith("no")
                    assert f"needs {verdict.partition('needs ')[2]} of the budget" in printed


class Pairs(nn.Module):
    def forward(self, x):
        return (x @ x.T).softmax(-1)


@pytest.mark.parametrize(("last", "size", "reason"), [(Pairs, 64, "grows faster"), (nn.Tanh, 1, "a batch of 1")])
def test_a_plan_is_refused_for_the_same_reason(page, layerprof, last, size, reason):
    model, batch = nn.Sequential(nn.Linear(8, 8), last()), torch.ones(size, 8)
    show_saved(page, record(model, lambda: model(batch).sum()), address="#layers.batch=256&layers.budget=1")
    refusal = page.locator(".planner .note")
    expect(refusal).to_contain_text(reason)
    assert refusal.text_content() in layerprof("plan", "--batch-size", 256)
    assert table(page.locator(".planner"))[0][:4] == ["none", "?", "?", "?"]


def test_a_stall_and_its_line_of_code(page, layerprof):
    show_saved(page, stalled_run())
    assert page.locator(".findings li div").first.text_content() in layerprof("show")
    page.get_by_role("button", name="slow step 21").click()
    line, function, layer, time, _ = table(page.locator('[data-key="table step lines"]'))[0]
    assert line.startswith("support.py:")
    assert f"{line} {function} {layer} {time}" in layerprof("show", "--by", "line", "--step", 21)


class RunsOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = []

    def forward(self, x):
        self.kept.append(torch.ones(2**20))
        if len(self.kept) == 6:
            raise torch.OutOfMemoryError("out of memory")
        return x


@pytest.mark.parametrize("warmup", [3, 100])
def test_the_holders_after_an_error(page, layerprof, warmup):
    model = named(linear=nn.Linear(4, 4), cache=RunsOut())

    def train():
        with Recorder(model, warmup_steps=warmup, dirpath="logs", summary=False) as recorder:
            while True:
                with recorder.step():
                    model(torch.ones(2, 4)).sum().backward()

    with pytest.raises(torch.OutOfMemoryError):
        train()
    load("logs").save("profile.json")
    layerprof("export", "report.html")
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator(".holders tr", has_text=".kept[...]")).to_contain_text("24.0 MiB")
    printed = layerprof("show", "--by", "holder")
    # The terminal shortens the long names of the tiny tensors that libraries hold.
    assert [row for row in table(page.locator(".holders")) if " ".join(row[1:3]) not in printed] == []


def test_two_ranks(page, layerprof):
    first, second = stalled_run()._data, timed_profile([{"Linear_0": 7}] * 4)._data
    ranks = as_ranks(Profile(replace(first, samples=first.samples[:1])), Profile(second))
    show_saved(page, Profile(replace(ranks._data, timing=first.timing)), address="#layers.rank=1")
    expect(page.locator(".step h2")).to_contain_text("rank 1")
    assert f"Linear_0 {cell(page, 'Linear_0', 'Total').text_content()}" in layerprof(
        "show", "--rank", 1, "--columns", "total_ms"
    )
    for part in (".run figcaption", ".run dl", ".planner h2"):
        expect(page.locator(part)).to_contain_text("rank 0")


def test_a_comparison_lists_every_layer_that_changed(page, layerprof):
    before, after = (timed_profile([{f"Linear_{n}": ms for n in range(130)}] * 3) for ms in (2, 9))
    before.save("profile.json")
    after.save("after.json")
    after.save("report.html", baseline=before)
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator(".changes tbody tr")).to_have_count(131)
    printed = json.loads(layerprof("compare", "after.json", "--format", "json"))
    statuses = {row["name"]: row["status"] for row in (printed["step"], *printed["layers"]) if row["change_ms"]}
    assert {name: status for name, status, *_ in table(page.locator(".changes"))} == statuses


def exported(layerprof, *options):
    layerprof("export", "table.csv", *options)
    return [row["name"] for row in csv.DictReader(Path("table.csv").read_text().splitlines())]


def test_the_layer_with_the_most_headroom(page, layerprof):
    show_saved(page, on_cpu(), address="#layers.own=true&layers.folded=false")
    page.get_by_role("button", name="Headroom", exact=True).click()
    assert names(page)[:5] == [
        name or "(model)" for name in exported(layerprof, "--own", "--sort", "headroom_ms", "--top", 5)
    ]


def test_a_search_takes_the_globs_of_the_command_line(page, layerprof):
    show_saved(page, blocks(12), address="#layers.folded=false")
    for glob, count in {
        "*.up": 12,
        "blocks.?.act": 10,
        "blocks.[1-3]": 3,
        "blocks.[!1]*p": 9,
        "*.1*": 9,
        "[": 0,
    }.items():
        page.get_by_label("Search").fill(glob)
        assert sorted(names(page)) == sorted(exported(layerprof, "--name", glob))
        assert len(names(page)) == count


def test_an_estimate_says_so_and_goes_by_flops(page):
    show(page, for_cuda())
    expect(page.locator(".step h2")).to_contain_text("An estimate for")
    expect(page.get_by_label("Width shows")).to_have_value("total_flops")
    assert not re.search(r"\d ms", page.locator("main").inner_text())


def test_the_report_of_a_folder_says_which_run_it_is(page):
    model = nn.Linear(2, 2)
    for _ in range(2):
        record(model, lambda: model(torch.ones(2)).sum(), dirpath="logs")
    main(["export", "logs", "report.html"])
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator("header")).to_contain_text("run_2/layerprof.json, the newest of 2 runs")
