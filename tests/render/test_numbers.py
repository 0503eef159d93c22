"""Every number on a page, in its order, against what `to_dict` gives for the result.

The names here have no digits. So a number that the page gains, loses or changes makes the lists differ.
"""

import math
import re
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats

from lightning_fax import Outputs, Report, compare_outputs, evaluate_logits
from lightning_fax._compare.ranking import build_comparison
from lightning_fax._compare.trials import Trial
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.score import score
from lightning_fax.objectives import Constrained, RecallAtLeast
from lightning_fax.objectives._binding import bind
from tests.render.reading import Read

pytestmark = pytest.mark.filterwarnings("ignore:Few samples")

NUMBER = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.\d+)?%?")
LONG = "Pigmented lesion of the skin, {} upper arm, confirmed by histopathology after excision"
THREE = ["良性の母斑", LONG.format("left"), LONG.format("right")]
SIXTY = [
    *THREE,
    *("".join(pair) for pair in product("犬猫鳥", "春夏秋冬朝昼夜雨雪風山川海森空島谷湖原")),
]
LEVEL = "95%"
AXIS = [0, 0.5, 1]
QUARTERS = [0, 0.25, 0.5, 0.75, 1]


def flat(values):
    """Return nested lists as one. None stands for a number that is undefined, and is not shown."""
    if isinstance(values, list | tuple):
        return [value for part in values for value in flat(part)]
    return [] if values is None else [values]


def agrees(text, value):
    """Whether ``text`` is ``value``, rounded to the digits that it has."""
    if isinstance(value, str):
        return text == value
    digits = text.removesuffix("%").replace(",", "")
    unit = 0.01 if text.endswith("%") else 1
    half_a_digit = 0.5 * 10 ** -len(digits.partition(".")[2]) * unit
    is_count = text == digits and "." not in text
    return abs(float(digits) * unit - value) <= (0 if is_count else half_a_digit) + 1e-9


def assert_shows(page, expected):
    assert page.shown.keys() == expected.keys()
    for section, values in expected.items():
        found, values = NUMBER.findall(page.shown[section]), flat(values)
        for place, (text, value) in enumerate(zip(found, values, strict=False)):
            assert agrees(text, value), (section, found[max(place - 5, 0) : place + 3], value)
        assert len(found) == len(values), (section, found[len(values) :], values[len(found) :])


def wilson(hits, rows):
    return list(stats.binomtest(int(hits), int(rows)).proportion_ci(method="wilson"))


def lowest(values):
    return min(value for value in values if value is not None)


def worst_first(scores, test):
    tested = {check["subject"]: check for check in test["constraints"]} if test else {}
    pairs = [(check, tested.get(check["subject"])) for check in scores["constraints"]]

    def rank(pair):
        check, on_test = pair
        is_missed = check["verdict"] == "missed" or bool(on_test and not on_test["met"])
        place = ["missed", "not confirmed", "holds"].index(check["verdict"])
        return not is_missed, place, check["value"] - check["floor"]

    return sorted(pairs, key=rank)


def verdict(scores, test=None):
    checks = scores["constraints"]
    numbers = []
    if len(checks) > 1:
        verdicts = [check["verdict"] for check in checks]
        counts = [verdicts.count(word) or None for word in ("missed", "not confirmed", "holds")]
        numbers += [len(checks), counts if len(set(verdicts)) > 1 else None]
        numbers.append(test and (sum(not check["met"] for check in test["constraints"]) or None))
    for check, on_test in worst_first(scores, test)[:3]:
        said = {
            "holds": [LEVEL],
            "missed": [check["observed"]],
            "not confirmed": [
                check["observed"],
                LEVEL,
                check["bound"],
                check["rows_needed"] or 100,
            ],
        }
        numbers += [check["floor"], said[check["verdict"]], on_test and on_test["observed"]]
    return numbers


def summary(result):
    first, best = next(iter(result["validation"])), result["best"]
    split = "test" if result["test"] else "validation"
    numbers = [result["details"]["referred"][split] if result["refer"] else None]
    if best != first:
        old, new = result[split][first], result[split][best]
        pairs = {}
        if old["constraints"]:
            both = zip(old["constraints"], new["constraints"], strict=True)
            was, now = min(both, key=lambda pair: pair[0]["value"] - pair[0]["floor"])
            pairs[was["subject"]] = was["observed"], now["observed"]
        pairs[old["objective"]] = old["value"], new["value"]
        pairs["accuracy"] = old["accuracy"], new["accuracy"]
        k = np.argmax(np.subtract(old["recall"], new["recall"]))
        if old["recall"][k] > new["recall"][k]:
            pairs[f"recall of {old['class_names'][k]}"] = old["recall"][k], new["recall"][k]
        numbers += [pair for pair in pairs.values() if pair[1] - pair[0] > 0.0005]
        numbers += [pair for pair in pairs.values() if pair[0] - pair[1] > 0.0005]
    values = [scores["value"] for scores in result["validation"].values()]
    higher = [value for value in values if value > result["validation"][best]["value"]]
    return [*numbers, higher, result["estimate"]]


