"""The one way to run a model over batches outside Lightning's loops.

A LightningModule runs its own ``validation_step``, so whatever that does to inputs and logits counts. Its start hooks
run before it, and what they change is undone. Its end hooks, which sum up and log, run only to swap weights back.
"""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, MutableMapping
from contextlib import closing, nullcontext
from functools import cached_property
from typing import Any, Self

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_only
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_fax._data import fields, flags
from lightning_fax._data.flags import IGNORE_INDEX
from lightning_fax._data.output_kind import OutputKind
from lightning_fax._data.outputs import PASS_FORWARD, Outputs, by_class
from lightning_fax._data.plain import FromLoaders
from lightning_fax._data.sketches import sketch_of_batch
from lightning_fax._data.source import Source, View
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import (
    Task,
    is_undecided,
    parse_targets,
    refuse_class_minus_one,
)
from lightning_fax._data.wrapper import layout_of
from lightning_fax._model import quiet
from lightning_fax._model.calling import Caller, warn_of_plain_call
from lightning_fax._model.changes import Changes
from lightning_fax._model.collector import Batch, Collector
from lightning_fax._model.head_layer import HeadLayer
from lightning_fax._model.origin import datamodule_behind, follow_model
from lightning_fax._model.passes import Pass
from lightning_fax._util import draws, ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of, overrides

_ROWS_AHEAD = 512  # so many one-hot rows are taken to mean one class a sample
_ROWS_IN_RANGE = 64  # so many rows of outputs that could be probabilities are taken for such


