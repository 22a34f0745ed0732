"""Runs the Python of the docs and of the docstrings, and follows the docs' links."""

import doctest
import inspect
import re

import lightning
import pytest
import torch
import transformers

import lightning_layerprof
from lightning_layerprof import Profile, load
from tests.integrations.huggingface.support import Regressor, points
from tests.support import ROOT, Net, every_step, loader, trainer_with

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PUBLIC = [getattr(lightning_layerprof, name) for name in lightning_layerprof.__all__ if not name.startswith("_")]


@pytest.fixture
def names():
    """What the snippets take for granted: a model, its data, and a run that has been profiled."""
    model = Net()
    trainer_with(every_step(dirpath="lightning_logs")).fit(model, loader())
    given = {"model": model, "optimizer": model.configure_optimizers(), "loader": loader(), "torch": torch}
    public = {each.__name__: each for each in PUBLIC}
    return given | public | {"Trainer": lightning.Trainer, "result": load("lightning_logs")}


def run(snippets, names):
    for snippet in snippets:
        if "HFLayerProfiler(" in snippet:
            args = transformers.TrainingArguments("out", max_steps=5, use_cpu=True, report_to=[])
            exec(
                snippet, names | {"Trainer": transformers.Trainer, "model": Regressor(), "args": args, "data": points()}
            )
        else:
            exec(snippet, names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_snippets_run(page, names):
    run(SNIPPET.findall(page.read_text()), names)


@pytest.mark.parametrize("public", [*PUBLIC, Profile.plan], ids=lambda public: public.__name__)
def test_a_docstring_has_an_example_that_runs(public, names):
    examples = doctest.DocTestParser().get_examples(inspect.getdoc(public))
    assert examples
    run(["".join(example.source for example in examples)], names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
