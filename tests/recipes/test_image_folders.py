import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_fax import SelMixDataModule, SelMixFineTune
from lightning_fax.recipes import ImageClassifier, ImageFolders
from lightning_fax.recipes._image_files import read_image, upright_size
from lightning_fax.recipes._image_network import ImageNetwork
from tests.commands.test_cli import command
from tests.recipes.files import class_folders, noise, save
from tests.support import ROOT, trainer

GRAY = np.repeat(noise(0)[..., :1], 3, axis=2)


def loaded(split="val", **options):
    data = ImageFolders("train", image_size=16, **options)
    data.setup("fit")
    return data, list(getattr(data, f"{split}_dataloader")().dataset)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(path, Image.fromarray(GRAY).transpose(Image.Transpose.ROTATE_90), exif=exif)


def test_untidy_files_give_what_a_clean_one_does():
    class_folders("train", {"a": 2, "crème brûlée": 2})
    folder = Path("val", "Cre\u0300me bru\u0302le\u0301e")
    save(folder / "clean.png", GRAY)
    save(folder / "UPPER CASE é.PNG", GRAY)
    for mode, extension in (("L", "png"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "tiff")):
        save(folder / f"{mode}.{extension}", GRAY, mode)
    save(folder / "palette.png", Image.fromarray(GRAY[..., 0]).convert("P"))
    save(folder / "16 bits.png", GRAY[..., 0].astype(np.uint16) * 257)
    turned(folder / "turned.png")
    save(folder / "drawing.gif", GRAY, "L")
    for junk in (
        folder / ".ipynb_checkpoints/x.png",
        folder / "._clean.png",
        "train/.ipynb_checkpoints/x.png",
        "val/__MACOSX/x.png",
    ):
        save(junk, noise(1))
    (folder / "notes.txt").write_text("not an image")
    data, samples = loaded(val="val", resize="crop")
    assert data.class_names == ["a", "crème brûlée"]
    assert [label for _, label in samples] == [1] * 10
    assert all(
        torch.equal(image, torch.tensor(GRAY[:, 2:18]).permute(2, 0, 1) / 255)
        for image, _ in samples
    )


def test_a_missing_class_shifts_no_index_and_an_unknown_one_is_named():
    class_folders("train", {"a": 2, "b": 2, "c": 2})
    save("val/c/0.png", GRAY)
    assert [label for _, label in loaded(val="val")[1]] == [2]
    save("val/d/0.png", GRAY)
    with pytest.raises(ValueError, match="the class 'd' is not among"):
        loaded(val="val")


def test_the_split_is_by_class_seeded_and_disjoint():
    class_folders("train", {"a": 20, "b": 3})

    def indices(seed):
        data = loaded(seed=seed, stable_split=False)[0]
        return [
            getattr(data, f"{split}_dataloader")().dataset.indices
            for split in ("train", "val", "test")
        ]

    assert sorted(index for split in indices(0) for index in split) == list(range(23))
    assert [sum(index >= 20 for index in split) for split in indices(0)] == [1, 1, 1]
    assert indices(0) == indices(0) != indices(1)


@pytest.mark.parametrize("kept", [0, 200])
def test_a_corrupt_image_is_named(kept):
    class_folders("train", {"a": 2, "b": 2})
    save("val/b/1.png", GRAY)
    Path("val/b/1.png").write_bytes(Path("val/b/1.png").read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"Cannot read the image val.b.1\.png"):
        loaded(val="val")


def test_the_parent_of_the_splits_is_not_taken_for_classes():
    class_folders("train/train", {"a": 1, "b": 1})
    class_folders("train/val", {"a": 1, "b": 1})
    with pytest.raises(ValueError, match="classes directly inside it"):
        loaded()


