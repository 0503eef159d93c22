"""``fine_tune_head``: SelMix for the head alone, on features that are computed once."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from lightning_fax._compare.problem import NONE_HELD, Problem
from lightning_fax._compare.retraining import Retraining
from lightning_fax._model.head import HeadWeights
from lightning_fax._model.sources import Source
from lightning_fax._scoring.scores import Report
from lightning_fax._selmix.finishing import NO_BIAS, with_offsets
from lightning_fax._selmix.on_features import Run, Schedule, run_selmix, try_out
from lightning_fax._selmix.rounds import Settings
from lightning_fax._selmix.wrapper import SelMixDataModule
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError, count, positive
from lightning_fax.objectives import Objective


@torch.inference_mode(False)
def fine_tune_head(
    model: nn.Module,
    datamodule: LightningDataModule,
    objective: Objective | Callable[..., Any] | str = "mean_recall",
    *,
    steps: int = 2000,
    head: str | None = None,
    lr: float = 3e-3,
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
    sampling: Callable[..., Any] | None = None,
    beta_min: float = 0.6,
    smoothing: float = 0.5,
    pseudo_label_every: int = 5,
    offsets: bool = True,
    verbose: bool = True,
) -> Report:
    """Fine-tune the head of ``model`` in place, on features that are computed once, and keep the best round.

    This is much faster than the ``SelMixFineTune`` callback, as the backbone sees each sample only once. So each
    sample is also augmented only once. The loss is cross-entropy, and the optimiser is SGD with momentum 0.9. The model
    is changed at the very end, so an error or Ctrl-C leaves it unmodified.

    Args:
        model: Any module whose logits come from an ``nn.Linear``.
        datamodule: Your DataModule, with training and validation data. Wrap it in a ``SelMixDataModule`` to set an
            unlabeled pool, keys, class names, groups, ``keep_together``, the batch size or the steps of a round. Given
            a ``FaXDataModule``, the head trains on mirrored features and is steered by the swapped view, which repairs
            a model that has learned the shortcut.
        objective: An ``Objective``, its name, or a function of the confusion matrix.
        steps: The number of optimiser steps, over all rounds.
        head: The name of the layer that gives the logits. By default, it is found from the first batches.
        lr: The first learning rate. It decays along a cosine.
        trainer: Gives the device, the precision and the progress bar. By default, one device.
        forward: A function (model, batch) that gives the logits, as in ``evaluate``.
        sampling: The rule that turns gains into a distribution over pairs of classes, as in ``SelMixFineTune``.
        beta_min: The least share of the anchor in a mixed pair, as in ``SelMixFineTune``.
        smoothing: Keeps a gradient for classes with zero recall, as in ``SelMixFineTune``.
        pseudo_label_every: The number of rounds after which the unlabeled pool is labelled again.
        offsets: Whether to end by adding one number a class to the bias. That is done only if a constraint needs it,
            or if it gains on validation rows that the search for those numbers did not see.
        verbose: Whether to show progress bars.

    Returns:
        The validation scores before and after, which print as a table. They flatter a little, since the same data
        chose the round.

    Raises:
        ValueError: If there is no training or validation data, no ``nn.Linear`` gives the logits, the features do not
            fit in memory, or the objective has no gradient.

    Examples:
        >>> from torch.utils.data import TensorDataset
        >>> labels = torch.arange(200) % 2
        >>> rows = TensorDataset(3 * torch.eye(2)[labels], labels)
        >>> model, data = nn.Linear(2, 2), SelMixDataModule.from_datasets(rows, rows, batch_size=50)
        >>> fine_tune_head(model, data, "min_recall", steps=100, lr=0.1, verbose=False).best.value
        1.0
    """
    settings = Settings.checked(objective, sampling, beta_min, smoothing, pseudo_label_every)
    steps, lr = count("steps", steps), positive("lr", lr)
    data = datamodule if isinstance(datamodule, SelMixDataModule) else SelMixDataModule(datamodule)
    source = Source(model, data, trainer, forward, verbose)
    if source.loaders["train"] is None:
        raise UsageError(
            "SelMix trains on the training data, but the DataModule has no `train_dataloader`. Add one."
        )
    splits = source.read_validation(head, with_training=True)
    if source.head is None:
        raise UsageError(
            f"SelMix needs the nn.Linear that gives the model's logits. {source.no_head}"
        )
    limits.check_classes(splits.num_classes)
    try_out(
        Problem.of(settings.objective, source.before_training(splits), source.weights()), settings
    )
    splits = source.read_training(splits, settings.objective.needs_groups, needs_features=True)

    problem = Problem.of(settings.objective, splits, source.weights())
    problem = replace(
        problem, objective=problem.objective._knowing(picked=False)
    )  # as `evaluate` scores
    fresh = Retraining(problem).balanced(NONE_HELD) if problem.needs_fresh_head else None
    rows = data.pair_source.batch_rows(source.loaders["train"])
    schedule = Schedule(steps, data.pair_source.steps, rows, lr, torch.initial_seed() % 2**63)
    rounds = run_selmix(
        problem,
        NONE_HELD,
        settings,
        schedule,
        fresh,
        partial(source.progress, title="SelMix rounds"),
    )
    tuned, report = _result(problem, rounds, offsets)
    tuned, report = source.trainer.strategy.broadcast(
        (tuned.to("cpu"), report)
    )  # ranks may differ in their draws
    source.applier(splits, {"as_is": problem.start.to("cpu"), "selmix": tuned})(model, "selmix")
    for message in (*problem.splits.notes, *rounds.warnings, *report._warnings()):
        warnings.warn(message, stacklevel=3)
    return report


def _result(problem: Problem, run: Run, offsets: bool) -> tuple[HeadWeights, Report]:
    """Return the head to install, and the report that describes it."""
    report = replace(run.report, view=problem.splits.view)
    best = run.heads[report.best_round]
    if run.restarted:
        report = replace(
            report,
            notes=(
                "Round 1 is a head that was fitted afresh, as it did better than the model's.",
            ),
        )
    if not offsets or best.bias is None:
        return best, replace(report, notes=(*report.notes, NO_BIAS)) if offsets else report
    split = problem.splits.validation
    candidates = (
        (number, replace(split, logits=problem.logits(head))) for number, head in run.heads.items()
    )
    report = with_offsets(problem.objective, report, candidates)
    if report.offsets is None:
        return best, report
    plain = run.heads[report.best_round]
    shifted = plain.shifted(torch.tensor(report.offsets, dtype=torch.float64))
    best = problem.correct_rounding(shifted, NONE_HELD)
    if best is not shifted:
        report = replace(report, offsets=tuple(best.offsets_from(plain).tolist()))
    return best, replace(report, best=problem.scores_of(best))  # as the model will round them
