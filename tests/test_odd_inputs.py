"""The same odd input, given to every entry point. All must count alike, or all must refuse it for the same cause."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    ObjectiveMetric,
    Outputs,
    SelMixDataModule,
    SelMixFineTune,
    audit,
    compare,
    compare_outputs,
    evaluate,
    evaluate_focus,
    evaluate_logits,
    fine_tune_head,
    focus,
)
from tests.support import trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("short_searches")]

ROWS = 120
CLASSES = torch.arange(ROWS) % 3
LOGITS = 2 * torch.eye(3)[CLASSES] + torch.randn(
    ROWS, 3, generator=torch.Generator().manual_seed(0)
)
BINARY = CLASSES.clamp_max(1)
EVERY_SEVENTH = torch.arange(ROWS) % 7 == 0


class Passing(LightningModule):
    """Its head starts as the identity, so its inputs are its logits. Its loss takes targets of any form."""

    def __init__(self, width):
        super().__init__()
        self.head = nn.Linear(width, width)
        self.head.load_state_dict({"weight": torch.eye(width), "bias": torch.zeros(width)})

    def forward(self, inputs):
        return self.head(inputs.float())

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()

    def validation_step(self, batch, batch_idx):
        return {"logits": self(batch[0])}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-9)


def loaders(logits, labels):
    """The training rows are ordinary ones, so that only the validation data is odd."""
    classes = CLASSES if logits.shape[1] == 3 else BINARY
    training = TensorDataset(1.5 * LOGITS[:, : logits.shape[1]], classes)
    return DataLoader(training, 16), DataLoader(TensorDataset(logits, labels), 17)


def by_metric(logits, labels):
    metric = ObjectiveMetric("accuracy", max(logits.shape[1], 2))
    for batch in loaders(logits, labels)[1]:
        metric.update(*batch)
    return metric.scores()


def by_evaluate(logits, labels):
    return evaluate(Passing(logits.shape[1]), loaders(logits, labels)[1])


def by_compare_outputs(logits, labels):
    return compare_outputs(Outputs(labels, logits=logits), methods="offsets").validation["as_is"]


def by_compare(logits, labels):
    data = SelMixDataModule.from_loaders(*loaders(logits, labels))
    return compare(Passing(logits.shape[1]), data, methods="offsets").validation["as_is"]


def by_fine_tune_head(logits, labels):
    data = SelMixDataModule.from_loaders(*loaders(logits, labels))
    return fine_tune_head(Passing(logits.shape[1]), data, steps=1, offsets=False).start


def by_selmix_callback(logits, labels):
    data = SelMixDataModule.from_loaders(*loaders(logits, labels), steps_per_epoch=1)
    selmix = SelMixFineTune(offsets=False, verbose=False)
    trainer(selmix, max_epochs=1).fit(Passing(logits.shape[1]), data)
    return selmix.report.start


def fax_data(logits, labels):
    return FaXDataModule.from_loaders(*loaders(logits, labels), focus=focus.Hide(columns=[0]))


def by_evaluate_focus(logits, labels):
    model = Passing(logits.shape[1])
    return evaluate_focus(model, fax_data(logits, labels), split="val", views="full")["full"]


def by_fax_callback(logits, labels):
    fit = trainer(AlphaScheduler(objective="accuracy"), max_epochs=1)
    fit.fit(Passing(logits.shape[1]), fax_data(logits, labels))
    return float(fit.callback_metrics["fax/swapped"])


def by_audit(logits, labels):
    data = SelMixDataModule.from_loaders(*loaders(logits, labels))
    return audit(Passing(logits.shape[1]), data, max_rows=2500)


SCORING = [
    evaluate_logits,
    by_metric,
    by_evaluate,
    by_compare_outputs,
    by_compare,
    by_fine_tune_head,
    by_selmix_callback,
    by_evaluate_focus,
]
# Each case gives the logits and the labels as a user has them, and the classes that they mean.
ACCEPTED = {
    "ordinary": (LOGITS, CLASSES, CLASSES),
    "float labels": (LOGITS, CLASSES.float(), CLASSES),
    "8-bit labels": (LOGITS, CLASSES.to(torch.uint8), CLASSES),
    "a column of labels": (LOGITS, CLASSES[:, None], CLASSES),
    "one-hot labels": (LOGITS, torch.eye(3)[CLASSES], CLASSES),
    "smoothed labels": (LOGITS, 0.7 * torch.eye(3)[CLASSES] + 0.1, CLASSES),
    "some labels of -1": (LOGITS, *[CLASSES.masked_fill(EVERY_SEVENTH, -1)] * 2),
    "some labels of -100": (LOGITS, *[CLASSES.masked_fill(EVERY_SEVENTH, -100)] * 2),
    "a class with no rows": (LOGITS, BINARY, BINARY),
    "probabilities": (LOGITS.softmax(1), CLASSES, CLASSES),
    "double precision": (LOGITS.double(), CLASSES, CLASSES),
    "a single logit": (LOGITS[:, 1:2], BINARY, BINARY),
    "true and false": (LOGITS[:, 1:2], BINARY.bool(), BINARY),
}
REFUSED = {
    "labels from 1": (LOGITS, CLASSES + 1, "Number the classes from 0"),
    "labels of -1 and 1": (LOGITS[:, :2], 2 * BINARY - 1, "Number the classes from 0"),
    "regression targets": (LOGITS, LOGITS[:, 0], "Only classifiers are scored"),
    "NaN logits": (LOGITS.masked_fill(EVERY_SEVENTH[:, None], torch.nan), CLASSES, "NaN"),
}


@pytest.mark.parametrize("entry", SCORING)
@pytest.mark.parametrize("case", ACCEPTED)
def test_every_entry_point_counts_as_scikit_learn_does(entry, case):
    logits, labels, classes = ACCEPTED[case]
    predicted = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
    expected = confusion_matrix(classes, predicted, labels=range(max(logits.shape[1], 2)))
    assert np.array_equal(entry(logits, labels).confusion, expected)


@pytest.mark.parametrize("case", ACCEPTED)
def test_the_audit_and_the_fax_callback_count_the_same_rows(case):
    logits, labels, classes = ACCEPTED[case]
    rows = int((classes >= 0).sum())
    assert by_audit(logits, labels).samples["validation"] == rows
    hits = rows * by_fax_callback(logits, labels)
    assert hits == pytest.approx(round(hits), abs=1e-3)


@pytest.mark.parametrize("entry", [*SCORING, by_fax_callback, by_audit])
@pytest.mark.parametrize("case", REFUSED)
def test_every_entry_point_refuses_for_the_same_cause(entry, case):
    logits, labels, cause = REFUSED[case]
    with pytest.raises(ValueError, match=cause):
        entry(logits, labels)
