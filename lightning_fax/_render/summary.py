"""The sentences on a ``Comparison``, which the console, a notebook and the page share. Each names its split."""

from collections.abc import Iterator

from lightning_fax._compare.comparison import Comparison
from lightning_fax._compare.remedies import described
from lightning_fax._render.score_tables import class_names, overall
from lightning_fax._scoring.cautions import given_up
from lightning_fax._scoring.scores import Scores
from lightning_fax._util.text import join_truncated, plain
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE, FloorCheck

_VISIBLE = 0.0005  # a smaller change does not show in three decimals
_MISCALIBRATED = 0.02  # the calibration error above the rule's from which users are warned


def reference_method(comparison: Comparison) -> str:
    """Return the method that the best is set against, which is the first."""
    return next(iter(comparison.validation))


def shown_split(comparison: Comparison) -> str:
    """Return "test" if the best method has test scores, and otherwise "validation"."""
    return "test" if comparison.best in comparison.test else "validation"


def verdicts_by_label(comparison: Comparison) -> dict[str, str]:
    """Return the verdict on each requirement if labels can be shipped one by one. Classes cannot."""
    task = comparison.validation[comparison.best].details.task
    return task.choose(one_class={}, tags=comparison.requirements)


def probability_function(scores: Scores) -> str:
    """Return the name of the function that turns this task's logits into probabilities."""
    return scores.details.task.choose(one_class="softmax", tags="sigmoid")


def summary(comparison: Comparison) -> str:
    """Return one paragraph: what to use, what it gains, what it costs, and whether it can be shipped."""
    best = comparison.best
    reference = reference_method(comparison)
    split = shown_split(comparison)
    by_method = getattr(comparison, split)

    description = described(best, by_method[best].details.task)
    sentences = [f"Use {plain(best, 48)}{f' ({description})' if description else ''}."]
    if comparison.refer:
        share = comparison.details.figure("referred")[split]
        sentences.append(
            f"It refers {share:.1%} of the {split} cases to a person, and all scores describe "
            "the rest."
        )
    if best == reference and len(comparison.validation) > 1:
        sentences.append("No other method did better on the validation data.")
    elif best != reference and reference in by_method:
        trade = _gains_and_costs(by_method[reference], by_method[best])
        sentences.append(f"On the {split} data, against {plain(reference, 48)}, {trade}")
    if comparison.estimate is not None:
        objective = plain(comparison.validation[best].objective, 60)
        sentences.append(
            f"On new data from the same source, expect {objective} of about "
            f"{comparison.estimate:.3f}."
        )
    return " ".join([*sentences, _shipping(comparison)])


def warnings(comparison: Comparison) -> list[str]:
    """Return a warning if the best method floods the data with some labels, or gives up some classes."""
    best = comparison.best
    reference = reference_method(comparison)
    details = comparison.validation[best].details
    if details.flooded:
        names = join_truncated([details.task.name(k) for k in details.flooded])
        return [
            f"These labels are given to most of the validation samples that lack them: {names}. "
            "Recall alone is highest that way. Use macro_f1, or add a requirement on precision."
        ]
    for split, by_method in (("test", comparison.test), ("validation", comparison.validation)):
        if best in by_method and reference in by_method:
            warning = given_up(by_method[reference], by_method[best], f"the {split}")
            if warning:
                return [warning]
    return []


def remarks(comparison: Comparison) -> list[str]:
    """Return the detail behind the summary: ties, requirements, calibration and the notes."""
    lines = []
    if comparison.tied:
        tied = ", ".join(plain(name, 48) for name in comparison.tied)
        best = plain(comparison.best, 48)
        lines.append(f"The validation data cannot tell {tied} from {best}, at 95% confidence.")
    if verdicts_by_label(comparison):
        lines += _requirements_by_label(comparison)
    else:
        lines += _tightest_by_split(comparison)
    return [*lines, *_calibration(comparison), *comparison.notes]


def _gains_and_costs(before: Scores, after: Scores) -> str:
    gains = []
    costs = []
    for name, (old, new) in _compared_figures(before, after).items():
        change = f"{plain(name, 80)} from {old:.3f} to {new:.3f}"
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
        old = _tightest(before)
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


