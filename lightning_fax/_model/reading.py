"""From a user's model and DataModule to the outputs of every split. The model runs once on each sample."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_fax._data.class_names import check_same_classes
from lightning_fax._data.columns import labels_in
from lightning_fax._data.loaders import batches_at
from lightning_fax._data.marks import Marks
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.source import View
from lightning_fax._data.splits import NOT_SCORED, Splits
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import UNLABELED
from lightning_fax._model import record
from lightning_fax._model.changes import Changes
from lightning_fax._model.collector import Batch, Collector
from lightning_fax._model.explaining import explaining_layer, explains, with_step_shift
from lightning_fax._model.head import Head
from lightning_fax._model.head_layer import HeadLayer
from lightning_fax._model.installing import Installer
from lightning_fax._model.learned import MOST_STREAMED, Learned, marks_of
from lightning_fax._model.meeting import all_ranks_came
from lightning_fax._model.mirroring import mirrored
from lightning_fax._model.passes import Pass, all_equal, plan_pass, share_of
from lightning_fax._model.runner import Runner
from lightning_fax._model.signature import signed
from lightning_fax._util import draws, limits, ranks
from lightning_fax._util.checks import UsageError

_FIRST_BATCHES = 2  # on which a head is found, and checked once it is installed
_NEAREST_ROWS = 2  # of each head's most doubtful rows, on which it is checked too
_OTHER_TEST_STEP = (
    "`test_step` predicts differently from `validation_step`. The test scores are those of "
    "`test_step`, but the remedies were tuned and the requirements judged on `validation_step`."
)
_TITLES: dict[str | None, str] = {
    "train": "Training data",
    "val": "Validation data",
    "test": "Test data",
    "pool": "Unlabeled pool",
}


class SplitReader:
    """Reads the validation, the training and the test data in that order, each straight after its own ``setup``.

    Args:
        runner: Runs the model on a source that has validation data.
        max_samples: With a number, at most so many rows of each split are read, as they are: without a focus or a
            pool, and by every process alone.
        each: Is called with the split and each of its batches.
        share: Whether to share the work with the Trainer's other processes, if they make the same call.

    Attributes:
        shared: Whether several processes share the work. All must then make the same calls.
        layer: The layer that explains the model's output, once the validation data is read.
        no_head: Why there is no such layer.
        passes: The passes that were made, by split.
        outputs: With ``max_samples``, the rows of each split.
        sampled: For each split that was not read whole, how many rows it has, or None for a stream.
        marks: For each split that was read whole, what its labelled rows are known by.
        scored: For each held-out split, a mask of the labelled rows that the model has not learned from.
        learned: Finds the rows that the model has learned from.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        max_samples: int | None = None,
        each: Callable[[str, Batch], None] | None = None,
        share: bool = True,
    ) -> None:
        self.runner = runner
        self.layer: HeadLayer | None = None
        self.no_head: str | None = None
        self.passes: dict[str, Pass] = {}
        self.outputs: dict[str, Outputs] = {}
        self.sampled: dict[str, int | None] = {}
        self.marks: dict[str, Marks] = {}
        self.scored: dict[str, Tensor] = {}
        self._source = runner.source
        self._max_samples = max_samples
        self._each = each
        self._focusing = None if max_samples else runner.source.focusing
        self._first_batches: list[Any] = []
        self._test_batches: list[Any] = []
        self.shared = share and not max_samples and all_ranks_came(runner.trainer, runner.model)
        self._sharing = runner.trainer if self.shared else None
        with runner:
            # At the end of this block, the other ranks wait for the one that prepares the data.
            with self._together():
                runner.source.prepare()
            with self._together():
                self._training_loader = runner.source.loader("train")
                self._validation_loader = runner.source.loader("val")
        runner.follow_origin(self._validation_loader)
        self.learned = Learned(runner.model, runner.source, self._training_loader)

    def head(self) -> Head | None:
        """Return the weights of the model's head, if a layer explains its output."""
        return self.layer.weights(self.runner.trainer) if self.layer else None

    def read_validation(self, head: str | None = None, with_training: bool = True) -> Splits:
        """Find the head, and read the validation data. With a focus, its rows are read as they are and swapped.

        Args:
            head: The name of the head, if the user gave one.
            with_training: Whether the training features will be read too, and so must fit in memory.
        """
        self._read_first_batches()
        with self._together():
            self.layer, self.no_head = explaining_layer(self.runner, head, self._first_batches)
            notes = self._keep_shortcut_out()
            self._check_memory(with_training)
        if self._max_samples:
            self._first_batches = []  # they can be large, and an audit installs no head

        with self.runner:
            plan = self._plan("val")
            views, ignored = self._read(plan, self._swapper("val"))
        full = views[0]
        if len(full) == 0:
            raise UsageError("The choice is made on validation data, but it has no labelled rows.")
        self._check_head(views, is_named=head is not None)
        self._source.layout.require_groups(full.targets.groups is not None)

        num_classes = full.task.num_classes
        names = self._source.class_names(num_classes, self.runner.model)
        splits = Splits.of(views[-1], full.task.with_classes(num_classes, names))
        if self._focusing:
            splits = splits.with_full(full)
        return splits.noting(*notes).noting_ignored(ignored, "validation")

    def before_training(self, splits: Splits) -> Splits:
        """Return splits on which a mistake shows as it would after the long pass over the training data."""
        return splits if self._training_loader is None else splits.with_stand_in_training()

    def read_training(
        self, splits: Splits, use_groups: bool, needs_features: bool = True
    ) -> Splits:
        """Add the training data and the pool. Where no features are needed or found, only the labels are read."""
        if self._training_loader is None:
            return splits
        if not self._max_samples and not (self.layer and needs_features):
            targets = Targets(splits.task, _training_labels(self.runner, self._sharing))
            with self.runner:  # the test data's `setup` may take the training data away
                self.marks["train"] = self.learned.load_training()
            return splits.with_training(Outputs.of(targets), use_groups=False)

        with self.runner:
            training, ignored = self._read_mirrored(self._plan("train"))
        if len(training) == 0:
            raise UsageError("The training data has no labelled rows.")
        self.learned.training = self.marks.get("train")
        if "train" in self.sampled and not self._max_samples:
            splits = splits.noting(
                f"Only the first {MOST_STREAMED:,} rows of the training stream were read."
            )
        splits = splits.with_training(training, use_groups).noting_ignored(ignored, "training")

        # Only SelMix uses a pool, and that needs one class a sample.
        pool_size = splits.task.choose(one_class=self._pool_size(), tags=0)
        if self._source.pairs and pool_size:
            batches = self._source.pairs.pool_batches(share_of(pool_size, self._sharing))
            pool, _ = self._read_mirrored(Pass(None, "pool", batches, is_share=self.shared))
            splits = replace(splits, pool=pool.features)
        return splits

    def read_test(self, splits: Splits) -> Splits:
        """Add the test data. A fit never runs its code and the choice does not need it, so a fault is only a note."""
        with self.runner, self._source.restoring():
            layout = self._source.layout
            try:
                with self._together():
                    loader = self._test_loader(splits.task.class_names)
                if loader is None:
                    return splits
                (test,), ignored = self._read(self._plan("test"))
                if len(test) == 0:
                    raise UsageError("It has no labelled rows.")
                if self._by_test_step("test"):
                    splits, test = self._follow_test_step(splits, test)
                return splits.with_test(test, layout.group_names).noting_ignored(ignored, "test")
            except UsageError as error:
                return splits.noting(f"{NOT_SCORED} {error}")

    def installer(self, splits: Splits, heads: Mapping[str, Head]) -> Installer:
        """Return what installs a head, and checks it on the first batches and on the rows nearest its boundary."""
        own = heads["as_is"].weight
        heads = {
            name: head if _has_weight(head, own) else signed(head, self.marks["val"])
            for name, head in heads.items()
        }
        plan = self.passes["val"]
        rows = splits.full or splits.validation
        probes = list(self._first_batches)
        if plan.indices and rows.targets.index is not None:
            margins = (splits.task.margins(head.logits(rows)) for head in heads.values())
            nearest = torch.cat([margin.argsort()[:_NEAREST_ROWS] for margin in margins])
            places = rows.targets.index[nearest].unique()
            places = places[places < len(plan.loader.dataset)]  # another rank's may be longer
            batches = [batch.tolist() for batch in places.split(len(plan.indices[0]))]
            with draws.seeded(0):
                probes += batches_at(plan.loader, filter(None, batches))
        return Installer(self.runner, self.layer, heads, probes, self._test_batches)

    def replayed(self, split: str, logits: Tensor) -> Iterator[Batch]:
        """Load a split's batches again, and give their scored rows these logits. The model does not run."""
        runner = self.runner
        ignored = runner.ignored_labels
        scored = self.scored.get(split)
        with runner, draws.seeded(0):
            swap = self._swapper(split)
            plan = plan_pass(self.passes[split].loader, split, runner.layout)
            for batch in map(runner.transferred, plan.batches):
                labels = runner.labels_of(batch)
                kept = runner.task.is_labelled(labels, ignored)
                if scored is not None:
                    kept[kept.clone()], scored = scored.tensor_split([int(kept.sum())])
                own = logits.new_zeros(len(labels), logits.shape[1])
                own[kept], logits = logits.tensor_split([int(kept.sum())])
                outputs = Outputs.of(Targets(runner.task, labels), own)
                yield Batch(outputs, swap(batch) if swap else batch, kept)

    def _together(self) -> AbstractContextManager[None]:
        return ranks.failing_together(self.runner.trainer) if self.shared else nullcontext()

    def _read_first_batches(self) -> None:
        """Read the batches on which the head is found. A rank that has none takes another's."""
        with self._together():
            loader = [] if self._validation_loader is None else self._validation_loader
            batches = self.runner.first_batches(loader, _FIRST_BATCHES)
        if self._sharing:
            have_batches = ranks.objects(self._sharing, bool(batches))
            if any(have_batches) and not all(have_batches):
                lent = self._sharing.strategy.broadcast(batches, have_batches.index(True))
                batches = self.runner.first_batches(lent, _FIRST_BATCHES)
        if not batches:
            raise UsageError(
                "The choice is made on validation data, but the validation loader gave no batch."
            )
        self._first_batches = batches

    def _keep_shortcut_out(self) -> list[str]:
        """Take up the focus that the model was trained with, or else leave its head alone. Return notes on that."""
        if self._max_samples or self._focusing:
            return []
        problem = record.focus_for(self.runner.model, self._source)
        focusing = self._source.focusing
        if focusing is not None:
            name = record.of(self.runner.model).focus_name
            try:
                with self.runner, draws.seeded(0), torch.no_grad():
                    batch = self.runner.transferred(copy.deepcopy(self._first_batches[0]))
                    focusing.focused_batch(batch)
            except Exception as error:  # held-out batches often lack the masks, for example
                self._source.focusing = None
                problem = (
                    f"The model was trained with the focus {name}, and a head that is trained "
                    "without it would learn the shortcut again. That focus fails on the "
                    f"validation data: {error}"
                )
            else:
                self._focusing = focusing
                return [
                    f"The model was trained with the focus {name}, so that shortcut is kept out: "
                    "heads train on mirrored features, and validation scores are on the swapped "
                    "view."
                ]
        if problem is None:
            return []
        self.layer = None
        self.no_head = problem
        return ["The validation scores include the shortcut that the model's focus hides."]

    def _by_test_step(self, split: str) -> bool:
        """Return whether ``test_step`` reads a split. An audit compares the splits, so it reads them all alike."""
        return split == "test" and not self._max_samples and self.runner.has_test_step

    def _follow_test_step(self, splits: Splits, test: Outputs) -> tuple[Splits, Outputs]:
        """Let the test scores of every head include what ``test_step`` adds, and keep batches to check that on."""
        self._test_batches = self.runner.first_batches(self.passes["test"].loader, _FIRST_BATCHES)
        head = self.head()
        if head is not None:
            test = with_step_shift(head, test)
        return splits if test.step_shift is None else splits.noting(_OTHER_TEST_STEP), test

    def _test_loader(self, class_names: tuple[str, ...] | None) -> Any:
        try:
            loader = self._source.loader("test")
        except Exception as error:
            raise UsageError(f"{type(error).__name__}: {error}") from error
        if self._source.layout.class_names is None:
            check_same_classes(class_names, getattr(loader, "dataset", None))
        return loader

    def _plan(self, split: str) -> Pass:
        loader = self._source.loader(split)
        plan = plan_pass(loader, split, self._source.layout, self._max_samples, self._sharing)
        self.passes[split] = plan
        if plan.sampled_from:
            self.sampled[split] = plan.sampled_from
        return plan

    def _swapper(self, split: str) -> View | None:
        if self._focusing is None or split != "val":
            return None
        return self._focusing.swapper(self._validation_loader, self.runner.transferred)

    def _read(self, plan: Pass, view: View | None = None) -> tuple[list[Outputs], int]:
        """Return the outputs for the rows as they are and then for their view, and how many rows were ignored."""
        runner = self.runner
        split = str(plan.split)
        with self._together(), draws.seeded(0), Changes() as changes:
            changes.set(runner, "layer", self.layer)
            collectors = [Collector(self._source, plan) for _ in range(2 if view else 1)]
            batches = runner.progress(plan.batches, _TITLES[split], len(plan.indices or ()))
            batches = self._start_of(plan, batches, collectors[0])
            if view:
                batches, view = _twice(batches, view)
            each = self._each and partial(self._each, split)
            runner.fill(collectors, batches, each, view=view, test=self._by_test_step(split))
        if self.shared:
            for collector in collectors:
                collector.is_share = collectors[0].is_share
                collector.join_ranks(runner.trainer)
        views = [collector.outputs() for collector in collectors]
        if self._max_samples:
            self.outputs[split] = views[0]
        elif split != "pool":
            self.marks[split] = marks_of(views[0].targets, plan.loader, collectors[0].places())
        return views, collectors[0].ignored

    def _read_mirrored(self, plan: Pass) -> tuple[Outputs, int]:
        """Return the rows as they are or, with a focus, twice each: to either side of the focused features."""
        focusing = self._focusing
        if focusing is None:
            (outputs,), ignored = self._read(plan)
            return outputs, ignored
        numbers = itertools.count()
        (full, focused), ignored = self._read(
            plan, lambda batch: focusing.focused_batch(batch, next(numbers))
        )
        if full.features is None or focused.features is None:
            return full, ignored
        targets = Targets(full.task, full.labels, full.targets.groups)
        features = mirrored(full.features, focused.features, focusing.mirror_scale)
        return Outputs.of(targets[torch.arange(len(full)).repeat(2)], features=features), ignored

    def _start_of(self, plan: Pass, batches: Iterable[Any], collector: Collector) -> Iterator[Any]:
        """Yield the batches until the collector has as many rows as may be read."""
        is_endless = plan.split == "train" and limits.size_of(plan.loader) == math.inf
        most = self._max_samples or (MOST_STREAMED if is_endless else math.inf)
        for batch in batches:
            if collector.size >= most:
                self.sampled.setdefault(str(plan.split), None)
                return
            yield batch

    def _pool_size(self) -> int:
        pool = self._source.pairs.pool() if self._source.pairs and not self._max_samples else None
        return 0 if pool is None else len(pool)

    def _check_memory(self, with_training: bool) -> None:
        """Refuse at once if the head's features would not fit in memory."""
        if self.layer is None:
            return
        sizes = [limits.size_of(self._validation_loader)]
        if with_training:
            sizes += [limits.size_of(self._training_loader), self._pool_size()]
        rows = sum(MOST_STREAMED if size == math.inf else int(size) for size in sizes)
        # Every process on this machine holds all the features, and its own share while they join.
        holders = self._sharing.num_devices + 1 if self._sharing else 1
        copies = (4 if self._focusing else 1) * holders
        limits.check_memory(
            4 * self.layer.width * rows * copies,
            f"The cache of {self.layer.width:,} features a sample",
            "Use a Subset of the data or the pool, or the SelMixFineTune callback, which keeps "
            "no features.",
        )

    def _check_head(self, views: list[Outputs], is_named: bool) -> None:
        """A head must explain the output on every validation row. Otherwise only the logits are kept."""
        layer = self.layer
        if layer is None or all(explains(layer.weights(self.runner.trainer), v) for v in views):
            return
        if is_named:
            raise layer.not_linear()
        self.layer = None
        self.no_head = layer.not_linear().reason
        for view in views:
            view.features = None


