"""Focused inputs outside training: to score a model on them, or to look at them."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_fax._data.row_values import RowValues
from lightning_fax._data.rows import count, tensors_in
from lightning_fax._data.setting_up import setup_keeping_split
from lightning_fax._data.wrapper import Wrapper
from lightning_fax._fax import expansion
from lightning_fax._fax.focused import Request
from lightning_fax._fax.focusing import Focusing, with_batch_index
from lightning_fax._fax.view_scores import VIEWS, Reliance, ViewScores
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._model.runner import Read, Runner, running, whole_loader
from lightning_fax._scoring.evaluate import scores_of
from lightning_fax._scoring.scores import Scores
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError, choice, fraction
from lightning_fax._util.seeding import seeded
from lightning_fax.focus._combined import normalization_of
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective


class Scored(NamedTuple):
    """One view's scores and rows. ``altered`` marks the rows whose inputs differ from the full ones."""

    scores: Scores
    labels: Tensor
    predicted: Tensor
    groups: list[str]
    altered: Tensor
    units: list[Hashable] | None
    ignored: int


def evaluate_focus(
    model: nn.Module,
    datamodule: Wrapper,
    objective: Objective | Callable[..., Any] | str = "accuracy",
    *,
    split: str = "test",
    views: str | Sequence[str] = ("full", "focused"),
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
) -> dict[str, Scores]:
    """Return a model's scores on each view of held-out data. Printed, they say how much it leans on the shortcut.

    Args:
        model: Any classifier.
        datamodule: A ``FaXDataModule`` with a ``focus`` that leaves the targets alone. A ``SelMixDataModule``
            around it adds its groups and class names.
        objective: An ``Objective``, its name or a function.
        split: "test" or "val".
        views: "full" is the data as it is, and "focused" is what the focus leaves, as in table 3 of the FaX paper.
            In "swapped", each sample has the removed part of another, drawn from the whole split. That estimates
            the score where the shortcut says nothing, even from data in which it holds.
        trainer: As in ``evaluate``.
        forward: As in ``evaluate``. Its batch is without the fields in ``drop_keys``.

    Returns:
        A dict from each view's name to its ``Scores``. Printed, it is a table with a verdict in words.

    Raises:
        ValueError: If ``datamodule`` has no such focus or no such split, or a view's name is unknown.

    Examples:
        >>> from lightning_fax import focus
        >>> inputs = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).repeat(50, 1)
        >>> samples = torch.utils.data.TensorDataset(inputs, inputs.argmax(1))
        >>> data = FaXDataModule.from_datasets(test_dataset=samples, batch_size=50, focus=focus.Hide(columns=1))
        >>> scores = evaluate_focus(nn.Identity(), data, forward=lambda model, batch: 2 * batch[0] - 1)
        >>> scores["full"].value, scores["focused"].value
        (1.0, 0.5)
    """
    data, split = fax_wrapper(datamodule), choice("split", split, ("test", "val"))
    names = dict.fromkeys(
        choice("view", name, VIEWS) for name in ([views] if isinstance(views, str) else views)
    )
    if not names:
        raise UsageError(f"`views` is empty. Name some of: {', '.join(VIEWS)}.")
    data.focusing.require_views("`evaluate_focus`")
    resolved = as_objective(objective)
    with running(model, trainer, datamodule, forward=forward) as runner:
        data.base.prepare_data()
        setup_keeping_split(data.base, "test" if split == "test" else "validate")
        has_split = is_overridden(f"{split}_dataloader", data.base)
        if (
            not has_split
            or (loader := whole_loader(getattr(data, f"{split}_dataloader")())) is None
        ):
            raise UsageError(
                f"The DataModule gives no `{split}_dataloader`. Add one, or choose another `split`."
            )
        found = {
            name: scored(runner, data.focusing, loader, resolved, name, split) for name in names
        }
    full = found.get("full")
    changed, reliance = {}, {}
    for name, view in found.items():
        if full is not None and name != "full" and torch.equal(view.labels, full.labels):
            changed[name] = Reliance.of(full.predicted, view.predicted).changed
            reliance[name] = Reliance.of(
                full.predicted[view.altered], view.predicted[view.altered]
            )
    return ViewScores({name: view.scores for name, view in found.items()}, changed, reliance)


