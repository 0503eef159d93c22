"""Audits with data from another source, where it is known what differs."""

import json
import pickle

import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn import metrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import Audit, audit, compare, objectives
from lightning_fax._audit.contrast import Contrast, linked_units
from tests.render.reading import Read
from tests.support import trainer

COLUMNS = ["evidence", "age", "weight"]


class Linear(LightningModule):
    """Predicts class 1 where the first feature is above 0. Its step needs labels."""

    def __init__(self, features=None, width=3):
        super().__init__()
        self.features = features or nn.Identity()
        self.head = nn.Linear(width, 2)
        self.head.weight.data = torch.tensor([[-1.5], [1.5]]) * (torch.arange(width) == 0)
        self.head.bias.data.zero_()

    def forward(self, inputs):
        return self.head(self.features(inputs))

    def validation_step(self, batch):
        inputs, labels = batch
        return F.cross_entropy(self(inputs), labels)


def patients(seed, size=200, ill=0.5):
    labels = (torch.arange(size) < ill * size).long()
    inputs = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    inputs[:, 0] += 3 * labels - 1.5
    return inputs, labels


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), 100)


def audited(new_data, data=None, model=None, **options):
    data = data or loader(*patients(0, 400))
    options = {"column_names": COLUMNS, "class_names": ["well", "ill"], **options}
    return audit(
        model or Linear(), data, new_data=new_data, trainer=trainer(), max_rows=2500, **options
    )


def test_each_splits_scores_are_those_of_scikit_learn():
    splits = {"train": patients(1), "validation": patients(2), "new": patients(3, ill=0.2)}
    inputs, labels = splits["new"]
    inputs[:, 0] += 1
    some_labels = labels.where(torch.arange(200) % 4 > 0, -1)
    data = {"train": loader(*splits["train"]), "val": loader(*splits["validation"])}
    found = audited(loader(inputs, some_labels), data)

    splits["new"] = inputs[some_labels >= 0], labels[some_labels >= 0]
    assert list(found.scores) == list(splits) and found.samples["new"] == 200
    for name, (inputs, labels) in splits.items():
        assert found.scores[name] == pytest.approx(
            {
                "accuracy": metrics.accuracy_score(labels, inputs[:, 0] > 0),
                "mean_recall": metrics.balanced_accuracy_score(labels, inputs[:, 0] > 0),
                "roc_auc": metrics.roc_auc_score(labels, inputs[:, 0]),
            }
        )


def test_without_new_data_it_says_that_none_was_checked():
    found = audited(None)
    assert found.shift is None and "No data from another source" in str(found)


def test_a_changed_column_is_named_and_stored():
    inputs, _ = patients(1)
    inputs[:, 1] += 3
    found = audited(inputs)
    shift = found.shift
    best = metrics.roc_auc_score(
        [0] * 400 + [1] * 200, [*patients(0, 400)[0][:, 1], *inputs[:, 1]]
    )
    assert shift.differs and shift.p_value < 0.01 and shift.auc == pytest.approx(best, abs=0.02)
    assert shift.parts[0].name == "the column age" and shift.parts[1].name.startswith("age is")
    assert len(shift.parts) == 2
    assert "new" not in found.scores and "Nothing to report" not in str(found)

    found.save("audit.html")
    text = Read("audit.html").text["new"]
    assert "The new data differs" in text and "the column age" in text
    stored = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert Audit.from_dict(stored).shift == pickle.loads(pickle.dumps(found)).shift == shift


def test_a_stamp_on_the_new_images_is_found():
    images = torch.rand(300, 1, 16, 16)
    images[200:, :, :4, 12:] = 1
    labels = (images[:200, :, :4, :4].mean((1, 2, 3)) > 0.5).long()
    model = Linear(nn.Sequential(nn.AvgPool2d(4), nn.Flatten()), 16)
    shift = audited(images[200:], loader(images[:200], labels), model, column_names=None).shift
    assert "top right" in shift.parts[0].name and shift.unfamiliar_share > 0.9
    assert [example.caption for example in shift.examples[5:7]] == ["validation data", "new data"]