def tiles(scores, before, interval):
    def tile(read, ends=None):
        return [read(scores), ends and [LEVEL, ends], before and read(before)]

    k = np.argmin(scores["recall"])
    rows = sum(scores["support"])
    numbers = tile(lambda one: one["value"], interval)
    if scores["objective"] != "accuracy":
        numbers += tile(lambda one: one["accuracy"], wilson(np.trace(scores["confusion"]), rows))
    if scores["objective"] != "mean recall":
        numbers += tile(lambda one: np.mean(one["recall"]))
    if scores["objective"] != "min recall":
        numbers += tile(lambda one: one["recall"][k], scores["interval"][k])
    return numbers


def requirements(scores, before, test=None):
    earlier = {check["subject"]: check["observed"] for check in (before or scores)["constraints"]}
    return [
        [
            check["floor"],
            before and earlier[check["subject"]],
            [check["observed"], check["bound"], LEVEL, check["rows_needed"]],
            on_test and on_test["observed"],
        ]
        for check, on_test in worst_first(scores, test)
    ]


def remedies(result):
    ends = flat(list(result["intervals"].values()))
    numbers = [LEVEL, np.linspace(min(ends), max(ends), 3).tolist()]
    for name, scores in result["validation"].items():
        numbers += [scores["value"], result["intervals"][name]]
        numbers += [[view[name]["value"] for view in result["views"].values()], scores["accuracy"]]
        numbers += [
            min(scores["recall"]),
            min((c["recall"] for c in scores["cells"]), default=None),
        ]
        numbers += [result["test"].get(name, {}).get("value"), result["seconds"][name]]
    numbers.append(LEVEL if result["tied"] else None)
    calibration = result["details"].get("calibration")
    if calibration:
        errors = calibration["errors"]
        if errors["uncalibrated"] > errors["rule"] + 0.02:
            numbers += [errors["rule"], errors["uncalibrated"]]
        numbers.append(calibration["group"] and calibration["group"][2:])
    return numbers


def classes(scores, before):
    numbers = [LEVEL, AXIS, LEVEL]
    for k in np.argsort(scores["recall"], kind="stable"):
        numbers += [before and before["recall"][k], scores["recall"][k], scores["interval"][k]]
        numbers += [before and before["precision"][k], scores["precision"][k]]
        numbers += [scores["precision_interval"][k], scores["support"][k]]
    thin = [k for k, rows in enumerate(scores["support"]) if rows < 50]
    if thin:
        sizes = sorted(scores["support"][k] for k in thin)
        more = len(thin) - 8 if len(thin) > 8 else None
        widest = max(np.ptp(scores["interval"][k]) for k in thin)
        numbers += [50, len(thin), len(scores["support"]), sizes[:8], more]
        numbers += [LEVEL, round(100 * widest)]
    return numbers


def groups(scores, before):
    numbers = [LEVEL, AXIS]
    for name, group in sorted(scores["groups"].items(), key=lambda item: item[1]["value"]):
        rows = sum(group["support"])
        numbers += [before and before["groups"][name]["value"], group["value"]]
        numbers += [lowest(group["recall"]), group["accuracy"]]
        numbers += [wilson(np.trace(group["confusion"]), rows), rows]
    numbers += [LEVEL, AXIS]
    for cell in sorted(scores["cells"], key=lambda cell: cell["label"]):
        numbers.append(before and before["groups"][cell["group"]]["recall"][cell["label"]])
        numbers += [cell["recall"], cell["interval"], cell["support"]]
    return numbers


def views(result):
    by_view = [*result["views"].values(), result["validation"]]
    shown = [by_method[result["best"]] for by_method in by_view]
    return [
        [one["value"], min(one["recall"]), one["accuracy"], sum(one["support"])] for one in shown
    ]


def referral(result):
    shares, values = np.array(result["details"]["referral_curve"]).T
    changes = values - values[shares.tolist().index(result["refer"])]
    highest = max(changes.max(), changes.min() + 0.02)
    ticks = np.linspace(0, shares.max(), 5), np.linspace(changes.min(), highest, 5)
    return [*(axis.tolist() for axis in ticks), np.c_[shares, changes].tolist()]