def _has_weight(head: Head, weight: Tensor | None) -> bool:
    return head.weight is None or (weight is not None and torch.equal(head.weight, weight))


def training_counts(runner: Runner, num_classes: int = 0) -> Tensor:
    """Return each class's number of training samples. The model does not run."""
    labels = _training_labels(runner)
    task = runner.task.with_classes(num_classes)
    return task.class_counts(labels[task.is_labelled(labels)])


def _training_labels(runner: Runner, sharing: Trainer | None = None) -> Tensor:
    """Return the training labels, with -1 for those that the loss ignores. No sample loads if they are known."""
    source = runner.source
    with runner:
        loader = source.loader("train")
        plan = plan_pass(loader, "train", source.layout, sharing=sharing)
        given = source.pairs.given_labels if source.pairs else None
        if given is None:
            key = source.layout.target_keys[0]
            known = labels_in(getattr(loader, "dataset", None), key, runner.task)
        else:
            known = runner.task.parse(given)
        if known is not None and plan.indices is not None and not runner.has_transfer_hooks:
            labels = known.cpu()[list(itertools.chain(*plan.indices))]
        else:
            labels = _loaded_labels(runner, plan)
    # Streams with the same labels are taken for copies of one stream.
    if sharing and (plan.is_share or not all_equal(sharing, [len(labels), int(labels.sum())])):
        labels = torch.cat(ranks.objects(sharing, labels))
    labels[~runner.task.is_labelled(labels, runner.ignored_labels)] = UNLABELED
    return labels


def _loaded_labels(runner: Runner, plan: Pass) -> Tensor:
    parts = []
    rows_left = MOST_STREAMED if plan.indices is None else math.inf
    with draws.seeded(0):
        for batch in runner.progress(plan.batches, "Training labels"):
            parts.append(runner.labels_of(runner.transferred(batch)))
            rows_left -= len(parts[-1])
            if rows_left <= 0:
                break
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.long)


def _twice(batches: Iterable[Any], view: View) -> tuple[Iterator[Any], View]:
    """Return each batch twice, and a view that leaves the first of the two as it is.

    Each batch loads once, so both have the same augmentation. The first is a copy, since hooks may change it in place.
    """
    doubled = (twin for batch in batches for twin in (copy.deepcopy(batch), batch))
    is_second = itertools.cycle([False, True])
    return doubled, lambda batch: view(batch) if next(is_second) else batch
