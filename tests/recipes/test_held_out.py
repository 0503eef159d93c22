"""Images that were trained on never come back as held-out data in silence."""

import shutil
from pathlib import Path

import pytest

from lightning_fax import SelMixDataModule, SelMixFineTune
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


def test_a_first_release_checkpoint_counts_what_has_gone_and_come():
    for k, file in enumerate(files(first := ready(), "train")[:4]):
        file.rename(f"photos/b/moved {k}.png")
    with pytest.warns(
        UserWarning, match="4 of the checkpoint's training images are gone, and 4 images are new"
    ):
        ready(state=state_of(first, 1)).test_dataloader()


@pytest.mark.parametrize("version", [1, 2])
def test_a_given_split_is_held_against_the_checkpoint(version, recwarn):
    trained, state = files(first := ready(), "train"), state_of(first, version)
    for k in range(5):
        save(f"new/a/{k}.png", noise(900 + k))  # the names of training images, but other images
    ready(ImageFolders("photos", test="new", image_size=16), state).test_dataloader()
    assert not recwarn.list
    shutil.copy(trained[0], "new/a/copy.png")
    with pytest.warns(
        UserWarning, match="1 of the 6 `test` images are also training images, such as a/copy.png"
    ):
        ready(ImageFolders("photos", test="new", image_size=16), state).test_dataloader()
    given = [*trained[:3], *files(first, "test")]
    with pytest.warns(UserWarning, match="3 of the 9 `test` images"):
        ready(table(lambda file: "test" if file in given else "train"), state).test_dataloader()


def test_a_fresh_fit_that_validates_on_its_training_folder_is_told():
    with pytest.warns(UserWarning, match="34 of the 40 `val` images"):
        ready(ImageFolders("photos", val="photos")).val_dataloader()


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
    assert [len(split) for split in contents(ready())] == [28, 6, 6]
    Path("photos/c").symlink_to("a")
    with pytest.warns(UserWarning, match="a/0.png and c/0.png are one file in two classes"):
        ready().train_dataloader()
