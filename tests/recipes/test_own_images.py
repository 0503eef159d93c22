"""What users meet with their own images: a growing folder, drawings, tall photos, flips and fixed sizes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_fax import compare
from lightning_fax.recipes import ImageClassifier, ImageFolders, ImageNetwork, ImageTable
from lightning_fax.recipes._image_files import read_image, to_square
from tests.recipes.files import class_folders, noise, save
from tests.support import ROOT, trainer


def splits(data):
    data.setup("fit")
    subsets = {
        split: getattr(data, f"{split}_dataloader")().dataset for split in ("train", "val", "test")
    }
    return {
        subset.dataset.names[row]: split
        for split, subset in subsets.items()
        for row in subset.indices
    }


def lesion_table(count):
    for k in range(count):
        save(f"images/{k}.png", noise(k, (4, 4)))
    Path("labels.csv").write_text(
        "file,label,lesion\n" + "".join(f"{k},{k // 3 % 2},L{k // 3}\n" for k in range(count))
    )
    return ImageTable("images", "labels.csv", keep_together="lesion", image_size=8)


def test_a_stable_split_survives_new_renamed_and_relabelled_images():
    class_folders("photos", {"ant": 100, "bee": 100})
    before = splits(ImageFolders("photos"))
    assert all(18 <= list(before.values()).count(split) <= 42 for split in ("val", "test"))
    assert splits(ImageFolders("photos", seed=1)) != before
    moved = next(name for name, split in before.items() if split == "test")
    Path("photos", moved).rename("photos/bee/relabelled.png")
    before["bee/relabelled.png"] = before.pop(moved)
    for k in range(30):
        save(f"photos/{['ant', 'bee', 'cat'][k % 3]}/0 new {k}.png", noise(1000 + k))
    assert before.items() < splits(ImageFolders("photos")).items()


def test_a_stable_split_keeps_each_lesion_whole_as_the_table_grows():
    before, after = splits(lesion_table(200)), splits(lesion_table(260))
    assert before.items() < after.items()
    assert all(after[f"{k}.png"] == after[f"{k // 3 * 3}.png"] for k in range(260))


def test_a_small_class_is_in_every_split():
    class_folders("photos", {"ant": 3, "bee": 3})
    found = splits(ImageFolders("photos"))
    assert sorted(found[f"ant/{k}.png"] for k in range(3)) == ["test", "train", "val"]


def test_a_table_hands_its_lesions_to_compare():
    data, model = (
        lesion_table(200),
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)),
    )
    lesions = {int(name[:-4]) // 3 for name, split in splits(data).items() if split == "val"}
    with pytest.raises(
        ValueError,
        match=f"there are {len(lesions)} once the rows that belong together count as one",
    ):
        compare(model, data, methods=["offsets"], trainer=trainer())


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_on_a_transparent_ground_is_read_on_white(mode):
    drawing = Image.new("RGBA", (3, 1))
    drawing.putpixel((1, 0), (0, 0, 0, 255))
    drawing.putpixel((2, 0), (0, 0, 0, 128))
    save("drawing.png", drawing, mode)
    assert read_image("drawing.png")[0, 0].tolist() == pytest.approx([255, 0, 127], abs=1)


def test_a_white_drawing_on_a_transparent_ground_is_refused():
    save("drawing.png", np.array([[[255] * 4, [0] * 4]], dtype=np.uint8))
    with pytest.raises(ValueError, match="read as blank"):
        read_image("drawing.png")


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize(("resize", "area"), [("crop", 1), ("pad", 0.25), ("squash", 1)])
def test_pad_and_squash_keep_both_ends_of_a_tall_photo(resize, area, augment):
    photo = torch.zeros(3, 160, 40, dtype=torch.uint8)
    photo[0, :12], photo[1, -12:], photo[2] = 255, 255, 255
    for _ in range(10):
        square = to_square(photo, 40, resize, augment=augment)
        assert square.shape == (3, 40, 40)
        assert bool(square[0].max() == square[1].max() == 1) == (resize != "crop")
        assert 0.65 * area <= square[2].mean() <= area if augment else square[2].mean() == area


def test_by_default_training_sees_both_ends_of_a_photo_and_never_its_mirror_image():
    for k in range(8):
        pixels = noise(k, (16, 23)) // 8
        pixels[:, :2, 0] = pixels[:, -2:, 1] = 255
        save(f"photos/{'bd'[k % 2]}/{k}.png", pixels)
    (data := ImageFolders("photos", image_size=32)).setup("fit")
    for loader in (*[data.train_dataloader()] * 5, data.val_dataloader()):
        for image, _ in loader.dataset:
            assert image[0, :, :16].max() > 0.9 and image[1, :, 16:].max() > 0.9


def test_flips_are_refused_for_classes_named_left_and_right():
    class_folders("photos", {"right whale": 4, "orca": 4})
    assert splits(ImageFolders("photos", flip=True))
    Path("photos/orca").rename("photos/left_hand")
    with pytest.raises(ValueError, match="'left_hand' cannot be told from 'right whale'"):
        splits(ImageFolders("photos", flip=True))


def test_a_chosen_crop_that_cuts_much_away_is_named():
    for k in range(8):
        save(f"photos/{'ab'[k % 2]}/{k}.png", noise(k, (32, 18)))
    model = ImageClassifier("timm/test_resnet", pretrained=False)
    with pytest.warns(UserWarning, match="About 100% of the images are so tall"):
        trainer(max_epochs=1).fit(model, ImageFolders("photos", image_size=8, resize="crop"))


def test_a_network_that_needs_one_size_names_it():
    network = ImageNetwork("timm/vit_tiny_patch16_224", 2)
    with pytest.raises(ValueError, match="Set `image_size` to 224"):
        network(torch.rand(2, 3, 64, 64))
    with pytest.raises(RuntimeError, match="type"):
        network(torch.rand(2, 3, 224, 224, dtype=torch.float64))


def test_a_checkpoint_of_version_2_was_cropped():
    state = torch.load(ROOT / "tests/stored/release-2/images.ckpt")["ImageFolders"]
    (data := ImageFolders()).load_state_dict(state)
    assert (data.image_size, data.resize, data.flip) == (16, "crop", True)
    with pytest.warns(UserWarning, match="trained with `resize` crop, and this run has pad"):
        (data := ImageFolders(image_size=16, resize="pad")).load_state_dict(state)
    assert (data.state_dict()["format_version"], data.state_dict()["resize"]) == (4, "pad")
