"""The samples that a page shows: the worst mistakes, and a few in each view of a focus."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, SequentialSampler

from lightning_fax._audit.kinds import texts_in
from lightning_fax._audit.pictures import images_in, thumbnail
from lightning_fax._commands.job import Job
from lightning_fax._data.columns import files_in
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.source import Focusing
from lightning_fax._data.vocabulary import Vocabulary
from lightning_fax._model.collector import Batch
from lightning_fax._render.page import Mistake
from lightning_fax._util.draws import seeded

_MISTAKES = 24
_EXAMPLES = 8


@dataclass(frozen=True)
class _Candidate:
    """A mistake that may get onto the page. ``margin`` is how far its logits are from the right prediction."""

    margin: float
    mistake: Mistake
    image: Tensor | None


class WorstMistakes:
    """Watches a pass, and keeps each class's worst mistake, then each class's second worst, and so on.

    Args:
        job: The job. Its `--thumbnails` says whether the images and texts of the data may be shown.
        loader: The loader of the pass.
        tokenizer: What turns token ids into texts. By default, that of the data or the model.
    """

    def __init__(self, job: Job, loader: Any, tokenizer: str | None = None) -> None:
        self._layout = job.source.layout
        self._shows_data = job.config["thumbnails"]
        self._vocabulary = Vocabulary.of(tokenizer, job.source.base, job.model)
        self._files = _files_in_order(loader)
        self._kept: list[_Candidate] = []
        self._seen = 0

    def add(self, batch: Batch) -> None:
        """Look for mistakes in the next batch of the pass."""
        size = len(batch.kept)
        start = self._seen
        self._seen += size
        if not batch.kept.any():
            return
        images = texts = None
        if self._shows_data:
            images = images_in(self._layout.inputs(batch.data))
            texts = texts_in(batch.data, size, self._layout, self._vocabulary)

        outputs = batch.counted
        find = outputs.task.choose(one_class=_wrong_classes, tags=_wrong_tags)
        is_wrong, *columns = find(outputs)
        rows = batch.kept.nonzero()[:, 0]
        wrong = [column[is_wrong].tolist() for column in (rows, *columns)]
        for row, margin, label, predicted, confidence in zip(*wrong, strict=True):
            source = texts[row] if texts else self._name(start + row)
            mistake = Mistake(label, predicted, confidence, source)
            self._kept.append(_Candidate(margin, mistake, None if images is None else images[row]))
        self._keep_the_worst()

    def found(self) -> list[Mistake]:
        """Return the mistakes that were kept, with their thumbnails."""
        return [
            one.mistake
            if one.image is None
            else replace(one.mistake, picture=thumbnail(one.image))
            for one in self._kept
        ]

    def _keep_the_worst(self) -> None:
        by_margin = sorted(self._kept, key=lambda one: -one.margin)
        taken = Counter[int]()
        ranked = []
        for one in by_margin:
            taken[one.mistake.label] += 1
            ranked.append((taken[one.mistake.label], one))
        ranked.sort(key=lambda pair: pair[0])
        # An image is copied, since a view of it would keep its whole batch in memory.
        self._kept = [
            one if one.image is None else replace(one, image=one.image.to("cpu", copy=True))
            for _, one in ranked[:_MISTAKES]
        ]

    def _name(self, position: int) -> str:
        """Return a sample's folder and file, or else its place in the pass."""
        if position < len(self._files):
            return Path(*Path(self._files[position]).parts[-2:]).as_posix()
        return f"sample {position}"


def _wrong_classes(outputs: Outputs) -> tuple[Tensor, ...]:
    """Return for each row whether it is wrong, its margin, its label, its prediction and the model's confidence."""
    logits: Any = outputs.logits
    logits = logits.cpu().double()
    highest, predicted = logits.max(1)
    margins = highest - logits.gather(1, outputs.labels[:, None])[:, 0]
    confidence = logits.softmax(1).amax(1)
    return predicted != outputs.labels, margins, outputs.labels, predicted, confidence


def _wrong_tags(outputs: Outputs) -> tuple[Tensor, ...]:
    """Return the same as ``_wrong_classes``, for the label of each row that is most wrong."""
    logits: Any = outputs.logits
    logits = logits.cpu().double()
    given = outputs.task.predict(logits)
    is_wrong = given + outputs.labels == 1  # never true of an unknown label, which is -1
    margins, worst = logits.abs().where(is_wrong, -1).max(1)
    predicted = given.gather(1, worst[:, None])[:, 0]
    return is_wrong.any(1), margins, worst, predicted, margins.sigmoid()


def _files_in_order(loader: Any) -> list[str]:
    """Return each sample's file, if the data set lists them and the loader keeps their order."""
    batches = getattr(loader, "batch_sampler", None)
    in_order = type(batches) is BatchSampler and type(batches.sampler) is SequentialSampler
    return files_in(loader.dataset) if in_order else []


def examples_by_view(job: Job, split: str) -> dict[str, list[str]]:
    """Return thumbnails of the same few images in each view of the focus, if there are such to show."""
    focusing = job.source.focusing
    if focusing is None or not job.config["thumbnails"]:
        return {}
    loader = job.loader(split)
    with job.runner as runner, seeded(0), torch.no_grad():
        full = [runner.transferred(batch) for batch in _evenly_spaced(loader)]
        if not full or images_in(focusing.original_inputs(full[0])) is None:
            return {}
        swap = focusing.swapper(full)
        views = {
            "full": full,
            "focused": [focusing.focused_batch(batch, index) for index, batch in enumerate(full)],
            "swapped": [swap(batch) for batch in full],
        }
        return {name: _thumbnails(focusing, batches) for name, batches in views.items()}


def _evenly_spaced(loader: Iterable[Any]) -> list[Any]:
    """Return a few batches from across a loader of unknown length, since its samples may be sorted by class."""
    batches = []
    stride = 1
    for index, batch in enumerate(loader):
        if index % stride == 0:
            batches.append(batch)
        if len(batches) == 2 * _EXAMPLES:
            batches = batches[::2]
            stride *= 2
    return batches


def _thumbnails(focusing: Focusing, batches: list[Any]) -> list[str]:
    parts = [images_in(focusing.original_inputs(batch)) for batch in batches]
    images = [image for part in parts if part is not None for image in part]
    stride = max(1, len(images) // _EXAMPLES)
    return [thumbnail(image) for image in images[::stride][:_EXAMPLES]]
