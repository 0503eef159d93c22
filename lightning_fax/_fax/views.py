"""Focused inputs outside training: to score a model on them, or to look at them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from lightning_fax._core import draws
from lightning_fax._core.checks import UsageError, choice, fraction
from lightning_fax._fax import expansion
from lightning_fax._fax.focused import Request
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._lightning.splits import setup_keeping_split
from lightning_fax._reports import Scores
from lightning_fax._scoring.evaluate import scores_of
from lightning_fax._scoring.runner import running, whole_loader
from lightning_fax.focus import BatchFocus
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective


def evaluate_focus(
    model: nn.Module,
    datamodule: FaXDataModule,
    objective: Objective | Callable[..., Any] | str = "accuracy",
    *,
    split: str = "test",
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
) -> dict[str, Scores]:
    """Return a model's scores on "full" and on "focused" held-out inputs, as in table 3 of the FaX paper.

    A model that does far worse on focused inputs leans on what the focus removes.

    Args:
        model: Any classifier.
        datamodule: A ``FaXDataModule`` with a ``focus`` that leaves the targets alone.
        objective: An ``Objective``, its name or a function.
        split: "test" or "val".
        trainer: As in ``evaluate``.
        forward: As in ``evaluate``. Its batch is without the fields in ``drop_keys``.
    """
    data, split = _checked(datamodule), choice("split", split, ("test", "val"))
    focus, resolved = data.focusing.focus, as_objective(objective)
    if focus is None or (isinstance(focus, BatchFocus) and focus.changes_targets):
        raise UsageError(
            "`evaluate_focus` needs a `focus=` that keeps the targets. Score a focused set with `evaluate`."
        )
    context = data.focusing.context(0.0, draws.generator("views"))
    views = {"full": None, "focused": lambda batch: expansion.focus_all(batch, focus, context)}
    with running(model, trainer, data, forward=forward) as runner:
        data.base.prepare_data()
        setup_keeping_split(data.base, "test" if split == "test" else "validate")
        loader = whole_loader(getattr(data, f"{split}_dataloader")())
        return {name: scores_of(runner, loader, resolved, None, view) for name, view in views.items()}


def training_views(datamodule: FaXDataModule, alphas: Sequence[float], rows: int, model: nn.Module | None) -> list[Any]:
    """Return, for each alpha, the same training samples' inputs as the model would get them."""
    data, alphas = _checked(datamodule), [fraction("an alpha", alpha) for alpha in alphas]
    focus, strategy = data.focusing.focus, data.focusing.strategy
    with isolate_rng(), torch.no_grad(), running(model or nn.Identity(), None, data) as runner:
        data.base.prepare_data()
        setup_keeping_split(data.base, "fit")
        loader = data.train_dataloader()
        if focus is None:
            indices = list(itertools.islice(itertools.chain.from_iterable(loader.batch_sampler), rows))
            batches = [runner.transferred(loader.builder[Request(indices, alpha, 0)]) for alpha in alphas]
        else:
            batch = runner.transferred(next(iter(loader)))
            contexts = [data.focusing.context(alpha, draws.generator("views")) for alpha in (0.0, *alphas)]
            expansion.check_first_batch(batch, focus, strategy, contexts[0])
            batches = [expansion.expand(batch, focus, strategy, context) for context in contexts[1:]]
    return [data.batch_layout.inputs(batch) for batch in batches]


def _checked(datamodule: Any) -> FaXDataModule:
    if not isinstance(datamodule, FaXDataModule):
        raise UsageError(
            f"This needs a FaXDataModule (in a config, a `fax` section), but got {type(datamodule).__name__}."
        )
    return datamodule