def _shipping(comparison: Comparison) -> str:
    """Say whether the best method can be shipped. The gravest reason against it comes first."""
    best = comparison.best
    validation = comparison.validation[best]
    test = comparison.test.get(best)
    verdict = comparison.verdicts.get(best)
    falls_on_test = comparison.details.figure("falls_on_test")
    by_label = list(verdicts_by_label(comparison).values())

    if validation.details.flooded:
        return (
            "Do not ship it unless you mean to give some labels to most samples. They are named "
            "below."
        )
    if 0 < by_label.count("holds") < len(by_label) and not falls_on_test:
        return (
            f"Ship only the labels whose requirements hold, which {by_label.count('holds')} of "
            f"{len(by_label)} do on the validation data."
        )
    if verdict == "missed" and comparison.floors_met[best]:
        return (
            "Do not ship it: it meets the requirements only on the validation rows that it was "
            "tuned on."
        )
    if verdict == "missed":
        return (
            "Do not ship it: no method meets the requirements on the validation data. This one "
            "comes nearest."
        )
    if test is not None and test.violation:
        return "Do not ship it yet: a requirement is missed on the test data."
    if falls_on_test:
        return (
            "Do not ship it yet: it scores far lower on the test data than on the validation data."
        )
    if warnings(comparison):
        doubt = " Its requirements are also not confirmed." if verdict == "not confirmed" else ""
        return (
            "Do not ship it unless you can accept the recalls that it gives up, which are named "
            f"below.{doubt}"
        )
    if verdict == "not confirmed":
        return (
            "Do not ship it yet if the requirements are strict: they are not confirmed, which "
            "means that they are met on the validation data, but within its noise."
        )
    if verdict == "holds":
        levels = [check.confidence or DEFAULT_CONFIDENCE for check in validation.constraints]
        agreement = "" if test is None else ", and the test data meets it too"
        return (
            "It can be shipped: each requirement holds on the validation data with "
            f"{min(levels, default=DEFAULT_CONFIDENCE):.0%} confidence{agreement}."
        )
    reference = reference_method(comparison)
    if reference in comparison.tied:
        return (
            f"It can be shipped, but its gain over {plain(reference, 48)} is within the "
            "validation data's noise."
        )
    return "It can be shipped if those scores suit you, as no requirement was set."


def _tightest_by_split(comparison: Comparison) -> Iterator[str]:
    unseen = comparison.validation[comparison.best]
    final = comparison.details.final
    splits = {
        "As tuned, on the validation data": None if final == unseen else final,
        "On validation rows that it had not seen": unseen,
        "On the test data": comparison.test.get(comparison.best),
    }
    for where, scores in splits.items():
        if scores is not None and scores.constraints:
            sentence = f"{where}, {plain(_tightest(scores).sentence(), 300)}."
            if len(scores.constraints) > 1:
                sentence += f" It is the tightest of {len(scores.constraints)} requirements."
            yield sentence


def _requirements_by_label(comparison: Comparison) -> Iterator[str]:
    verdicts = comparison.requirements
    for verdict in ("holds", "not confirmed", "missed"):
        subjects = [subject for subject in verdicts if verdicts[subject] == verdict]
        if subjects:
            yield f"{verdict.capitalize()} on the validation data: {join_truncated(subjects)}."
    test = comparison.test.get(comparison.best)
    failed = [
        f"{check.subject} ({check.shown(3)})"
        for check in (test.constraints if test else ())
        if not check.met and verdicts.get(check.subject) == "holds"
    ]
    if failed:
        yield (
            "Missed on the test data, though it holds on the validation data: "
            f"{join_truncated(failed)}."
        )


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
            f"{errors['rule']:.3f} and {errors['uncalibrated']:.3f}."
        )
    if calibration.get("group"):
        group, name, stated, observed = calibration["group"]
        yield (
            "The probabilities are calibrated over all cases, but not within each group. On the "
            f"{split} data, in the group {plain(group, 48)}, the mean probability of "
            f"{plain(name, 48)} is {stated:.3f} and its observed share is {observed:.3f}."
        )


def _tightest(scores: Scores) -> FloorCheck:
    return min(scores.constraints, key=lambda check: check.slack)


def _listed(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])}, and {parts[-1]}"
