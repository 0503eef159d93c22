"""Leaving the rows that a model has learned from out of a comparison, and going back to a head that has not."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.copies import near_copies
from lightning_fax._data.held_out import FEWEST, HeldOut, Leaks, joined, leaks_from, rows_to_score
from lightning_fax._data.marks import Marks
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.splits import NOT_SCORED, Splits
from lightning_fax._model import record, tunings
from lightning_fax._model.changes import Changes
from lightning_fax._model.learned import loaded_marks, marks_of, tuned_on
from lightning_fax._model.reading import SplitReader
from lightning_fax._scoring.unconfirmed import with_held_out
from lightning_fax._util.checks import UsageError

_WENT_BACK = (
    "An earlier `apply` tuned this model on these validation rows. So the comparison starts from "
    "the head that it had before: as_is is that head, and applying any method replaces the "
    "earlier one."
)


@contextmanager
def before_tuning(reader: SplitReader) -> Iterator[list[str]]:
    """Undo, for a while, what ``apply`` has learned from the reader's validation rows. Yield a note on that."""
    model = reader.runner.model
    earlier = record.tunings_of(model)
    notes = []
    with Changes() as changes:
        if earlier and earlier[-1].can_undo:
            rows = loaded_marks(reader.runner.source, reader.runner.source.loader("val"), "val")
            size = len(rows.contents)
            for tuning in reversed(earlier):
                # Where most rows are new, the head stays, and the others are left out.
                is_new = size > 0 and 2 * tuned_on(tuning.rows, rows, size).sum() < size
                if is_new or not tuning.undo(model, changes):
                    break
                notes = [_WENT_BACK]
        yield notes


def recording(
    reader: SplitReader, install: Callable[[nn.Module, str], None], can_undo: bool = True
) -> Callable[[nn.Module, str], None]:
    """Return ``install``, made to record that the model has learned from the reader's validation rows."""
    earlier = record.tunings_of(reader.runner.model)
    before = tunings.snapshot(reader.runner.model, reader.runner.task.num_classes)
    rows = reader.marks["val"]

    def install_and_record(model: nn.Module, method: str) -> None:
        install(model, method)
        tuning = tunings.Tuning.between(before, tunings.tensors_of(model), rows, can_undo)
        record.remember_tunings(model, earlier, tuning)

    return install_and_record


def held_out_of_reader(reader: SplitReader, splits: Splits) -> Splits:
    """Return the splits that a reader has read, without the rows that its model has learned from."""
    sizes = {"val": len(splits.validation), "test": len(splits.test or ())}
    leaks = {
        split: reader.learned.leaks(reader.marks[split], size, splits.task.num_classes)
        for split, size in sizes.items()
        if size
    }
    is_rounded = reader.runner.trainer.precision not in ("32-true", "64-true")
    leaks = _with_copies(splits, leaks, reader.marks, is_rounded)
    if reader.shared:  # each rank knows only its own data set objects
        leaks = reader.runner.trainer.strategy.broadcast(leaks)
    reader.scored = {split: rows_to_score(leaks[split], sizes[split])[0] for split in leaks}
    return _without(splits, leaks, reader.learned.is_unseeded)


def held_out_of_saved(splits: Splits, train: Outputs | None) -> Splits:
    """Return saved splits without the rows that an earlier split has too."""
    given = {"train": train, "val": splits.validation, "test": splits.test}
    marks = {}
    for split, rows in given.items():
        if rows is None:
            continue
        marks[split] = marks_of(rows.targets)
        if rows.logits is not None and not (splits.has_features and rows.features is not None):
            # A forest or a rounded score repeats itself, so only an excess of equal rows counts.
            contents = Marks.of_table(rows.logits, rows.labels).contents
            marks[split] = replace(marks[split], contents=contents)
    leaks = {
        split: leaks_from(marks.get("train", Marks()), marks[split], len(rows))
        for split, rows in given.items()
        if rows is not None and split != "train"
    }
    return _without(splits, _with_copies(splits, leaks, marks), lambda _: False)


