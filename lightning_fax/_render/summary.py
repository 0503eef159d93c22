"""The sentences on a comparison, which the console, a notebook and the page share. Each names its split."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightning_fax._render.score_tables import overall
from lightning_fax._util.text import join_truncated, plain
from lightning_fax.objectives._checks import FloorCheck

if TYPE_CHECKING:
    from lightning_fax._compare.comparison import Comparison
    from lightning_fax._scoring.scores import Scores

METHODS = {
    "as_is": "the model as it was trained",
    "logit_adjustment": "the logits, less the classes' log frequencies",
    "offsets": "one tuned number added to each class's logit",
    "balanced": "the last layer, retrained on balanced classes",
    "reweighted": "the last layer, retrained with more weight on the weak groups",
    "refit": "the last layer, refitted to the training and validation data",
    "dfr": "the last layer, refitted to the validation data alone",
    "selmix": "the last layer, fine-tuned by SelMix",
}
_LABEL_METHODS = {
    **METHODS,
    "threshold": "one tuned threshold for all labels",
    "offsets": "a tuned threshold for each label",
    "refit": "the last layer, refitted, with a tuned threshold for each label",
}
_FLOODED = 0.5  # the share of the samples without a label that get it, from which users are warned
_VISIBLE = 0.0005  # a smaller change does not show in three digits
_MISCALIBRATED = 0.02  # calibration error above that of the rule, from which users are warned


def described(method: str, multilabel: bool) -> str | None:
    """Return what a method does, in a few words."""
    return (_LABEL_METHODS if multilabel else METHODS).get(method)


def summary(comparison: "Comparison") -> str:
    """Return one paragraph: what to use, what it gains, what it costs, and whether it can be shipped."""
    best, reference = comparison.best, next(iter(comparison.validation))
    split, scores = shown_split(comparison)
    what = described(best, scores[best].multilabel)
    sentences = [f"Use {plain(best, 48)}" + (f" ({what})." if what else ".")]
    if comparison.refer:
        sentences.append(_referral(comparison, split))
    if best == reference and len(comparison.validation) > 1:
        sentences.append("No other method did better on the validation data.")
    elif best != reference and reference in scores:
        gains, costs = _changes(scores[reference], scores[best])
        against = f"On the {split} data, against {plain(reference, 48)},"
        sentences.append(
            f"{against} it {f'raises {_listed(gains)}' if gains else 'gains nothing'}."
        )
        no_cost = f"No {'label' if scores[best].multilabel else 'class'} loses recall there."
        sentences.append(f"The cost is that it lowers {_listed(costs)}." if costs else no_cost)
    if comparison.estimate is not None:
        objective = plain(comparison.validation[best].objective, 60)
        sentences.append(
            f"On new data from the same source, expect {objective} of about {comparison.estimate:.3f}."
        )
    return " ".join([*sentences, _shipping(comparison)])


def remarks(comparison: "Comparison") -> list[str]:
    """Return the detail behind the summary."""
    lines, best = [], comparison.best
    if comparison.tied:
        names = ", ".join(plain(name, 48) for name in comparison.tied)
        lines.append(
            f"The validation data cannot tell {names} from {plain(best, 48)}, at 95% confidence."
        )
    splits = {
        "As tuned, on the validation data": comparison._final,
        "On validation rows that it had not seen": comparison.validation[best],
        "On the test data": comparison.test.get(best),
    }
    if comparison._final == comparison.validation[best]:
        del splits["As tuned, on the validation data"]
    if comparison.validation[best].multilabel:
        splits = {}
        lines += _unmet_by_label(comparison)
    for where, scores in splits.items():
        if scores is not None and scores.constraints:
            of_several = f" It is the tightest of {len(scores.constraints)} requirements." * (
                len(scores.constraints) > 1
            )
            lines.append(f"{where}, {plain(tightest(scores)._sentence(), 300)}.{of_several}")
    return [*lines, *_cost_of_confidence(comparison), *_calibration(comparison), *comparison.notes]


def warnings(comparison: "Comparison") -> list[str]:
    """Return the classes that the best method gives up, on the test data or else on the validation data."""
    best, reference = comparison.best, next(iter(comparison.validation))
    if flooded := _flooded(comparison.validation[best]):
        return [
            f"These labels are given to most of the validation samples that lack them: {join_truncated(flooded)}. "
            "Recall alone is highest that way. Use macro_f1, or add a requirement on precision."
        ]
    for split, scores in {"test": comparison.test, "validation": comparison.validation}.items():
        if {best, reference} <= scores.keys() and (
            text := scores[best]._given_up(scores[reference])
        ):
            return [f"On the {split} data, {text[0].lower()}{text[1:]}"]
    return []


def shown_split(comparison: "Comparison") -> tuple[str, dict[str, "Scores"]]:
    return (
        ("test", comparison.test)
        if comparison.best in comparison.test
        else ("validation", comparison.validation)
    )


def tightest(scores: "Scores") -> FloorCheck:
    return min(scores.constraints, key=lambda check: check.slack)


def figures(scores: "Scores") -> dict[str, float]:
    cells = [cell.recall for cell in scores._cell_recalls()]
    return {
        "accuracy": scores.accuracy,
        **(
            {**scores._label_means, "mean_precision": _mean_precision(scores)}
            if scores.multilabel
            else {}
        ),
        "mean_recall": float(scores.recall.nanmean()),
        "min_recall": float(scores.recall.nan_to_num(1).min()),
        **({"min_cell_recall": min(cells)} if cells else {}),
    }


def _mean_precision(scores: "Scores") -> float:
    return float(scores.precision.nan_to_num()[~scores.f1.isnan()].mean().nan_to_num())


def _flooded(scores: "Scores") -> list[str]:
    """Return the labels that are mostly wrong where they are given, and are given to most samples that lack them."""
    if not scores.multilabel:
        return []
    false_alarms = scores.confusion[:, 0, 1] / scores.confusion[:, 0].sum(1)
    return [
        scores._name(k)
        for k in ((false_alarms > _FLOODED) & (scores.precision < 0.5)).nonzero()[:, 0].tolist()
    ]


def _unmet_by_label(comparison: "Comparison") -> Iterator[str]:
    verdicts, test = comparison.requirements, comparison.test.get(comparison.best)
    for verdict in ("holds", "not confirmed", "missed"):
        if subjects := [subject for subject, found in verdicts.items() if found == verdict]:
            yield f"{verdict.capitalize()} on the validation data: {join_truncated(subjects)}."
    checks = test.constraints if test else ()
    if failed := [
        f"{c.subject} ({c._shown(3)})"
        for c in checks
        if not c.met and verdicts.get(c.subject) == "holds"
    ]:
        yield f"Missed on the test data, though it holds on the validation data: {join_truncated(failed)}."


def _changes(before: "Scores", after: "Scores") -> tuple[list[str], list[str]]:
    """Return the figures that rise, and those that fall."""
    pairs = {}
    if before.constraints and not tightest(before).at_most:
        old = tightest(before)
        pairs = {
            new.subject: (old.observed, new.observed)
            for new in after.constraints
            if new.subject == old.subject
        }
    pairs |= {after.objective: (before.value, after.value)}
    pairs |= {name: (value, overall(after)[name]) for name, value in overall(before).items()}
    if after.multilabel:
        pairs.setdefault("mean precision", (_mean_precision(before), _mean_precision(after)))
    falls = (before.recall - after.recall).nan_to_num()
    if falls.max() > _VISIBLE:
        k = int(falls.argmax())
        name = after._name(k) if after.class_names else f"class {k}"
        pairs.setdefault(f"recall of {name}", (float(before.recall[k]), float(after.recall[k])))
    texts = {
        f"{plain(name, 80)} from {old:.3f} to {new:.3f}": new - old
        for name, (old, new) in pairs.items()
    }
    return [t for t, rise in texts.items() if rise > _VISIBLE], [
        t for t, rise in texts.items() if rise < -_VISIBLE
    ]


def _referral(comparison: "Comparison", split: str) -> str:
    share = comparison._detail("referred")[split]
    return f"It refers {share:.1%} of the {split} cases to a person, and all scores describe the rest."


def _shipping(comparison: "Comparison") -> str:
    best, reference = comparison.best, next(iter(comparison.validation))
    verdict, test = comparison.verdicts.get(best), comparison.test.get(best)
    each = list(comparison.requirements.values()) if comparison.validation[best].multilabel else []
    if _flooded(comparison.validation[best]):
        return "Do not ship it unless you mean to give some labels to most samples. They are named below."
    if 0 < each.count("holds") < len(each) and not comparison._detail("falls_on_test"):
        held = f"{each.count('holds')} of {len(each)}"
        return f"Ship only the labels whose requirements hold, which {held} do on the validation data."
    if verdict == "missed" and comparison.floors_met[best]:
        return "Do not ship it: it meets the requirements only on the validation rows that it was tuned on."
    if verdict == "missed":
        return "Do not ship it: no method meets the requirements on the validation data. This one comes nearest."
    if test is not None and test.violation:
        return "Do not ship it yet: a requirement is missed on the test data."
    if comparison._detail("falls_on_test"):
        return (
            "Do not ship it yet: it scores far lower on the test data than on the validation data."
        )
    if warnings(comparison):
        doubt = " Its requirements are also not confirmed." if verdict == "not confirmed" else ""
        return f"Do not ship it unless you can accept the recalls that it gives up, which are named below.{doubt}"
    if verdict == "not confirmed":
        return (
            "Do not ship it yet if the requirements are strict: they are not confirmed, which means that they are met "
            "on the validation data, but within its noise."
        )
    if verdict == "holds":
        levels = [check.confidence or 0.95 for check in comparison.validation[best].constraints]
        agreement = ", and the test data meets it too" if test is not None else ""
        return (
            f"It can be shipped: each requirement holds on the validation data with {min(levels, default=0.95):.0%} "
            f"confidence{agreement}."
        )
    if reference in comparison.tied:
        return f"It can be shipped, but its gain over {plain(reference, 48)} is within the validation data's noise."
    return "It can be shipped if those scores suit you, as no requirement was set."


def _cost_of_confidence(comparison: "Comparison") -> Iterator[str]:
    if comparison.verdicts.get(comparison.best) != "not confirmed" or not (
        cost := comparison._detail("confidence")
    ):
        return
    asking = "Asking for a confidence of 0.95 on each requirement"
    if not cost["reachable"]:
        yield f"{asking} would fail: there are too few validation rows to confirm them at any threshold."
    else:
        objective = plain(comparison.validation[comparison.best].objective, 60)
        yield f"{asking} would confirm them, and lower {objective} by about {cost['loss']:.3f} on the validation data."


def _calibration(comparison: "Comparison") -> Iterator[str]:
    found = comparison._detail("calibration")
    if found and found["errors"]["uncalibrated"] > found["errors"]["rule"] + _MISCALIBRATED:
        function = "sigmoid" if comparison.validation[comparison.best].multilabel else "softmax"
        yield (
            f"Take probabilities from the rule, not from the {function} of {plain(comparison.best, 48)}. On the "
            f"{found['split']} data, their calibration errors are {found['errors']['rule']:.3f} and "
            f"{found['errors']['uncalibrated']:.3f}."
        )
    if found and found.get("group"):
        group, name, stated, observed = found["group"]
        yield (
            f"The probabilities are calibrated over all cases, but not within each group. On the {found['split']} "
            f"data, in the group {plain(group, 48)}, the mean probability of {plain(name, 48)} is {stated:.3f} and its "
            f"observed share is {observed:.3f}."
        )


def _listed(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])}, and {parts[-1]}"
