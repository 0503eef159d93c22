"""The remedies that ``compare`` tries. Each turns the rows that it may use into a head.

To add one, write its function here, and enter it in ``ONE_CLASS_REMEDIES`` or ``TAG_REMEDIES``.
"""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lightning_fax._compare.offsets.space import highest
from lightning_fax._compare.problem import Held, Problem
from lightning_fax._compare.retraining import Retraining
from lightning_fax._compare.thresholds import Curves
from lightning_fax._data.task import Task
from lightning_fax._model.head import Head
from lightning_fax._util.checks import UsageError

# Of logit adjustment, from 0 to 2. Ties go to the one nearest 1.
_STRENGTHS = sorted((tenths / 10 for tenths in range(21)), key=lambda strength: abs(strength - 1))


@dataclass(frozen=True)
class Remedy:
    """A way to a better head.

    Attributes:
        description: What it does, in a few words, for the summary and the page.
        fit: Returns the head. It must not use the held folds of the validation rows, for training or for any choice.
        checks: Each raises a ``UsageError`` that says why, if the remedy cannot run on a problem.
        only_shifts: Whether it only adds a number to each logit, and so needs no features.
        needs_groups: Whether it is meant for data with groups only, so that other data gets no note about it.
    """

    description: str
    fit: Callable[[Problem, Retraining, Held], Head]
    checks: list[Callable[[Problem], None]]
    only_shifts: bool = False
    needs_groups: bool = False

    def obstacle(self, problem: Problem) -> str | None:
        """Return why the remedy cannot run on this problem, or None if it can."""
        try:
            for check in self.checks:
                check(problem)
        except UsageError as error:
            return str(error)
        return None


def remedies_for(task: Task) -> dict[str, Remedy]:
    return task.choose(one_class=ONE_CLASS_REMEDIES, tags=TAG_REMEDIES)


def described(method: str, task: Task) -> str | None:
    """Return what a method does in a few words, or None if it is not a remedy."""
    remedy = remedies_for(task).get(method)
    return None if remedy is None else remedy.description


def _as_is(problem: Problem, retraining: Retraining, held: Held) -> Head:
    """Return the head that gives the model's real output, and never its features times its weights."""
    assert problem.splits.validation.logits is not None
    return Head.unchanged(problem.splits.validation.logits)


def _logit_adjustment(problem: Problem, retraining: Retraining, held: Held) -> Head:
    assert problem.splits.train_counts is not None
    log_prior = problem.splits.train_counts.clamp_min(1).log()
    logits = problem.logits(problem.start)

    def value(offsets: Tensor) -> float:
        return problem.rank_key(highest(logits + offsets.to(logits.device)).cpu(), held)[-1]

    offsets = max(
        (strength * (log_prior.mean() - log_prior) for strength in _STRENGTHS), key=value
    )
    return problem.with_offsets(problem.start.shifted(offsets), held, only_floors=True)


def _offsets(problem: Problem, retraining: Retraining, held: Held) -> Head:
    return problem.with_offsets(problem.start, held)


def _balanced(problem: Problem, retraining: Retraining, held: Held) -> Head:
    return problem.with_offsets(retraining.balanced(held), held)


def _reweighted(problem: Problem, retraining: Retraining, held: Held) -> Head:
    return problem.with_offsets(retraining.reweighted(held), held)


def _refit(problem: Problem, retraining: Retraining, held: Held) -> Head:
    return _tuned_out_of_fold(problem, retraining, held, *retraining.refit(held))


def _dfr(problem: Problem, retraining: Retraining, held: Held) -> Head:
    return _tuned_out_of_fold(problem, retraining, held, *retraining.dfr(held))


def _selmix(problem: Problem, retraining: Retraining, held: Held) -> Head:
    from lightning_fax._selmix import remedy

    return remedy.fit(problem, retraining, held)


def _common_threshold(problem: Problem, retraining: Retraining, held: Held) -> Head:
    curves = Curves(problem.objective, retraining.histogram, held)
    return problem.start.shifted(curves.common_offsets())


def _label_thresholds(problem: Problem, retraining: Retraining, held: Held) -> Head:
    curves = Curves(problem.objective, retraining.histogram, held)
    return problem.start.shifted(curves.label_offsets())


def _refit_tags(problem: Problem, retraining: Retraining, held: Held) -> Head:
    return _tuned_out_of_fold(problem, retraining, held, *retraining.refit_tags(held))