def test_the_printed_call_mends_other_class_frequencies():
    inputs, labels = patients(1, 1000, ill=0.1)
    data = loader(*patients(0, 1000))
    found = audited(inputs, data)
    assert found.shift.differs and not found.shift.parts
    assert "Only the class frequencies" in str(found)
    (call,) = [line for line in str(found).splitlines() if "AtPrior(" in line]
    assert json.loads(call[call.index("[") : call.index("]") + 1])[1] == pytest.approx(
        0.1, abs=0.03
    )

    names = {"compare": compare, "objectives": objectives, "model": Linear(), "data": data}
    exec(call.replace(").rule()", ', methods="offsets").rule()'), names)
    classes = names["rule"].predict(names["model"], inputs)[0]
    assert (classes != labels).sum() < 0.8 * ((inputs[:, 0] > 0) != labels).sum()


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_class_that_looks_like_another_is_no_change_of_frequencies(has_labels):
    """Without labels, that shows only where one class seems to vanish."""
    inputs, _ = patients(1, ill=0.8 if has_labels else 1)
    found = audited(loader(inputs, patients(1)[1]) if has_labels else inputs)
    assert found.shift.differs and "AtPrior" not in str(found)


def test_rows_that_belong_together_give_no_false_alarms():
    def differs(seed):
        torch.manual_seed(seed)
        objects = torch.arange(180) // 3
        features = torch.randn(60, 20)[objects] + 0.1 * torch.randn(180, 20)
        weights = torch.where(objects < 20, 1 / 60, -1 / 120)
        units = linked_units(features, torch.full((180,), -1))
        return Contrast(features, weights, units, features.T > 0).differs

    assert sum(map(differs, range(20))) <= 1


def test_identical_inputs_are_enough_evidence():
    assert audited(torch.full((200, 3), 2.0)).shift.differs


def test_texts_for_a_model_without_a_head():
    def forward(model, batch):
        return torch.tensor([[0.5, float("good" in text)] for text in batch[0]])

    reviews = [(f"a {('bad', 'good')[number % 2]} film", number % 2) for number in range(100)]
    new = ["un bon film"] * 50
    options = {"forward": forward, "column_names": None}
    found = audited(new, DataLoader(reviews, 50), nn.Identity(), **options)
    assert found.shift.differs and found.shift.parts[0].name.startswith("texts with")
    assert found.shift.unfamiliar_share is None


class Unlabelled(TensorDataset):
    classes = ("unlabelled",)


@pytest.mark.parametrize(
    "form",
    [
        TensorDataset,
        lambda inputs: iter(inputs.split(64)),
        lambda inputs: list(inputs.split(64)),
        lambda inputs: [(row, "scan.png") for row in inputs],
        lambda inputs: DataLoader(TensorDataset(inputs), 64, shuffle=True, drop_last=True),
        lambda inputs: Unlabelled(inputs, torch.zeros(200, dtype=torch.long)),
    ],
)
def test_unlabelled_data_of_the_same_source_in_any_form(form):
    found = audited(form(patients(1)[0]))
    assert found.samples["new"] == 200 and "new" not in found.scores
    assert not found.shift.differs and "No difference was found" in str(found)


def test_named_fields_and_their_patients():
    def visits(seed, number, **others):
        """Each of ``number`` patients has an age, which all of their rows share."""
        inputs, _ = patients(seed)
        patient = torch.arange(200) % number
        inputs[:, 1] += 3 * torch.linspace(-1, 1, number)[patient] + seed
        columns = {"x": inputs, "patient": patient, **others}
        return [{key: column[row] for key, column in columns.items()} for row in range(200)]

    model = Linear()
    model.validation_step = lambda batch: F.cross_entropy(model(batch["x"]), batch["y"])
    data = DataLoader(visits(0, 200, y=patients(0)[1]), 50)
    # That eight patients are a little older is no evidence of another source.
    for number, differs in (8, False), (200, True):
        found = audited(visits(1, number), data, model, keep_together="patient")
        assert found.shift.differs == differs


def test_a_missing_field_that_the_model_reads_is_refused():
    inputs, labels = patients(0)
    with pytest.raises(ValueError, match="lack a field"):
        audited(
            inputs,
            loader(inputs, labels, torch.randn(200, 3)),
            forward=lambda model, batch: model(batch[0] + batch[2]),
        )


@pytest.mark.parametrize(
    ("new_data", "cause"),
    [
        ("scans/", "--new_data FOLDER"),
        ([], "no samples"),
        (torch.zeros(5, 3), "has 5 samples"),
        (torch.zeros(50, 2, 3), "inputs like those"),
        (TensorDataset(torch.zeros(50, 3), torch.arange(50)), "labels of `new_data`"),
    ],
)
def test_a_mistake_is_named(new_data, cause):
    with pytest.raises(ValueError, match=cause):
        audited(new_data)
