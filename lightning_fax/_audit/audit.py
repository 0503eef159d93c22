"""``audit``: one pass over the data, a search for the parts that predictions follow, and three checks of the data."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor, nn

from lightning_fax._audit import labels as label_check
from lightning_fax._audit.copies import near_copies
from lightning_fax._audit.findings import Copy, Example, Part, Slice, SuspectLabel
from lightning_fax._audit.image_files import aspect_ratios, file_fingerprints
from lightning_fax._audit.images import Images
from lightning_fax._audit.inputs import Attribute, Inputs, Signals
from lightning_fax._audit.parts import MAX_OWN_PARTS, find_parts
from lightning_fax._audit.reading import AuditedSplit, AuditExtraction
from lightning_fax._audit.result import Audit
from lightning_fax._audit.slices import find_slices
from lightning_fax._audit.swaps import DEFAULT_MAX_ROWS, multilabel_classes
from lightning_fax._data.logits import predictions
from lightning_fax._data.outputs import unit_numbers
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._model.runner import Runner
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.seeding import seeded
from lightning_fax.focus import Swapped

DEFAULT_MAX_SAMPLES = 50_000
_FEWEST_ROWS = 2_500
_SHOWN = {"slices": 3, "mistakes of a slice": 4, "labels": 18, "copies": 9}


def audit(
    model: nn.Module,
    datamodule: LightningDataModule,
    *,
    tokenizer: Any = None,
    column_names: Sequence[str] | None = None,
    parts: Mapping[str, Any] | None = None,
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
    max_rows: int = DEFAULT_MAX_ROWS,
    max_samples: int = DEFAULT_MAX_SAMPLES,
    examples: bool = True,
) -> Audit:
    """Find what a trained classifier relies on, where it fails, and which labels and splits look wrong.

    It needs no masks, no groups and no hint. The model runs once over the data, and then on at most ``max_rows``
    altered samples. It is not modified. The test data is checked for wrong labels and copies only.

    Args:
        model: The trained classifier: any module that ``compare`` takes.
        datamodule: Your DataModule, which needs validation data. Wrap it in ``SelMixDataModule`` to name the batch's
            fields, the classes, groups or ``keep_together``.
        tokenizer: For texts, so that words are shown as words: a Hugging Face tokenizer or its name, an object with
            ``decode(ids)``, a list of words in the order of their ids, or a dict from word to id. By default, the
            ``tokenizer`` attribute of the DataModule or the model.
        column_names: For tables, the name of each column that the model gets. By default, the ``column_names``
            attribute of the DataModule.
        parts: Further parts to measure, as a dict from a name to the focus that hides the part.
        trainer: Gives the device, the precision and the progress bar. By default, one device.
        forward: A function ``(model, batch)`` that returns the logits, in place of the module's ``validation_step``.
        max_rows: The most altered samples to run the model on. With fewer, the pulls are less precise.
        max_samples: The most samples to read from each split. A larger data set is sampled at random.
        examples: Whether the result holds some of your images, texts or rows, to show on the page.

    Returns:
        An ``Audit``, with ``parts``, ``slices``, ``suspect_labels`` and ``copies``.

    Raises:
        ValueError: If there is no validation data, the model's logits cannot be found, or an argument does not fit
            the data.

    Examples:
        >>> from torch.utils.data import TensorDataset
        >>> from lightning_fax import SelMixDataModule
        >>> def table(seed):
        ...     rows = torch.randn(300, 5, generator=torch.Generator().manual_seed(seed))
        ...     return TensorDataset(rows, (rows[:, 3] > 0).long())
        >>> data = SelMixDataModule.from_datasets(table(0), table(1), batch_size=100)
        >>> model = nn.Linear(5, 1, bias=False).requires_grad_(False)
        >>> _ = model.weight.copy_(torch.tensor([0.1, 0.1, 0.1, 2.0, 0.1]))
        >>> found = audit(model, data, column_names=["age", "sex", "weight", "ward", "pulse"])
        >>> found.parts[0].name, found.parts[0].suspect
        ('the column ward', True)
    """
    own, max_rows = _own_parts(parts), count("max_rows", max_rows, low=_FEWEST_ROWS)
    max_samples = count("max_samples", max_samples, low=100)
    source = AuditExtraction(model, datamodule, trainer, forward)
    vocabulary = Vocabulary.of(tokenizer, source.data, model)
    names = getattr(source.data, "column_names", None) if column_names is None else column_names
    if isinstance(names, str):
        raise UsageError(
            f"`column_names` must be a list with one name for each column, but is the text {names!r}."
        )
    splits = source.read_all(
        vocabulary, None if names is None else [*map(str, names)], max_samples, bool(own)
    )
    class_names = list(
        splits.class_names or (f"class {label}" for label in range(splits.num_classes))
    )
    class_names = multilabel_classes(class_names) if splits.multilabel else class_names
    with source.run(model) as runner, seeded(0):
        checks = _Checks(source, runner, class_names, examples)
        found = checks.parts(own, max_rows), checks.slices(), checks.labels(), checks.copies()
    samples = {name: split.size for name, split in source.read.items()}
    keys = {"input_key": source.layout.input_key, "target_key": source.layout.target_keys[0]}
    keys = {
        name: key
        for (name, key), default in zip(keys.items(), (0, 1), strict=True)
        if key != default
    }
    notes = list(dict.fromkeys(source.notes))
    return Audit(*found, class_names, samples, checks.tried, notes, checks.altered_rows, keys)


def _own_parts(parts: Any) -> dict[str, Swapped]:
    if parts is not None and not isinstance(parts, Mapping):
        raise UsageError(
            '`parts` must be a dict from a name to a focus, such as {"the logo": focus.Hide(region=...)}.'
        )
    if parts is not None and len(parts) > MAX_OWN_PARTS:
        raise UsageError(
            f"`parts` has {len(parts)} entries, and the limit is {MAX_OWN_PARTS}. Join some with `focus.Compose`."
        )
    return {str(name): Swapped(focus) for name, focus in (parts or {}).items()}


class _Checks:
    """Runs each check on the data that was read, and attaches examples to the first findings."""

    def __init__(
        self, source: AuditExtraction, runner: Runner, class_names: list[str], examples: bool
    ) -> None:
        self._source, self._runner, self._names, self._examples = (
            source,
            runner,
            class_names,
            examples,
        )
        self._splits, self._notes = source.read, source.notes
        self.tried: list[str] = []
        self.altered_rows = 0
        for name in (name for name, split in self._splits.items() if not split.can_fetch):
            self._notes.append(
                f"The {name} split is not read from a data set by index, so its findings have no examples, and their "
                "indices count the samples in the order in which they came."
            )

    def parts(self, own: Mapping[str, Any], max_rows: int) -> list[Part]:
        inputs = self._source.inputs
        if not own and not any(field.tried for field in inputs):
            self._notes.extend(filter(None, (field.why_no_parts for field in inputs)))
            return []
        with self._runner.progress((), "Trying parts", max_rows) as bar:
            if (swaps := self._source.swaps(self._runner, max_rows, bar.update)) is None:
                return []
            parts = find_parts(
                swaps, inputs, own, self._names if self._examples else None, self._notes
            )
        self.altered_rows = swaps.rows_used
        kinds = [
            *dict.fromkeys(field.tried for field in inputs if field.tried),
            *["your own parts"] * bool(own),
        ]
        self.tried.append(
            f"Parts: {'; '.join(kinds)}. That took {swaps.rows_used:,} altered samples."
        )
        return parts

    def slices(self) -> list[Slice]:
        split = self._splits["validation"]
        assert split.outputs.logits is not None
        predicted = predictions(split.outputs.logits, split.outputs.multilabel)
        is_wrong, units = (
            (predicted != split.labels) & (split.labels >= 0),
            unit_numbers(split.outputs.keep_together),
        )
        found, tested = find_slices([*self._attributes(split)], split.labels, is_wrong, units)
        mistakes = int(is_wrong.sum())
        self.tried.append(
            f"Slices: {tested:,} subsets of a class, on the validation data's {mistakes:,} mistakes."
        )
        slices = [one.slice for one in found]
        for rank, (one, attribute, rows) in enumerate(found[: _SHOWN["slices"]]):
            shown = rows[: _SHOWN["mistakes of a slice"]].tolist()
            examples = (
                self._example(split, row, f"taken for {self._name_of(predicted[row])}")
                for row in shown
            )
            slices[rank] = replace(
                one, examples=tuple(replace(e, marked=attribute.marked) for e in examples if e)
            )
        return slices

    def labels(self) -> list[SuspectLabel]:
        places = [(name, row) for name, split in self._splits.items() for row in range(split.size)]
        if len(places) < label_check.FEWEST_ROWS:
            self._notes.append(
                f"Labels were not checked, because that needs {label_check.FEWEST_ROWS} samples."
            )
            return []
        if self._source.head is None:
            self._notes.append(
                f"Labels were checked from the logits alone, which finds fewer. {self._source.no_head}"
            )
        splits = self._splits.values()
        labels = torch.cat([split.labels for split in splits])
        units = [
            (name, unit)
            for name, split in self._splits.items()
            for unit in split.outputs.keep_together or range(split.size)
        ]
        features = torch.cat([self._features(split) for split in splits])
        if labels.ndim == 2:
            doubts, labels = label_check.find_wrong_flags(features, labels, unit_numbers([*units]))
        else:
            doubts = label_check.find_wrong_labels(
                features, labels, len(self._names), unit_numbers([*units])
            )
            labels = labels[doubts.rows]
        self.tried.append(
            f"Labels: {len(places):,} samples, each judged by a last layer that was fitted without it."
        )
        found = []
        for rank, (place, suggested, *probabilities) in enumerate(
            zip(*(part.tolist() for part in doubts), strict=True)
        ):
            (name, row), split = places[place], self._splits[places[place][0]]
            example = self._example(split, row, "") if rank < _SHOWN["labels"] else None
            given, file = int(labels[rank]), split.files[row] if split.files else None
            found.append(
                SuspectLabel(
                    name, split.index[row], given, suggested, *probabilities, file, example
                )
            )  # type: ignore[call-arg]
        return found

    def copies(self) -> list[Copy]:
        fields = [field for field in self._source.inputs if type(field) is not Inputs]
        if len(self._splits) < 2 or not fields:
            cause = (
                "there is only one split" if fields else "inputs of this kind cannot be compared"
            )
            self._notes.append(f"No copies between splits were sought, because {cause}.")
            return []
        fingerprints = self._fingerprints(fields)
        matches: dict[tuple[str, int], tuple[str, int, float]] = {}
        for other, name in itertools.combinations(self._splits, 2):
            first, *rest = (
                near_copies(each[name], each[other], distance) for each, distance in fingerprints
            )
            for row, (other_row, similarity) in first.items():
                if all(
                    row in also and also[row][0] == other_row for also in rest
                ):  # a copy in every field
                    matches.setdefault((name, row), (other, other_row, similarity))
        self.tried.append(f"Near copies: between the splits ({', '.join(self._splits)}).")
        copies: list[Copy] = []
        for (name, row), (other, other_row, similarity) in sorted(
            matches.items(), key=lambda match: -match[1][2]
        ):
            both = (self._splits[name], row), (self._splits[other], other_row)
            index, other_index = (split.index[at] for split, at in both)
            file, other_file = (split.files[at] if split.files else None for split, at in both)
            label, other_label = (self._name_of(split.labels[at]) for split, at in both)
            shown = (
                zip(both, (label, other_label), strict=True)
                if len(copies) < _SHOWN["copies"]
                else ()
            )
            examples = tuple(
                filter(None, (self._example(*place, caption) for place, caption in shown))
            )
            same = torch.equal(both[0][0].labels[row], both[1][0].labels[other_row])
            copies.append(
                Copy(name, index, other, other_index, similarity, same, file, other_file, examples)
            )
        return copies

    def _name_of(self, label: Tensor) -> str:
        """Return the name of one sample's class, or the names of its labels."""
        if label.ndim == 0:
            return self._names[label]
        return ", ".join(itertools.compress(self._names, (label == 1).tolist())) or self._names[-1]

    def _attributes(self, split: AuditedSplit) -> Iterator[Attribute]:
        groups = split.outputs.groups or ()
        for name in dict.fromkeys(groups):
            yield Attribute(
                f"the group {name}",
                torch.tensor([group == name for group in groups]),
                is_group=True,
            )
        for field in self._source.inputs:
            descriptions = split.descriptions.get(field, [])
            if isinstance(field, Images) and (ratios := aspect_ratios(split.files)):
                descriptions = [
                    [*measures[:-1], ratio]
                    for measures, ratio in zip(descriptions, ratios, strict=True)
                ]
            yield from field.attributes(descriptions)

    def _features(self, split: AuditedSplit) -> Tensor:
        values = split.outputs.logits if self._source.head is None else split.outputs.features
        assert values is not None
        return values.float().nan_to_num(neginf=-100)

    def _fingerprints(self, fields: list[Inputs]) -> list[tuple[dict[str, Tensor], float]]:
        """Return, for each field of the inputs, every split's fingerprints and how far apart two copies may lie."""
        splits = self._splits
        if any(split.is_augmented for split in splits.values()):
            if isinstance(fields[0], Images) and all(split.files for split in splits.values()):
                listed = (
                    (name, self._runner.progress(split.files, "Comparing files"))
                    for name, split in splits.items()
                )
                found = {
                    name: read
                    for name, files in listed
                    if (read := file_fingerprints(files)) is not None
                }
                if len(found) == len(splits):
                    return [(found, fields[0].copy_distance)]
            self._notes.append(
                "Samples are augmented at random as they load, which can hide their copies."
            )
        return [
            (
                {name: torch.cat(split.fingerprints[field]) for name, split in splits.items()},
                field.copy_distance,
            )
            for field in fields
        ]

    def _example(self, split: AuditedSplit, row: int, caption: str) -> Example | None:
        if not (
            self._examples
            and split.can_fetch
            and type(self._source.inputs[0]) not in (Inputs, Signals)
        ):
            return None
        with torch.no_grad():
            return self._source.inputs[0].example(
                self._runner.transferred(split.sample(row)), caption
            )
