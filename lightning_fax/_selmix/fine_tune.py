"""``fine_tune_head``: SelMix for the head alone, on features that are computed once."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_fax._compare import leaks
from lightning_fax._compare.problem import NONE_HELD, Problem
from lightning_fax._compare.retraining import Retraining
from lightning_fax._data.plain import as_datamodule
from lightning_fax._data.source import Source
from lightning_fax._model import record
from lightning_fax._model.head import Head
from lightning_fax._model.reading import SplitReader
from lightning_fax._model.runner import Runner
from lightning_fax._scoring.report import Report
from lightning_fax._scoring.unconfirmed import report_with_held_out
from lightning_fax._selmix.algorithm import Settings
from lightning_fax._selmix.finishing import NO_BIAS, Candidate, finish, warn_of_result, with_note
from lightning_fax._selmix.on_features import Run, Schedule, run_selmix, try_out
from lightning_fax._selmix.training_set import even_batch_size
from lightning_fax._selmix.wrapper import SelMixDataModule
from lightning_fax._util.checks import UsageError, count, positive
from lightning_fax._util.packages import AnyDataModule
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective


@torch.inference_mode(False)
def fine_tune_head(
    model: nn.Module,
    datamodule: AnyDataModule | Mapping[str, Any],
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
        datamodule: Your DataModule, or loaders as ``{"train": ..., "val": ...}``. Wrap it in a ``SelMixDataModule`` to
            set an unlabeled pool, unusual keys, class names, groups, ``keep_together``, the batch size or the steps of
            a round. Given a ``FaXDataModule``, or a model that was trained with FaX, the head trains on mirrored
            features and is steered by the swapped view, so that it does not rely on the shortcut.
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
    objective = as_objective(objective)
    settings = Settings(sampling, beta_min, smoothing, pseudo_label_every)
    steps = count("steps", steps)
    lr = positive("lr", lr)
    data = as_datamodule(datamodule)
    if not isinstance(data, SelMixDataModule):
        data = SelMixDataModule(data)
    runner = Runner(model, Source.of(data), trainer, forward, verbose=verbose)
    if lost_focus := record.focus_for(model, runner.source):
        raise UsageError(lost_focus)
    reader = SplitReader(runner)
    problem = _read_problem(reader, objective, head, settings)

    pairs = data.pair_source
    rows = pairs.batch_size or even_batch_size(runner.source.loader("train"))
    schedule = Schedule(steps, pairs.steps, rows, lr, seed=torch.initial_seed() % 2**63)
    fresh = Retraining(problem).balanced(NONE_HELD) if problem.needs_fresh_head else None
    progress = partial(runner.progress, title="SelMix rounds")
    run = run_selmix(problem, NONE_HELD, settings, schedule, fresh, progress)
    report, tuned = _result(problem, run, offsets)

    tuned = tuned.to("cpu")
    if reader.shared:  # ranks may differ in their draws
        report, tuned = runner.trainer.strategy.broadcast((report, tuned))
    heads = {"as_is": problem.start.to("cpu"), "selmix": tuned}
    install = reader.installer(problem.splits, heads).install
    leaks.recording(reader, install, can_undo=False)(model, "selmix")
    report = report_with_held_out(report, problem.splits.held_out["validation"])
    if runner.source.focusing and report.best_round > 0:
        record.remember_focus(model, runner.source.focusing)
    for message in (*problem.splits.notes, *run.warnings):
        warnings.warn(message, stacklevel=3)
    warn_of_result(report)
    return report


def _read_problem(
    reader: SplitReader, objective: Objective, head_name: str | None, settings: Settings
) -> Problem:
    """Compute the features of all splits. Whatever can go wrong does so before the long pass over the training data."""
    if reader.runner.source.loader("train") is None:
        raise UsageError(
            "SelMix trains on the training data, but got none. Add a `train_dataloader`, or pass "
            '`{"train": ..., "val": ...}`.'
        )
    splits = reader.read_validation(head_name)
    splits.task.require_one_class("SelMix")
    head = reader.head()
    if head is None:
        raise UsageError(
            f"SelMix needs the nn.Linear that gives the model's logits. {reader.no_head}"
        )
    try_out(Problem.of(objective, reader.before_training(splits), head), settings)
    splits = reader.read_training(splits, objective.needs_groups)
    # The notes on the learned rows go into the report, and the others become warnings.
    splits = replace(leaks.held_out_of_reader(reader, splits), notes=splits.notes)
    problem = Problem.of(objective, splits, head)
    return problem.with_facts(refitted=True)


def _result(problem: Problem, run: Run, offsets: bool) -> tuple[Report, Head]:
    """Return the final report, and the head that it describes."""
    report = run.report
    best = run.heads[report.best_round]
    if not offsets:
        return report, best
    if best.bias is None:
        return with_note(report, NO_BIAS), best
    candidates = (
        Candidate(number, head, problem.measured(head)) for number, head in run.heads.items()
    )
    report, shifted = finish(
        problem.objective,
        report,
        candidates,
        lambda _, head: problem.measured(head),
        problem.device,
    )
    return report, shifted or best
