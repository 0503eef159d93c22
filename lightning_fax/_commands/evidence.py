"""The samples that a page shows: the worst mistakes, and a few in each view of a focus."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, SequentialSampler

from lightning_fax._audit.kinds import inputs_of
from lightning_fax._audit.texts import Texts, Tokens
from lightning_fax._data import fields
from lightning_fax._data.files import files_of
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._data.wrapper import Wrapper
from lightning_fax._fax.focusing import Focusing
from lightning_fax._model.runner import Read, Runner
from lightning_fax._render.page import Mistake
from lightning_fax._render.page.pictures import images_in, thumbnail
from lightning_fax._util.seeding import seeded
from lightning_fax.data import FaXDataModule
from lightning_fax.focus._combined import normalization_of

TOKENIZER_HELP = (
    "The name or folder of a Hugging Face tokenizer, which turns token ids into text. Default: the data's or the "
    "model's own."
)
_MISTAKES = 24
_EXAMPLES = 8


def focusing_of(data: Any) -> Focusing | None:
    """Return the focus that gives views, if the data has one."""
    if isinstance(data, FaXDataModule):
        return data.focusing if data.focusing.hides_shortcut else None
    return focusing_of(data.base) if isinstance(data, Wrapper) else None


class WorstMistakes:
    """Watches a pass, and keeps each class's widest wrong margin, then each one's second widest, and so on.

    Token ids are shown as texts if there is a ``vocabulary`` that knows them.
    """

    def __init__(
        self,
        loader: Any,
        layout: fields.Layout,
        show_data: bool,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self._vocabulary = vocabulary or Vocabulary(None)
        self._layout, self._show_data, self._files = layout, show_data, _files_in_order(loader)
        self._kept: list[tuple[float, Mistake, Tensor | None]] = []
        self._seen = 0

    def __call__(self, read: Read) -> None:
        size = len(read.labels if read.kept is None else read.kept)
        first, self._seen = self._seen, self._seen + size
        if len(read.labels) == 0:
            return
        (wrong, labels, predicted, margins, shares), inputs = (
            _mistakes_in(read),
            self._layout.inputs(read.batch),
        )
        images, texts = (
            (images_in(inputs), self._texts(read.batch, size)) if self._show_data else (None, None)
        )
        places = (
            range(size) if read.kept is None else read.kept.nonzero()[:, 0].tolist()
        )  # in the whole batch
        for row in wrong.nonzero()[:, 0].tolist():
            source = texts[places[row]] if texts else self._source(first + places[row])
            mistake = Mistake(int(labels[row]), int(predicted[row]), float(shares[row]), source)
            self._kept.append(
                (float(margins[row]), mistake, None if images is None else images[places[row]])
            )
        self._keep_the_worst()

    def found(self) -> list[Mistake]:
        return [
            dataclasses.replace(one, picture=None if image is None else thumbnail(image))
            for _, one, image in self._kept
        ]

    def _keep_the_worst(self) -> None:
        ranked, taken = [], Counter[int]()
        for entry in sorted(self._kept, key=lambda entry: -entry[0]):
            taken[entry[1].label] += 1
            ranked.append((taken[entry[1].label], entry))
        worst = (entry for _, entry in sorted(ranked, key=lambda pair: pair[0])[:_MISTAKES])
        self._kept = [
            (margin, one, None if image is None else image.to("cpu", copy=True))
            for margin, one, image in worst
        ]

    def _texts(self, batch: Any, size: int) -> list[str] | None:
        inputs = inputs_of(batch, size, self._layout, self._vocabulary)[0]
        is_readable = self._vocabulary.is_known or not isinstance(inputs, Tokens)
        return inputs.texts(batch) if isinstance(inputs, Texts) and is_readable else None

    def _source(self, position: int) -> str:
        if position < len(self._files):
            return Path(*Path(self._files[position]).parts[-2:]).as_posix()
        return f"sample {position}"


def _mistakes_in(read: Read) -> tuple[Tensor, ...]:
    """Return whether each row is wrong, its label, its prediction, the margin of the mistake, and the confidence.

    Of several labels a sample, the one that is most wrong stands for the row.
    """
    logits, labels, predicted = read.logits.cpu().double(), read.labels, read.predicted
    if labels.ndim == 2:
        margins, worst = logits.abs().where(predicted + labels == 1, -1).max(1)
        return (
            margins >= 0,
            worst,
            predicted.gather(1, worst[:, None])[:, 0],
            margins,
            margins.sigmoid(),
        )
    logits = (
        logits.log() if logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 0.01 else logits
    )  # a softmax
    margins = logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]
    return predicted != labels, labels, predicted, margins, logits.softmax(1).amax(1)


def examples(runner: Runner, focusing: Focusing, loader: Any) -> dict[str, list[str]]:
    """Return the same samples in each view, from across the split, since it may be sorted by class."""
    with seeded(0), torch.no_grad():
        batches, stride = [], 1
        for index, batch in enumerate(loader):
            if index % stride == 0:
                batches.append(batch)
            if len(batches) == 2 * _EXAMPLES:
                batches, stride = batches[::2], 2 * stride
        full = [runner.transferred(batch) for batch in batches]
        if not full or images_in(focusing.layout.inputs(full[0])) is None:
            return {}
        swap = focusing.swapper(full)
        views = {
            "full": full,
            "focused": map(focusing.focused_batch, full, range(len(full))),
            "swapped": map(swap, full),
        }
        return {name: _spread(focusing, list(shown)) for name, shown in views.items()}


def _spread(focusing: Focusing, batches: list[Any]) -> list[str]:
    known, inputs = normalization_of(focusing.focus), map(focusing.layout.inputs, batches)
    parts = (images_in(known._undone(part) if known else part) for part in inputs)
    images = [image for part in parts if part is not None for image in part]
    return [thumbnail(image) for image in images[:: max(1, len(images) // _EXAMPLES)][:_EXAMPLES]]


def _files_in_order(loader: Any) -> list[str]:
    """Return each sample's file, if the data set lists them as ours and torchvision's do, and the order is kept."""
    batches = getattr(loader, "batch_sampler", None)
    in_order = type(batches) is BatchSampler and type(batches.sampler) is SequentialSampler
    return files_of(loader.dataset) if in_order else []
