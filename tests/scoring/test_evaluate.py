import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_fax import (
    FaXDataModule,
    SelMixDataModule,
    evaluate,
    evaluate_focus,
    evaluate_logits,
    focus,
    objectives,
)
from tests.support import Data, Net, blobs, condition, confusion_of


def test_scores_agree_with_scikit_learn_and_nothing_is_left_behind(tmp_path):
    model, (x, y) = Net(), Data().test_rows.tensors
    state = condition(model)
    scores = evaluate(model, Data().test_dataloader(), "macro_f1")
    assert condition(model) == state
    assert not list(tmp_path.iterdir())
    predicted = model.eval()(x).argmax(1)
    assert scores.value == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    assert scores.precision.tolist() == pytest.approx(
        metrics.precision_score(y, predicted, average=None)
    )


def test_names_come_from_the_data_and_thin_support_warns():
    dataset = blobs([60, 60, 8])
    dataset.classes = ["mole", "wart", "melanoma"]
    objective = objectives.Constrained(
        "accuracy", [objectives.RecallAtLeast(0.9, classes="Melanoma", confidence=None)]
    )
    with pytest.warns(
        UserWarning, match=r"Few samples, under 50, for 1 of 3 classes: melanoma \(8\)"
    ):
        scores = evaluate(Net(), DataLoader(Subset(dataset, range(128)), 32), objective)
    (check,) = scores.constraints
    assert (check.name, check.value, check.met) == (
        "recall of melanoma",
        pytest.approx(float(scores.recall[2])),
        False,
    )


def test_transfer_hooks_apply():
    class Negating(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return -batch[0], batch[1]

    data, (x, y) = Negating(), Data().val_set.tensors
    assert torch.equal(
        evaluate(Net(), data.val_dataloader(), datamodule=data).confusion,
        confusion_of(Net(), TensorDataset(-x, y)),
    )


def test_focused_beside_full():
    x, y = Data().val_set.tensors
    mask = torch.rand(x.shape) < 0.5
    data = FaXDataModule(
        Data(val=TensorDataset(x, y, mask)), focus=focus.Foreground(2), drop_keys=2
    )
    both = evaluate_focus(Net(), data)
    assert torch.equal(both["full"].confusion, confusion_of(Net(), TensorDataset(x, y)))
    assert torch.equal(both["focused"].confusion, confusion_of(Net(), TensorDataset(x * mask, y)))


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (Data(), "takes a loader"),
        ([], "no samples"),
        (DataLoader(blobs([2] * 4), 8), "from 0 to 3"),
    ],
)
def test_mistakes(loader, message):
    with pytest.raises(ValueError, match=message):
        evaluate(Net(), loader)


def test_saved_logits_may_be_infinite_and_keep_their_precision():
    logits = np.array([np.inf, -np.inf, 1e-60, -1e-60])
    assert evaluate_logits(logits, [1, 0, 1, 0], "accuracy").value == 1


def test_a_held_out_set_that_lacks_a_class_is_noticed():
    data = Data(val=blobs([60, 60]))
    data.val_set.classes, data.class_names = ["a", "c"], ["a", "b", "c"]
    with pytest.raises(ValueError, match="Class 1 is 'b'"):
        evaluate(Net(), data.val_dataloader(), datamodule=data)
    with pytest.raises(ValueError, match="lists 2 classes, and the model has 3"):
        evaluate(Net(), data.val_dataloader())


@pytest.mark.parametrize(
    "given", [Data().val_set, [Data().val_dataloader()]], ids=["data set", "loaders"]
)
def test_what_is_not_a_loader_is_refused(given):
    with pytest.raises(ValueError, match=r"takes (a|one) loader"):
        evaluate(Net(), given)


@pytest.mark.parametrize("source", ["field", "list", "data set"])
def test_rows_that_belong_together_count_as_one(source):
    (x, y), patients = Data().val_set.tensors, torch.arange(len(Data().val_set)).repeat(3)
    copied = TensorDataset(x[patients], y[patients], patients)
    options = {
        "field": {"keep_together": 2},
        "list": {"keep_together": [f"p{n}" for n in patients]},
    }.get(source, {})
    if source == "data set":
        copied.keep_together = patients
    scores = evaluate(Net(), DataLoader(copied, 64), drop_keys=2, **options)
    assert torch.allclose(scores.interval, evaluate(Net(), Data().val_dataloader()).interval)
    assert scores == evaluate_logits(
        Net().eval()(x[patients]), y[patients], keep_together=patients
    )


def test_only_a_wrappers_field_for_keep_together_may_be_absent():
    with pytest.warns(UserWarning, match="no field 2, so the intervals take each row alone"):
        evaluate(
            Net(), Data().test_dataloader(), datamodule=SelMixDataModule(Data(), keep_together=2)
        )
    with pytest.raises(ValueError, match="`keep_together` is 2"):
        evaluate(Net(), Data().test_dataloader(), keep_together=2)


def test_a_field_of_flags_gives_overlapping_groups():
    x, y = Data().val_set.tensors
    loader, options = (
        DataLoader(TensorDataset(x, y, x[:, 4:] > 0), 7),
        {"group_key": 2, "drop_keys": 2},
    )
    scores = evaluate(Net(), loader, group_names=["b", "a"], overlapping_groups=True, **options)
    assert scores.group_names == ("b", "a")
    for counts, rows in zip(scores.counts, (x[:, 4:] > 0).T, strict=True):
        assert torch.equal(counts, confusion_of(Net(), TensorDataset(x[rows], y[rows])))


def test_given_names_may_rename_classes_but_do_not_hide_shifted_labels():
    dataset = blobs([60, 60])
    dataset.classes = ["ant", "cat"]
    with pytest.raises(
        ValueError, match="'cat' class 2, but the data set labels it 1, and has no class 'bee'"
    ):
        evaluate(Net(), DataLoader(dataset, 64), class_names=["ant", "bee", "cat"])
    with pytest.raises(ValueError, match="lists 2 classes, and the model has 3"):
        evaluate(Net(), DataLoader(dataset, 64), class_names=["x", "y", "z"])
    names = ("ant", "cat", "dog")
    assert evaluate(Net(), DataLoader(dataset, 64), class_names=names).class_names == names
    assert evaluate(Net(2), DataLoader(dataset, 64), class_names=["x", "y"]).class_names == (
        "x",
        "y",
    )
