"""`classify` and `export`, on a network so small that ONNX export takes a moment."""

import csv
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torchvision import models

from lightning_fax import SelMixDataModule, SelMixFineTune
from lightning_fax._commands import export_formats, trained
from lightning_fax._util.files import check_output
from lightning_fax._util.own_files import TUNED_CHECKPOINT
from lightning_fax.recipes import ImageClassifier, ImageFolders, ImageTable, MaskedImages
from tests.commands.test_cli import command
from tests.recipes.files import class_folders, masked_folder, noise, save
from tests.support import ROOT, trainer

CLASSES = {"=red()": 10, "green, pale": 8, "синий": 6}


@pytest.fixture(autouse=True)
def run(isolated, monkeypatch):
    def small(name, weights):
        return nn.Sequential(
            nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), nn.Linear(36, 2)
        )

    monkeypatch.setattr(models, "get_model", small)
    class_folders("photos", CLASSES)
    return lambda *arguments: command(monkeypatch, *arguments)


def fitted(data=None, model=None, **saving):
    model, fit = model or ImageClassifier(), trainer()
    fit.fit(model, data or ImageFolders("photos", image_size=8, batch_size=4))
    fit.save_checkpoint("model.ckpt", **saving)
    return model.eval()


def rewrite(change):
    checkpoint = torch.load("model.ckpt")
    change(checkpoint)
    torch.save(checkpoint, "model.ckpt")


def as_version_1(checkpoint):
    kept = {
        name: checkpoint["ImageClassifier"][name]
        for name in ("architecture", "class_names", "covariate_size")
    }
    checkpoint["ImageClassifier"] = {"format_version": 1, **kept}


