"""The README and the manual run, link to what exists, and show what the code and the stored results say."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import tables
from lightning_fax.cli import FaXCLI
from lightning_fax.recipes import Classifier
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = [
    "",
    ".focus",
    ".schedules",
    ".objectives",
    ".sampling",
    ".functional",
    ".cli",
    ".plots",
    ".recipes",
]


class Model(Classifier):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.Flatten(), nn.Linear(18, 3)))


class Images(LightningDataModule):
    class_names = ("nevus", "keratosis", "melanoma")

    def train_dataloader(self, seed=0):
        images = torch.rand(12, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
        return DataLoader(TensorDataset(images, torch.arange(12) % 3), 12)

    def val_dataloader(self):
        return self.train_dataloader(1)

    def test_dataloader(self):
        return self.train_dataloader(2)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
@pytest.mark.slow
def test_python_examples_run(page, short_searches):
    names = {"Model": Model, "model": Model(), "data": Images()}
    for block in blocks(page, "python"):
        before = next(names["model"].parameters()).detach().clone()
        shortened = block.replace("max_epochs=10", "max_epochs=2")
        exec(compile(shortened, page.name, "exec"), names)
        if "AlphaScheduler(" in block and ".fit(model, data)" in block:
            assert not torch.equal(next(names["model"].parameters()).cpu(), before.cpu())


@pages_with("yaml")
@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter", "ignore:No round met")
@pytest.mark.slow
def test_yaml_examples_run(page):
    torch.save(Model().state_dict(), "trained.ckpt")
    for block in blocks(page, "yaml"):
        Path("run.yaml").write_text(block)
        cli = FaXCLI(
            Model,
            Images,
            args=["fit", "--config=run.yaml", "--trainer.max_epochs=2", "--trainer.devices=1"],
        )
        assert type(cli.datamodule).__name__.lower() == f"{block.partition(':')[0]}datamodule"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_point_at_what_exists(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(
        r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    ):
        if path.startswith("https://"):  # tests reach no network
            continue
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert f"::: {anchor}\n" in target.read_text("utf-8") or anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
    files = re.findall(r"configs/[\w/.]*\w", text)
    assert [name for name in files if not (ROOT / name).exists()] == []
    modules = set(re.findall(r"benchmarks\.\w+", text)) - {"benchmarks.NAME"}
    assert [name for name in modules if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_tables_are_those_of_the_stored_results(page):
    assert tables.filled(page.read_text("utf-8")) == page.read_text("utf-8"), (
        "run `python -m benchmarks.tables`"
    )


@pytest.mark.parametrize("suffix", MODULES)
def test_every_public_name_is_in_the_reference_with_its_arguments_and_an_example(suffix):
    module = importlib.import_module(f"lightning_fax{suffix}")
    built = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").glob("*.md"))
    for name in module.__all__:
        if inspect.ismodule(found := getattr(module, name)):
            continue
        assert f"::: {module.__name__}.{name}\n" in built, name
        assert ">>>" in found.__doc__ and (
            inspect.isclass(found) or "Returns:" in found.__doc__
        ), name
        arguments = [
            argument for argument in inspect.signature(found).parameters if argument != "details"
        ]
        assert [argument for argument in arguments if f"{argument}:" not in found.__doc__] == [], (
            name
        )
