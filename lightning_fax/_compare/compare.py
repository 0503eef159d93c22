"""Every cheap remedy, side by side: on a model and its data, or on outputs that were saved."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_fax._compare import leaks, notes
from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.copies import with_copies_checked
from lightning_fax._compare.problem import Problem
from lightning_fax._compare.ranking import build_comparison
from lightning_fax._compare.referral import decided
from lightning_fax._compare.remedies import ALL_REMEDIES, remedies_for
from lightning_fax._compare.retraining import Retraining
from lightning_fax._compare.trials import Trial, cross_fit
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.saved import saved_splits
from lightning_fax._data.source import Source
from lightning_fax._data.targets import FOLDS, Targets
from lightning_fax._model.image_statistics import watching_images
from lightning_fax._model.installing import Installer
from lightning_fax._model.reading import SplitReader
from lightning_fax._model.runner import Runner
from lightning_fax._scoring.estimates import interval_of
from lightning_fax._scoring.scores import Scores
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError, choice, number
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import ObjectiveLike
from lightning_fax.objectives._constrained import as_objective

_TABLES = 32  # of counts, that a Comparison and its making hold at once


def compare(
    model: nn.Module,
    data: Any,
    objective: Objective | Callable[..., Any] | str | None = None,
    *,
    methods: str | Sequence[str] | None = None,
    refer: float = 0.0,
    head: str | None = None,
    trainer: Trainer | None = None,
    forward: Callable[..., Any] | None = None,
    input_key: int | str | None = None,
    target_key: int | str | None = None,
    class_names: Sequence[str] | None = None,
    groups: Any = None,
    keep_together: Any = None,
) -> Comparison:
    """Run the model once over the data, try every cheap remedy on its outputs, and return how each did.

    Each validation row is predicted by a head that never used it, so the scores hold on new data. The heads that
    ``Comparison.apply`` installs then use all rows. Test data is scored where there is some, and never influences the
    choice. The model is not modified.

    Args:
        model: Any trained classifier. If no ``nn.Linear`` gives its logits, only the remedies on logits can run.
        data: Your DataModule, a validation loader, or a dict of loaders under "train", "val" and "test". It needs
            validation data. If the model was trained with FaX, or this is a ``FaXDataModule``, heads train on
            mirrored features and are ranked by the swapped view, so that the shortcut stays out.
        objective: An ``Objective``, its name or a function. The default is "mean_recall", and with several labels a
            sample "macro_f1".
        methods: Some of "logit_adjustment", "offsets", "balanced", "reweighted", "refit", "dfr" and "selmix". By
            default, all that can run. The untouched model, "as_is", is always scored. With several labels a sample,
            the methods are "threshold" (one for all labels), "offsets" (a threshold for each) and "refit".
        refer: About what share of cases to send to a person, such as 0.05. Those nearest the decision boundary are
            referred, and the objective and its requirements are scored on the rest.
        head: The name of the layer that gives the logits. By default, it is found from the first batches.
        trainer: Gives the device, the precision and the progress bar. By default, one device. If its processes are
            running and all call this, they share the pass over the data.
        forward: A function (model, batch) that gives the logits, as in ``evaluate``.
        input_key: The position or name of the input in a batch. By default, a tuple's first field, or the one field
            with a usual name, such as "image" or "input_ids".
        target_key: The same for the labels. By default, a tuple's second field, or the one with a name like "label".
        class_names: The name of each class. By default, those of the data or the model.
        groups: Each sample's site, device or sex: the key of a field in the batch, a list for the validation samples,
            or a dict of such lists under "train", "val" and "test". By default, the data set's ``groups`` attribute.
        keep_together: Each sample's patient, user or day, in the same forms. Samples that share a value stay in one
            fold, and do not count as independent.

    Returns:
        The scores of each remedy, which print as a table.

    Raises:
        ValueError: If there is too little validation data, or a method in ``methods`` cannot run.

    Examples:
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> labels = torch.arange(200) % 2
        >>> rows = TensorDataset(torch.randn(200, 2) + 3 * torch.eye(2)[labels], labels)
        >>> comparison = compare(nn.Linear(2, 2), DataLoader(rows, 50), "min_recall", methods="offsets")
        >>> list(comparison.validation)
        ['as_is', 'offsets']
    """
    source = Source.of(
        data,
        input_key=input_key,
        target_key=target_key,
        class_names=class_names,
        groups=groups,
        keep_together=keep_together,
    )
    runner = Runner(model, source, trainer, forward)
    return compare_reader(SplitReader(runner), objective, methods=methods, refer=refer, head=head)


@torch.inference_mode(False)
@torch.no_grad()
def compare_reader(
    reader: SplitReader,
    objective: ObjectiveLike | None = None,
    *,
    methods: str | Sequence[str] | None = None,
    refer: float = 0.0,
    head: str | None = None,
) -> Comparison:
    """Do what ``compare`` does. The caller keeps the reader, and with it the way back to single samples."""
    objective, asked, refer = _checked(objective, methods, refer)
    with leaks.before_tuning(reader) as went_back:
        comparison = _compare_model(reader, objective, asked, refer, head, went_back)
    if went_back and comparison.details.installer:
        comparison.details.installer.note_present(reader.runner.model)
    return comparison


def _compare_model(
    reader: SplitReader,
    objective: Objective | None,
    asked: list[str],
    refer: float,
    head: str | None,
    first_notes: list[str],
) -> Comparison:
    needs_features = not all(ALL_REMEDIES[name].only_shifts for name in asked or ALL_REMEDIES)
    with watching_images(reader.runner.model) as statistics:
        splits = reader.read_validation(head, with_training=needs_features).noting(*first_notes)
    image_statistics = torch.cat(statistics).cpu() if statistics else None
    device = reader.runner.trainer.strategy.root_device
    problem_for = partial(
        Problem.of,
        objective,
        head=reader.head(),
        refer=refer,
        no_head=reader.no_head,
        device=device,
    )
    # Let a mistake show before the long pass over the training data.
    early = problem_for(reader.before_training(splits))
    _runnable(early, asked)
    splits = reader.read_training(splits, early.objective.needs_groups, needs_features)
    splits = leaks.held_out_of_reader(reader, reader.read_test(splits))
    leaks.refuse_training_rows(splits.held_out["validation"])

    problem = problem_for(with_copies_checked(splits))
    results = _try_remedies(problem, asked, partial(reader.runner.progress, title="Remedies"))
    if reader.shared:
        broadcast = reader.runner.trainer.strategy.broadcast
        results, image_statistics = broadcast((results, image_statistics))
    problem = replace(problem, image_statistics=image_statistics)
    trials, left_out = results
    heads = {name: trial.head for name, trial in trials.items()}
    heads["as_is"] = problem.start.to("cpu")  # applying it undoes any other remedy
    installer = reader.installer(splits, heads)
    install = leaks.recording(reader, installer.install)
    return _comparison(problem, trials, left_out, install, installer)


@torch.inference_mode(False)
@torch.no_grad()
def compare_outputs(
    validation: Outputs,
    objective: Objective | Callable[..., Any] | str | None = None,
    *,
    train: Outputs | None = None,
    test: Outputs | None = None,
    methods: str | Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    refer: float = 0.0,
) -> Comparison:
    """Try every cheap remedy on saved logits or embeddings, from any framework, and return how each did.

    This is ``compare`` without the model. Logits allow the remedies that add offsets, and features those that fit a
    new head.

    Args:
        validation: The outputs on validation data, which the model was not trained on.
        objective: An ``Objective``, its name or a function. The default is "mean_recall", and with several labels a
            sample "macro_f1".
        train: The outputs on training data. Its labels alone are enough for logit adjustment.
        test: The outputs on test data, which is scored and never influences the choice.
        methods: As in ``compare``.
        class_names: The name of each column of the logits. Where the labels are names, the default is the columns of
            a table of logits, or else the sorted labels.
        refer: As in ``compare``.

    Returns:
        The scores of each remedy, which print as a table.

    Raises:
        ValueError: If the splits do not fit together, or a method in ``methods`` cannot run.

    Examples:
        >>> labels = torch.arange(400) % 2
        >>> biased = 4.0 * labels - 5 + torch.linspace(0, 2, 400)
        >>> compare_outputs(Outputs(labels, logits=biased), "min_recall").best
        'offsets'
    """
    objective, asked, refer = _checked(objective, methods, refer)
    use_groups = objective is not None and objective.needs_groups
    splits = saved_splits(validation, train, test, class_names, use_groups)
    splits = leaks.held_out_of_saved(splits, train)
    leaks.refuse_training_rows(splits.held_out["validation"])
    problem = Problem.of(objective, with_copies_checked(splits), refer=refer)
    return _comparison(problem, *_try_remedies(problem, asked))


def _checked(
    objective: ObjectiveLike | None, methods: str | Sequence[str] | None, refer: float
) -> tuple[Objective | None, list[str], float]:
    """Check the arguments that need no data. An empty list of methods stands for all that can run."""
    resolved = None if objective is None else as_objective(objective)
    if methods is None:
        methods = []
    names = [methods] if isinstance(methods, str) else methods
    asked = [choice("method", name, ALL_REMEDIES) for name in names]
    if number("refer", refer, 0) >= 1:
        raise UsageError(
            "`refer` is the share of cases that may go to a person, such as 0.05, but is "
            f"{refer!r}."
        )
    return resolved, asked, float(refer)


def _runnable(problem: Problem, asked: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the methods to try, and why each of the others is left out.

    Raises:
        UsageError: If the data does not allow a comparison, or a method that the user asked for cannot run.
    """
    task = problem.task
    task.choose(one_class=_check_classes, tags=_check_tags)(problem)
    samples = problem.targets.independent_samples
    if samples < 2 * FOLDS:
        has_units = problem.targets.units is not None
        raise UsageError(
            f"Cross-fitting needs {2 * FOLDS} validation samples or more, and there are {samples}"
            + (" once the rows that belong together count as one." if has_units else ".")
        )
    problem.scores_of(problem.start)  # a fault of the objective shows here

    remedies = remedies_for(task)
    other_task = task.choose(
        one_class="It is for several labels a sample, and this data has one class a sample.",
        tags="It needs one class a sample. With several labels a sample, the methods are "
        f"{', '.join(remedies)}.",
    )
    for name in asked:
        reason = remedies[name].obstacle(problem) if name in remedies else other_task
        if reason:
            raise UsageError(f"The method {name!r} cannot run. {reason}")
    if asked:
        reference = [] if problem.splits.validation.logits is None else ["as_is"]
        return [name for name in remedies if name in reference + asked], {}

    obstacles = {
        name: remedy.obstacle(problem)
        for name, remedy in remedies.items()
        if problem.splits.groups is not None or not remedy.needs_groups
    }
    left_out = {name: reason for name, reason in obstacles.items() if reason}
    return [name for name in obstacles if name not in left_out], left_out


