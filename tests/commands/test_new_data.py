"""`audit --new_data`, from a folder of images to the adapted checkpoint."""

import csv
import re
import shlex
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import models
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from lightning_fax.recipes import Classifier
from tests.commands.running import run, write_config
from tests.render.reading import Read

AUDIT = ("audit", "--config", "run.yaml", "--ckpt_path", "model.ckpt", "--max_rows", 2500)


def photos(folder, reds, blue=0):
    """Write 120 images, of which the odd ones are ripe and have the second level of red."""
    for number in range(120):
        colour = torch.tensor([reds[number % 2], 100, blue]) + torch.randint(40, (8, 8, 3))
        file = Path(folder, ("green", "ripe")[number % 2] if blue == 0 else "", f"{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(colour.byte().numpy()).save(file)


def means(*_, **__):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))


def printed_calls(capsys):
    calls = re.findall(r"^lightning-fax (.*)", capsys.readouterr().out, re.MULTILINE)
    return list(map(shlex.split, calls))


@pytest.fixture
def trained(monkeypatch):
    monkeypatch.setattr(models, "get_model", means)
    photos("orchard", (0, 60))
    rows = [f"{number}.png,{('green', 'ripe')[number % 2]}" for number in range(120)]
    for file in Path("orchard").glob("*/*"):
        file.rename(Path("orchard", file.name))
    Path("labels.csv").write_text("\n".join(["file,label", *rows]))
    data = {"images": "orchard", "table": "labels.csv", "image_size": 8, "val_share": 0.6}
    saving = {"dirpath": ".", "filename": "model"}
    write_config(
        {
            "class_path": "lightning_fax.recipes.ImageClassifier",
            "init_args": {"pretrained": False, "optimizer": "adam", "lr": 0.2},
        },
        {"class_path": "lightning_fax.recipes.ImageTable", "init_args": data | {"batch_size": 4}},
        trainer={
            "max_epochs": 3,
            "callbacks": [{"class_path": "ModelCheckpoint", "init_args": saving}],
        },
    )
    assert run("fit", "--config", "run.yaml") == 0


@pytest.mark.slow
def test_the_listed_sample_and_the_printed_call_adapt_the_model(trained, capsys):
    photos("new field", (120, 180), blue=90)  # its files have the names of the training images
    assert run(*AUDIT, "--new_data", "new field") == 0
    (call,) = printed_calls(capsys)
    assert "The new data differs" in Read("audit.html").text["new"]

    table = Path("audit-to-label.csv")
    header, *rows = csv.reader(table.read_text("utf-8-sig").splitlines())
    labelled = [[file, ("green", "ripe")[int(file[:-4]) % 2], split] for file, _, split in rows]
    table.write_text("\n".join(map(",".join, [header, *labelled[:60]])))
    assert run(*call, "--methods", "dfr") == 0
    assert not re.search("left out|not scored", capsys.readouterr().out)

    def accuracy(checkpoint):
        assert run("classify", checkpoint, "new field", "--out", f"{checkpoint}.csv") == 0
        lines = Path(f"{checkpoint}.csv").read_text("utf-8-sig").splitlines()
        found = {Path(row[0]).name: row[1] for row in csv.reader(lines)}
        return sum(found[file] == label for file, label, _ in labelled[60:]) / 60

    assert accuracy("model.ckpt") < 0.6 and accuracy("adapted.ckpt") > 0.9

    # The labels that were written stay, and other class frequencies get a call of their own.
    written = table.read_text()
    photos("market", (0, 60))
    for file in list(Path("market/green").iterdir())[:52]:
        file.unlink()
    assert run(*AUDIT, "--new_data", "market") == 0
    tuning, adapting = printed_calls(capsys)
    assert table.read_text() == written and "--data.table=audit-to-label-2.csv" in adapting
    assert "AtPrior" in tuning[-1] and run(*tuning, "--methods", "offsets") == 0


class Own(Classifier):
    def __init__(self):
        super().__init__(means())


class Folders(LightningDataModule):
    def val_dataloader(self):
        return DataLoader(ImageFolder("orchard", ToTensor()), 40)


class Doubled(Folders):
    def val_dataloader(self):
        return [(2 * images, labels) for images, labels in super().val_dataloader()]


def test_own_data_lends_its_transform_or_is_refused(capsys):
    photos("orchard", (0, 60))
    photos("field", (0, 60), blue=90)
    torch.save(Own().state_dict(), "model.ckpt")
    write_config(f"{__name__}.Own", f"{__name__}.Doubled")
    Path("empty").mkdir()
    assert "holds no images" in run(*AUDIT, "--new_data", "empty")
    assert "cannot prepare images" in run(*AUDIT, "--new_data", "field")
    write_config(f"{__name__}.Own", f"{__name__}.Folders")
    assert run(*AUDIT, "--new_data", "field") == 0
    text = Read("audit.html").text["new"]
    assert "colour" in text and "your DataModule's validation data" in text
