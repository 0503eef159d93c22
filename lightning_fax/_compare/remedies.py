"""The remedies that ``compare`` tries. Each turns the validation rows that it may use into a head."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from lightning_fax._compare.problem import Held, Problem
from lightning_fax._compare.retraining import Retraining
from lightning_fax._model.head import HeadWeights, Shift
from lightning_fax._scoring.scores import Scores

ON_LOGITS = ("as_is", "logit_adjustment", "offsets")
METHODS = (
    *ON_LOGITS,
    "balanced",
    "reweighted",
    "refit",
    "dfr",
    "selmix",
)  # ties go to the earlier, simpler one
ONLY_LOGITS = "The last layer cannot be retrained, because only logits are available."
NO_GROUPS = "It needs groups: name their batch field with `--group_key`, or in Python with `SelMixDataModule(..., group_key=)`."

_STRENGTHS = sorted((tenths / 10 for tenths in range(21)), key=lambda strength: abs(strength - 1))


class Fitted(NamedTuple):
    """A remedy's head.

    If it has learned from the validation rows and breaks a constraint out of fold, ``unmet`` holds those scores.
    """

    head: HeadWeights
    unmet: Scores | None = None


class Remedies:
    """The remedies for one problem, which share their fits. The public methods are named as in ``METHODS``."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.retraining = problem, Retraining(problem)

    def as_is(self, held: Held) -> Fitted:
        """The model's real output, and never its features times its head's weights."""
        logits = self.problem.splits.validation.logits
        assert logits is not None
        return Fitted(Shift.zero(logits))

    def logit_adjustment(self, held: Held) -> Fitted:
        problem = self.problem
        assert problem.splits.train_counts is not None
        logits, log_prior = (
            problem.logits(problem.start),
            problem.splits.train_counts.clamp_min(1).log(),
        )
        candidates = (strength * (log_prior.mean() - log_prior) for strength in _STRENGTHS)
        offsets = max(
            candidates, key=lambda offsets: problem.rank_key((logits + offsets).argmax(1), held)[1]
        )
        return Fitted(problem.with_offsets(problem.start.shifted(offsets), held, only_floors=True))

    def offsets(self, held: Held) -> Fitted:
        return Fitted(self.problem.with_offsets(self.problem.start, held))

    def balanced(self, held: Held) -> Fitted:
        return Fitted(self.problem.with_offsets(self.retraining.balanced(held), held))

    def reweighted(self, held: Held) -> Fitted:
        return Fitted(self.problem.with_offsets(self.retraining.reweighted(held), held))

    def refit(self, held: Held) -> Fitted:
        return self._finished(*self.retraining.refit(held), held)

    def dfr(self, held: Held) -> Fitted:
        return self._finished(*self.retraining.dfr(held), held)

    def _finished(self, head: HeadWeights, logits: Tensor, held: Held) -> Fitted:
        """Add offsets to a head that has learned from the validation rows, by its out-of-fold ``logits``."""
        problem = self.problem
        if head.bias is not None:
            offsets = problem.offsets(logits, held)
            head, logits = head.shifted(offsets), logits + offsets
        if (
            problem.objective._has_floors
            and (scores := problem.scores(logits.argmax(1), held)).violation
        ):
            return Fitted(head, scores)
        return Fitted(
            problem.with_offsets(head, held, only_floors=True)
        )  # users will check this very head too


class Remedy(NamedTuple):
    """A way to a better head, and a function that says why it cannot run on a problem, or else returns None."""

    fit: Callable[[Remedies, Held], Fitted]
    obstacle: Callable[[Problem], str | None]

    def explaining(self, obstacle: str, cause: str | None) -> "Remedy":
        """Return the remedy with a ``cause`` added to one of its obstacles."""

        def explained(problem: Problem) -> str | None:
            found = self.obstacle(problem)
            return f"{found} {cause}" if found == obstacle and cause else found

        return Remedy(self.fit, explained)


def _without_logits(problem: Problem) -> str | None:
    return "There are no logits." if problem.splits.validation.logits is None else None


def _without_bias(problem: Problem) -> str | None:
    return _without_logits(problem) or (
        "The head has no bias to hold offsets." if problem.start.bias is None else None
    )


def _without_counts(problem: Problem) -> str | None:
    return _without_bias(problem) or (
        "There is no training data." if problem.splits.train_counts is None else None
    )


def _without_features(problem: Problem) -> str | None:
    return None if problem.splits.has_features else ONLY_LOGITS


def without_training(problem: Problem) -> str | None:
    return _without_features(problem) or (
        "There is no training data." if problem.splits.training is None else None
    )


def _without_training_groups(problem: Problem) -> str | None:
    if problem.splits.group_names is None:
        return NO_GROUPS
    if reason := without_training(problem):
        return reason
    if not problem.splits.has_training_groups:
        return "It needs the validation data's groups in training, and an objective about groups."
    return None


def _without_all_classes(problem: Problem) -> str | None:
    splits = problem.splits
    absent = splits.validation.labels.bincount(minlength=splits.num_classes) == 0
    known = (
        splits.validation.logits is not None
        if splits.train_counts is None
        else splits.train_counts > 0
    )
    if splits.has_features and (absent & known).any():
        return "It would never predict the classes that the validation data lacks."
    return _without_features(problem)


REMEDIES = {
    "as_is": Remedy(Remedies.as_is, _without_logits),
    "logit_adjustment": Remedy(Remedies.logit_adjustment, _without_counts),
    "offsets": Remedy(Remedies.offsets, _without_bias),
    "balanced": Remedy(Remedies.balanced, without_training),
    "reweighted": Remedy(Remedies.reweighted, _without_training_groups),
    "refit": Remedy(Remedies.refit, without_training),
    "dfr": Remedy(Remedies.dfr, _without_all_classes),
}