class Runner:
    """Runs a model on a source's batches. No process is started, and no collective is called.

    Inside ``with runner:``, the model is in evaluation mode, on the Trainer's device and in its precision. Afterwards
    it is as it came. A pass enters that context by itself, and it works inside a running fit too.

    Args:
        model: Any module that gives logits.
        source: The user's data.
        trainer: Gives the device, the precision and the progress bar. By default, one device.
        forward: A function (model, batch) that gives the logits, in place of the module's step.
        layer: The head, if the outputs are to hold its features.
        task: The task, if it is known. Otherwise the first batches settle it.
        verbose: Whether to show progress bars.
    """

    def __init__(
        self,
        model: nn.Module,
        source: Source,
        trainer: Trainer | None = None,
        forward: Callable[..., Any] | None = None,
        *,
        layer: HeadLayer | None = None,
        task: Task | None = None,
        verbose: bool = True,
    ) -> None:
        self.model = model
        self.source = source
        self.layout = source.layout
        self.layer = layer
        self.forward = forward
        self.origin: Any = None  # the DataModule that a bare loader came from
        self.step_changes_outputs = (
            False  # whether it decides by other values than the model gives
        )
        self._kinds: dict[bool, OutputKind] = {}  # by whether `test_step` gives the outputs
        self.given_trainer = trainer
        self._task = task
        self._verbose = verbose
        self._ignored_by_step = {IGNORE_INDEX}
        self._depth = 0  # how many `with` blocks are open

    def __enter__(self) -> Self:
        if self._depth == 0:
            with Changes() as changes:
                data = self.origin or self.source.data
                self._quiet = quiet.attach(self.model, self.trainer, data, changes)
                if self.given_trainer is None:
                    self._quiet.keep_progress()
                self.model.eval()
                self._changes = changes.pop_all()
            self._callers: dict[tuple[HeadLayer | None, bool], Caller] = {}
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._changes.close()

    def for_model(self, model: nn.Module, layer: HeadLayer | None = None) -> "Runner":
        """Return a runner with these settings and this kind of task, for any model."""
        task = self._task and self._task.with_classes(0)
        runner = Runner(
            model, self.source, self.given_trainer, self.forward, layer=layer, task=task
        )
        runner.origin = self.origin
        runner._kinds = dict(self._kinds)
        return runner

    def with_forward(self, forward: Callable[..., Any]) -> "Runner":
        """Return a runner that gets this model's outputs in another way, so that they may be of another kind."""
        runner = self.for_model(self.model)
        runner.forward = forward
        runner._kinds = {}
        return runner

    @property
    def has_test_step(self) -> bool:
        """Whether test data goes through another step than validation data."""
        module = quiet.lightning_module_of(self.model)
        has_both = overrides(module, "test_step") and overrides(module, "validation_step")
        return has_both and self.forward is None

    def start_predicting(self) -> None:
        """Run the start hooks of ``Trainer.predict``. What they change is undone at the end of the ``with`` block."""
        self._quiet.run_start_hooks("predict", self._changes)

    def follow_origin(self, loader: Any) -> None:
        """Before any pass, give a bare loader the transfer hooks of the DataModule that it came from."""
        follow_model(self.model, loader, self.source)
        if self.source.base is None or isinstance(self.source.base, FromLoaders):
            self.origin = datamodule_behind(loader, self.model, self.given_trainer)

    @cached_property
    def trainer(self) -> Trainer:
        return self.given_trainer or quiet.default_trainer(self.model)

    @property
    def task(self) -> Task:
        """The task as far as it is known. It has its number of classes after the first batch, but no names."""
        return self._task or Task.of(bool(self.source.multilabel))

    @property
    def ignored_labels(self) -> frozenset[int]:
        """The labels that the loss leaves out, besides all negative ones. The first batch shows the step's own.

        A loss module that the step does not call counts too, if its ``ignore_index`` is not a class.
        """
        ignored = set(self._ignored_by_step)
        for module in self.model.modules():
            if not isinstance(module, nn.CrossEntropyLoss | nn.NLLLoss):
                continue
            if not 0 <= module.ignore_index < (self.task.num_classes or math.inf):
                ignored.add(module.ignore_index)
        return frozenset(ignored)

    @cached_property
    def _transfer_hooks(self) -> list[Any]:
        """The user's three transfer hooks, with None for each that is missing."""
        # A layout that lacks the wrapper's `drop_keys` describes the batches as the wrapper
        # leaves them, so the wrapper's own hook must run.
        source = self.source
        if self.origin is not None:
            return quiet.transfer_hooks(self.model, self.origin)
        drops_itself = {*self.layout.drop_keys} >= {*layout_of(source.data).drop_keys}
        return quiet.transfer_hooks(self.model, source.base if drops_itself else source.data)

    @property
    def has_transfer_hooks(self) -> bool:
        return any(self._transfer_hooks)

    def transferred(self, batch: Any) -> Any:
        """Return the batch in the Trainer's precision and on its device, after the user's transfer hooks."""
        return quiet.transferred(batch, self.trainer, self._transfer_hooks)

    def labels_of(self, batch: Any) -> Tensor:
        """Return a batch's labels on the host. The first batch settles the task."""
        targets = self.layout.targets(batch)
        if self._task is None:
            self._task, _ = parse_targets(targets, self.source.multilabel)
        return self._task.parse(targets).cpu()

    def task_of(self, loader: Any) -> Task:
        """Return the task that a loader's first batches show. The model does not run, and no iterator is used up."""
        if loader is not None and not isinstance(loader, Iterator):
            self.first_batches(loader, 0)
        return self.task

    def first_batches(self, loader: Iterable[Any], number: int) -> list[Any]:
        """Return a loader's first batches, the same each time, and settle the task if they show it."""
        with draws.seeded(0):
            return list(itertools.islice(self._look_ahead(loader), number))

    def progress(self, items: Iterable[Any], title: str | None, total: int | None = None) -> Any:
        """Return the items with a progress bar, if there is a title and the Trainer shows bars."""
        trainer = self.given_trainer
        has_bars = self._verbose and (trainer is None or trainer.progress_bar_callback is not None)
        is_shown = title and has_bars and getattr(rank_zero_only, "rank", 0) == 0
        total = total or operator.length_hint(items) or None
        # `tqdm.auto` calls `iter` at once and again later, which would start a loader's workers
        # twice.
        return tqdm(itertools.chain(items), title, total, leave=False, disable=not is_shown)

    def run(
        self,
        batches: Iterable[Any],
        *,
        view: View | None = None,
        title: str | None = None,
        ready: bool = False,
        test: bool = False,
        scored: bool = False,
    ) -> Generator[Batch, None, None]:
        """Yield the model's outputs for each batch. The global random state is left as it was.

        Args:
            batches: A loader, or any other batches.
            view: Gets each batch after the transfer hooks, and returns what the model is shown.
            title: The title of the progress bar. With None, there is no bar.
            ready: Whether the batches have been through the transfer hooks, and need only be moved to the device.
            test: Whether to run the module's ``test_step`` and test hooks, if it has that step.
            scored: Whether the outputs will be scored. A step that fails is then refused, since a plain call would
                miss whatever it does to the inputs.
        """
        test = test and self.has_test_step

        def on_device(batch: Any) -> Any:
            if ready:
                return move_data_to_device(batch, self.trainer.strategy.root_device)
            return self.transferred(batch)

        # A generator that is left unfinished must not hold its caller's `with` block open.
        with nullcontext() if self._depth else self, draws.isolated():
            if (self.layer, test) not in self._callers:
                self._callers[self.layer, test] = Caller(
                    self._quiet, self.layout, self.layer, self.forward, self._changes, test
                )
            caller = self._callers[self.layer, test]
            caller.start_pass(batches)
            upcoming = _Upcoming(self._look_ahead(self.progress(batches, title)))
            for index, batch in enumerate(upcoming):
                # The transfer hooks and the view may change the inputs, and differ between calls.
                sketches = None if ready else sketch_of_batch(self.layout, batch)
                with torch.no_grad():
                    try:
                        batch = on_device(batch)
                    except Exception as error:
                        if index > 0 or not test:
                            raise
                        caller.give_up_step(error)  # a transfer hook may need validation's hooks
                        batch = on_device(batch)
                    batch = view(batch) if view else batch
                    outputs = self._outputs(caller, batch, index)
                    if test not in self._kinds:
                        later = map(on_device, upcoming.copies())
                        self._kinds[test] = caller.kind or self._find_kind(caller, outputs, later)
                    outputs = _read_as(self._kinds[test], outputs)
                if index == 0:
                    if caller.failure and not scored:
                        warn_of_plain_call(caller.failure)
                    self.step_changes_outputs |= self._quiet.has_swapped and not test
                    if caller.step.source:
                        self._ignored_by_step |= caller.step.source.ignored
                        self.step_changes_outputs |= caller.step.source.changes and not test
                    ignored = [label for label in self.ignored_labels if label >= 0]
                if sketches is not None and len(sketches) == len(outputs):
                    outputs = outputs.with_targets(sketches=sketches)
                yield Batch(outputs, batch, self.task.is_labelled(outputs.labels, ignored))
                # This comes late, so that labels that are out of range get their own error.
                if caller.failure and scored:
                    raise UsageError(f"{caller.failure} {PASS_FORWARD}")

    def fill(
        self,
        collectors: list[Collector],
        batches: Iterable[Any],
        each: Callable[[Batch], None] | None = None,
        **options: Any,
    ) -> None:
        """Run the model, and hand the batches to the collectors in turn. The options are those of ``run``."""
        seen: set[int] = set()
        scored = collectors[0].split not in ("train", "pool")
        with closing(self.run(batches, scored=scored, **options)) as results:
            for batch, collector in zip(results, itertools.cycle(collectors)):
                batch = collector.add(batch)
                if seen <= {-1, 1}:  # otherwise -1 is no class
                    seen |= self.task.distinct_classes(batch.outputs.labels)
                if each:
                    each(batch)
        if -1 not in self.ignored_labels:
            refuse_class_minus_one(seen)

    def collect(
        self,
        loader: Any,
        split: str | None = None,
        *,
        keep: str = "rows",
        view: View | None = None,
        each: Callable[[Batch], None] | None = None,
        title: str | None = None,
        groups: bool = True,
        test: bool = False,
    ) -> Collector:
        """Run the model over a loader or a ``Pass``, and return the ``Collector`` of its labelled rows.

        ``each`` is called with every batch. The other arguments are those of ``run``, ``Pass`` and ``Collector``.
        """
        plan = loader if isinstance(loader, Pass) else Pass(loader, split, loader)
        with self:
            collector = Collector(self.source, plan, keep, groups)
            self.fill([collector], plan.batches, each, view=view, title=title, test=test)
        if not collector.task.num_classes:
            raise UsageError("There is nothing to score: the loader gave no samples.")
        return collector

    def _outputs(self, caller: Caller, batch: Any, index: int) -> Outputs:
        labels = self.labels_of(batch)
        num_classes = self.layer.num_classes if self.layer else self.task.num_classes
        shown, valid = self._with_valid_labels(batch, labels, num_classes)
        if isinstance(shown, MutableMapping | list):
            shown = copy.copy(shown)  # the step may pop fields that are read after it
        found = caller.outputs(shown, Targets(self.task, valid), index)
        logits = by_class(found.given, len(labels), num_classes)
        if self.task.num_classes != logits.shape[1]:
            self._task = self.task.with_classes(logits.shape[1])
        return Outputs.of(Targets(self.task, labels), logits, found.features)

    def _find_kind(self, caller: Caller, first: Outputs, later: Iterable[Any]) -> OutputKind:
        """Tell logits from probabilities by enough of their values, where what made them is hidden."""
        outputs = first.logits
        assert outputs is not None
        kind = OutputKind.of(self.task, outputs)
        if not kind.probabilities or len(outputs) >= _ROWS_IN_RANGE:
            return kind
        for index, batch in enumerate(later, 1):
            more: Any = self._outputs(caller, batch, index).logits
            outputs = torch.cat([outputs, more])
            kind = OutputKind.of(self.task, outputs)
            if not kind.probabilities or len(outputs) >= _ROWS_IN_RANGE:
                break
        return kind

    def _with_valid_labels(
        self, batch: Any, labels: Tensor, num_classes: int
    ) -> tuple[Any, Tensor]:
        """Give every row some class, so that the step neither fails on an ignored label nor drops its row."""
        targets = self.layout.targets(batch)
        if not isinstance(targets, Tensor) or targets.numel() != len(labels):
            return batch, labels  # they are not class indices
        valid = labels.clamp(0, num_classes - 1 if num_classes else None)
        if torch.equal(valid, labels):
            return batch, labels
        changed = {self.layout.target_keys[0]: valid.to(targets).view_as(targets)}
        return fields.replace(batch, changed), valid

    def _look_ahead(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Settle the task if the first batches show several labels a sample. Return all the batches again.

        One-hot rows may be chance, so more are read for as long as they are all that was seen, up to a limit.
        """
        if self._task or self.source.multilabel is not None:
            return batches
        rest = iter(batches)
        seen = []
        rows = 0
        for batch in rest:
            seen.append(batch)
            if not fields.has(batch, self.layout.target_keys[0]):
                break  # a transfer hook may yet add the field
            targets = self.layout.targets(batch)
            if not is_undecided(targets):
                if getattr(targets, "ndim", 0) == 2 and flags.as_flags(targets) is not None:
                    self._task, _ = parse_targets(targets)
                break
            rows += len(targets)
            if rows >= _ROWS_AHEAD:
                break
        return itertools.chain(seen, rest)


class _Upcoming:
    """The batches of a pass, which can be looked at before their turn."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._rest = iter(batches)
        self._waiting: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        for batch in self._rest:
            yield batch
            while self._waiting:
                yield self._waiting.pop(0)

    def copies(self) -> Iterator[Any]:
        """Yield copies of the next batches, since hooks and steps may work in place."""
        for batch in self._rest:
            self._waiting.append(batch)
            yield copy.deepcopy(batch)


def _read_as(kind: OutputKind, outputs: Outputs) -> Outputs:
    assert outputs.logits is not None
    if kind.probabilities:
        outputs.task.predict(outputs.logits)  # NaN has an error of its own
    kind.check(
        outputs.task,
        outputs.logits,
        "The model's first outputs were read as probabilities, and so are the later ones",
        "Let it give logits throughout, or probabilities throughout.",
    )
    return outputs.read_as(kind)


def whole_loader(loaders: Any) -> Any:
    """Return the first of ``loaders``, and refuse one that gives only one rank's share."""
    loader = first_of(loaders)
    sampler = ranks.distributed_sampler(loader)
    if sampler is not None and sampler.num_replicas > 1:
        raise UsageError(
            "Every process scores the whole data set here. Pass a loader with no "
            "DistributedSampler."
        )
    return loader
