"""The sentences on a ``Comparison``, which the console, a notebook and the page share. Each names its split."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.remedies import described
from lightning_fax._render.score_tables import class_names, overall
from lightning_fax._render.table import number
from lightning_fax._render.verdict import LONGEST_SUBJECT, Verdict, verdict_on
from lightning_fax._scoring.cautions import given_up
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.text import join_truncated, plain

_VISIBLE = 0.0005  # a smaller change does not show in three decimals
_MISCALIBRATED = 0.02  # the calibration error above the rule's from which users are warned
_PASSED_OVER = {
    "missed": "missed a requirement",
    "not confirmed": "left a requirement not confirmed",
    "view": "lost on the full view, and the lower of the two scores counts",
    "classes": "gave up more classes, for a lead that is within the noise",
}


def reference_method(comparison: Comparison) -> str:
    """Return the method that the best is set against, which is the first."""
    return next(iter(comparison.validation))


def shown_split(comparison: Comparison) -> str:
    """Return "test" if the best method has test scores, and otherwise "validation"."""
    return "test" if comparison.best in comparison.test else "validation"


def verdict(comparison: Comparison) -> Verdict:
    """Return the best method's verdict, beside what the test data says."""
    best = comparison.best
    return verdict_on(
        comparison.validation[best],
        "validation data",
        test=comparison.test.get(best),
        overall=comparison.verdicts.get(best),
        view=comparison.view,
        refers=bool(comparison.refer),
    )


def higher_methods(comparison: Comparison) -> dict[str, str]:
    """Return the methods that did not win in spite of a higher validation value, each with its kind of reason."""
    reasons = comparison.details.figure("passed_over")
    if reasons is not None:
        return reasons
    # Earlier releases stored no reason.
    value = comparison.validation[comparison.best].value
    return {name: "" for name, scores in comparison.validation.items() if scores.value > value}


def probability_function(scores: Scores) -> str:
    """Return the name of the function that turns this task's logits into probabilities."""
    return scores.details.task.choose(one_class="softmax", tags="sigmoid")


def summary(comparison: Comparison) -> str:
    """Return one paragraph: the best method, what it gains, what it costs, and what to expect of it."""
    best = comparison.best
    reference = reference_method(comparison)
    split = shown_split(comparison)
    by_method = getattr(comparison, split)

    description = described(best, by_method[best].details.task)
    sentences = [
        f"The best method is {plain(best, 48)}{f' ({description})' if description else ''}."
    ]
    if comparison.refer:
        share = comparison.details.figure("referred")[split]
        sentences.append(
            f"It refers {share:.1%} of the {split} cases to a person, and all scores describe "
            "the rest."
        )
    higher = higher_methods(comparison)
    if best == reference and len(comparison.validation) > 1 and not higher:
        sentences.append("No other method did better on the validation data.")
    elif best != reference and reference in by_method:
        trade = _gains_and_costs(by_method[reference], by_method[best])
        sentences.append(f"On the {split} data, against {plain(reference, 48)}, {trade}")
    if reference in comparison.tied:
        sentences.append(
            f"Its gain over {plain(reference, 48)} is within the validation data's noise."
        )
    sentences += _why_passed_over(comparison, higher)
    if comparison.estimate is not None:
        objective = plain(comparison.validation[best].objective, LONGEST_SUBJECT)
        sentences.append(
            f"On new data from the same source, expect {objective} of about "
            f"{number(comparison.estimate)}, which allows for the luck in picking the best."
        )
    if comparison.details.figure("falls_on_test"):
        sentences.append("Do not rely on that, since it scores far lower on the test data.")
    return " ".join(sentences)


def warnings(comparison: Comparison) -> list[str]:
    """Return a warning if the best method floods the data with some labels, or gives up some classes."""
    best = comparison.best
    reference = reference_method(comparison)
    details = comparison.validation[best].details
    if details.flooded:
        names = join_truncated([details.task.name(k) for k in details.flooded])
        advice = (
            "Recall alone is highest that way. Use macro_f1, or add a requirement on precision."
        )
        if "recall" not in comparison.validation[best].objective:
            advice = "Add a requirement on their precision, or lower any on their recall."
        return [
            f"These labels are given to most of the validation samples that lack them: {names}. "
            + advice
        ]
    for split, by_method in (("test", comparison.test), ("validation", comparison.validation)):
        if best in by_method and reference in by_method:
            warning = given_up(by_method[reference], by_method[best], f"the {split}")
            if warning:
                return [warning]
    return []