def _check_classes(problem: Problem) -> None:
    groups, size = problem.targets.shape
    limits.check_classes(size)
    limits.check_memory(
        _TABLES * 8 * groups * size**2,
        f"The counts of {size:,} classes",
        "Use `fine_tune_head`, which keeps fewer, or merge rare classes.",
    )


def _check_tags(problem: Problem) -> None:
    if problem.targets.labels.max() < 1:
        raise UsageError(
            "No validation sample has any label, so there is nothing to tune. Check `target_key`."
        )


def _try_remedies(
    problem: Problem, asked: list[str], progress: Callable[[list[str]], Iterable[str]] = iter
) -> tuple[dict[str, Trial], dict[str, str]]:
    """Cross-fit every remedy that can run. Return the trials, and why each of the other remedies is left out."""
    names, left_out = _runnable(problem, asked)
    if not names:
        raise UsageError(f"No remedy can run. {' '.join(dict.fromkeys(left_out.values()))}")
    retraining = Retraining(problem)
    trials = {}
    for name in progress(names):
        try:
            trials[name] = cross_fit(problem, retraining, remedies_for(problem.task)[name])
        except UsageError as error:
            if asked or not trials:  # the first is the reference for the others
                raise
            left_out[name] = f"It failed on some of the validation rows: {error}"
    return trials, left_out


