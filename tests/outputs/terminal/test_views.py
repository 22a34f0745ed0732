import pytest
import rich
import torch
from rich.cells import cell_len
from torch import nn

from lightning_layerprof import LayerProfiler, load, profile
from tests.outputs.terminal.test_summary import GOLDEN
from tests.support import HOSTILE_NAMES, Net, hostile_model, loader, named, record, succeeds, trainer_with


@pytest.fixture(autouse=True)
def _eighty_columns(monkeypatch):
    monkeypatch.setattr(rich, "_console", None)


def test_the_summary_has_each_part_at_80_columns(capsys):
    # A saved run of `workloads.llama`. In a live one, the machine's load decides the rows and the findings.
    load(GOLDEN / "llama.json.gz").show()
    lines = capsys.readouterr().out.splitlines()
    assert max(map(cell_len, lines)) <= 80
    for part in ("activation-memory:", "mlp.up_proj Linear x4", "All steps ", "ideal step"):
        assert sum(part in line for line in lines) == 1


def test_the_summary_gives_its_basis_and_its_files(capsys):
    trainer_with(LayerProfiler(2), logger=True).fit(Net(), loader())
    text = " ".join(capsys.readouterr().out.split())
    for part in (
        "Mean of 3 samples, steps 3 to 7",
        "unsampled steps",
        "Files: lightning_logs/version_0",
        "Peak, step ",
        "2 x MACs",
    ):
        assert part in text


@pytest.mark.parametrize("view", ["tree", "table", "flow", "ops"])
def test_names_stay_text(view, capsys):
    rich.get_console().width = 200
    profile(hostile_model(), (1, 4)).show(view)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    for name in HOSTILE_NAMES:
        assert name.replace("\x1b", "\\x1b") in printed


def test_the_views(capsys):
    result = profile(named(block=named(linear=nn.Linear(4, 8)), act=nn.ReLU()), (2, 4))

    def shown(view):
        result.show(view)
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    assert shown("tree")[3][:2] == ["(linear):", "Linear"]
    assert [line[:3] for line in shown("flow")[3:5]] == [["linear", "2x4", "2x8"], ["act", "2x8", "2x8"]]
    assert ["aten::linear", "forward", "1", "144"] in [line[:3] + line[-1:] for line in shown("ops")]


def test_many_columns_go_into_blocks_and_none_is_cut(capsys):
    table = profile(nn.Linear(4, 8), (2, 4)).table()
    table.select(*table.rows[0]).show()
    printed = capsys.readouterr().out
    assert max(map(cell_len, printed.splitlines())) <= 80
    assert set(table.rows[0]) <= set(printed.split())


def test_a_log_that_is_only_ascii():
    model = hostile_model()
    record(model, lambda: model(torch.ones(4)).sum()).save("saved.json")
    script = (
        "import lightning_layerprof; saved = lightning_layerprof.load('saved.json'); saved.show(); saved.show('table')"
    )
    printed = succeeds("-c", script, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "\\u5c42" in printed
    assert "##" in printed