def remarks(comparison: Comparison) -> list[str]:
    """Return the detail behind the summary: ties, calibration and the notes."""
    lines = []
    if comparison.tied:
        tied = ", ".join(plain(name, 48) for name in comparison.tied)
        best = plain(comparison.best, 48)
        lines.append(f"The validation data cannot tell {tied} from {best}, at 95% confidence.")
    return [*lines, *_calibration(comparison), *comparison.notes]


def _why_passed_over(comparison: Comparison, higher: Mapping[str, str]) -> Iterator[str]:
    """Yield a sentence for each reason that kept methods with a higher value from winning."""
    by_reason = defaultdict(list)
    for name, kind in higher.items():
        reason = _PASSED_OVER.get(kind, "did not win")
        if kind == "requirements":
            own = comparison.verdicts[name]
            reason = "met the requirements less well"
            if own != comparison.verdicts[comparison.best]:
                reason = _PASSED_OVER.get(own, reason)
        by_reason[reason].append(
            f"{plain(name, 48)} ({number(comparison.validation[name].value)})"
        )
    for reason, names in by_reason.items():
        yield f"On the validation data, {_listed(names)} scored higher, but {reason}."


def _gains_and_costs(before: Scores, after: Scores) -> str:
    gains = []
    costs = []
    for name, (old, new) in _compared_figures(before, after).items():
        change = f"{plain(name, LONGEST_SUBJECT)} from {number(old)} to {number(new)}"
        if new - old > _VISIBLE:
            gains.append(change)
        elif old - new > _VISIBLE:
            costs.append(change)
    gain = f"it raises {_listed(gains)}." if gains else "it gains nothing."
    if costs:
        return f"{gain} The cost is that it lowers {_listed(costs)}."
    return f"{gain} No {after.details.task.noun} loses recall there."


def _compared_figures(before: Scores, after: Scores) -> dict[str, tuple[float, float]]:
    """Return the old and the new value of each figure that the summary may name."""
    pairs = {}
    if before.constraints:
        old = min(before.constraints, key=lambda check: check.slack)
        for new in after.constraints:
            # A rise counts as a gain, so a ceiling is left out.
            if new.subject == old.subject and not old.at_most:
                pairs[new.subject] = old.observed, new.observed
    pairs[after.objective] = before.value, after.value
    for title, value in overall(before).items():
        pairs[title] = value, overall(after)[title]
    if after.details.label_means:
        precisions = before.details.mean_precision, after.details.mean_precision
        pairs.setdefault("mean precision", precisions)
    falls = (before.recall - after.recall).nan_to_num()
    if falls.max() > _VISIBLE:
        k = int(falls.argmax())
        recalls = float(before.recall[k]), float(after.recall[k])
        pairs.setdefault(f"recall of {class_names(after)[k]}", recalls)
    return pairs


def _calibration(comparison: Comparison) -> Iterator[str]:
    calibration = comparison.details.figure("calibration")
    if not calibration:
        return
    split = calibration["split"]
    errors = calibration["errors"]
    if errors["uncalibrated"] > errors["rule"] + _MISCALIBRATED:
        function = probability_function(comparison.validation[comparison.best])
        yield (
            f"Take probabilities from the rule, not from the {function} of "
            f"{plain(comparison.best, 48)}. On the {split} data, their calibration errors are "
            f"{number(errors['rule'])} and {number(errors['uncalibrated'])}."
        )
    if calibration.get("group"):
        group, name, stated, observed = calibration["group"]
        yield (
            "The probabilities are calibrated over all cases, but not within each group. On the "
            f"{split} data, in the group {plain(group, 48)}, the mean probability of "
            f"{plain(name, 48)} is {number(stated)} and its observed share is {number(observed)}."
        )


def _listed(parts: list[str]) -> str:
    if len(parts) <= 2:
        return " and ".join(parts)
    return f"{', '.join(parts[:-1])}, and {parts[-1]}"
