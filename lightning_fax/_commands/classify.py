"""Label every image in a folder, at any depth, with a trained image classifier.

The table has a row for each image: its path in the folder, its class, and each class's probability. An image that
cannot be read has "unreadable:" and the cause in the place of its class. A checkpoint from `compare --save` adds each
class's calibrated probability, which is the one to rely on, and a column that says which images need review:
those near the decision boundary, and those that are unlike the validation images.
Where an image may have several labels, the second column lists them, with a semicolon between two.
"""

import csv
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from lightning_fax._commands import trained
from lightning_fax._commands.trained import Trained
from lightning_fax._commands.usage import Command, Option
from lightning_fax._model.predicting import ModelCall, call_model
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.files import atomic_write, check_output, check_place, csv_text
from lightning_fax._util.own_files import PREDICTIONS
from lightning_fax._util.text import show
from lightning_fax.recipes._image_files import loses_much_to_crop, read_image, to_square
from lightning_fax.recipes._listing import existing_folder, images_under, is_image_file

_COMMAND = Command(
    "classify",
    __doc__,
    "lightning-fax classify tuned.ckpt new_photos --out predictions.csv",
    [
        Option("checkpoint", help=trained.CHECKPOINT_HELP),
        Option("folder", help="The images."),
        *trained.IMAGE_OPTIONS,
        Option(
            "--out",
            default="predictions.csv",
            help="The table to write: .csv or .tsv (default: %(default)s).",
        ),
        Option(
            "--batch_size",
            type=int,
            default=32,
            help="The number of images in a batch (default: %(default)s).",
        ),
        Option(
            "--num_workers",
            type=int,
            default=0,
            help="The number of extra processes that read images (default: none).",
        ),
        Option(
            "--accelerator",
            default="auto",
            help="The device to run on, as for Lightning's Trainer (default: %(default)s).",
        ),
    ],
)
_OTHER_FORMATS = (
    ".xlsx",
    ".xls",
    ".ods",
    ".json",
    ".jsonl",
    ".parquet",
    ".html",
    ".pdf",
    ".gz",
    ".zip",
)


def main(arguments: Sequence[str]) -> None:
    args = _COMMAND.parse(arguments)
    delimiter = _delimiter_of(args.out, args.checkpoint)
    fabric = _one_device(args.accelerator)
    model = trained.load(args.checkpoint, args.image_size, args.resize)
    if model.covariate_size:
        raise UsageError(
            "This model needs a covariate beside each image, which a folder lacks. Use `export`."
        )

    # The folder is walked twice, so that no list of all its files is kept in memory.
    root = existing_folder(args.folder)
    unlisted: dict[str, OSError] = {}  # the folders that cannot be opened
    total = sum(1 for _ in images_under(root, unlisted.__setitem__))
    if not total:
        raise UsageError(f"{args.folder} holds no images that can be listed, at any depth.")
    loader = DataLoader(
        _Images(root, model.image_size, model.resize),
        count("--batch_size", args.batch_size),
        sampler=images_under(root, unlisted.__setitem__),
        num_workers=count("--num_workers", args.num_workers, low=0),
    )

    header = _header(model)
    blanks = [""] * (len(header) - 2)
    unreadable = cut = 0
    with (
        atomic_write(args.out, [args.checkpoint]) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file, delimiter=delimiter)
        table.writerow(header)
        results = tqdm(
            _classified(model, loader, fabric), total=total, unit=" images", disable=None
        )
        for name, fault, is_cut, cells in results:
            if fault:
                unreadable += 1
                cells = [csv_text(f"unreadable: {fault}"), *blanks]
            cut += bool(is_cut)
            table.writerow([csv_text(name), *cells])
        for name, error in unlisted.items():
            table.writerow([csv_text(name), f"unreadable: {error.strerror}", *blanks])

    show(f"Saved {args.out}, with {total - unreadable:,} images classified.")
    if cut:
        warnings.warn(
            f"{cut:,} of the images are so tall or wide that the crop cut more than a third away. "
            "A model that is trained with `--data.resize pad` sees all of each.",
            stacklevel=1,
        )
    failed = unreadable + len(unlisted)
    if failed:
        print(f'Could not read {failed:,} more. Their class starts "unreadable".', file=sys.stderr)


def _delimiter_of(out: str, checkpoint: str) -> str:
    """Return what separates the cells of the table, after checking that it may be written."""
    target = check_place(out, [checkpoint])
    suffix = target.suffix.lower()
    if is_image_file(target.name):
        raise UsageError(
            f"{out} is an image's name, and the result is a table. End `--out` with .csv."
        )
    if suffix in _OTHER_FORMATS:
        raise UsageError(
            f"`classify` writes no {suffix} files. End `--out` with .csv, which spreadsheets open."
        )
    check_output(out, kind=PREDICTIONS)
    return "\t" if suffix == ".tsv" else ","


def _one_device(accelerator: str) -> Fabric:
    try:
        return Fabric(accelerator=accelerator, devices=1)
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"`--accelerator {accelerator}` is not available here. Try auto or cpu."
        ) from error


def _header(model: Trained) -> list[str]:
    """Return the names of the columns. A class that is named like one of the others gets "(score)" added."""
    first = ["file", model.task.choose(one_class="class", tags="labels")]
    last = ["needs review"] if model.rule else []
    scores = [
        f"{name} (score)" if name.casefold() in first + last else name
        for name in model.class_names
    ]
    if model.rule:
        scores += [f"{name} (calibrated)" for name in model.class_names]
    return [*first, *map(csv_text, scores), *last]


@dataclass
class _Images(Dataset):
    """The images under a folder, indexed by their paths in it."""

    root: Path
    size: int
    resize: str

    def __getitem__(self, name: Any) -> tuple[str, str, bool, Tensor]:
        """Return the path, why it cannot be read or "", whether the crop cuts much away, and the image."""
        try:
            image = read_image(self.root / name)
            is_cut = self.resize == "crop" and loses_much_to_crop(image.shape[-2:])
            return name, "", is_cut, to_square(image, self.size, self.resize)
        except Exception as error:
            # Whatever one file does to a decoder, the others still get their rows.
            return name, str(error), False, torch.zeros(3, self.size, self.size)


def _classified(model: Trained, loader: DataLoader, fabric: Fabric) -> Iterator[tuple[Any, ...]]:
    """Yield each sample of ``_Images``, with the cells of its row in the place of the image."""
    network = fabric.to_device(model.network)
    for names, faults, are_cut, images in loader:
        call = call_model(network, (images,), model.task.num_classes, None)
        yield from zip(names, faults, are_cut, _cells(model, call), strict=True)


def _cells(model: Trained, call: ModelCall) -> list[list[str]]:
    """Return the cells that follow each image's path: its classes, their probabilities and its need of review."""
    logits = call.outputs.cpu()
    given: list[list[str]] = [[] for _ in logits]
    rows, classes = model.task.occurrences(model.task.decide(logits))
    for row, index in zip(rows.tolist(), classes.tolist(), strict=True):
        given[row].append(model.class_names[index])

    numbers = model.task.probabilities(logits)
    review: list[list[str]] = [[]] * len(logits)
    if model.rule:
        seen = call.features, call.image_statistics
        decisions = model.rule.details.referring(model.rule(logits), *seen)
        numbers = torch.cat([numbers, decisions.probabilities], 1)
        review = [["yes" if referred else "no"] for referred in decisions.referred]
    return [
        [csv_text(";".join(names)), *(f"{value:.6f}" for value in values), *last]
        for names, values, last in zip(given, numbers.tolist(), review, strict=True)
    ]