def scored(
    runner: Runner,
    focusing: Focusing,
    loader: Any,
    objective: Objective,
    name: str,
    split: str | None = None,
) -> Scored:
    """Score one view. Seeded, so that every model and every view meets the same samples in the same order."""
    labels, predicted, altered = [], [], []
    groups: list[str] = []
    view = (
        focusing.swapper(loader, runner.transferred)
        if name == "swapped"
        else with_batch_index(focusing.focused_batch)
    )
    values = RowValues(runner.layout, runner.data, loader, split)

    def watched(batch: Any) -> Any:
        shown = view(batch)
        altered.append(
            _rows_that_differ(focusing.layout.inputs(batch), focusing.layout.inputs(shown))
        )
        return shown

    def keep(read: Read) -> None:
        values(read)
        labels.append(read.labels)
        predicted.append(read.predicted)
        groups.extend(read.groups or ())
        if name == "full":
            altered.append(torch.zeros(len(read.labels), dtype=torch.bool))
        elif read.kept is not None:
            altered[-1] = altered[-1][read.kept]

    names = runner.layout.class_names
    with seeded(0):
        scores = scores_of(
            runner, loader, objective, names, None if name == "full" else watched, each=keep
        )
    if name != "full" and not torch.cat(altered).any():
        warnings.warn(
            f"The {name} view equals the full one for every sample, so its score says nothing of a shortcut. Check "
            "that the focus points at the right field, columns, region or tokens.",
            stacklevel=4,
        )
    return Scored(
        scores,
        torch.cat(labels),
        torch.cat(predicted),
        groups,
        torch.cat(altered),
        values.units,
        values.ignored,
    )


def _rows_that_differ(inputs: Any, others: Any) -> Tensor:
    differ = torch.zeros(count(inputs), dtype=torch.bool)
    for left, right in zip(tensors_in(inputs), tensors_in(others), strict=True):
        if left.ndim:
            differ |= (
                ((left != right) & ~(left.isnan() & right.isnan()))
                .reshape(len(differ), -1)
                .any(1)
                .cpu()
            )
    return differ


def training_views(
    datamodule: FaXDataModule, alphas: Sequence[float], rows: int, model: nn.Module | None
) -> list[Any]:
    """Return, for each alpha, the same training samples' inputs as the model would get them, but not normalised."""
    data, alphas = fax_wrapper(datamodule), [fraction("an alpha", alpha) for alpha in alphas]
    focus, strategy = data.focusing.focus, data.focusing.strategy
    strategy = (
        "mix" if strategy == "mirror" else strategy
    )  # a mirrored batch holds both forms at any alpha
    with isolate_rng(), torch.no_grad(), running(model or nn.Identity(), None, data) as runner:
        data.base.prepare_data()
        setup_keeping_split(data.base, "fit")
        loader = data.train_dataloader()
        if focus is None:
            builder = dataclasses.replace(loader.builder, strategy=strategy)
            indices = list(
                itertools.islice(itertools.chain.from_iterable(loader.batch_sampler), rows)
            )
            batches = [runner.transferred(builder[Request(indices, alpha, 0)]) for alpha in alphas]
        else:
            batch = runner.transferred(next(iter(loader)))
            contexts = [
                data.focusing.context(alpha, draws.generator("views")) for alpha in (0.0, *alphas)
            ]
            expansion.check_first_batch(batch, focus, strategy, contexts[0])
            batches = [
                expansion.expand(batch, focus, strategy, context) for context in contexts[1:]
            ]
    shown, known = [data.batch_layout.inputs(batch) for batch in batches], normalization_of(focus)
    return [
        known._undone(inputs) if known and isinstance(inputs, Tensor) else inputs
        for inputs in shown
    ]


def fax_wrapper(datamodule: Any) -> FaXDataModule:
    """Return the FaX wrapper, which may be inside a SelMix one."""
    if isinstance(datamodule, Wrapper) and isinstance(datamodule.base, FaXDataModule):
        return datamodule.base
    if not isinstance(datamodule, FaXDataModule):
        raise UsageError(
            f"This needs a FaXDataModule (in a config, a `fax` section), but got {type(datamodule).__name__}."
        )
    return datamodule
