import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_fax.recipes import MaskedImages
from lightning_fax.recipes._image_files import read_mask
from tests.recipes.files import masked_folder, save

TABLE = Path("plants/labels.csv")
MASK = np.arange(48).reshape(6, 8) % 5 == 0


def samples(split="val", **options):
    data = MaskedImages(
        "plants", covariate="age", covariate_size=12, image_size=16, val_share=0.5, **options
    )
    data.setup("fit")
    return data.class_names, list(getattr(data, f"{split}_dataloader")().dataset)


def summary(**options):
    names, found = samples(**options)
    return names, [
        (float(image.sum()), label, int(age.argmax())) for image, label, age, _ in found
    ]


def palette(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette(colors)
    return image


@pytest.mark.parametrize(
    "stored",
    [
        MASK,
        MASK.astype(np.uint8),
        MASK.astype(np.uint8) * 255,
        MASK.astype(np.uint16),
        np.stack([0 * MASK, 200 * MASK, 0 * MASK], 2).astype(np.uint8),
        np.stack([255 * MASK] * 3 + [0 * MASK + 255], 2).astype(np.uint8),
        palette(MASK, [0, 0, 0, 128, 0, 0]),
        palette(~MASK, [255, 255, 255, 0, 0, 0]),
        np.stack([255 * MASK] * 3 + [255 * (np.arange(48).reshape(6, 8) != 1)], 2).astype(
            np.uint8
        ),
        np.stack([0 * MASK] * 3 + [255 * MASK], 2).astype(np.uint8),
        np.stack([0 * MASK + 255] * 3 + [255 * MASK], 2).astype(np.uint8),
    ],
    ids=[
        *(
            "bool",
            "0/1",
            "0/255",
            "16 bits",
            "green",
            "opaque",
            "palette",
            "palette with black last",
        ),
        *("one transparent pixel", "black on transparent", "white on transparent"),
    ],
)
def test_every_form_of_mask_reads_the_same(stored):
    save("mask.png", stored)
    assert np.array_equal(read_mask("mask.png")[0], MASK)


def test_crops_and_flips_move_image_and_mask_together():
    masked_folder("plants")
    found = [
        sample
        for _ in range(5)
        for sample in samples("train", flip=True, resize="crop", stable_split=False)[1]
    ]
    assert all((mask[0] != (image[0] > 0.56)).float().mean() < 0.03 for image, *_, mask in found)
    assert {bool(mask[..., :8].sum() > mask[..., 8:].sum()) for *_, mask in found} == {True, False}


def test_only_training_images_are_pasted():
    masked_folder("plants")
    save("photos/blue.png", np.full((30, 30, 3), (0, 0, 255), np.uint8))
    image, *_, mask = samples("train", backgrounds="photos")[1][0]
    assert image[:, ~mask[0]].unique(dim=1).flatten().tolist() == [0, 0, 1]
    assert image[0, mask[0]].min() > 0.4
    assert torch.equal(samples(backgrounds="photos")[1][0][0], samples()[1][0][0])


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: "Plants, 2024\n\n" + text.replace("file,label,age", "File,LABEL,Age"),
        lambda text: text.replace("\n", "\n\n,,\n"),
        lambda text: text.replace(".png", ""),
        lambda text: text.replace(",10\n", ",1.000000000000000000e+01\n").replace(
            ",11\n", ",1.1E+01\n"
        ),
        lambda text: text.replace("sain,2", "\u200bsain\u00a0,2.0000"),
        lambda text: text.replace("sain,2", "Sain,2.0").replace("leaf 3.png", "LEAF 3.PNG"),
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    ],
)
def test_a_table_as_people_save_it(change):
    masked_folder("plants")
    expected = summary()
    assert expected[0] == ["flétri", "sain"]
    assert all(label == 1 - age % 2 for _, label, age in expected[1])
    TABLE.write_bytes(change(TABLE.read_text("utf-8")).encode())
    assert summary() == expected


def rewrite(old, new, encoding="utf-8"):
    return lambda: TABLE.write_text(TABLE.read_text("utf-8").replace(old, new), encoding)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path("plants/masks/leaf 3.png").unlink, r"line 5: leaf 3.png is missing in plants.masks"),
        (lambda: save("plants/masks/leaf 3.png", MASK), r"leaf 3.png is \(8, 6\) pixels"),
        (rewrite("", "", "cp1252"), "not UTF-8"),
        (rewrite("label", "class"), "no header row"),
        (rewrite("sain,2", "NaN,2"), "line 4: the label NaN marks a missing value"),
        (rewrite("sain,2", "sain,2.000"), "line 4: `age` is '2.000'"),
        (rewrite("file,", '"file,' + "x\n" * 70_000), "quote on line 1 does not close"),
        (rewrite("sain,2", ",2"), "line 4: `label` is empty"),
        (rewrite("sain,2", "sain,2.5"), "line 4: `age` is '2.5'"),
        (rewrite("sain,2", "sain,12"), "from 0 to 11"),
        (rewrite("leaf 2.png", "leaf 1.png"), "listed twice"),
    ],
)
def test_a_fault_is_named_before_training(damage, message):
    masked_folder("plants")
    damage()
    with pytest.raises(ValueError, match=message):
        MaskedImages("plants", covariate="age", covariate_size=12).setup("fit")


