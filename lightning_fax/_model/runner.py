"""The one way to run a model over batches outside Lightning's loops.

A LightningModule runs its own ``validation_step``, so whatever that does to inputs and logits counts. Its start hooks
run before it, and what they change is undone. Its end hooks, which sum up and log, run only to swap weights back.
"""

import inspect
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import move_data_to_device, rank_zero_only
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_fax._data import fields, multilabel
from lightning_fax._data.group_lists import by_batch
from lightning_fax._data.groups import of_batch
from lightning_fax._data.logits import (
    PASS_FORWARD,
    by_class,
    in_range,
    is_counted,
    labels_of,
    logits_field,
    predictions,
)
from lightning_fax._data.wrapper import layout_of, unwrapped
from lightning_fax._model import quiet
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import Head
from lightning_fax._model.logit_source import NoLogits
from lightning_fax._model.step_logits import StepLogits
from lightning_fax._model.transfer import transferred
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of, overrides

View = Callable[[Any], Any]


class Read(NamedTuple):
    """The rows of one batch whose label counts. ``features`` entered the head, if one is named.

    ``batch`` is whole: it has every row, and the fields that are dropped. ``kept`` marks those of its rows that the
    other fields describe, and is None if that is all of them.
    """

    labels: Tensor
    logits: Tensor
    features: Tensor | None
    batch: Any
    groups: list[str] | None = None
    kept: Tensor | None = None

    @property
    def predicted(self) -> Tensor:
        """Each row's predicted class, or its flags where a sample has several labels, on the host."""
        return predictions(self.logits, self.labels.ndim == 2).cpu()

    def only(self, kept: Tensor) -> "Read":
        if kept.all():
            return self
        features = None if self.features is None else self.features[kept]
        groups = self.groups and list(itertools.compress(self.groups, kept.tolist()))
        return Read(self.labels[kept], self.logits[kept], features, self.batch, groups, kept)


@contextmanager
def running(
    model: nn.Module,
    trainer: Trainer | None,
    data: LightningDataModule | None,
    *,
    head: Head | None = None,
    forward: Callable[..., Any] | None = None,
    layout: fields.Layout | None = None,
    verbose: bool = True,
) -> Iterator["Runner"]:
    """Put the model on the Trainer's device, in its precision, and hand it back as it came.

    No process is started, and no collective is called. It works inside a running fit too. A wrapper gives its keys,
    unless there is a ``layout``. One without the wrapper's ``drop_keys`` describes batches as the wrapper leaves them.
    """
    with Changes() as changes:
        own = quiet.attach_quietly(model, trainer, data, changes)
        model.eval()
        bars = (
            verbose
            and (trainer is None or trainer.progress_bar_callback is not None)
            and getattr(rank_zero_only, "rank", 0) == 0
        )
        hooks = (
            data
            if layout and not {*layout.drop_keys} >= {*layout_of(data).drop_keys}
            else unwrapped(data)
        )
        yield Runner(own, model, hooks, layout or layout_of(data), head, forward, bars, changes)