def _tuned_out_of_fold(
    problem: Problem, retraining: Retraining, held: Held, head: Head, logits: Tensor
) -> Head:
    """Add offsets to a head that has learned from the validation rows, as chosen on its out-of-fold ``logits``."""
    if head.bias is not None:
        offsets = problem.offsets(logits, held)
        head = head.shifted(offsets)
        logits = logits + offsets.to(logits.device)
    if not problem.objective.has_requirements:
        return head
    may_push = problem.task.choose(one_class=head.bias is not None, tags=False)
    if may_push and not problem.scores(highest(logits).cpu(), held).violation:
        # Users will check this very head too, so it must meet the requirements on its own rows.
        pushed = problem.with_offsets(head, held, only_floors=True)
        logits = logits + pushed.offsets_from(head).to(logits.device)
        head = pushed
    if not held:
        retraining.out_of_fold_logits[head] = logits.cpu()
    return head


def _check_logits(problem: Problem) -> None:
    if problem.splits.validation.logits is None:
        raise UsageError("There are no logits.")


def _check_bias(problem: Problem) -> None:
    _check_logits(problem)
    if problem.start.bias is None:
        raise UsageError("The head has no bias to hold offsets.")


def _check_train_counts(problem: Problem) -> None:
    if problem.splits.train_counts is None:
        raise UsageError("There is no training data.")


def _check_features(problem: Problem) -> None:
    if not problem.splits.has_features:
        reason = "The last layer cannot be retrained, because only logits are available."
        raise UsageError(f"{reason} {problem.no_head}" if problem.no_head else reason)


def _check_training(problem: Problem) -> None:
    _check_features(problem)
    if problem.splits.training is None:
        raise UsageError("There is no training data.")


def _check_training_groups(problem: Problem) -> None:
    if problem.splits.groups is None:
        raise UsageError(
            "It needs groups: name their batch field with `--group_key`, or in Python with "
            "`groups=`."
        )
    _check_training(problem)
    if not problem.splits.has_training_groups:
        raise UsageError(
            "It needs the validation data's groups in training, and an objective about groups."
        )


def _check_all_classes(problem: Problem) -> None:
    splits = problem.splits
    absent = problem.targets.class_counts() == 0
    has_logits = splits.validation.logits is not None
    known = has_logits if splits.train_counts is None else splits.train_counts > 0
    if (absent & known).any():
        raise UsageError("It would never predict the classes that the validation data lacks.")


def _check_selmix(problem: Problem) -> None:
    from lightning_fax._selmix import remedy

    remedy.try_out(problem)


AS_IS = Remedy("the model as it was trained", _as_is, [_check_logits], only_shifts=True)

# The simpler remedies come first, since a tie goes to the earlier one.
ONE_CLASS_REMEDIES = {
    "as_is": AS_IS,
    "logit_adjustment": Remedy(
        "the logits, less the classes' log frequencies",
        _logit_adjustment,
        [_check_bias, _check_train_counts],
        only_shifts=True,
    ),
    "offsets": Remedy(
        "one tuned number added to each class's logit", _offsets, [_check_bias], only_shifts=True
    ),
    "balanced": Remedy(
        "the last layer, retrained on balanced classes", _balanced, [_check_training]
    ),
    "reweighted": Remedy(
        "the last layer, retrained with more weight on the weak groups",
        _reweighted,
        [_check_training_groups],
        needs_groups=True,
    ),
    "refit": Remedy(
        "the last layer, refitted to the training and validation data", _refit, [_check_training]
    ),
    "dfr": Remedy(
        "the last layer, refitted to the validation data alone",
        _dfr,
        [_check_features, _check_all_classes],
    ),
    "selmix": Remedy(
        "the last layer, fine-tuned by SelMix", _selmix, [_check_training, _check_selmix]
    ),
}

TAG_REMEDIES = {
    "as_is": AS_IS,
    "threshold": Remedy(
        "one tuned threshold for all labels", _common_threshold, [_check_bias], only_shifts=True
    ),
    "offsets": Remedy(
        "a tuned threshold for each label", _label_thresholds, [_check_bias], only_shifts=True
    ),
    "refit": Remedy(
        "the last layer, refitted, with a tuned threshold for each label",
        _refit_tags,
        [_check_features],
    ),
}

# For the checks that come before the data is read, while the task is not known.
ALL_REMEDIES = ChainMap(TAG_REMEDIES, ONE_CLASS_REMEDIES)
