"""Label every image in a folder, at any depth, with a trained image classifier.

The table has a row for each image: its path in the folder, its class, and each class's probability. An image that
cannot be read has "unreadable:" and the cause in the place of its class. A checkpoint from `compare --save` adds each
class's calibrated probability, which is the one to rely on, and a column that says which images need review.
Where an image may have several labels, the second column lists them, with a semicolon between two.
"""

import csv
import itertools
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from lightning_fax._commands import trained
from lightning_fax._commands.errors import command_parser
from lightning_fax._compare.rule import as_probabilities
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.files import atomic_write, check_output, csv_text
from lightning_fax._util.text import show
from lightning_fax.recipes._image_files import loses_much_to_crop, read_image, to_square
from lightning_fax.recipes._listing import existing_folder, images_under, is_image_file

_EXAMPLE = "lightning-fax classify tuned.ckpt new_photos --out predictions.csv"
_TABLES = (".csv", ".tsv", ".txt")  # no other file is replaced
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
    parser = command_parser("classify", __doc__, _EXAMPLE)
    trained.add_arguments(parser)
    parser.add_argument("folder", help="The images.")
    parser.add_argument(
        "--out",
        default="predictions.csv",
        help="The table to write: .csv or .tsv (default: %(default)s).",
    )
    parser.add_argument(
        "--batch_size",
        type=int,
        default=32,
        help="The number of images in a batch (default: %(default)s).",
    )
    parser.add_argument(
        "--num_workers",
        type=int,
        default=0,
        help="The number of extra processes that read images (default: none).",
    )
    parser.add_argument(
        "--accelerator",
        default="auto",
        help="The device to run on, as for Lightning's Trainer (default: %(default)s).",
    )
    args = parser.parse_args(arguments)
    out = check_output(args.out, [args.checkpoint])
    if is_image_file(out.name):
        raise UsageError(
            f"{args.out} is an image's name, and the result is a table. End `--out` with .csv."
        )
    if out.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(
            f"`classify` writes no {out.suffix} files. End `--out` with .csv, which spreadsheets open."
        )
    if out.exists() and out.suffix.lower() not in _TABLES:
        raise UsageError(
            f"{args.out} is another kind of file, and would be lost. End `--out` with .csv."
        )
    try:
        fabric = Fabric(accelerator=args.accelerator, devices=1)
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"`--accelerator {args.accelerator}` is not available here. Try auto or cpu."
        ) from error
    model = trained.load(args.checkpoint, args.image_size, args.resize)
    if model.covariate_size:
        raise UsageError(
            "This model needs a covariate beside each image, which a folder lacks. Use `export`."
        )

    images, closed = (
        _Images(existing_folder(args.folder), model.image_size, model.resize),
        dict[str, OSError](),
    )
    total = sum(1 for _ in images_under(images.root, closed.__setitem__))
    if not total:
        raise UsageError(f"{args.folder} holds no images that can be listed, at any depth.")
    loader = DataLoader(
        images,
        count("--batch_size", args.batch_size),
        sampler=images_under(
            images.root, closed.__setitem__
        ),  # a generator, so that no list of all files is kept
        num_workers=count("--num_workers", args.num_workers, low=0),
    )
    unreadable = cut = 0
    with (
        atomic_write(args.out, [args.checkpoint]) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file, delimiter="\t" if out.suffix.lower() == ".tsv" else ",")
        table.writerow(header := _header(model))
        blanks = [""] * (len(header) - 2)
        scored = tqdm(_scored(model, loader, fabric), total=total, unit=" images", disable=None)
        for name, fault, is_cut, label, cells in scored:
            unreadable, cut = unreadable + bool(fault), cut + bool(is_cut)
            if fault:
                label, cells = f"unreadable: {fault}", blanks
            table.writerow([csv_text(name), csv_text(label), *cells])
        table.writerows(
            [csv_text(name), f"unreadable: {error.strerror}", *blanks]
            for name, error in closed.items()
        )
    show(f"Saved {args.out}, with {total - unreadable:,} images classified.")
    if cut:
        warnings.warn(
            f"{cut:,} of the images are so tall or wide that the crop cut more than a third away. A model that is "
            "trained with `--data.resize pad` sees all of each.",
            stacklevel=1,
        )
    if unreadable or closed:
        print(
            f'Could not read {unreadable + len(closed):,} more. Their class starts "unreadable".',
            file=sys.stderr,
        )


def _header(model: trained.Trained) -> list[str]:
    """A class may be named as one of the other columns is."""
    first, last = (
        ["file", "labels" if model.multilabel else "class"],
        ["needs review"] if model.rule else [],
    )
    scores = (
        f"{name} (score)" if name.casefold() in first + last else name
        for name in model.class_names
    )
    calibrated = (f"{name} (calibrated)" for name in model.class_names if model.rule)
    return [*first, *map(csv_text, (*scores, *calibrated)), *last]


@dataclass
class _Images(Dataset):
    """Indexed by an image's path. A sample is (path, why it cannot be read or "", whether much is cut off, image)."""

    root: Path
    size: int
    resize: str

    def __getitem__(self, name: Any) -> tuple[str, str, bool, Tensor]:
        try:
            image = read_image(self.root / name)
            is_cut = self.resize == "crop" and loses_much_to_crop(image.shape[-2:])
            return name, "", is_cut, to_square(image, self.size, self.resize)
        except (
            Exception
        ) as error:  # whatever one file does to a decoder, the others still get their rows
            return name, str(error), False, torch.zeros(3, self.size, self.size)


def _scored(
    model: trained.Trained, loader: DataLoader, fabric: Fabric
) -> Iterator[tuple[Any, ...]]:
    """Yield each image's path, its fault, whether much is cut off, its class, and the cells that follow the class."""
    network = fabric.to_device(model.network)
    for names, faults, are_cut, images in loader:
        with torch.inference_mode():
            logits = network(fabric.to_device(images)).cpu()
        numbers, review = as_probabilities(logits, model.multilabel), [list[str]()] * len(logits)
        if model.rule:
            _, calibrated, referred = model.rule._decide(logits)
            numbers, review = (
                torch.cat([numbers, calibrated], 1),
                [["yes" if flag else "no"] for flag in referred],
            )
        cells = (
            [*(f"{value:.6f}" for value in row), *last]
            for row, last in zip(numbers.tolist(), review, strict=True)
        )
        given = logits > 0 if model.multilabel else F.one_hot(logits.argmax(1), logits.shape[1])
        classes = (";".join(itertools.compress(model.class_names, row)) for row in given.tolist())
        yield from zip(names, faults, are_cut, classes, cells, strict=True)