@pytest.mark.parametrize(
    ("name", "color", "mode"), [("a.jpg", (0, 100, 0), None), ("a.tif", (255, 255, 255), "CMYK")]
)
def test_dark_jpeg_and_cmyk_masks(name, color, mode):
    half = np.tile(np.arange(32) < 16, (32, 1))
    save(name, (half[..., None] * color).astype(np.uint8), mode)
    assert np.array_equal(read_mask(name)[0], half)


def test_a_lossy_webp_mask_keeps_its_size_and_a_lossless_one_its_faint_labels():
    disc = np.hypot(*np.mgrid[-32:32, -32:32]) < 20
    save("lossy.webp", disc.astype(np.uint8) * 255)
    save("exact.webp", disc * np.where(np.arange(64) < 32, 1, 255).astype(np.uint8), lossless=True)
    for name in ("lossy.webp", "exact.webp"):
        assert np.array_equal(read_mask(name)[0], disc)


def test_an_empty_mask_is_named():
    save("blank.png", MASK & False)
    with pytest.warns(UserWarning, match=r"blank\.png marks nothing"):
        read_mask("blank.png")


@pytest.mark.parametrize(
    ("cell", "message"), [('"sain', "a quote does not close"), ("#N/A", "#N/A is a spreadsheet")]
)
def test_a_broken_label_makes_no_class(cell, message):
    masked_folder("plants")
    TABLE.write_text(
        TABLE.read_text("utf-8").replace("leaf 4.png,sain", f"leaf 4.png,{cell}"), "utf-8"
    )
    with pytest.raises(ValueError, match=f"line 6: {message}"):
        samples()


def test_masks_can_be_left_out():
    masked_folder("plants")
    image, _, age = samples(masks=False)[1][0]
    assert (image.shape, age.shape) == ((3, 16, 16), (12,))


@pytest.mark.parametrize(
    ("image", "transparent"),
    [
        (palette(MASK, [9, 9, 9, 0, 0, 0]), 0),
        (palette(~MASK, [0, 200, 0, 9, 9, 9]), 1),
        (palette(MASK, [9, 9, 9, 200, 0, 0, 0, 0, 0]), 2),
        (palette(MASK, [0, 255, 0, 0, 0, 200]).convert("RGB"), (0, 255, 0)),
        (palette(MASK, [255, 255, 255, 0, 0, 0]).convert("L"), 255),
    ],
)
def test_a_transparent_colour_is_ground(image, transparent):
    save("mask.png", image, transparency=transparent)
    assert np.array_equal(read_mask("mask.png")[0], MASK)


def test_a_palette_mask_with_two_readings_is_refused():
    save("mask.png", palette(MASK, [255, 255, 255, 0, 0, 0]))
    with pytest.raises(ValueError, match="index 0, or its black part"):
        read_mask("mask.png")


def test_masks_and_backgrounds_behind_links():
    masked_folder("plants")
    expected = summary()
    Path("plants/masks").rename("drive")
    Path("plants/masks").symlink_to(Path("drive").absolute())
    assert summary() == expected
    save("far/blue.png", np.full((30, 30, 3), (0, 0, 255), np.uint8))
    Path("photos").mkdir()
    Path("photos/linked").symlink_to(Path("far").absolute())
    assert samples("train", backgrounds="photos")[1][0][0][:, -1, 8].tolist() == [0, 0, 1]


def test_test_images_need_no_masks_and_a_run_without_masks_needs_none():
    masked_folder("plants", 6)
    splits = ["split", "train", "train", "val", "val", "test", "test"]
    TABLE.write_text(
        "\n".join(map(",".join, zip(TABLE.read_text("utf-8").splitlines(), splits, strict=True))),
        "utf-8",
    )
    assert [mask.shape for *_, mask in samples("test")[1]] == [(1, 16, 16)] * 2
    Path("plants/masks/leaf 5.png").unlink()
    assert [(label, mask.shape) for _, label, _, mask in samples("test")[1]] == [
        (1, (0, 16, 16)),
        (0, (0, 16, 16)),
    ]
    shutil.rmtree("plants/masks")
    assert [len(sample) for sample in samples("train", masks=False)[1]] == [3, 3]


def test_columns_the_table_and_the_masks_may_have_other_names():
    masked_folder("plants")
    expected = summary()
    Path("plants/published.csv").write_text(
        TABLE.read_text("utf-8").replace("file,label", "id,dx"), "utf-8"
    )
    for mask in list(Path("plants/masks").iterdir()):
        mask.rename(mask.with_stem(f"{mask.stem}_cut"))
    assert (
        summary(table="published.csv", file_column="id", label_column="dx", mask_suffix="_cut")
        == expected
    )