@pytest.mark.parametrize("architecture", ["shufflenet_v2_x0_5", "timm/lcnet_035"])
@pytest.mark.slow
def test_configs_train_fine_tune_and_test_and_names_travel(architecture, monkeypatch, capsys):
    def run(subcommand, name, *extra):
        small = [
            "--data.image_size=16",
            "--data.batch_size=8",
            "--data.num_workers=0",
            "--model.pretrained=false",
        ]
        config = ROOT / f"configs/image_folder/{name}.yaml"
        command(
            monkeypatch,
            subcommand,
            "--config",
            config,
            *small,
            f"--model.architecture={architecture}",
            "--trainer.max_epochs=1",
            "--trainer.devices=1",
            *extra,
        )
        return capsys.readouterr().out

    class_folders("data/images", {"red": 12, "green leaf": 8, "bleu pâle": 4})
    run("fit", "train")
    assert "bleu pâle" in run("fit", "finetune", "--selmix.steps_per_epoch=2")
    assert "test_min_recall" in run("test", "test")
    save("later/red/0.png", noise(999))
    assert "test_min_recall" in run("test", "test", "--data.test=later", "--data.train=gone")
    assert ImageClassifier.load_from_checkpoint("runs/image_folder/selmix.ckpt").class_names == [
        "bleu pâle",
        "green leaf",
        "red",
    ]

    save("new/red/0.png", GRAY)
    data = ImageFolders(test="new", image_size=16)
    trainer().test(
        ImageClassifier(), data, ckpt_path="runs/image_folder/selmix.ckpt", verbose=False
    )
    assert data.test_dataloader().dataset.targets == [2]
    shutil.move("data/images/red", "data/images/amber")
    with pytest.raises(SystemExit, match="'amber' is not among those trained on"):
        run("fit", "finetune")


def test_an_untrained_classifier_is_not_scored():
    class_folders("train", {"a": 4, "b": 4})
    with pytest.raises(ValueError, match="not trained"):
        trainer().test(ImageClassifier(), ImageFolders("train"))


def test_a_checkpoint_keeps_each_images_split():
    def names(data, split):
        subset = getattr(data, f"{split}_dataloader")().dataset
        return {subset.dataset.names[row] for row in subset.indices}

    def model():
        return ImageClassifier("shufflenet_v2_x0_5", pretrained=False)

    class_folders("train", {"a": 20, "b": 20})
    first, run = ImageFolders("train", image_size=16), trainer(max_epochs=1)
    run.fit(model(), first)
    run.save_checkpoint("plain.ckpt")
    trained, held_out = (
        names(first, "train"),
        {split: names(first, split) for split in ("val", "test")},
    )
    Path("train", min(trained)).unlink()
    save("train/a/00 added.png", GRAY)

    tested, tuned = (ImageFolders("train", image_size=16, seed=1) for _ in range(2))
    trainer().test(model(), tested, ckpt_path="plain.ckpt", verbose=False)
    selmix = SelMixFineTune(init_from="plain.ckpt", verbose=False)
    trainer(selmix, max_epochs=1).fit(model(), SelMixDataModule(tuned, steps_per_epoch=1))
    for data in (tested, tuned):
        assert {split: names(data, split) for split in held_out} == held_out
        assert names(data, "train") == trained - {min(trained)} | {"a/00 added.png"}
    with pytest.warns(UserWarning, match="`image_size` 16, and this run has 32"):
        ImageFolders("train", image_size=32).load_state_dict(first.state_dict())


def test_images_that_were_trained_on_are_not_held_out_later():
    class_folders("train", {"a": 4, "b": 4})
    later = ImageFolders("train", image_size=16)
    later.load_state_dict(loaded("train", val="train", test="train")[0].state_dict())
    with pytest.raises(ValueError, match="No image is left for `test`"):
        later.test_dataloader()


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_32_bit_images_are_refused_by_name(dtype):
    class_folders("train", {"a": 2, "b": 2})
    save("val/a/scan.tif", GRAY[..., 0].astype(dtype))
    with pytest.raises(ValueError, match=r"scan\.tif holds 32-bit"):
        loaded(val="val")


@pytest.mark.parametrize(
    "splits", [("TRAIN", "dev"), ("seg_train", "seg_test"), ("training set", "validation set")]
)
def test_split_folders_under_other_names_are_no_classes(splits):
    for split in splits:
        class_folders(f"train/{split}", {"a": 1, "b": 1})
    with pytest.raises(ValueError, match="classes directly inside it"):
        loaded()


@pytest.mark.parametrize(
    "names", [["bullet train", "test tube"], ["invalid", "valid"], ["A", "a"]]
)
def test_classes_that_only_look_like_a_mistake(names):
    class_folders("train", dict.fromkeys(names, 3))
    data, samples = loaded()
    assert (data.class_names, [label for _, label in samples]) == (names, [0, 1])