def table(path="predictions.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def from_the_manual():
    """Return the manual's function, which runs `model.onnx` without torch."""
    names = {}
    exec(
        re.search(
            r"```py\n(import json.*?)```", (ROOT / "docs/images.md").read_text("utf-8"), re.DOTALL
        )[1],
        names,
    )
    return names


@pytest.mark.parametrize("form", ["whole", "weights only", "version 1"])
def test_classify_gives_the_scores_of_the_models_own_test_loader(run, form):
    shape = {"image_size": 8, "resize": "crop" if form == "version 1" else None}
    model = fitted(ImageFolders("photos", **shape), weights_only=form == "weights only")
    if form == "version 1":
        rewrite(as_version_1)
    run(
        "classify",
        "model.ckpt",
        "photos",
        "--batch_size=5",
        f"--num_workers={int(form == 'whole')}",
    )
    data = ImageFolders(test="photos", **shape)
    data.class_names = model.class_names
    ((images, _),), (header, *rows) = data.test_dataloader(), table()
    expected = model(images).softmax(1)
    assert header == ["file", "class", "'=red()", "green, pale", "синий"]
    assert [row[0] for row in rows] == [
        name.replace("=", "'=") for name in data.test_dataloader().dataset.names
    ]
    assert [row[1] for row in rows] == [header[2 + k] for k in expected.argmax(1)]
    assert torch.allclose(
        torch.tensor([list(map(float, row[2:])) for row in rows]), expected, atol=1e-5
    )


def test_what_cannot_be_read_gets_a_row_and_the_rest_is_classified(run, monkeypatch, capsys):
    fitted()
    for name in ("a.png", "closed/b.png", "cut.png", "deep/er/c.JPG"):
        save(f"new/{name}", noise(0))
    save("new/strip.png", noise(0, (1, 3000)))
    Path("new/cut.png").write_bytes(Path("new/cut.png").read_bytes()[:200])
    Path("new/empty.jpg").touch()
    Path("new/notes.txt").touch()
    Path("new/link.png").symlink_to("gone.png")

    def listdir(path, real=os.listdir):
        if Path(path).name == "closed":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    run("classify", "model.ckpt", "new", "--out", "tables/new.csv")
    rows = table("tables/new.csv")[1:]
    assert [row[0] for row in rows if all(row)] == ["a.png", "deep/er/c.JPG", "strip.png"]
    unreadable = [
        row[0] for row in rows if row[1].startswith("unreadable: ") and row[2:] == [""] * 3
    ]
    assert unreadable == ["cut.png", "empty.jpg", "link.png", "closed/"]
    assert "Could not read 4 more" in capsys.readouterr().err


def test_an_interrupted_run_keeps_the_earlier_table(run, monkeypatch):
    def interrupt(_, planes):
        if len(planes) > 1:  # past the check of the image size
            raise KeyboardInterrupt
        return planes.flatten(1)

    fitted()
    run("classify", "model.ckpt", "photos")
    earlier = table()
    monkeypatch.setattr(nn.Flatten, "forward", interrupt)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run("classify", "model.ckpt", "photos")
    assert (sorted(os.listdir()), table()) == (
        ["model.ckpt", "photos", "predictions.csv"],
        earlier,
    )


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
@pytest.mark.slow
def test_an_export_takes_any_batch_and_a_covariate(run, suffix):
    masked_folder("plants")
    model = fitted(
        MaskedImages("plants", covariate="age", covariate_size=12, masks=False, image_size=8)
    )
    run("export", "model.ckpt", f"--out=model.{suffix}")
    check_output(f"model.{suffix}")  # a second export may replace it
    images, ages = torch.rand(7, 3, 8, 8), torch.eye(12)[5:]
    if suffix == "onnx":
        manual = from_the_manual()
        found, session = manual["metadata"], manual["session"]
        assert [given.shape for given in session.get_inputs()] == [
            ["batch", 3, 8, 8],
            ["batch", 12],
        ]
        logits = torch.tensor(
            session.run(["logits"], {"images": images.numpy(), "covariate": ages.numpy()})[0]
        )
    else:
        found = {"class_names": "", "preprocessing": ""}
        logits = torch.export.load("model.pt2", extra_files=found).module()(images, ages)
    assert torch.allclose(logits, model(images, ages), atol=1e-5)
    assert str(ROOT).encode() not in Path(f"model.{suffix}").read_bytes()
    assert torch.__path__[0].encode() not in Path(f"model.{suffix}").read_bytes()
    assert json.loads(found["class_names"]) == ["flétri", "sain"]
    assert json.loads(found["preprocessing"])["image_size"] == 8
    with pytest.raises(SystemExit, match="needs a covariate"):
        run("classify", "model.ckpt", "photos")


def test_an_export_with_other_logits_is_not_kept(run, monkeypatch):
    fitted()
    traced = export_formats.traced
    monkeypatch.setattr(
        export_formats,
        "traced",
        lambda network, inputs: traced(nn.Sequential(network, nn.Tanh()), inputs),
    )
    with pytest.raises(SystemExit, match="logits differ"):
        run("export", "model.ckpt", "--out=model.pt2")
    assert sorted(os.listdir()) == ["model.ckpt", "photos"]


@pytest.mark.parametrize(
    ("arguments", "change", "message"),
    [
        ("classify model.ckpt photos --out model.ckpt", None, "also an input"),
        ("classify model.ckpt photos --out photos/синий/0.png", None, "an image's name"),
        ("classify other.ckpt photos --out model.ckpt", None, "would be lost"),
        ("classify model.ckpt photos --out table.xlsx", None, "writes no .xlsx files"),
        ("classify model.ckpt photos --out results/", None, "is a folder"),
        ("classify model.ckpt nowhere", None, "no folder 'nowhere'"),
        ("classify photos model.ckpt", None, "is 'photos', but there is no such file"),
        ("classify photos/синий/0.png photos", None, "another kind of file"),
        ("classify model.ckpt photos --accelerator abacus", None, "not available"),
        ("classify model.ckpt photos", lambda c: c.pop("ImageClassifier"), "not from a plain"),
        (
            "classify model.ckpt photos",
            lambda c: c["state_dict"]["network.head.bias"].fill_(torch.nan),
            "diverged",
        ),
        (
            "classify model.ckpt photos",
            lambda c: (as_version_1(c), c.pop("ImageFolders")),
            "give their side",
        ),
        ("export model.ckpt --image_size 20", None, "takes no images of 20 pixels"),
        ("export model.ckpt --out model.ckpt", None, "also an input"),
        ("export model.ckpt --out model.tflite", None, "has no known file ending"),
    ],
)
@pytest.mark.slow
def test_a_mistake_takes_one_line_and_writes_nothing(run, arguments, change, message):
    fitted()
    rewrite(change or len)
    with pytest.raises(SystemExit, match=rf"\AError: .*{message}.*\Z"):
        run(*arguments.split())
    assert sorted(os.listdir()) == ["model.ckpt", "photos"]


SMALL = "--model=lightning_fax.recipes.ImageClassifier --data=lightning_fax.recipes.ImageFolders --data.train=photos"
SMALL += " --data.image_size=8 --trainer.accelerator=cpu --trainer.logger=false"


@pytest.mark.parametrize(
    "arguments",
    [
        "classify model.ckpt photos --out mine.csv",
        "export model.ckpt --out mine.pt2",
        "export model.ckpt --out mine.onnx",
        f"compare {SMALL} --ckpt_path model.ckpt --save mine.ckpt",
        f"compare {SMALL} --ckpt_path model.ckpt --out mine.html",
        f"audit {SMALL} --ckpt_path model.ckpt --out mine.html",
        f"preview {SMALL} --out mine.png",
    ],
    ids=lambda arguments: f"{arguments.split()[0]} {arguments.split()[-1]}",
)
def test_a_command_refuses_a_users_file_before_it_starts(run, arguments):
    torch.save({"state_dict": {}}, "model.ckpt")  # any work with it would fail
    mine = Path(arguments.split()[-1])
    mine.write_text("file,class\n0.png,cat\n")
    with pytest.raises(SystemExit, match=f"{mine} exists and would be lost"):
        run(*arguments.split())
    assert mine.read_text() == "file,class\n0.png,cat\n"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_first_release_checkpoint_with_an_empty_class_resumes_fine_tunes_and_compares(
    run, monkeypatch
):
    Path("photos/empty").mkdir()
    names = sorted([*CLASSES, "empty"])
    with monkeypatch.context() as patch:  # the first release took every folder for a class
        patch.setattr(
            ImageFolders, "setup", lambda self, stage: setattr(self, "class_names", names)
        )
        fitted(ImageFolders("photos", image_size=8, val_share=0.4, stable_split=False))
    rewrite(
        lambda c: (
            as_version_1(c),
            c["ImageFolders"].pop("contents"),
            c["ImageFolders"].update(format_version=1),
        )
    )
    before = torch.load("model.ckpt")["state_dict"]["network.head.weight"]
    selmix = SelMixFineTune(init_from="model.ckpt", verbose=False)
    for callbacks, path in (([], "model.ckpt"), ([selmix], None)):
        model, data = ImageClassifier(), ImageFolders("photos", image_size=8)
        fit = trainer(*callbacks, max_epochs=torch.load("model.ckpt")["epoch"] + 2)
        fit.fit(
            model, SelMixDataModule(data, steps_per_epoch=1) if callbacks else data, ckpt_path=path
        )
        assert model.class_names == data.class_names == names
        assert set(data.train_dataloader().dataset.dataset.targets) == {0, 2, 3}
        assert any(
            weight is model.network.head.weight
            for weight in fit.optimizers[0].param_groups[0]["params"]
        )
        assert torch.allclose(model.network.head.weight, before, atol=0.1)
    run("compare", *SMALL.split(), "--ckpt_path=model.ckpt", "--save=tuned.ckpt")
    assert trained.load(Path("tuned.ckpt"), None).class_names == names


@pytest.mark.filterwarnings("ignore")
def test_compare_saves_the_size_that_it_tuned_at_and_the_page_counts_trained_images(run):
    fitted(ImageFolders("photos", image_size=8, val_share=0.4, stable_split=False))
    given = [*SMALL.split(), "--ckpt_path=model.ckpt"]
    run("compare", *given, "--data.image_size=7", "--methods=refit", "--save=tuned.ckpt")
    assert trained.load(Path("tuned.ckpt"), None).image_size == 7
    check_output("tuned.ckpt", kind=TUNED_CHECKPOINT)
    run("report", *given, "--data.test=photos")
    assert "20 of the 24 `test` images are left out" in Path("report.html").read_text("utf-8")


def test_a_first_release_googlenet_is_not_run_on_a_guess(run, monkeypatch):
    fitted()
    monkeypatch.setattr(nn.Sequential, "transform_input", False, raising=False)
    assert trained.load(Path("model.ckpt"), None).network.backbone.transform_input
    rewrite(as_version_1)
    with pytest.raises(SystemExit, match=r"whether its .* was pretrained"):
        run("classify", "model.ckpt", "photos")


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_training_classify_and_the_manual_prepare_an_image_alike(run, resize):
    model, drawing = (
        fitted(ImageFolders("photos", image_size=8, resize=resize)),
        noise(5, (48, 12)),
    )
    save("new/синий/tall.png", np.dstack([drawing, 255 * (drawing[..., 0] > 99)]).astype("uint8"))
    run("classify", "model.ckpt", "new")
    run("export", "model.ckpt", "--out=model.pt2")
    data = ImageFolders("photos", test="new", image_size=8, resize=resize)
    data.setup("test")
    ((images, _),), found = data.test_dataloader(), {"preprocessing": ""}
    assert list(map(float, table()[1][2:])) == pytest.approx(
        model(images).softmax(1)[0].tolist(), abs=1e-5
    )
    torch.export.load("model.pt2", extra_files=found)
    names = {}
    exec(
        re.search(
            r"```py\n(import json.*?)\nsession",
            (ROOT / "docs/images.md").read_text("utf-8"),
            re.DOTALL,
        )[1],
        names,
    )
    pixels = names["prepare"]("new/синий/tall.png", json.loads(found["preprocessing"]))
    assert torch.allclose(torch.tensor(pixels), images, atol=0.01)


def test_classify_counts_the_images_that_its_crop_cuts(run):
    fitted(ImageFolders("photos", image_size=8, resize="crop"))
    save("photos/tall.png", noise(0, (48, 12)))
    with pytest.warns(UserWarning, match="1 of the images are so tall or wide"):
        run("classify", "model.ckpt", "photos")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_in_the_second_week_the_first_model_and_its_split_are_kept(run):
    def splits(checkpoint):
        return {
            name: set(keys.tolist())
            for name, keys in torch.load(checkpoint)["ImageFolders"]["splits"].items()
        }

    fit = [
        "fit",
        f"--config={ROOT}/configs/image_folder/train.yaml",
        "--data.train=many",
        "--data.image_size=8",
    ]
    fit += [
        "--data.num_workers=0",
        "--trainer.accelerator=cpu",
        "--trainer.max_epochs=2",
        "--trainer.limit_val_batches=0",
    ]
    first, second = Path("runs/image_folder/plain.ckpt"), Path("runs/image_folder/plain-v1.ckpt")
    class_folders("many", {"ant": 40, "bee": 40})
    run(*fit)
    saved = first.read_bytes()
    class_folders("many", {"ant": 50, "bee": 45})
    run(*fit)
    assert first.read_bytes() == saved
    assert all(keys and keys <= splits(second)[name] for name, keys in splits(first).items())
    with pytest.warns(UserWarning, match=r"A later run saved .*plain-v1\.ckpt"):
        run("classify", first, "many")


def test_a_tsv_table_has_tabs(run):
    fitted()
    run("classify", "model.ckpt", "photos", "--out=table.tsv")
    assert (
        Path("table.tsv").read_text("utf-8-sig").startswith("file\tclass\t'=red()\tgreen, pale\t")
    )


def test_no_column_of_the_table_is_named_twice(run):
    Path("photos/синий").rename("photos/class")
    fitted()
    run("classify", "model.ckpt", "photos")
    assert table()[0] == ["file", "class", "'=red()", "class (score)", "green, pale"]


def test_a_subclass_with_its_own_forward_is_not_run_as_a_plain_one(run):
    class Inverting(ImageClassifier):
        def forward(self, images):
            return super().forward(1 - images)

    fitted(model=Inverting())
    with pytest.raises(SystemExit, match="not from a plain"):
        run("classify", "model.ckpt", "photos")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_from_a_folder_and_its_table_to_a_report_predictions_and_onnx(run, capsys):
    names = {"akiec": 6, "bcc": 6, "bkl": 6, "df": 6, "mel": 12, "nv": 36, "vasc": 6}
    labels = [name for name, lesions in names.items() for _ in range(2 * lesions)]
    rows = ["lesion_id,image_id,dx,sex"]
    for k, name in enumerate(labels):
        colour = [60 * (list(names).index(name) >> bit & 1) for bit in range(3)]
        save(f"data/ham10000/images/ISIC_{k:03}.jpg", (noise(k) // 2 + colour).astype("uint8"))
        rows.append(f"HAM_{k // 2},ISIC_{k:03},{name},{['female', 'male'][k // 2 % 2]}")
    Path("data/ham10000/HAM10000_metadata.csv").write_text("\n".join(rows))
    config = [
        f"--config={ROOT}/configs/ham10000.yaml",
        "--model.architecture=resnet18",
        "--data.image_size=8",
    ]
    config += ["--data.batch_size=8", "--trainer.accelerator=cpu", "--trainer.logger=false"]
    floor = ["--objective=accuracy", "--require=recall[melanoma]>=0.9"]

    run("fit", *config)
    tuning = ["--ckpt_path=runs/ham10000/plain.ckpt", "--methods=offsets,refit"]
    with pytest.raises(SystemExit, match="3"):  # so few lesions cannot confirm the level
        run("compare", *config, *floor, *tuning, "--out=compare.html", "--save=tuned.ckpt")
    capsys.readouterr()
    run("report", *config, "--objective=accuracy", "--ckpt_path=tuned.ckpt")
    run("classify", "tuned.ckpt", "data/ham10000/images")
    run("export", "tuned.ckpt")

    assert all(
        word in Path("compare.html").read_text("utf-8")
        for word in ("offsets", "refit", "melanoma", "female")
    )
    predicted = dict(row[:2] for row in table()[1:])
    assert len(predicted) == len(labels) and len(set(predicted.values())) > 2
    exported = from_the_manual()["classify"]
    assert {name: exported(f"data/ham10000/images/{name}") for name in predicted} == predicted

    data = ImageTable(
        **yaml.safe_load((ROOT / "configs/ham10000.yaml").read_text())["data"]["init_args"]
    )
    data.setup("fit")
    held_out = data.test_dataloader().dataset
    files = held_out.dataset
    hits = [
        predicted[files.names[row]] == data.class_names[files.targets[row]]
        for row in held_out.indices
    ]
    assert f"accuracy: {sum(hits) / len(hits):.3f}" in capsys.readouterr().out
