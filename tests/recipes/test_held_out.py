"""Images that were trained on never come back as held-out data in silence."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import models

from lightning_fax import SelMixDataModule, SelMixFineTune, audit, compare, evaluate
from lightning_fax.recipes import ImageClassifier, ImageFolders, ImageTable
from tests.recipes.files import class_folders, noise, save
from tests.support import trainer


@pytest.fixture(autouse=True)
def photos(isolated):
    class_folders("photos", {"a": 20, "b": 20})


def ready(data=None, state=None):
    data = data or ImageFolders("photos", image_size=16)
    data.setup("fit")
    if state:
        data.load_state_dict(state)
    return data


def files(data, split):
    subset = getattr(data, f"{split}_dataloader")().dataset
    return [Path(subset.dataset.files[row]) for row in subset.indices]


def contents(data):
    return [
        {file.read_bytes() for file in files(data, split)} for split in ("train", "val", "test")
    ]


def table(split_of=lambda file: "train", **options):
    rows = [
        f"{f.parent.name}/{f.name},{f.parent.name},{split_of(f)}"
        for f in Path("photos").glob("*/*")
    ]
    Path("table.csv").write_text("\n".join(["file,label,split", *rows]))
    return ImageTable("photos", "table.csv", image_size=16, **options)


def state_of(data, version):
    state = data.state_dict()
    return (
        state
        if version == 2
        else {**{k: v for k, v in state.items() if k != "contents"}, "format_version": 1}
    )


@pytest.mark.filterwarnings("error")
def test_moved_and_renamed_images_keep_their_split():
    before = contents(first := ready())
    Path("photos/a").rename("photos/A")
    for k in range(8):
        Path(f"photos/b/{k}.png").rename(f"photos/A/was b {k}.png")
    assert contents(ready(state=first.state_dict())) == before


def test_a_first_release_checkpoint_holds_out_no_image_that_may_have_been_renamed():
    before = contents(first := ready())
    for k, file in enumerate(files(first, "train")):
        file.rename(f"photos/b/moved {k}.png")
    save("photos/a/new.png", noise(999))
    assert contents(ready(state=state_of(first, 1)))[1:] == before[1:]


@pytest.mark.parametrize("version", [1, 2])
def test_a_given_split_is_held_against_the_checkpoint(version):
    trained, state = files(first := ready(), "train"), state_of(first, version)
    for k in range(5):
        save(f"new/a/{k}.png", noise(900 + k))  # the names of training images, but other images
    shutil.copy(trained[0], "new/a/copy.png")
    data = ready(ImageFolders("photos", test="new", image_size=16), state)
    assert data.test_dataloader().dataset.names == [f"a/{k}.png" for k in range(5)]
    assert "1 of the 6 `test` images are left out, such as a/copy.png" in data.left_out["test"]
    given = [*trained[:3], *files(first, "test")]
    data = ready(table(lambda file: "test" if file in given else "train"), state)
    assert set(map(Path, data.test_dataloader().dataset.files)) == set(given[3:])


def test_copies_in_the_users_own_folders_are_left_out_and_counted(caplog):
    for k in range(4):
        save(f"val/a/{k}.png", noise(900 + k))
        save(f"test/a/{k}.png", noise(902 + k))
    shutil.copy("photos/b/0.png", "val/a/trained.png")
    shutil.copy("photos/b/1.png", "test/a/trained.png")
    data = ready(ImageFolders("photos", val="val", test="test"))
    with caplog.at_level("INFO"):
        assert data.test_dataloader().dataset.names == ["a/2.png", "a/3.png"]
        assert data.val_dataloader().dataset.names == [f"a/{k}.png" for k in range(4)]
    assert "3 of the 5 `test` images" in caplog.text and "1 of the 5 `val` images" in caplog.text
    assert len(data.train_dataloader().dataset) == 40
    with pytest.raises(ValueError, match="No image is left for `val`"):
        ready(ImageFolders("photos", val="photos", test_share=0)).val_dataloader()


@pytest.mark.parametrize("stable", [None, False])
def test_identical_files_share_a_split(stable):
    for file in list(Path("photos").glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    data = ready(ImageFolders("photos", stable_split=stable))
    assert sum(map(len, contents(data))) == 40
    assert sum(len(files(data, split)) for split in ("train", "val", "test")) == 80


def test_uncompressed_images_with_a_blank_middle_are_no_copies():
    for k in range(12):
        pixels = np.zeros((200, 200, 3), np.uint8)
        pixels[0, k] = 255
        save(f"scans/{'train' if k < 10 else 'val'}/{'ab'[k % 2]}/{k}.bmp", pixels)
    data = ready(ImageFolders("scans/train", val="scans/val"))
    assert len(data.val_dataloader().dataset) == 2


@pytest.fixture
def trained(monkeypatch):
    """Train with settings that are not the defaults, and return the files of each split."""

    def small(name, weights):
        return nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
        )

    monkeypatch.setattr(models, "get_model", small)
    data = ImageFolders("photos", image_size=8, resize="pad", flip=True, seed=5, val_share=0.4)
    run = trainer(max_epochs=1)
    run.fit(ImageClassifier(), data)
    run.save_checkpoint("plain.ckpt")
    return contents(data)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, data, loaders: compare(model, data, methods="offsets"),
        lambda model, data, loaders: compare(model, loaders(), methods="offsets"),
        lambda model, data, loaders: audit(model, data, max_rows=2500, examples=False),
        lambda model, data, loaders: evaluate(model, loaders()["test"]),
        lambda model, data, loaders: evaluate(model, loaders()["test"], datamodule=data),
        lambda model, data, loaders: trainer().test(model, data, verbose=False),
        lambda model, data, loaders: trainer(max_epochs=1).fit(model, data),
        lambda model, data, loaders: trainer(
            SelMixFineTune(verbose=False, steps_per_epoch=1), max_epochs=1
        ).fit(model, data),
    ],
    ids=["compare", "loaders", "audit", "evaluate", "evaluate with data", "test", "fit", "selmix"],
)
def test_new_data_follows_a_reloaded_model(trained, use):
    def loaders():
        data.setup("fit")
        made.update({split: getattr(data, f"{split}_dataloader")() for split in ("val", "test")})
        return made

    model, data, made, sizes = (
        ImageClassifier.load_from_checkpoint("plain.ckpt"),
        ImageFolders("photos"),
        {},
        set(),
    )
    model.network.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].shape[-1]))
    use(model, data, loaders)
    assert (sizes, data.resize, data.flip, contents(data)) == ({8}, "pad", True, trained)
    if made:
        assert made["test"].dataset.indices == data.test_dataloader().dataset.indices


def test_a_loader_that_cannot_follow_the_model_is_refused(trained):
    model = ImageClassifier.load_from_checkpoint("plain.ckpt")
    with pytest.raises(ValueError, match="does not have the split"):
        trainer().test(model, ready(ImageFolders("photos")).test_dataloader())
    data = ready(ImageFolders("photos"))
    with pytest.raises(ValueError, match="make the loader again"):
        evaluate(model, DataLoader(data.test_dataloader().dataset))
    assert evaluate(model, DataLoader(data.test_dataloader().dataset)).support.sum() == len(
        trained[2]
    )


def test_a_resumed_run_keeps_its_size_and_its_split(trained):
    run = trainer(max_epochs=2)
    run.fit(ImageClassifier(), data := ImageFolders("photos"), ckpt_path="plain.ckpt")
    run.save_checkpoint("resumed.ckpt")
    stored = torch.load("resumed.ckpt")["ImageClassifier"]
    assert (stored["image_size"], stored["resize"], contents(data)) == (8, "pad", trained)


@pytest.mark.slow
def test_a_table_takes_over_the_split_of_the_folders():
    def model():
        return ImageClassifier("shufflenet_v2_x0_5", pretrained=False)

    first, run = ready(), trainer(max_epochs=1)
    run.fit(model(), first)
    run.save_checkpoint("plain.ckpt")
    tested, tuned = table(seed=1), table(seed=1)
    trainer().test(model(), tested, ckpt_path="plain.ckpt", verbose=False)
    selmix = SelMixFineTune(init_from="plain.ckpt", verbose=False)
    trainer(selmix, max_epochs=1).fit(model(), SelMixDataModule(tuned, steps_per_epoch=1))
    assert contents(tested) == contents(tuned) == contents(first) != contents(ready(table(seed=1)))


def test_links_to_one_file_share_a_split_and_two_classes_are_named():
    Path("photos/b").rename("2024")
    Path("photos/b").mkdir()
    for name in ("2024", "latest"):
        Path("photos/b", name).symlink_to(Path("2024").absolute())
    assert [
        len(split) for split in contents(ready(ImageFolders("photos", stable_split=False)))
    ] == [28, 6, 6]
    Path("photos/c").symlink_to("a")
    with pytest.warns(UserWarning, match="a/0.png and c/0.png are one file in two classes"):
        ready().train_dataloader()
