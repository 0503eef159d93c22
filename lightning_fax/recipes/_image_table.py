"""One folder of images, and a table of their labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_fax._data.flags import UNKNOWN
from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._finder import Finder
from lightning_fax.recipes._image_data import ImageData
from lightning_fax.recipes._image_set import Entry
from lightning_fax.recipes._label_cells import (
    check_empty_cells,
    flag_of,
    joined_labels,
    listed_labels,
)
from lightning_fax.recipes._label_table import is_missing, read_table, whole_number
from lightning_fax.recipes._listing import (
    SPLIT_NAMES,
    as_seen,
    existing_folder,
    folded,
    look_alikes,
)
from lightning_fax.recipes._ties import refuse_ties


class ImageTable(ImageData):
    """Images in one folder, at any depth, and a CSV table with a row for each. Samples are (image, label).

    The images are read as in ``ImageFolders``, and those with no row are left out. The table is UTF-8, separated by
    commas, semicolons, tabs or bars, and may have a title and empty rows. The order of the rows does not matter, nor do
    letter case and blanks, and ``3.0`` is ``3``. A file that is listed twice is refused. So is a label that is ``NA``,
    looks like another (``A`` and ``a``) or looks like a list (``cat;dog``); to keep one, ``rename`` it.

    Args:
        images: The folder.
        table: The table's file.
        file_column: The column of the images' names or paths, with or without their extensions. A bare name is found
            in any subfolder, if only one file has it.
        label_column: The column of the classes.
        group_column: A column such as a site or a sex. Reports then score each group. The model never sees it. An
            empty cell, ``nan`` or ``NULL`` is the group "unknown".
        split_column: A column of train, val and test. By default "split", if the table has one.
        keep_together: A column such as a patient or a lesion, whose images all go to the same split. If the table
            plainly has such a column, name it, or give False to say that the images are independent. That is told
            by its name, by many small sets that agree in their label, or by folders such as ``patient00001``. The
            shares then count patients, each under its rarest class. A split that divides a patient is refused, as is an
            empty patient. A held-out patient with an image that was trained on is left out.
        rename: New names for some labels. Labels that get the same name become one class. With several labels
            an image, the new name "" drops a label, such as "No Finding".
        label_separator: For several labels an image: what stands between them in `label_column`, such as ";". An empty
            cell means no label. A cell may also be a list as Python writes it.
        label_columns: For several labels an image: a column for each, in place of `label_column`. A cell is 1, 0, or
            -1 where the label is unknown. An empty one means 0, and is refused in a column that also has a 0. Also
            read are true, yes and x; false and no; and ? and NA.
        options: Those of ``ImageData``, such as `image_size`, `resize`, `flip` and `batch_size`.

    Raises:
        ValueError: In `setup`, if a column or a file is missing, or a label is empty. The message names the line.

    Examples:
        >>> import tempfile
        >>> from lightning_fax.recipes import DigitsOnPhotos
        >>> root = tempfile.mkdtemp()
        >>> DigitsOnPhotos(root, per_class=8).prepare_data()  # writes labels.csv, images/ and masks/
        >>> data = ImageTable(f"{root}/images", f"{root}/labels.csv", image_size=16)
        >>> data.setup("fit")
        >>> len(data.class_names)
        10
    """

    _splits_share_a_folder = True

    def __init__(
        self,
        images: str,
        table: str,
        *,
        file_column: str = "file",
        label_column: str = "label",
        group_column: str | None = None,
        split_column: str | None = None,
        keep_together: Literal[False] | str | None = None,
        rename: dict[Any, str] | None = None,
        label_separator: str | None = None,
        label_columns: list[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.images = images
        self.table = table
        self.file_column = file_column
        self.label_column = label_column
        self.group_column = group_column
        self.split_column = split_column
        if (
            keep_together is not None
            and keep_together is not False
            and not isinstance(keep_together, str)
        ):
            raise UsageError("`keep_together` must be a column's name, or False for none.")
        self.keep_together = keep_together or None
        self._looks_for_ties = keep_together is None
        self.rename = rename
        if label_separator is not None and label_columns is not None:
            raise UsageError(
                "`label_separator` and `label_columns` both say where the labels are. Keep one."
            )
        if label_separator == "" or isinstance(label_columns, str) or label_columns == []:
            raise UsageError(
                'Give a `label_separator` such as ";", or a list of `label_columns` such as [cat, dog].'
            )
        self.label_separator = label_separator
        self.label_columns = tuple(map(str, label_columns or ()))
        self.multilabel = bool(label_separator or label_columns)
        self._entries: list[Entry] = []

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if not self._entries:
            self._entries = self._read_entries()
        if stage == "fit" or self.class_names is None:
            self.class_names = self._stored_or(self._classes_in_training())
        if stage == "fit" and len(self.class_names) < 2 and not self._only_scores:
            raise UsageError(
                "Training needs two or more classes, but the training rows of "
                f"{self._paths()[1]} have {self.class_names} in `{self.label_column}`."
            )

    def train_dataloader(self) -> Any:
        return None if self._only_scores else super().train_dataloader()

    def test_dataloader(self) -> Any:
        has_none = self._only_scores and not self._is_given("test")
        return None if has_none else super().test_dataloader()

    @property
    def _only_scores(self) -> bool:
        """Whether the table lists only held-out images, for a model that is trained already."""
        needs_more = self.trainer is not None and self.trainer.state.fn in ("fit", "test")
        return self._is_given("val") and not (needs_more or self._is_given("train"))

    def _classes_in_training(self) -> list[str]:
        labels: list[str] = []
        for entry in self._entries:
            if entry.split == "train":
                labels += [entry.label] if entry.flags is None else entry.flags
        spellings = _spellings(labels)
        # Numbers are sorted by their length first, so that 2 comes before 10.
        keys = sorted(spellings, key=lambda key: (len(key) * key.isdigit(), key))
        names = [spellings[key] for key in keys]
        self._doubts = [*look_alikes(names, "`rename` one"), *_merged_letters(labels, spellings)]
        if not self.label_columns:
            accepted = set(map(as_seen, (self.rename or {}).values()))
            joined = list(joined_labels(names, accepted, self.label_separator))
            if joined and self.multilabel:  # its images would count as having none of those labels
                raise UsageError(joined[0])
            self._doubts += joined
        return names

    def _is_given(self, split: str) -> bool:
        return any(entry.split == split for entry in self._entries)

    def _listed(self, split: str) -> list[Entry]:
        if not self._is_given(split):
            raise UsageError(
                f"The label table {self._paths()[1]} has no row whose split is {split}."
            )
        return [entry for entry in self._entries if entry.split == split]

    def _targets(self, entries: list[Entry]) -> Any:
        if not self.multilabel:
            return super()._targets(entries)
        example = {name: entry.image for entry in entries for name in entry.flags or ()}
        indices = {name: self._index_of(name, str(image)) for name, image in example.items()}
        unlisted = UNKNOWN if self.label_columns else 0
        rows = [[unlisted] * len(self.class_names or ()) for _ in entries]
        for row, entry in zip(rows, entries, strict=True):
            for name, flag in (entry.flags or {}).items():
                row[indices[name]] = flag
        return torch.tensor(rows, dtype=torch.float32)

    def _paths(self) -> tuple[Path, Path]:
        return existing_folder(self.images), Path(self.table).expanduser()

    def _read_entries(self) -> list[Entry]:
        return [entry for entry, _, _ in self._read_rows()]

    def _read_rows(self, *columns: str) -> list[tuple[Entry, dict[str, str], str]]:
        """Return each row's entry, its cells and its place. ``columns`` are required too."""
        folder, table = self._paths()
        images = Finder(folder)
        split_column = self.split_column or "split"
        label_columns = self.label_columns or [self.label_column]
        named = (
            self.file_column,
            *label_columns,
            self.group_column,
            self.split_column,
            self.keep_together,
        )
        may_be_empty = [self.group_column, *(label_columns if self.multilabel else ())]
        required = [name for name in (*named, *columns) if name]
        rows = read_table(table, required, [split_column], may_be_empty)
        names = self._new_names(label for row in rows.values() for label in self._labels_in(row))
        kept = [name for name in self.label_columns if names.get(folded(_value(name))) != ""]
        check_empty_cells(rows, kept, str(table))
        found: dict[Path, tuple[Entry, dict[str, str], str]] = {}
        first_of_unit: dict[str, tuple[str, int]] = {}
        for line, row in rows.items():
            where = f"{table}, line {line}"
            name, image = images.find(row[self.file_column], where)
            if image in found:
                raise UsageError(
                    f"{where}: {row[self.file_column]} is listed twice. Keep one row for each "
                    "image. If it has several labels, list them in one cell, and set "
                    "`label_separator`."
                )
            split = SPLIT_NAMES.get(folded(row.get(split_column, "train")))
            if split is None:
                raise UsageError(
                    f"{where}: `{split_column}` is {row[split_column]!r}. Write train, val or "
                    "test."
                )
            flags = self._flags_in(row, names, where)
            group = _group(row[self.group_column]) or "unknown" if self.group_column else None
            unit = self._unit_in(row, where)
            if unit is not None:
                first_split, first_line = first_of_unit.setdefault(unit, (split, line))
                if first_split != split:
                    raise UsageError(
                        f"{where}: `{self.keep_together}` {row[self.keep_together or '']} is in "
                        f"{split} here, and in {first_split} on line {first_line}. Give all its "
                        "rows one split."
                    )
            label, several = ("", flags) if self.multilabel else (next(iter(flags)), None)
            entry = Entry(name, image, None, label, split, group=group, unit=unit, flags=several)
            found[image] = entry, row, where

        # The result must not depend on the order of the rows.
        ordered = sorted(found.values(), key=lambda item: item[0].name.split("/"))
        if self._looks_for_ties:
            used = {self.file_column, split_column, *label_columns, *columns}
            unused = [name for name in ordered[0][1] if name not in used]
            refuse_ties(
                {name: [row[name] for _, row, _ in ordered] for name in unused},
                [entry.name for entry, _, _ in ordered],
                [folded(entry.label or str(entry.flags)) for entry, _, _ in ordered],
                str(table),
            )
        groups = _spellings(entry.group for entry, _, _ in ordered if entry.group)
        return [
            (replace(entry, group=entry.group and groups[folded(entry.group)]), row, where)
            for entry, row, where in ordered
        ]

    def _unit_in(self, row: dict[str, str], where: str) -> str | None:
        if not self.keep_together:
            return None
        cell = row[self.keep_together]
        if is_missing(cell):
            raise UsageError(
                f"{where}: `{self.keep_together}` is {cell}, which marks a missing value. Fill it "
                "in, with a value of its own if it is not known."
            )
        return folded(_value(cell))

    def _labels_in(self, row: dict[str, str]) -> Sequence[str]:
        if self.label_separator:
            return listed_labels(row[self.label_column], self.label_separator)
        return self.label_columns or [row[self.label_column]]

    def _flags_in(self, row: dict[str, str], names: dict[str, str], where: str) -> dict[str, int]:
        """Return what a row says of each label that it names. Of labels that get one name, "yes" wins, then unknown."""
        flags: dict[str, int] = {}
        for given in self._labels_in(row):
            label = _value(given)
            if is_missing(label) and folded(label) not in names and not self.label_columns:
                raise UsageError(
                    f"{where}: the label {label} marks a missing value. Fill it in, or `rename` "
                    "it."
                )
            flag = (flag_of(row[given], where) or 0) if self.label_columns else 1
            name = names.get(folded(label), label)
            if name or not self.multilabel:  # the new name "" drops one of several labels
                flags[name] = max(flag, flags.get(name, 0), key=[0, UNKNOWN, 1].index)
        return flags

    def _new_names(self, labels: Iterable[str]) -> dict[str, str]:
        names = {
            folded(_value(str(old))): as_seen(new) for old, new in (self.rename or {}).items()
        }
        present = {folded(_value(label)) for label in labels}
        unused = names.keys() - present
        # If every label is renamed, the table may just lack a class.
        if unused and present - names.keys():
            raise UsageError(
                f"`rename` has {sorted(unused)}, which no row has as its `{self.label_column}`. "
                f"The labels that it leaves out are {sorted(present - names.keys())[:20]}."
            )
        return names


def _merged_letters(labels: list[str], spellings: dict[str, str]) -> Iterator[str]:
    for letter in sorted({label for label in labels if len(label) == 1}):
        if letter != spellings[folded(letter)]:
            yield (
                f"The labels {letter!r} and {spellings[folded(letter)]!r} would be one class. If "
                "they are one, spell them alike. If not, give them longer names in the table."
            )


def _group(cell: str) -> str:
    is_unknown = is_missing(cell) and cell != "NA"  # NA may be North America
    return "unknown" if is_unknown else _value(cell)


def _value(cell: str) -> str:
    return whole_number(cell) or as_seen(cell)


def _spellings(names: Iterable[str]) -> dict[str, str]:
    """Return the first spelling of each name."""
    return {folded(name): name for name in reversed(list(names))}