@pytest.mark.parametrize("other", ["eval/a", "test1", "unlabeled"])
def test_a_train_folder_of_classes_is_no_class(other):
    class_folders("train/train", {"a": 1, "b": 1})
    save(f"train/{other}/0.png", GRAY)
    with pytest.raises(ValueError, match="looks like a split"):
        loaded()
    save("train/train/steam.png", noise(1))
    assert "train" in loaded("train")[0].class_names


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        ("test/0.png", "test looks like a split"),
        ("basal_cell/0.png", "'basal cell' and 'basal_cell' would be two classes"),
        ("01/0.png", "'01' and '1' would be two classes"),
    ],
)
def test_a_likely_slip_is_named(stray, message):
    class_folders("train", {"1": 3, "basal cell": 3})
    save(f"train/{stray}", GRAY)
    with pytest.raises(ValueError, match=message):
        loaded()
    data = ImageFolders("train")  # a checkpoint that has those classes still opens
    data.setup("fit")
    data.load_state_dict(data.state_dict())
    assert stray.partition("/")[0] in data.train_dataloader().dataset.dataset.classes


def test_images_outside_the_class_folders_are_counted():
    class_folders("train", {"a": 3, "b": 3})
    save("train/0.png", GRAY)
    with pytest.warns(UserWarning, match="1 images in train are in no class"):
        loaded()


def test_bad_settings_are_named():
    for name, value in (("batch_size", 0), ("num_workers", -1)):
        with pytest.raises(ValueError, match=f"`{name}` must be"):
            ImageFolders("train", **{name: value})
    with pytest.raises(ValueError, match=r"nearest names are resnet18\."):
        ImageNetwork("timm/resnet18.nope", 2)


def test_strays_are_skipped_and_links_are_followed_once():
    class_folders("train", {"a": 1, "b": 1, "#recycle": 1})
    save("train/a/@eaDir/0.png/thumbnail.jpg", GRAY)
    save("elsewhere/far.png", GRAY)
    Path("train/untitled").mkdir()
    Path("train/b/linked").symlink_to(Path("elsewhere").absolute())
    Path("train/b/circle").symlink_to(Path("train").absolute())
    Path("train/c").symlink_to("unmounted")
    with pytest.warns(UserWarning, match=r"c leads nowhere|lists them: \['untitled'\]") as caught:
        data, _ = loaded("train")
    assert len({str(warning.message) for warning in caught}) == 2
    assert data.class_names == ["a", "b"]
    assert data.train_dataloader().dataset.dataset.names == [
        "a/0.png",
        "b/0.png",
        "b/linked/far.png",
    ]


def test_spellings_that_look_alike_merge_and_letter_case_is_refused():
    class_folders("train", {"sea lion": 2, "sea\u00a0lion ": 2, "seal": 1})
    data, samples = loaded("train", val_share=0, test_share=0)
    assert (data.class_names, sorted(label for _, label in samples)) == (
        ["sea lion", "seal"],
        [0, 0, 0, 0, 1],
    )
    class_folders("train", {"Seal": 1})
    with pytest.raises(ValueError, match="'Seal' and 'seal'"):
        loaded()


def test_the_order_is_that_of_the_names_characters_on_any_system():
    names = ["B/Z.png", "B/a.png", "B/\u00e9.png", "B/x/0.png", "a/f.png", "a/\u00e9.png"]
    for k, name in enumerate(names):
        save(Path("train", name.replace("\u00e9", "e\u0301")), noise(k))
    assert loaded("train")[0].train_dataloader().dataset.dataset.names == names


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_turned_tiff_is_upright(compression):
    lying = Image.fromarray(GRAY[..., 0]).transpose(Image.Transpose.ROTATE_270)
    save("scan.tif", lying, tiffinfo={0x0112: 8}, compression=compression)
    assert np.array_equal(read_image("scan.tif").permute(1, 2, 0), GRAY)
    assert upright_size("scan.tif") == (20, 16)


def test_heic_is_read_with_its_plugin_and_names_it_without(monkeypatch):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (32, 16), (0, 0, 200))).save(
        "phone.HEIC"
    )
    assert read_image("phone.HEIC").float().mean((1, 2)).tolist() == pytest.approx(
        [0, 0, 200], abs=4
    )
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        read_image("phone.HEIC")