def _comparison(
    problem: Problem,
    trials: dict[str, Trial],
    left_out: dict[str, str],
    install: Callable[[nn.Module, str], None] | None = None,
    installer: Installer | None = None,
) -> Comparison:
    """Rank the remedies, and add their offsets and what a reader must know about the data."""
    splits = problem.splits
    ranked = build_comparison(
        problem.objective, trials, problem.targets, view=splits.view, install=install
    )
    best = trials[ranked.best]
    referred = {"validation": _share_referred(ranked.validation[ranked.best], problem.targets)}
    test_interval = None
    fall = []
    if problem.test is not None:
        predicted = decided(problem.task, best.head.logits(problem.test), best.least_margin)
        referred["test"] = _share_referred(ranked.test[ranked.best], problem.test.targets)
        test_interval = list(interval_of(problem.objective, problem.test.targets, predicted))
        fall = notes.on_fall(ranked, test_interval[1])
    figures = {"test_interval": test_interval, "falls_on_test": bool(fall), "referred": referred}

    start = problem.start.to("cpu")
    offsets = {
        name: tuple(trial.head.offsets_from(start).tolist())
        for name, trial in trials.items()
        if name != "as_is" and remedies_for(problem.task)[name].only_shifts
    }
    comparison = replace(
        ranked,
        notes=(*fall, *notes.on_left_out(left_out), *notes.on_data(problem), *splits.notes),
        offsets=offsets,
        refer=problem.refer,
        details=replace(
            ranked.details,
            figures=ranked.details.figures | figures,
            problem=problem,
            trials=trials,
            installer=installer,
        ),
    )
    return leaks.with_counts(comparison, splits.held_out)


def _share_referred(scores: Scores, targets: Targets) -> float:
    """Return the share of the known labels that the scores leave out."""
    return 1 - int(scores.confusion.sum()) / int((targets.labels >= 0).count_nonzero())