class Runner:
    def __init__(
        self,
        trainer: Trainer,
        model: nn.Module,
        data: LightningDataModule | None,
        layout: fields.Layout,
        head: Head | None,
        forward: Callable[..., Any] | None,
        bars: bool,
        changes: Changes,
    ) -> None:
        self.trainer, self.model, self.data, self.layout, self.head = (
            trainer,
            model,
            data,
            layout,
            head,
        )
        self._forward, self._bars, self._changes = forward, bars, changes
        stages = ("validation", "test") if forward is None else ()
        self._stage = next(
            (name for name in stages if overrides(trainer.lightning_module, f"{name}_step")), None
        )
        self._of_step, self._of_call = (
            StepLogits(model, head, changes),
            StepLogits(model, head, changes),
        )
        self._num_classes = head.num_classes if head else None
        # Where these are None, the first batches settle them. The second is only for several labels a sample.
        self.multilabel = multilabel.declared(layout, unwrapped(data))
        self.gives_probabilities: bool | None = None

    @property
    def ignored_labels(self) -> frozenset[int]:
        """The labels that the loss leaves out, besides all negative ones. Read a batch first, which shows them.

        A loss module that the validation step does not call counts too, if its ``ignore_index`` is not a class.
        """
        losses = (
            module
            for module in self.model.modules()
            if isinstance(module, nn.CrossEntropyLoss | nn.NLLLoss)
        )
        held = {
            loss.ignore_index
            for loss in losses
            if not 0 <= loss.ignore_index < (self._num_classes or math.inf)
        }
        return frozenset(
            {-100, *held, *(self._of_step.source.ignored if self._of_step.source else ())}
        )

    def progress(self, items: Iterable[Any], title: str | None, total: int | None = None) -> Any:
        """``tqdm.auto`` calls ``iter`` at once and again later, which would start a loader's workers twice."""
        total = total or operator.length_hint(items) or None
        return tqdm(
            itertools.chain(items), title, total, leave=False, disable=not (self._bars and title)
        )

    def transferred(self, batch: Any) -> Any:
        return transferred(batch, self.trainer, self.data)

    def read(
        self,
        batches: Iterable[Any],
        title: str | None = None,
        view: View | None = None,
        groups: Iterator[list[str]] | None = None,
        *,
        keep_ignored: bool = False,
        ready: bool = False,
    ) -> Iterator[Read]:
        """Run the model on each batch, or on its ``view``, which gets the batch after the user's transfer hooks.

        ``groups`` lists each batch's. By default, they come from the layout or from a loader's data set. Rows whose
        label the loss ignores are left out, unless ``keep_ignored`` is set, so a batch may come back empty.
        ``ready`` batches have been through the transfer hooks already, and are only moved to the device.
        """
        groups, device = (
            groups or by_batch(self.layout, self.data, batches),
            self.trainer.strategy.root_device,
        )
        seen: set[int] = set()
        ignored: frozenset[int] = frozenset()
        with isolate_rng():
            stage = self._start(batches)
            shown_batches = self.progress(batches, title)
            if self.multilabel is None:
                several, shown_batches = multilabel.look_ahead(self.layout, shown_batches)
                self.multilabel = several or None
            for index, batch in enumerate(shown_batches):
                with torch.no_grad():
                    batch = (
                        move_data_to_device(batch, device) if ready else self.transferred(batch)
                    )
                    batch = view(batch) if view else batch
                    labels = labels_of(self.layout.targets(batch), self.multilabel).cpu()
                    self.multilabel = bool(self.multilabel) or labels.ndim == 2
                    names = of_batch(self.layout, batch, groups)
                    shown, valid = self._with_valid_labels(batch, labels)
                    with self.trainer.precision_plugin.forward_context():
                        found = self._by_step(stage, shown, valid, index) if stage else None
                        stage = stage if found else None
                        logits, features = found or self._by_call(shown, valid)
                self._num_classes = self._num_classes or logits.shape[1]
                logits = by_class(logits, len(labels), self._num_classes)
                read = Read(
                    labels,
                    self._label_logits(logits) if labels.ndim == 2 else logits,
                    features,
                    batch,
                    names,
                )
                if not keep_ignored:
                    ignored = self.ignored_labels if index == 0 else ignored
                    seen.update(labels.tolist() if labels.ndim == 1 else ())
                    read = read.only(is_counted(labels, ignored))
                    in_range(read.labels, self._num_classes)
                yield read
        renumbered = self._of_step.source is not None and self._of_step.source.renumbers
        if -1 in seen - ignored and (seen == {-1, 1} or renumbered):
            raise UsageError(
                f"The labels run from -1 to {max(seen)}, and -1 seems to be a class, but a negative label marks a row "
                "to leave out. Number the classes from 0 in the data."
            )

    def _label_logits(self, outputs: Tensor) -> Tensor:
        """Undo the sigmoid of a model with several labels a sample, if it ends in one."""
        if self.gives_probabilities is None:
            self.gives_probabilities = multilabel.are_probabilities(outputs)
        return multilabel.from_probabilities(outputs) if self.gives_probabilities else outputs

    def _with_valid_labels(self, batch: Any, labels: Tensor) -> tuple[Any, Tensor]:
        """Give every row some class, so that the step neither fails on an ignored label nor drops its row."""
        valid, targets = (
            labels.clamp(0, self._num_classes and self._num_classes - 1),
            self.layout.targets(batch),
        )
        if (
            labels.ndim == 2
            or torch.equal(valid, labels)
            or not isinstance(targets, Tensor)
            or targets.numel() != len(labels)
        ):
            return batch, labels
        return fields.replace(
            batch, {self.layout.target_keys[0]: valid.to(targets).view_as(targets)}
        ), valid

    def _start(self, batches: Iterable[Any]) -> str | None:
        """Run the start hooks, and return the stage whose step gives the logits, or None if the model is called."""
        own = cast(quiet.QuietTrainer, self.trainer)
        own.batches = batches
        try:
            if self._stage:
                with torch.no_grad():
                    own.run_start_hooks(self._stage, self._changes)
        except Exception as error:
            _warn_of_unused_step(f"{self._stage}_step", error)
            return None
        return self._stage

    def _by_step(
        self, stage: str, batch: Any, labels: Tensor, index: int
    ) -> tuple[Tensor, Tensor | None] | None:
        module, shown, returned = self.trainer.lightning_module, self.layout.dropped(batch), None
        prepares = overrides(module, f"on_{stage}_batch_start")
        try:
            if prepares:
                _with_indices(getattr(module, f"on_{stage}_batch_start"), [shown], index)
            self._of_step.start(self.layout.targets(batch), labels)
            returned = _with_indices(getattr(module, f"{stage}_step"), [shown], index)
            return self._of_step.finish(returned)
        except Exception as error:
            self._of_step.stop()
            if index:
                raise
            _warn_of_unused_step(f"{stage}_step", error)
            return None
        finally:
            if prepares:  # the end hook may undo what the start hook did
                with suppress(Exception):
                    _with_indices(
                        getattr(module, f"on_{stage}_batch_end"), [returned, shown], index
                    )

    def _by_call(self, batch: Any, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.head:
            self._of_call.start(None, labels)
        if self._forward:
            output = self._forward(self.model, self.layout.dropped(batch))
        else:
            output = _call_on_inputs(self.model, batch, self.layout)
        logits = by_class(output, len(labels))
        if not self.head:
            return logits, None
        try:
            return self._of_call.finish({"logits": logits_field(output)})
        except NoLogits as error:
            raise self.head.not_called() from error


def _with_indices(hook: Callable[..., Any], leading: list[Any], index: int) -> Any:
    """Pass the batch's index if the hook takes it, as Lightning does, and the loader's if the hook needs it."""
    signature = inspect.signature(hook)
    for indices in ((index,), (), (index, 0)):
        try:
            signature.bind(*leading, *indices)
        except TypeError:
            continue
        break
    return hook(*leading, *indices)


def _warn_of_unused_step(name: str, error: Exception) -> None:
    """Raise the errors that a plain call of the model would not get round."""
    if isinstance(error, UsageError | torch.OutOfMemoryError) and not isinstance(error, NoLogits):
        raise error
    warnings.warn(
        f"`{name}` could not be used ({type(error).__name__}: {error}). The model is called on the inputs alone, and "
        f"nothing checked that your step does the same. {PASS_FORWARD}",
        stacklevel=5,
    )


def _call_on_inputs(model: nn.Module, batch: Any, layout: fields.Layout) -> Any:
    """Call the model on the input field, and on the batch's other fields that it names, such as a mask.

    A model that takes ``**kwargs`` also gets every field with one value for each token, as a tokenizer gives them.
    """
    inputs, scripted = layout.inputs(batch), isinstance(model, torch.jit.ScriptModule)
    signature = inspect.signature(model.__call__ if scripted else model.forward)
    named, taken = (
        list(signature.parameters),
        (layout.input_key, *layout.target_keys, *layout.drop_keys),
    )
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if (
        inspect.Parameter.VAR_KEYWORD in kinds
        and isinstance(batch, Mapping)
        and isinstance(inputs, Tensor)
    ):
        named += [
            name
            for name, value in batch.items()
            if getattr(value, "shape", None) == inputs.shape[:2]
        ]
    args, kwargs = (
        [inputs],
        {n: fields.get(batch, n) for n in named[1:] if fields.has(batch, n) and n not in taken},
    )
    if (
        isinstance(inputs, Mapping)
        and named
        and (named[0] in inputs or kinds == [inspect.Parameter.VAR_KEYWORD])
    ):
        args, kwargs = [], dict(inputs)
    elif kinds == [inspect.Parameter.VAR_KEYWORD]:
        args, kwargs = [], {str(layout.input_key): inputs, **kwargs}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"The model cannot be called on the inputs alone ({error}). {PASS_FORWARD}"
        ) from error
    try:
        return model(*args, **kwargs)
    except NotImplementedError as error:
        raise UsageError(f"The model cannot be called ({error}). {PASS_FORWARD}") from error
    except RuntimeError as error:
        error.add_note(
            f"The model was called on the inputs alone. Does it need more of the batch? {PASS_FORWARD}"
        )
        raise


def whole_loader(loaders: Any) -> Any:
    """Return the first of ``loaders``, unless it gives one rank's share only."""
    loader = first_of(loaders)
    if (sampler := ranks.distributed_sampler(loader)) is not None and sampler.num_replicas > 1:
        raise UsageError(
            "Every process scores the whole data set here. Pass a loader with no DistributedSampler."
        )
    return loader
