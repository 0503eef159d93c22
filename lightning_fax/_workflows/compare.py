"""Every cheap remedy on one cache of features, side by side."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from lightning_fax._analysis.comparison import Comparison
from lightning_fax._analysis.head_weights import HeadWeights, Shift
from lightning_fax._analysis.problem import FOLDS, Problem
from lightning_fax._analysis.ranking import Trial, build_comparison
from lightning_fax._analysis.remedies import METHODS, ON_LOGITS, Remedies, cross_fitted, selmix_settings
from lightning_fax._analysis.splits import Splits
from lightning_fax._core import limits
from lightning_fax._core.checks import UsageError, choice
from lightning_fax._core.logits import PASS_FORWARD, PROBABILITIES, like_probabilities
from lightning_fax._core.tables import join_truncated
from lightning_fax._extract.applying import Applier
from lightning_fax._extract.head import Head, find_head
from lightning_fax._extract.reading import Reader, set_up_test, wrapped
from lightning_fax._extract.runner import Runner, running
from lightning_fax._lightning.trainer import first_of
from lightning_fax._selmix.on_features import try_out
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective

_TABLES = 32  # of counts, that a Comparison and its making hold at once
_UNSCORED = "The test data is not scored."
_NO_GROUPS = "It needs groups: name them with `SelMixDataModule(..., group_key=)`."


@torch.inference_mode(False)
@torch.no_grad()
def compare(
    model: nn.Module,
    datamodule: LightningDataModule,
    objective: Objective | Callable[..., Any] | str = "mean_recall",
    *,
    methods: str | Sequence[str] | None = None,
    head: str | None = None,
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
) -> Comparison:
    """Compute the features once, try every cheap remedy on them, and return how each did. The model is unchanged.

    Each validation row is predicted by a head that never used it, so the figures are honest estimates. The heads that
    ``apply`` installs then use all rows. Test data, where the DataModule has some, is scored and has no say.

    Args:
        model: Any trained classifier. Without a final ``nn.Linear``, only the first three remedies can run.
        datamodule: Your DataModule. Wrap it in a ``SelMixDataModule`` to set keys, class names, groups or a pool.
            Given a ``FaXDataModule``, heads train on mirrored features and are ranked by the swapped view.
        objective: An ``Objective``, its name or a function.
        methods: Some of "as_is", which always runs, "logit_adjustment", "offsets", "balanced", "refit" and "selmix",
            and with groups "reweighted" and "dfr". By default, all that can run.
        head: The name of the layer that gives the logits. By default, the last ``nn.Linear``.
        trainer: Gives the device, the precision and the progress bar. By default, one device. If its processes are
            running, all must call this, and they share the pass over the data.
        forward: A function (model, batch) that gives the logits, as in ``evaluate``.
    """
    resolved, asked, data = as_objective(objective), _asked(methods), wrapped(datamodule)
    source, run = data.pair_source, partial(running, trainer=trainer, data=data, forward=forward)
    with run(model) as runner:
        strategy, shared = runner.trainer.strategy, runner.trainer.world_size > 1 and torch.distributed.is_initialized()
        source.base.prepare_data()
        source.setup("fit")
        test, unscored = None, []
        try:
            test = set_up_test(source.base)
        except Exception as error:  # a fit never runs this code, and the comparison does not need it
            unscored.append(f"{_UNSCORED} {type(error).__name__}: {error}")
    trains = not set(asked or METHODS) <= set(ON_LOGITS)
    target, cache, no_head = _validation(model, head, run, partial(Reader, source=source, shared=shared), trains, test)
    start = HeadWeights.of(target).under(runner.trainer) if target else Shift.zero(cache.validation.features)
    with run(model, head=target) as runner:
        reader = Reader(runner, source, shared)
        _check_classes(start.num_classes, cache.num_groups)
        left_out = _cannot_run(Problem.of(resolved, cache, start), no_head)
        _chosen(asked, left_out)
        cache = (
            reader.with_training(cache, resolved.needs_groups) if target and trains else reader.with_train_counts(cache)
        )
        try:
            cache = cache if test is None else reader.with_test(cache, test)
        except UsageError as error:
            unscored.append(f"{_UNSCORED} {error}")
        problem = Problem.of(resolved, cache, start)
        left_out = _unsuited(cache) | left_out
        trials, heads = _try_all(runner, problem, _chosen(asked, left_out), None if asked else left_out)
        if shared:
            trials, heads = strategy.broadcast((trials, heads))
        loader = first_of(source.base.val_dataloader())
    split, start = cache.validation, start.to("cpu")
    shifts = {name: found.offsets_from(start) for name, found in heads.items() if name in ON_LOGITS[1:]}
    comparison = build_comparison(
        problem.objective,
        trials,
        split.labels,
        start.num_classes,
        groups=split.groups,
        num_groups=cache.num_groups,
        view=cache.view,
        notes=[*_notes(problem, {} if asked else left_out), *cache.notes, *unscored],
        apply=Applier.of(model, target, heads, run, loader),
    )
    return replace(comparison, offsets={name: tuple(values.tolist()) for name, values in shifts.items()})


def _asked(methods: str | Sequence[str] | None) -> list[str] | None:
    if methods is None:
        return None
    return [
        "as_is",
        *(choice("method", name, METHODS) for name in ([methods] if isinstance(methods, str) else methods)),
    ]


def _check_classes(num_classes: int, num_groups: int = 1) -> None:
    limits.check_classes(num_classes)
    way_out = "Use `fine_tune_head`, which keeps fewer, or merge rare classes."
    limits.check_memory(_TABLES * 8 * num_groups * num_classes**2, f"The counts of {num_classes:,} classes", way_out)


def _validation(
    model: nn.Module, name: str | None, run: Callable[..., Any], reader: Callable[..., Reader], trains: bool, test: Any
) -> tuple[Head | None, Splits, str | None]:
    """Return the head and its validation features. Where none is named and none fits, return logits and the reason."""
    no_head = "The model has no nn.Linear."
    if name is not None or any(isinstance(module, nn.Linear) for module in model.modules()):
        target = find_head(model, name)
        _check_classes(target.num_classes)
        with run(model, head=target) as runner:
            reader(runner).check_memory(target.width, trains, test)
        try:
            HeadWeights.of(target)
            with run(model, head=target) as runner:
                return target, reader(runner).validation(), None
        except UsageError as error:  # a fault of the data comes up again below
            if name is not None:
                raise
            no_head = f"{str(error).partition('. ')[0]}. If another layer gives the logits, name it as `head=`."
    with run(model) as runner:
        cache = reader(runner).validation()
    if like_probabilities(cache.validation.features):
        raise UsageError(f"{PROBABILITIES} {PASS_FORWARD}")
    return None, cache, no_head


def _cannot_run(problem: Problem, no_head: str | None) -> dict[str, str]:
    """Return why each method that does not suit this model, data or objective is left out. Faults show here too."""
    if len(problem.folds) < 2 * FOLDS:
        raise UsageError(
            f"Cross-fitting needs {2 * FOLDS} validation samples or more, and there are {len(problem.folds)}."
        )
    problem.scores_of(problem.start)
    reasons = {} if problem.splits.group_names else dict.fromkeys(("reweighted", "dfr"), _NO_GROUPS)
    if no_head:
        return {name: f"Only logits are at hand. {no_head}" for name in METHODS if name not in ON_LOGITS} | reasons
    if problem.start.bias is None:
        reasons |= dict.fromkeys(ON_LOGITS[1:], "The head has no bias to hold offsets.")
    try:
        try_out(problem, selmix_settings(problem))
    except UsageError as error:
        reasons["selmix"] = str(error)
    return reasons


def _unsuited(cache: Splits) -> dict[str, str]:
    """Return the reasons that only the training data shows."""
    reasons, size = {}, len(cache.train_counts)
    if not cache.has_training_groups:
        reasons["reweighted"] = "It needs the validation data's groups in training, and an objective about groups."
    if ((cache.validation.labels.bincount(minlength=size) == 0) & (cache.train_counts > 0)).any():
        reasons["dfr"] = "It would never predict the classes that the validation data lacks."
    return reasons


def _chosen(asked: list[str] | None, left_out: dict[str, str]) -> list[str]:
    for name in asked or ():
        if name in left_out:
            raise UsageError(f"The method {name!r} cannot run. {left_out[name]}")
    return [name for name in METHODS if name in (asked or METHODS) and name not in left_out]


def _try_all(
    runner: Runner, problem: Problem, names: list[str], left_out: dict[str, str] | None
) -> tuple[dict[str, Trial], dict[str, HeadWeights]]:
    """A remedy that fails, as on a fold that is too thin for the objective, joins ``left_out`` where there is one."""
    remedies, trials, heads = Remedies(problem), {}, {}
    with runner.progress((), "Remedies", len(names) * (FOLDS + 1)) as bar:
        for name in names:
            bar.set_postfix_str(name)
            try:
                trials[name], found = cross_fitted(problem, getattr(remedies, name), bar.update)
                heads[name] = found.to("cpu")
            except UsageError as error:
                if left_out is None or name == "as_is":
                    raise
                left_out[name] = f"On some of the rows: {error}"
    return trials, heads


def _notes(problem: Problem, left_out: dict[str, str]) -> list[str]:
    notes = [
        f"Left out: {', '.join(name for name in left_out if left_out[name] == reason)}. {reason}"
        for reason in dict.fromkeys(left_out.values())
        if reason != _NO_GROUPS
    ]
    cache = problem.splits
    for split, counts in {
        "training": cache.train_counts,
        "validation": cache.validation.labels.bincount(minlength=len(cache.train_counts)),
    }.items():
        if absent := [
            cache.class_names[k] if cache.class_names else str(k) for k in (counts == 0).nonzero()[:, 0].tolist()
        ]:
            notes.append(
                f"The {split} data has no sample of these classes, so their recall may fall: {join_truncated(absent)}."
            )
    if cache.test and problem.objective.needs_groups and not cache.test_group_names:
        notes.append(f"{_UNSCORED} It has no groups.")
    if cache.view:
        notes.append(
            "The swapped view counts if the removed part says nothing later, and the full one if it still does."
        )
    return notes
