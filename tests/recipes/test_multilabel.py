"""Several labels an image: the table's two forms, the warnings without them, and the commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn
from torchvision import models

from lightning_fax.recipes import ImageFolders, ImageTable
from tests.commands.running import run, write_config
from tests.recipes.files import class_folders, noise, save

COLOURS = ["blue", "green", "red"]


def photos(count):
    """Image i has the colours of the bits of i. Returns the flags."""
    flags = np.arange(count)[:, None] >> np.arange(3) & 1
    for index, row in enumerate(flags):
        tint = noise(index, (1, 1)) // 5  # so that the mean colours of two images differ
        save(
            f"photos/{index:02}.png", (noise(index) // 8 + tint + 160 * row[::-1]).astype(np.uint8)
        )
    return flags


def table(header, cells, **options):
    photos(len(cells))
    rows = [f"{index:02}.png,{cell}" for index, cell in enumerate(cells)]
    Path("labels.csv").write_text("\n".join([f"file,{header}", *rows]), "utf-8")
    data = ImageTable("photos", "labels.csv", val_share=0, test_share=0, image_size=8, **options)
    data.setup("fit")
    return data.class_names, [
        torch.as_tensor(sample[1]).tolist() for sample in data.train_dataloader().dataset
    ]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["cat;dog", "", "dog"], {"label_separator": ";"}),
        (["cat ; dog;", "", "Dog;dog"], {"label_separator": ";"}),
        *(
            ([f'"{both}"', none, "dog"], {"label_separator": separator})
            for separator in ",;"
            for both, none in [
                ("['cat', 'dog']", "[]"),
                ("('cat', 'dog')", "()"),
                ("{'cat', 'dog'}", "set()"),
                ("['cat' 'dog']", "[]"),
                ("[cat, dog]", "{}"),
                ('[""cat"",""dog""]', "[ ]"),
                ('c(""cat"", ""dog"")', "c()"),
                ("[np.str_('cat'), np.str_('dog')]", "[]"),
                ("array(['cat', 'dog'], dtype='<U3')", "[]"),
            ]
        ),
        (["cat\0;dog", "", "\x1b[32mdog\x1b[0m"], {"label_separator": ";"}),
        (["cat  dog", "", "dog"], {"label_separator": " "}),
        (["\"['cat', 'dog']\"", "[]", "['dog']"], {"label_separator": ","}),
        (
            ["cat|dog", "No Finding", "pup"],
            {"label_separator": "|", "rename": {"No Finding": "", "pup": "dog"}},
        ),
    ],
)
def test_a_list_in_one_cell(cells, options):
    assert table("label", cells, **options) == (["cat", "dog"], [[1, 1], [0, 0], [0, 1]])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,1.0", "0,-1", "?,NA"], [[1, 1], [0, -1], [-1, -1]]),
        (["1.000e+00,\uff11", "0E+00,\u22121"], [[1, 1], [0, -1]]),
        (["x,1", ",0", ",1"], [[1, 1], [0, 0], [0, 1]]),
        (["TRUE,yes", "False,no", "0,1"], [[1, 1], [0, 0], [0, 1]]),
        (["x,1", ",", ",X"], [[1, 1], [0, 0], [0, 1]]),
    ],
)
def test_a_column_for_each_label(cells, expected):
    assert table("Cat,dog", cells, label_columns=["cat", "dog"]) == (["cat", "dog"], expected)


def test_a_cell_that_is_no_flag_is_named():
    with pytest.raises(ValueError, match=r"`dog` is '0\.5'"):
        table("cat,dog", ["1,0", "0,0.5"], label_columns=["cat", "dog"])


def test_empty_cells_beside_a_no_must_be_filled_in():
    with pytest.raises(ValueError, match=r"line 3: `dog` is empty.* 0 for absent.*\['dog'\]"):
        table("cat,dog", ["1,0.0", ",", ",1.0"], label_columns=["cat", "dog"])
    with pytest.raises(ValueError, match="line 2: `dog` is empty"):
        table("cat,dog", ["1,", "0,"], label_columns=["cat", "dog"])


@pytest.mark.parametrize(
    ("joined", "separator"),
    [
        *((cell, None) for cell in ("cat;dog", "cat|bird", "cat, dog", "['cat', 'dog']")),
        *((cell, ";") for cell in ("cat, dog", "cat, bird", "cat|dog", "cat dog", "cat/dog")),
    ],
)
def test_joined_labels_are_refused_unless_rename_confirms_them(joined, separator):
    cells = ["cat", "dog", f'"{joined}"']
    with pytest.raises(ValueError, match=r"looks like several labels.*label_separator"):
        table("label", cells, label_separator=separator)
    assert joined in table("label", cells, label_separator=separator, rename={joined: joined})[0]


def test_brackets_in_a_label_stay():
    cells = ["(other)", "mass (left);(a) and (b)", "(a) and (b)"]
    names, _ = table("label", cells, label_separator=";")
    assert names == ["(a) and (b)", "(other)", "mass (left)"]


@pytest.mark.filterwarnings("error")
def test_names_of_several_words_get_none():
    assert (
        len(table("label", ["basal cell carcinoma", "squamous cell carcinoma", "carcinoma"])[0])
        == 3
    )


def test_a_copy_in_two_class_folders_gets_a_warning_that_names_the_option():
    class_folders("photos", {"ant": 4, "bee": 4})
    shutil.copy("photos/ant/0.png", "photos/bee/both.png")
    (data := ImageFolders("photos")).setup("fit")
    with pytest.warns(UserWarning, match="ant/0.png and bee/both.png .*label_separator"):
        data.train_dataloader()


@pytest.mark.slow
def test_the_commands_need_no_python(monkeypatch, capsys):
    def small(name, weights):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))

    monkeypatch.setattr(models, "get_model", small)
    flags = photos(96)
    listed = [";".join(np.array(COLOURS)[row == 1]) for row in flags]
    pd.DataFrame({"file": [f"{index:02}" for index in range(96)], "label": listed}).to_csv(
        "labels.csv", index=False
    )
    options = {
        "images": "photos",
        "table": "labels.csv",
        "label_separator": ";",
        "image_size": 8,
        "val_share": 0.4,
        "stable_split": False,
    }
    write_config(
        {"class_path": "lightning_fax.recipes.ImageClassifier", "init_args": {"lr": 0.5}},
        {"class_path": "lightning_fax.recipes.ImageTable", "init_args": options},
        trainer={"max_epochs": 4, "logger": False},
    )
    assert run("fit", "-c", "run.yaml") == 0
    given = ["-c", "run.yaml", "--ckpt_path", next(Path("checkpoints").iterdir())]
    assert (
        run(
            "compare",
            *given,
            "--require",
            "recall[red]>=0.5",
            "--refer",
            "0.1",
            "--save",
            "tuned.ckpt",
        )
        == 0
    )
    assert "Best for macro F1" in Path("report.html").read_text("utf-8")

    capsys.readouterr()
    assert run("report", "-c", "run.yaml", "--ckpt_path", "tuned.ckpt") == 0
    page = Path("report.html").read_text("utf-8")
    assert "with 3 labels" in page and "Confusion matrix" not in page
    assert "without the referred cases" in page and "describe the rest" in capsys.readouterr().out

    assert run("classify", "tuned.ckpt", "photos") == 0
    found = pd.read_csv("predictions.csv", keep_default_na=False).sort_values("file")
    assert metrics.f1_score(flags, found[COLOURS] > 0.5, average="macro") > 0.95
    assert found.labels.tolist() == [
        ";".join(np.array(COLOURS)[row]) for row in found[COLOURS].to_numpy() > 0.5
    ]
    assert metrics.roc_auc_score(flags[:, 2], found["red (calibrated)"]) > 0.95

    assert run("export", "tuned.ckpt", "--out", "model.pt2") == 0
    metadata = {"multilabel": ""}
    _, probabilities, _ = torch.export.load("model.pt2", extra_files=metadata).module()(
        torch.ones(2, 3, 8, 8)
    )
    assert json.loads(metadata["multilabel"]) and (probabilities > 0.5).all()
