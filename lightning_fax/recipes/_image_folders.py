"""Folders of images, one subfolder a class."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torchvision.datasets import ImageFolder

from lightning_fax._core.checks import UsageError
from lightning_fax.recipes import _image_files as files
from lightning_fax.recipes._image_data import ImageData


class ImageFolders(ImageData):
    """Images in one subfolder a class. The training folder, or a checkpoint, fixes the classes and their order.

    Args:
        train: The training folder. It may be left out when a checkpoint is tested on a `test` folder.
        val: The validation folder, which may lack classes. By default, a share of `train` is held out.
        test: The same for testing.
        options: `image_size`, `flip`, `val_share`, `test_share`, `batch_size`, `num_workers` and `seed`.
    """

    def __init__(
        self, train: str | None = None, *, val: str | None = None, test: str | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.folders = {"train": train, "val": val, "test": test}

    def setup(self, stage: str) -> None:
        train = self.folders["train"]
        if stage == "fit" or (self.class_names is None and train is not None and Path(train).expanduser().exists()):
            folder = self._folder("train")
            self.class_names = sorted(files.clean(name) for name in _subfolders(folder))
            if (
                len(self.class_names) < 2
                or {"train", "test"} <= set(self.class_names)
                or {"train", "val"} <= set(self.class_names)
            ):
                raise UsageError(
                    f"{folder} must hold a subfolder for each of two or more classes, but holds {self.class_names}. "
                    "Point `train` at the folder that has the classes directly inside it."
                )

    def _is_given(self, split: str) -> bool:
        return self.folders[split] is not None

    def _images(self, split: str, augment: bool) -> ImageFolder:
        root = self._folder(split)
        indices = {name: self._index_of(files.clean(name), str(root)) for name in _subfolders(root)}
        dataset = _Folder(
            root, indices, partial(files.to_square, size=self.image_size, augment=augment, flip=self.flip)
        )
        if len(dataset) == 0:
            raise UsageError(
                f"{root} has no images in class subfolders. Put each image in a folder named for its class."
            )
        dataset.classes = self.class_names
        return dataset

    def _folder(self, split: str) -> Path:
        if (path := self.folders[split]) is None:
            raise UsageError(f"ImageFolders needs `{split}`, a folder with one subfolder of images for each class.")
        return files.existing_folder(path)


class _Folder(ImageFolder):
    def __init__(self, root: Path, indices: dict[str, int], transform: Callable[..., Any]) -> None:
        self._indices = indices
        super().__init__(
            root,
            transform,
            loader=files.read_image,
            is_valid_file=lambda path: files.is_visible_image(Path(path), root),
            allow_empty=True,
        )
        self.names = [files.clean(Path(path).relative_to(root).as_posix()) for path, _ in self.samples]

    def find_classes(self, directory: Any) -> tuple[list[str], dict[str, int]]:
        return list(self._indices), self._indices


def _subfolders(root: Path) -> list[str]:
    return [path.name for path in root.iterdir() if path.is_dir() and not files.is_hidden(path.name)]