def refuse_training_rows(held_out: HeldOut) -> None:
    """Refuse to compare methods on validation rows that the model was trained on."""
    if held_out.scores_training_rows:
        raise UsageError(
            f"{held_out.finding('validation')} Fewer than {FEWEST} others are left, so no score "
            "would hold on new data. Validate on rows that were kept out of training. With "
            "`keep_together`, split the data by it, and give different patients different values "
            "across the splits."
        )


def with_counts(comparison: Comparison, held_out: Mapping[str, HeldOut]) -> Comparison:
    """Add the counts of the learned rows. Where such rows had to be scored, no requirement holds."""
    details = comparison.details
    validation = held_out["validation"]
    verdicts = comparison.verdicts
    if not validation.confirms:
        verdicts = {
            name: "not confirmed" if verdict == "holds" else verdict
            for name, verdict in verdicts.items()
        }
    counts = {split: found.to_dict() for split, found in held_out.items()}
    return replace(
        comparison,
        validation={n: with_held_out(s, validation) for n, s in comparison.validation.items()},
        test={n: with_held_out(s, held_out["test"]) for n, s in comparison.test.items()},
        verdicts=verdicts,
        details=replace(details, figures=details.figures | {"held_out": counts}),
    )


def _with_copies(
    splits: Splits, leaks: dict[str, Leaks], marks: dict[str, Marks], is_rounded: bool = False
) -> dict[str, Leaks]:
    """Add the copies that the features show, and the test rows that the remedies learn from as validation rows."""
    scored = {"val": splits.full or splits.validation, "test": splits.test}
    # With a focus, the training features are mirrored, and are not those of any sample.
    training = None if splits.full else splits.training
    equal_features = partial(_equal_features, is_rounded=is_rounded)
    found = {}
    for split, own in leaks.items():
        rows = scored[split]
        assert rows is not None
        found[split] = own
        if training is not None:
            copies, equal = equal_features(training, rows, marks.get("train"), marks[split])
            copies |= near_copies(rows, training, equal)
            found[split] = joined(own, {"training": copies})
    validation, test = scored.values()
    if validation is not None and test is not None:
        again = leaks_from(marks["val"], marks["test"], len(test))
        copies, _ = equal_features(validation, test, marks["val"], marks["test"])
        found["test"]["validation"] = again["training"] | again["keep_together"] | copies
    return found


def _equal_features(
    seen: Outputs, rows: Outputs, seen_inputs: Marks | None, inputs: Marks, is_rounded: bool
) -> tuple[Tensor, Tensor]:
    """Return masks of the rows that only their features show to be copies, and of all that equal a ``seen`` row."""
    size = len(rows)
    judged = (seen_inputs or Marks()).equal_among(inputs, size)
    if seen.features is None or rows.features is None:
        return torch.zeros_like(judged), judged
    known = Marks.of_table(seen.features, seen.labels)
    if is_rounded:  # different inputs can then give equal features, so only an excess counts
        known = Marks(known.contents)
    features = Marks.of_table(rows.features, rows.labels)
    # Where the inputs are equal too, they show better whether that is chance.
    copies = known.copies_among(features, size) & ~judged
    return copies, judged | known.equal_among(features, size)


def _without(
    splits: Splits, leaks: dict[str, Leaks], is_unseeded: Callable[[str], bool]
) -> Splits:
    kept, validation = rows_to_score(leaks["val"], len(splits.validation), is_unseeded("val"))
    splits = replace(splits, held_out={"validation": validation})
    splits = splits.noting(*validation.notes("validation"))
    if validation.left_out:
        splits = splits.keeping_validation(kept)
    test_rows = splits.test
    if test_rows is None:
        return splits

    kept, test = rows_to_score(leaks["test"], len(test_rows), is_unseeded("test"))
    if sum(test.learned.values()) > test.left_out:
        test = replace(test, left_out=test.rows)
        splits = replace(splits, test=None).noting(f"{NOT_SCORED} {test.finding('test')}")
    else:
        if test.left_out:
            splits = replace(splits, test=test_rows[kept])
        # One note on the seed is enough.
        is_news = test.unseeded and not validation.unseeded
        splits = splits.noting(*replace(test, unseeded=is_news).notes("test"))
    return replace(splits, held_out={"validation": validation, "test": test})
