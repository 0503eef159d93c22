"""Scores a model on the full, the focused and the swapped view of held-out data."""

import itertools
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_fax._data.source import Source
from lightning_fax._data.targets import Targets
from lightning_fax._data.wrapper import Wrapper
from lightning_fax._fax.checks import altered_rows
from lightning_fax._fax.view_scores import Reliance, ViewDetails, ViewScores
from lightning_fax._fax.wrapper import focusing_of
from lightning_fax._model.collector import Batch
from lightning_fax._model.learned import Learned, training_loader
from lightning_fax._model.runner import Runner, whole_loader
from lightning_fax._scoring.evaluate import score_loader
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.checks import UsageError, choice
from lightning_fax._util.draws import seeded
from lightning_fax.focus._focusing import for_one_pass
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._binding import bind

VIEWS = ("full", "focused", "swapped")


@dataclass(frozen=True)
class ScoredView:
    """A model's scores on one view, and the labelled rows behind them.

    Attributes:
        scores: The scores.
        targets: The rows' labels, groups and units.
        predicted: Each row's prediction.
        altered: A mask of the rows whose inputs differ from the full ones.
        units: Each row's ``keep_together`` value. It is empty if the data has none.
        ignored: How many rows were left out for their label.
    """

    scores: Scores
    targets: Targets
    predicted: Tensor
    altered: Tensor
    units: list[Hashable]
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
        >>> from lightning_fax import FaXDataModule, focus
        >>> inputs = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).repeat(50, 1)
        >>> samples = torch.utils.data.TensorDataset(inputs, inputs.argmax(1))
        >>> data = FaXDataModule.from_datasets(test_dataset=samples, batch_size=50, focus=focus.Hide(columns=1))
        >>> scores = evaluate_focus(nn.Identity(), data, forward=lambda model, batch: 2 * batch[0] - 1)
        >>> scores["full"].value, scores["focused"].value
        (1.0, 0.5)
    """
    focusing_of(datamodule).require_views("`evaluate_focus`")
    split = choice("split", split, ("test", "val"))
    listed = [views] if isinstance(views, str) else views
    names = dict.fromkeys(choice("view", name, VIEWS) for name in listed)
    if not names:
        raise UsageError(f"`views` is empty. Name some of: {', '.join(VIEWS)}.")
    bound = bind(objective)
    with Runner(model, Source(datamodule), trainer, forward) as runner:
        loader = runner.source.loader(split)
        if loader is None:
            raise UsageError(
                f"The DataModule gives no `{split}_dataloader`. Add one, or choose another "
                "`split`."
            )
        learned = Learned(model, runner.source, training_loader(runner.source))
        return score_views(runner, whole_loader(loader), bound, names, split, learned)


def score_views(
    runner: Runner,
    loader: Any,
    objective: Objective | BoundObjective,
    names: Iterable[str] = VIEWS,
    split: str | None = None,
    learned: Learned | None = None,
) -> ViewScores:
    """Score some views of a loader under the focus of the runner's data, and compare each with the full one."""
    with runner:
        views = {
            name: score_view(runner, loader, bind(objective), name, split, learned)
            for name in names
        }
    details = ViewDetails(changed={}, reliance={})
    full = views.get("full")
    for name, view in views.items():
        # A loader with a random state of its own may give each view other rows.
        if full and view is not full and torch.equal(view.targets.labels, full.targets.labels):
            task = full.targets.task
            details.changed[name] = Reliance.of(task, full.predicted, view.predicted).changed
            details.reliance[name] = Reliance.of(
                task, full.predicted[view.altered], view.predicted[view.altered]
            )
    return ViewScores({name: view.scores for name, view in views.items()}, details)


def score_view(
    runner: Runner,
    loader: Any,
    objective: BoundObjective,
    name: str,
    split: str | None,
    learned: Learned | None = None,
) -> ScoredView:
    """Score one view. The pass is seeded, so every model and every view meets the same samples in the same order."""
    focusing = focusing_of(runner.source.data)
    view = for_one_pass(focusing.focused_batch)
    if name == "swapped":
        view = focusing.swapper(loader, runner.transferred)
    masks = []

    def show(batch: Any) -> Any:
        shown = view(batch)
        masks.append(altered_rows(batch, shown, runner.layout.input_key))
        return shown

    def keep_labelled(batch: Batch) -> None:
        masks[-1] = masks[-1][batch.kept]

    watching: dict[str, Any] = {} if name == "full" else {"view": show, "each": keep_labelled}
    with seeded(0):
        found = score_loader(
            runner, loader, objective, split=split, keep_rows=True, learned=learned, **watching
        )
    altered = (
        torch.cat(masks)[found.rows]
        if masks
        else torch.zeros(len(found.targets), dtype=torch.bool)
    )
    if name != "full" and not altered.any():
        warnings.warn(
            f"The {name} view equals the full one for every sample, so its score says nothing of "
            "a shortcut. Check that the focus points at the right field, columns, region or "
            "tokens.",
            stacklevel=4,
        )
    collector = found.collector
    units = collector.unit_keys
    if isinstance(found.rows, Tensor):
        units = list(itertools.compress(units, found.rows.tolist()))
    return ScoredView(
        found.scores,
        found.targets,
        found.predicted,
        altered,
        units,
        collector.ignored,
    )
