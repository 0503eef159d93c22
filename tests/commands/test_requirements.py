import pytest
import torch

from lightning_fax._commands.requirements import Requirement, constrained
from lightning_fax._data.groups import Groups
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.score import score_table
from lightning_fax.objectives._binding import bind

NAMES = ("7", "basal cell [a, b]", "x>=1")
COUNTS = torch.tensor([[[9, 1, 0], [2, 8, 0], [0, 0, 10]], [[7, 3, 0], [5, 5, 0], [0, 0, 10]]])


def checks(*texts, objective="accuracy", confidence=None):
    floors = [Requirement.parse(text).constraint(NAMES, confidence) for text in texts]
    bound = bind(constrained(objective, floors))
    scores = score_table(bound, OneClass(3, NAMES), COUNTS, Groups.of(["north", "south"]))
    return [(round(check.value, 3), check.floor, check.met) for check in scores.constraints]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("recall[basal cell [a, b]]>=0.7", [(0.65, 0.7, False)]),
        ("  Recall [ BASAL CELL [A, B] ] \u2265 65 % ", [(0.65, 0.65, True)]),
        ("'recall[7]>=.8'", [(0.8, 0.8, True)]),
        ("recall['x>=1']>=1", [(1, 1, True)]),
        ("recall>=0.7", [(0.8, 0.7, True), (0.65, 0.7, False), (1, 0.7, True)]),
        ("precision[7]>=0.7", [(0.696, 0.7, False)]),
        ("specificity[7]>=0.8", [(0.825, 0.8, True)]),
        ("recall[7]<=0.75", [(0.8, 0.75, False)]),
        ("min recall>=0.6", [(0.65, 0.6, True)]),
        ("recall[7]@each>=0.8", [(0.9, 0.8, True), (0.7, 0.8, False)]),
        ("accuracy@south>=0.8", [(0.733, 0.8, False)]),
        ("gap(recall[basal cell [a, b]])<=0.1", [(0.3, 0.1, False)]),
    ],
)
def test_a_requirement_means_what_it_says(text, expected):
    assert checks(text) == expected


def test_requirements_join_the_objectives_own_floors_and_take_a_confidence():
    assert len(checks("recall[7]>=0.1", "accuracy>=0.1", objective="mean_recall_coverage")) == 5
    assert checks("recall[7]>=0.7", confidence=0.95) == [
        (0.599, 0.7, False)
    ]  # Clopper and Pearson's, for 16 of 20
    for text in ("accuracy>=0.8", "recall[7]<=0.85", "gap(recall[7])<=0.25"):
        assert [checks(text, confidence=level)[0][2] for level in (None, 0.95)] == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("recall[7]", "with the quotes"),
        ("recall[7]>=0,9", "Cannot read"),
        ("recall[7]>0.9", ">= or <="),
        ("recall[7]>=nan", "Cannot read"),
        ("recall[7]>=90", "0.9 or 90%"),
        ("open('made', 'w').write('')>=0", "Cannot read"),
        ("recall[7]>=0.9 and accuracy>=0.5", "Cannot read"),
        ("sensitivity[7]>=0.9", "Choose one of: recall"),
        ("accuracy[7]>=0.9", "over all classes"),
        ("f1>=0.9", "name the class"),
        ("gap(accuracy)>=0.1", "has a ceiling"),
        ("recall[melanoma]>=0.9", "Unknown class name"),
        ("recall[1]>=0.9", "Unknown class name"),  # where a class is called 7, 1 is no index
        ("[" * 10**6, "Cannot read"),
    ],
    ids=lambda value: value[:30],
)
def test_anything_else_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        checks(text)
