import pytest
import torch
from sklearn.linear_model import LogisticRegressionCV
from torch import nn

from lightning_fax import Outputs, compare, compare_outputs
from lightning_fax._compare.logistic import Solver
from lightning_fax._compare.retraining import balanced_weights
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.support import Data, Net, blobs, confusion_of


def source(rows, seed, column=0):
    """Return two classes that differ in one of twenty columns, with the logits of a model that reads column 0."""
    labels, features = (
        torch.arange(rows) % 2,
        torch.randn(rows, 20, generator=torch.Generator().manual_seed(seed)),
    )
    features[:, column] += 2.5 * labels
    return Outputs(labels, features=features, logits=2.5 * features[:, 0] - 3.1)


def regression_score(fitted_to, test):
    model = LogisticRegressionCV(Cs=5, scoring="neg_log_loss").fit(
        fitted_to.features, fitted_to.labels
    )
    return (model.predict(test.features) == test.labels.numpy()).mean()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_a_few_labels_from_a_new_source_outweigh_the_training_data():
    train, labelled, test = source(3000, 0), source(120, 1, column=1), source(3000, 2, column=1)
    found, expected = (
        compare_outputs(labelled, train=train, test=test, methods=["refit", "dfr"]),
        regression_score(labelled, test),
    )
    assert found.test["as_is"].value < 0.55
    assert min(found.test["dfr"].value, found.test["refit"].value) > expected - 0.01 > 0.8


def test_without_a_shift_the_training_data_counts_in_full_and_its_weight_is_not_tuned(monkeypatch):
    fits, fit = [], Solver.fit
    monkeypatch.setattr(
        Solver, "fit", lambda self, data, *rest: fits.append(data) or fit(self, data, *rest)
    )
    found = compare_outputs(
        source(60, 1), train=source(3000, 0), test=source(3000, 2), methods=["refit", "dfr"]
    )
    assert found.test["refit"].value > found.test["dfr"].value + 0.02
    assert min(data[0][1].min() for data in fits if len(data) == 2) > 0.99


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_embeddings_of_the_validation_data_alone_give_a_head():
    labelled, test = (
        Outputs(rows.labels, features=rows.features) for rows in (source(200, 1), source(3000, 2))
    )
    found = compare_outputs(labelled, test=test)
    assert list(found.validation) == ["dfr"]
    assert found.test["dfr"].value == pytest.approx(regression_score(labelled, test), abs=0.01)
    assert found.validation["dfr"].value == pytest.approx(found.test["dfr"].value, abs=0.05)


def test_small_cells_do_not_weigh_as_much_as_large_ones():
    """Class 0 has cells of 2,000, 50 and 2 rows. Class 1 has one of 500, and forty of 2. Class 2 has only 3 rows."""
    sizes = torch.zeros(41, 3, dtype=torch.long)
    sizes[:3, 0], sizes[:, 1], sizes[0, 2] = (
        torch.tensor([2000, 50, 2]),
        torch.tensor([500] + [2] * 40),
        3,
    )
    cells = torch.arange(sizes.numel()).repeat_interleave(sizes.flatten())
    sums = cells.bincount(balanced_weights(cells, 3), sizes.numel()).view(-1, 3)
    assert sums.sum(0).tolist() == pytest.approx([len(cells) / 3] * 3, rel=1e-3)
    assert (sums[:3, 0] / sums[0, 0]).tolist() == pytest.approx([1, 1, 0.1], rel=1e-3)
    assert float(sums[1:, 1].sum() / sums[0, 1]) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    "objective", ["min_recall", Constrained("accuracy", [RecallAtLeast(0.9, classes=[1, 2])])]
)
@pytest.mark.slow
def test_a_class_whose_bias_is_minus_infinity_stays_off_until_the_head_is_refitted(objective):
    model, data = Net(), Data()
    model.head.bias.data[2] = -torch.inf
    found = compare(model, data, objective, methods=["offsets", "refit"])
    assert found.validation["offsets"].recall[2] == 0 < found.validation[found.best].recall[2]
    assert torch.tensor(found.offsets["offsets"]).isfinite().all()
    found.apply(model)
    assert confusion_of(model, data.val_set)[2, 2] > 0


def test_one_column_on_the_scale_of_an_income_does_not_spoil_a_new_head():
    def score(scale):
        data = Data(blobs([200, 60, 20]), blobs([60, 60, 60], 1))
        for rows in (data.train_set, data.val_set):
            rows.tensors[0][:, 5] *= scale
        return (
            compare(nn.Sequential(nn.Linear(6, 3)), data, methods="balanced")
            .validation["balanced"]
            .value
        )

    assert score(30_000) == pytest.approx(score(1), abs=0.03)