def confusion(scores):
    counts = np.array(scores["confusion"]) / scores["runs"]
    rows = scores["support"]
    squares = [(counts[true, taken], true, taken) for true, taken in np.argwhere(counts)]
    wrong = sorted((square for square in squares if square[1] != square[2]), reverse=True)
    listed = [[count, count / rows[true]] for count, true, _ in wrong[: max(10, len(rows) // 4)]]
    # Each square has a tooltip, and in a small matrix its count too.
    drawn = [[count, rows[true], count if len(rows) <= 24 else None] for count, true, _ in squares]
    return [listed if len(rows) > 2 else None, drawn]


def numbers_of(result):
    """Return the numbers that each section of a comparison's page should show."""
    first, best = next(iter(result["validation"])), result["best"]
    validation, test = result["validation"][best], result["test"].get(best)
    by_method = result["test"] or result["validation"]
    scores = by_method[best]
    before = None if best == first else by_method[first]
    interval = result["details"]["test_interval"] if test else result["intervals"][best]
    facts = [sum(scores["support"]), len(scores["support"]), scores["runs"]][
        : 2 + (scores["runs"] > 1)
    ]
    expected = {
        "": [verdict(validation, test), facts, summary(result), tiles(scores, before, interval)],
        "remedies": remedies(result),
        "classes": classes(scores, before),
        "confusion": confusion(scores),
    }
    if validation["constraints"]:
        expected["floors"] = requirements(validation, before and result["validation"][first], test)
    if result["views"]:
        expected["views"] = views(result)
    if scores["groups"]:
        expected["groups"] = groups(scores, before)
    if result["details"].get("calibration"):
        errors = list(result["details"]["calibration"]["errors"].values())
        expected |= {"probabilities": [QUARTERS, QUARTERS, errors], "referral": referral(result)}
    return expected


def outputs(size, rows, seed, with_groups=False):
    """Return ``rows`` samples of each class, from a model that overlooks class 1."""
    labels = torch.arange(size * rows) % size
    noise = torch.randn(len(labels), size, generator=torch.Generator().manual_seed(seed))
    logits = noise + (1.5 + math.log10(size) * 1.2) * torch.eye(size)[labels]
    logits[:, 1] -= 1
    sites = [("東京", "Osaka")[row // size % 2] for row in range(len(labels))]
    return Outputs(labels, logits=logits, groups=sites if with_groups else None)


def recall_of(level, classes=1):
    return Constrained("accuracy", [RecallAtLeast(level, classes=classes, confidence=0.95)])


@pytest.mark.parametrize(
    ("names", "rows", "objective", "options", "state"),
    [
        (THREE, 150, recall_of(0.7), {"with_groups": True}, "holds"),
        (THREE, 20, recall_of(0.9), {"has_test": False}, "not confirmed"),
        (THREE, 60, recall_of(0.97, None), {}, "missed"),
        (THREE, 100, "min_recall", {"refer": 0.15}, None),
        (SIXTY, 15, recall_of(0.97, None), {"methods": "as_is"}, "missed"),
    ],
)
def test_a_comparisons_page_has_its_numbers_and_no_others(names, rows, objective, options, state):
    options = {"methods": "offsets", **options}
    with_groups = options.pop("with_groups", False)
    validation, test = (outputs(len(names), rows, seed, with_groups) for seed in (0, 1))
    test = test if options.pop("has_test", True) else None
    comparison = compare_outputs(validation, objective, test=test, class_names=names, **options)
    assert comparison.verdicts.get(comparison.best) == state
    comparison.save("page.html")
    page = Read("page.html")
    assert_shows(page, numbers_of(comparison.to_dict()))

    # The console opens with the same words.
    opening = str(comparison).partition("\n\n")[0]
    assert "".join(page.shown[""].split()).startswith("".join(opening.split()))
    assert set(page.column("classes", "Recall")) == set(names)


def test_three_seeds_on_the_same_rows_do_not_count_as_more_samples():
    runs = [outputs(3, 70, seed) for seed in range(3)]
    targets = Targets(OneClass(3, THREE), runs[0].labels)
    predicted = torch.stack([run.logits.argmax(1) for run in runs])
    bound = bind(recall_of(0.3), targets)
    trial = Trial(predicted, 1.0, views={"full": score(bound, targets, predicted[:2])})
    comparison = build_comparison(bound, {"plain": trial}, targets, view="swapped")
    assert comparison.validation["plain"].support.tolist() == [70] * 3
    comparison.save("page.html")
    assert_shows(Read("page.html"), numbers_of(comparison.to_dict()))


def test_a_reports_page_has_its_numbers_and_no_others():
    rows = outputs(3, 100, 0)
    start, best = (
        evaluate_logits(rows.logits + shift, rows.labels, recall_of(0.6), class_names=THREE)
        for shift in (0, torch.eye(3)[1])
    )
    values = (start.value, 0.5, best.value, 0.6, 0.7)
    report = Report(start, best, 2, values, (0.1, 0.1, 0, 0, 0))
    report.save("page.html")
    before, scores = start.to_dict(), best.to_dict()
    expected = {
        "": [verdict(scores), 300, 3, tiles(scores, before, None)],
        "floors": requirements(scores, before),
        "rounds": [0, min(values), max(values), 0, 4, 2],
        "classes": classes(scores, before),
        "confusion": confusion(scores),
    }
    page = Read("page.html")
    assert_shows(page, expected)

    page.shown["classes"] += " 0.123"
    with pytest.raises(AssertionError, match=r"0\.123"):
        assert_shows(page, expected)
