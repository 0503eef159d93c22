"""SelMix on cached features."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from lightning_fax._analysis.head_weights import HeadWeights
from lightning_fax._analysis.problem import NONE_HELD, Problem
from lightning_fax._analysis.reports import Report
from lightning_fax._analysis.retraining import Retraining
from lightning_fax._core import limits
from lightning_fax._core.checks import count, positive
from lightning_fax._extract.head import find_head
from lightning_fax._extract.reading import Reader, wrapped
from lightning_fax._extract.replace_head import replace_head
from lightning_fax._extract.runner import running, whole_loader
from lightning_fax._selmix.finishing import NO_BIAS, with_offsets
from lightning_fax._selmix.on_features import Run, Schedule, run_selmix, try_out
from lightning_fax._selmix.rounds import Settings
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

    The loss is cross-entropy and the optimiser SGD with momentum 0.9. Each sample is augmented once only. The model
    changes at the very end, so an error or Ctrl-C leaves it as it was.

    Args:
        model: Any module that ends in an ``nn.Linear``.
        datamodule: Your DataModule. Wrap it in a ``SelMixDataModule`` to set a pool, keys, class names, the batch
            size or the steps a round. Given a ``FaXDataModule``, the head trains on mirrored features and is steered by
            the swapped view, which repairs a model that has learned the shortcut.
        objective: An ``Objective``, its name or a function.
        steps: Optimiser steps in all.
        head: As in ``SelMixFineTune``.
        lr: The learning rate, which decays along a cosine.
        trainer: Gives the device, the precision and the progress bar. By default, one device.
        forward: A function (model, batch) that gives the logits, as in ``evaluate``.
        sampling: As in ``SelMixFineTune``.
        beta_min: As in ``SelMixFineTune``.
        smoothing: As in ``SelMixFineTune``.
        pseudo_label_every: As in ``SelMixFineTune``.
        offsets: Finish with one number a class, added to the bias, where a floor needs them or they gain.
        verbose: Show progress.
    """
    settings = Settings.checked(objective, sampling, beta_min, smoothing, pseudo_label_every)
    steps, lr, data = count("steps", steps), positive("lr", lr), wrapped(datamodule)
    source, target = data.pair_source, find_head(model, head)
    limits.check_classes(target.num_classes)
    start, run = HeadWeights.of(target), partial(running, model, trainer, data, head=target, forward=forward)
    with run(verbose=verbose) as runner:
        source.base.prepare_data()
        source.setup("fit")
        reader, start = Reader(runner, source), start.under(runner.trainer)
        reader.check_memory(target.width)
        cache = reader.validation()
        try_out(Problem.of(settings.objective, cache, start), settings)
        problem = Problem.of(settings.objective, reader.with_training(cache, settings.objective.needs_groups), start)
        fresh = Retraining(problem).balanced(NONE_HELD) if problem.needs_fresh_head else None
        schedule = Schedule(steps, source.steps, source.training.rows, lr, torch.initial_seed() % 2**63)
        rounds = run_selmix(
            problem, NONE_HELD, settings, schedule, fresh, partial(runner.progress, title="SelMix rounds")
        )
        tuned, report = _result(problem, rounds, offsets)
        weights, report = runner.trainer.strategy.broadcast((tuned.state_dict(), report))  # ranks may differ in draws
        loader = whole_loader(source.base.val_dataloader())
    replace_head(target, weights, run, loader)
    for message in (*problem.splits.notes, *rounds.warnings, *report._warnings()):
        warnings.warn(message, stacklevel=3)
    return report


def _result(problem: Problem, run: Run, offsets: bool) -> tuple[HeadWeights, Report]:
    report = replace(run.report, view=problem.splits.view)
    best = run.heads[report.best_round]
    if run.restarted:
        report = replace(report, notes=("Round 1 is the head fitted afresh, which did better than the model's own.",))
    if not offsets or best.bias is None:
        return best, replace(report, notes=(*report.notes, NO_BIAS)) if offsets else report
    split = problem.splits.validation
    candidates = ((number, problem.logits(head), split.labels, split.groups) for number, head in run.heads.items())
    report = with_offsets(problem.objective, report, candidates)
    if report.offsets is None:
        return best, report
    plain = run.heads[report.best_round]
    best = problem.correct_rounding(
        shifted := plain.shifted(torch.tensor(report.offsets, dtype=torch.float64)), NONE_HELD
    )
    if best is not shifted:
        report = replace(report, offsets=tuple(best.offsets_from(plain).tolist()))
    return best, replace(report, best=problem.scores_of(best))  # as the model will round them
