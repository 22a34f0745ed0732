from torch import nn

from lightning_layerprof import profile
from lightning_layerprof._analysis.names import readable_name
from tests.support import named, own
from tests.synthetic import attention_blocks


def readings(model):
    result = profile(model, (1, 2), repeat=1)
    return {name: readable_name(result._all, name) for name in own(result, "group") if not name.startswith("(")}


def test_a_name_is_the_one_that_named_modules_gives():
    assert readings(named(model=named(body=nn.Linear(2, 2), head=nn.Tanh()))) == {
        "": "(model)",
        "model": "model",
        "model.body": "model.body",
        "model.head": "model.head",
    }


def test_numbers_stand_in_for_a_type_qualifier():
    layers = nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Tanh(), nn.ReLU(), nn.GELU(), nn.ReLU())
    assert readings(named(layers=layers)) == {
        "": "(model)",
        "layers": "layers",
        "layers.*:Tanh": "layers.[0-2]",
        "layers.*:ReLU": "layers.[3,5]",
        "layers.4": "layers.4",
    }


def test_a_child_that_occurs_once_in_each_block_folds_with_it():
    row = own(attention_blocks(), "group")["Block_*.Attention_*"]
    assert (row["count"], row["total_ms"]) == (3, 6)


def test_the_name_of_one_such_child_still_selects_its_group():
    table = attention_blocks().table("group").where(name="Block_*.Attention_1")
    assert [row["name"] for row in table.rows] == ["Block_*.Attention_*"]
