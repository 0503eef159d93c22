"""`audit --new_data`: a folder's images as the validation data would give them, and a sample of them to label."""

import itertools
import os
import shlex
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset, Subset
from torchvision.datasets.folder import default_loader

from lightning_fax._commands import pages
from lightning_fax._commands.job import Job
from lightning_fax._commands.saved_config import is_recipe
from lightning_fax._data.columns import files_in
from lightning_fax._render.table import Table
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import csv_text
from lightning_fax.recipes._image_data import image_state_keys
from lightning_fax.recipes._image_files import read_image, to_square
from lightning_fax.recipes._image_set import ImageSet
from lightning_fax.recipes._listing import images_under

_TO_LABEL = 200


class NewFolder(Dataset):
    """The images under a folder, at any depth. It can be read after ``prepare_like``."""

    def __init__(self, folder: str) -> None:
        self.root = Path(folder).expanduser()
        self.names = list(images_under(self.root))
        self.files = [str(self.root / name) for name in self.names]
        if not self.names:
            raise UsageError(f"`--new_data`: {folder} holds no images, at any depth.")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        return self._prepared(self.files[index])

    def prepare_like(self, job: Job) -> None:
        """Take over the validation data's preparation, after checking that it gives a validation image's input."""
        validation: Any = getattr(job.loader("val"), "dataset", None)
        self._images = validation
        while isinstance(self._images, Subset):
            self._images = self._images.dataset
        try:
            with draws.seeded(0):
                expected = job.source.layout.inputs(validation[0])
            with draws.seeded(0):
                torch.testing.assert_close(self._prepared(files_in(validation)[0]), expected)
        except Exception as error:
            raise UsageError(
                "`--new_data` cannot prepare images as your validation data does. That takes one "
                "of our image DataModules, or a data set that lists its files and has a "
                "`transform`, as `ImageFolder` does. For other data, call "
                "`audit(model, data, new_data=loader)` in Python."
            ) from error

    def _prepared(self, file: str) -> Any:
        images = self._images
        if isinstance(images, ImageSet):
            return to_square(read_image(file), images.size, images.resize)
        return images.transform(getattr(images, "loader", default_loader)(file))


def list_sample(job: Job, folder: NewFolder, page_file: Path) -> dict[str, str]:
    """Write a table of random images to label. Return what to do with it, and the commands that come next."""
    order = torch.randperm(len(folder), generator=draws.generator("to label"))[:_TO_LABEL]
    names = [folder.names[index] for index in order]
    # A name that a spreadsheet would run gets "./", which unlike an apostrophe names the same file.
    rows = [[name if csv_text(name) == name else f"./{name}", "", "val"] for name in names]
    text = Table(["file", "label", "split"], rows).csv()

    # An earlier table may hold labels, so none is ever replaced.
    for number in itertools.count(1):
        table = page_file.with_name(f"{page_file.stem}-to-label{f'-{number}' * (number > 1)}.csv")
        if not table.exists():
            pages.save_text(job, table, text)
        if table.read_bytes() == text.encode(errors="backslashreplace"):
            break

    config = job.config
    call = ["lightning-fax", "compare", "--ckpt_path", config["ckpt_path"]]
    for file in config.files:
        call += ["--config", os.path.relpath(file)]
    call += ["--save", "adapted.ckpt"]

    labels = job.runner.task.choose(one_class="class", tags='labels, with ";" between two,')
    step = (
        f"{table} lists {len(rows)} random images. From the top, write each one's {labels} in the "
        "column `label`, and delete the rows that you do not get to. Then "
    )
    data = []
    # `ImageTable` prepares images for our own recipes, and takes their classes from the checkpoint.
    if is_recipe(config.config.get("data.class_path")) and image_state_keys(job.checkpoint):
        step += "measure the model on them, and adapt it:"
        data = ["--data", "null", "--data", "lightning_fax.recipes.ImageTable"]
        data += [f"--data.images={folder.root}", f"--data.table={table}"]
        data += job.runner.task.choose(one_class=[], tags=["--data.label_separator=;"])
    else:
        step += "make them your DataModule's validation data, and adapt the model:"
    return {"labelling": step, "call": shlex.join(call), "adapting": shlex.join(call + data)}
