"""``audit``: one pass over the data, a search for the parts that predictions follow, and three checks of the data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from lightning_fax._audit.copies import check_copies
from lightning_fax._audit.labels import check_labels
from lightning_fax._audit.new_data import NewData
from lightning_fax._audit.parts import check_parts, own_parts
from lightning_fax._audit.reading import AuditData
from lightning_fax._audit.result import Audit
from lightning_fax._audit.scores import split_scores
from lightning_fax._audit.shift import check_shift
from lightning_fax._audit.slices import check_slices
from lightning_fax._audit.swaps import DEFAULT_MAX_ROWS
from lightning_fax._data.fields import Key, Layout
from lightning_fax._data.source import Source
from lightning_fax._model.changes import Changes
from lightning_fax._model.runner import Runner
from lightning_fax._util import draws
from lightning_fax._util.checks import count

__all__ = ["DEFAULT_MAX_ROWS", "DEFAULT_MAX_SAMPLES", "audit", "audit_runner"]

DEFAULT_MAX_SAMPLES = 50_000


def audit(
    model: nn.Module,
    data: LightningDataModule | Iterable[Any] | Mapping[str, Any],
    *,
    new_data: Any = None,
    input_key: int | str | None = None,
    target_key: int | str | None = None,
    class_names: Sequence[str] | None = None,
    groups: Any = None,
    keep_together: Any = None,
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
        data: Your DataModule, a validation loader, or ``{"train": ..., "val": ..., "test": ...}`` of loaders. It
            needs validation data.
        new_data: A loader or a data set from where the model will be used, prepared as the validation data is. Labels
            are optional. The audit then says whether it differs from the validation data, and in what.
        input_key: The batch field with the inputs. By default, a tuple's first field, or the one with a usual name,
            such as "image" or "input_ids".
        target_key: The batch field with the labels. By default, a tuple's second field, or the one with a usual name,
            such as "label".
        class_names: By default, those of the DataModule, its data sets or the model's config.
        groups: The batch field with each sample's group, or a list with one group for each sample, or such lists by
            split. Each group is tried as a slice.
        keep_together: Each sample's patient, user or day, in any form that ``groups`` takes.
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
        An ``Audit``, with ``parts``, ``slices``, ``suspect_labels``, ``copies``, ``scores`` and ``shift``.

    Raises:
        ValueError: If there is no validation data, the model's logits cannot be found, or an argument does not fit
            the data.

    Examples:
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> def table(seed):
        ...     rows = torch.randn(300, 5, generator=torch.Generator().manual_seed(seed))
        ...     return DataLoader(TensorDataset(rows, (rows[:, 3] > 0).long()), 100)
        >>> data = {"train": table(0), "val": table(1)}
        >>> model = nn.Linear(5, 1, bias=False).requires_grad_(False)
        >>> _ = model.weight.copy_(torch.tensor([0.1, 0.1, 0.1, 2.0, 0.1]))
        >>> found = audit(model, data, column_names=["age", "sex", "weight", "ward", "pulse"])
        >>> found.parts[0].name, found.parts[0].suspect
        ('the column ward', True)
    """
    source = Source.of(
        data,
        input_key=input_key,
        target_key=target_key,
        class_names=class_names,
        groups=groups,
        keep_together=keep_together,
    )
    return audit_runner(
        Runner(model, source, trainer, forward),
        new_data=new_data,
        tokenizer=tokenizer,
        column_names=column_names,
        parts=parts,
        max_rows=max_rows,
        max_samples=max_samples,
        examples=examples,
    )


def audit_runner(
    runner: Runner,
    *,
    new_data: Any,
    tokenizer: Any,
    column_names: Sequence[str] | None,
    parts: Mapping[str, Any] | None,
    max_rows: int,
    max_samples: int,
    examples: bool,
) -> Audit:
    """Do what ``audit`` does, for a caller that has its own ``Runner``."""
    own = own_parts(parts)
    max_rows = count("max_rows", max_rows, low=2_500)
    max_samples = count("max_samples", max_samples, low=100)
    read = AuditData(
        runner, tokenizer, column_names, max_samples, bool(own), examples, new_data is not None
    )
    outputs = {name: split.outputs for name, split in read.splits.items()}
    shift = None
    with runner, draws.seeded(0), torch.no_grad():
        if new_data is not None:
            with Changes() as changes:
                changes.set(runner, "layer", read.layer)
                new = NewData(read, new_data, max_samples)
                shift = check_shift(read, new, min(max_rows, 5000))
            outputs["new"] = new.outputs
        scores = split_scores(outputs, read.layer.weights(runner.trainer) if read.layer else None)
        measured, altered_rows = check_parts(read, own, max_rows)
        slices = check_slices(read)
        suspect_labels = check_labels(read)
        copies = check_copies(read)
    return Audit(
        measured,
        slices,
        suspect_labels,
        copies,
        class_names=read.classes.names,
        samples={name: len(rows) for name, rows in outputs.items()},
        tried=read.tried,
        notes=list(dict.fromkeys(read.notes)),
        altered_rows=altered_rows,
        batch_keys=_batch_keys(runner.layout),
        scores=scores,
        shift=shift,
    )


def _batch_keys(layout: Layout) -> dict[str, Key]:
    """Return the keys that the user gave, which FaX then needs too."""
    keys = layout.given_keys
    if "target_key" in keys:
        keys["target_key"] = layout.target_keys[0]
    return keys
