import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from lightning_fax import Outputs, SelMixDataModule, compare, compare_outputs
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.support import TRAIN_COUNTS, Net, blobs

SPLITS = {
    "train": blobs(TRAIN_COUNTS),
    "validation": blobs([60, 55, 50], 1),
    "test": blobs([90] * 3, 2),
}
NAMES = np.array(["ant", "bee", "cat"])


def outputs(kinds=("logits", "features")):
    model = Net().eval().requires_grad_(False)
    made = {"logits": model, "features": model.body}
    return {
        name: Outputs(rows.tensors[1], **{kind: made[kind](rows.tensors[0]) for kind in kinds})
        for name, rows in SPLITS.items()
    }


@pytest.mark.slow
def test_it_is_what_compare_does_after_its_pass():
    methods = ["logit_adjustment", "offsets", "balanced", "refit"]
    whole = compare(
        Net(), SelMixDataModule.from_datasets(*SPLITS.values(), batch_size=64), methods=methods
    )
    saved = compare_outputs(**outputs(), methods=methods)
    assert (saved.validation, saved.test, saved.best) == (whole.validation, whole.test, whole.best)
    with pytest.raises(ValueError, match=r"rule\(\)"):
        saved.apply(Net())


@pytest.mark.parametrize(
    ("kinds", "methods"),
    [
        (["logits"], ["as_is", "logit_adjustment", "offsets"]),
        (["features"], ["balanced", "refit", "selmix"]),
    ],
)
@pytest.mark.slow
def test_the_remedies_follow_what_was_saved(kinds, methods):
    given = outputs(kinds)
    found = compare_outputs(**given)
    assert [name for name in found.validation if name != "dfr"] == methods
    for name in methods:
        assert found.rule(name).takes == kinds[0]
        classes = found.rule(name)(given["test"]).classes
        assert found.test[name].value == pytest.approx(
            balanced_accuracy_score(given["test"].labels, classes)
        )
    assert found.test[found.best].value > 0.8


@pytest.mark.parametrize("columns", ["sorted", "table", "given"])
@pytest.mark.slow
def test_probabilities_of_scikit_learn_with_names_as_labels(columns):
    (x, y), (held_out, labels) = (SPLITS[name].tensors for name in ("train", "validation"))
    model = LogisticRegression().fit(x, NAMES[y])
    probabilities, order = (
        model.predict_proba(held_out),
        [0, 1, 2] if columns == "sorted" else [2, 0, 1],
    )
    logits = (
        pd.DataFrame(probabilities, columns=NAMES)[NAMES[order]]
        if columns == "table"
        else probabilities[:, order]
    )
    given = Outputs(
        pd.Series(NAMES[labels], index=range(500, 665)), logits=logits, groups=["n", "s", "w"] * 55
    )
    objective = Constrained("mean_recall", [RecallAtLeast(0.9, classes="cat")])
    found = compare_outputs(
        given, objective, class_names=NAMES[order] if columns == "given" else None
    )
    assert found.validation["as_is"].value == pytest.approx(
        balanced_accuracy_score(NAMES[labels], model.predict(held_out))
    )
    decided = np.array(found.rule().class_names)[found.rule()(logits).classes]
    assert (decided[labels == 2] == "cat").mean() >= 0.9
    assert list(found.validation["as_is"].groups) == ["n", "s", "w"]


def test_a_fall_on_test_data_is_said_and_noise_is_not():
    labels = torch.arange(400) % 2

    def shifted(by):
        return Outputs(labels, logits=0.6 * torch.randn(400) + 2 * labels - 1 + by)

    assert "far below" in str(compare_outputs(shifted(0), test=shifted(2.2)))
    assert not any(
        "far below" in str(compare_outputs(shifted(0), test=shifted(0))) for _ in range(5)
    )


LABELS, LOGITS = torch.arange(30) % 3, torch.eye(3).repeat(10, 1) * 2 - 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: Outputs(LABELS, logits=LOGITS[1:]),
            "`logits` has 29 rows, but there are 30 labels",
        ),
        (lambda: Outputs(LABELS, features=LOGITS / 0), "NaN or infinite"),
        (lambda: Outputs(["a", None], logits=[0.0, 1.0]), "Leave out the unlabelled rows"),
        (lambda: compare_outputs(Outputs(LABELS)), "neither `logits` nor `features`"),
        (lambda: compare_outputs(LOGITS), "must be an `Outputs"),
        (lambda: compare_outputs(Outputs(LABELS + 1, logits=LOGITS)), "labels run from 1 to 3"),
        (lambda: Outputs(LABELS, logits=LOGITS, probabilities=True), r"outside \[0, 1\]"),
        (lambda: Outputs(LABELS, probabilities=LOGITS), "True or False"),
        (
            lambda: compare_outputs(
                Outputs(LABELS, logits=LOGITS), test=Outputs(LABELS, logits=LOGITS.softmax(1))
            ),
            "are logits, and the test outputs are probabilities",
        ),
        (
            lambda: compare_outputs(Outputs(NAMES[LABELS], logits=LOGITS.flip(1))),
            "not seem to be in their sorted order",
        ),
        (
            lambda: compare_outputs(
                Outputs(NAMES[LABELS], logits=LOGITS), class_names=["Ant", "bee", "cat"]
            ),
            "'ant'",
        ),
        (
            lambda: compare_outputs(Outputs(LABELS, logits=LOGITS, keep_together=LABELS)),
            "there are 3 once the rows",
        ),
        (lambda: compare_outputs(Outputs(LABELS, logits=LOGITS), refer=5), "such as 0.05"),
        (
            lambda: compare_outputs(
                Outputs(LABELS, logits=LOGITS), test=Outputs(LABELS, logits=LOGITS[:, :2])
            ),
            "columns",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
