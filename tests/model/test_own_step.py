"""Every way to score a module gives the counts of what its own `validation_step` decides."""

import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax import (
    FaXDataModule,
    ObjectiveMetric,
    SelMixDataModule,
    evaluate,
    fine_tune_head,
)
from tests.support import (
    Data,
    Net,
    blobs,
    condition,
    confusion_of,
    same_weights,
    trainer,
    tune,
    weights,
)

pytestmark = pytest.mark.usefixtures("short_searches")

X, Y = Data().val_set.tensors
LIFT = torch.tensor([0.0, 0, 3])


def counts(predicted, labels=Y):
    return confusion_matrix(labels, predicted).tolist()


def scored(model, data):
    return evaluate(model, data.val_dataloader(), datamodule=data)


WAYS = {
    "evaluate": scored,
    "callback": lambda model, data: tune(model, data, offsets=True).report.best,
    "fine_tune_head": lambda model, data: (
        fine_tune_head(model, data, steps=60, lr=0.05, verbose=False).best
    ),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)

FINAL = {
    "prepared": lambda model, x: model(x.roll(1, 1) * 2),
    "temperature": lambda model, x: model(x) / 3,
    "two views": lambda model, x: model(x) + model(x + torch.eye(6)[1] * 3),
    "parts": lambda model, x: model.head(model.body(x - 1)),
    "adjusted": lambda model, x: model(x) + LIFT,
}
SHOWN = {
    "mapping": lambda logits, y: {"logits": logits},
    "bare": lambda logits, y: logits,
    "argmax": lambda logits, y: (logits.softmax(1).argmax(dim=-1) == y).float().mean(),
    "loss": lambda logits, y: F.cross_entropy(logits, y, reduction="none"),
    "torchmetrics": lambda logits, y: torchmetrics.functional.accuracy(
        logits, y, "multiclass", num_classes=3
    ),
}


@each_way
@pytest.mark.parametrize("shown", SHOWN)
@pytest.mark.parametrize("final", FINAL)
@pytest.mark.slow
def test_the_steps_own_logits_count(final, shown, way):
    class Stepping(Net):
        def validation_step(self, batch, batch_idx):
            return SHOWN[shown](FINAL[final](self, batch[0]), batch[1])

    model = Stepping()
    if (final, shown) == (
        "adjusted",
        "loss",
    ):  # as in balanced softmax, which predicts without the prior
        with pytest.warns(UserWarning, match="gets other logits than the model gives"):
            assert way(model, Data()).confusion.tolist() == counts(model.eval()(X).argmax(1))
    elif (final, way) == ("adjusted", WAYS["fine_tune_head"]):
        with pytest.raises(ValueError, match="changed afterwards"):
            way(model, Data())
        assert same_weights(weights(model), weights(Net()))
    else:
        assert way(model, Data()).confusion.tolist() == counts(
            FINAL[final](model.eval(), X).argmax(1)
        )


@each_way
def test_a_second_look_at_other_inputs_and_one_hot_targets_do_not_mislead(way):
    class Robust(Net):
        def validation_step(self, batch, batch_idx):
            x, y = batch
            self.log("clean", (self(x).argmax(1) == y.argmax(1)).float().mean())
            self.log("attacked", (self(-x).argmax(1) == y.argmax(1)).float().mean())

    model = Robust()
    assert way(model, Data(val=TensorDataset(X, torch.eye(3)[Y]))).confusion.tolist() == counts(
        model.eval()(X).argmax(1)
    )


@each_way
def test_every_input_that_the_step_passes_and_what_it_reads_from_the_trainer(way):
    class Needy(Net):
        def forward(self, x, age=0):
            return super().forward(x + age)

        def on_validation_epoch_start(self):
            self.scale = self.trainer.datamodule.scale

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0], batch[2]), batch[1])

        def validation_step(self, batch, batch_idx):
            if self.logger:
                self.logger.experiment.add_text("note", "anything")
            self.log("loss", F.cross_entropy(self(batch[0] * self.scale, batch[2]), batch[1]))

    data = Data(*(TensorDataset(x, y, x.flip(1)) for x, y in (Data().train_set.tensors, (X, Y))))
    data.scale, model = 0.5, Needy()
    assert way(model, data).confusion.tolist() == counts(model.eval()(X / 2, X.flip(1)).argmax(1))


@pytest.mark.parametrize("way", ["evaluate", "callback"])
@pytest.mark.parametrize(
    ("shown", "shift"),
    [
        (lambda logit, y: logit + 1, 1),
        (lambda logit, y: {"logits": logit.sigmoid()}, 0),
        (lambda logit, y: (logit + 1).sigmoid(), 1),
        (lambda logit, y: F.binary_cross_entropy(logit.sigmoid(), y), 0),
        (lambda logit, y: F.binary_cross_entropy_with_logits(logit, y, reduction="none"), 0),
    ],
    ids=[
        "shifted",
        "probability",
        "shifted probability",
        "loss on probabilities",
        "each sample's loss",
    ],
)
@pytest.mark.slow
def test_a_single_logit(shown, shift, way):
    class Binary(Net):
        def training_step(self, batch, batch_idx):
            return F.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1])

        def validation_step(self, batch, batch_idx):
            return shown(self(batch[0])[:, 0], batch[1])

    model, split = Binary(classes=1), TensorDataset(X, (Y == 0).float())
    found = WAYS[way](model, Data(split, split))
    assert found.confusion.tolist() == counts(model.eval()(X)[:, 0] + shift > 0, Y == 0)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = (
            base,
            nn.Linear(8, 4, bias=False),
            nn.Linear(4, 3, bias=False),
        )

    def forward(self, features):
        return self.base(features) + self.up(self.down(features))


def adapted():
    model = Net()
    model.head = LowRank(model.head)
    return model


def cosine():
    model = Net()
    model.head.forward = lambda features: F.linear(
        F.normalize(features), F.normalize(model.head.weight)
    )
    return model


def tied():
    class Tied(Net):
        def forward(self, x):
            features = self.body(x)
            return self.head(features + (features @ self.head.weight.T @ self.head.weight))

    return Tied()


@pytest.mark.parametrize("build", [adapted, cosine, tied])
def test_heads_that_are_shared_or_adapted(build):
    model = build()
    before = weights(model)
    with pytest.raises(ValueError, match="not the whole classifier"):
        fine_tune_head(model, Data(), "min_recall", steps=100, lr=0.05, offsets=False)
    assert same_weights(weights(model), before)
    report = tune(model, lr=0.05).report
    assert report.best.confusion.tolist() == counts(model.eval()(X).argmax(1))


def test_a_head_that_the_step_does_not_score_is_refused():
    class Probed(Net):
        def __init__(self):
            super().__init__()
            self.probe = nn.Linear(8, 3)

        def validation_step(self, batch, batch_idx):
            features = self.body(batch[0])
            logits = self.head(features)
            self.log("probe", self.probe(features).std())
            self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())

    with pytest.raises(ValueError, match="'probe' has no part in the logits"):
        tune(Probed())


@each_way
def test_a_wrappers_keys_and_the_modules_hook(way):
    class Hooked(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] - 5, batch[1], batch[2] - 1]

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[-1])

        validation_step = training_step

    data = Data(
        *(TensorDataset(x + 5, y * 0, y + 1) for x, y in (Data().train_set.tensors, (X, Y)))
    )
    model = Hooked()
    if way is WAYS["callback"]:
        found = tune(model, data, wrapper={"target_key": 2}).report.best
        assert found.value > 0.5
    else:
        found = way(model, FaXDataModule(data, focus=torch.clone, target_key=2, drop_keys=1))
    assert found.confusion.tolist() == counts(model.eval()(X).argmax(1))


def test_labels_that_the_loss_does_not_get_are_refused():
    class LastField(Net):
        def validation_step(self, batch, batch_idx):
            F.cross_entropy(self(batch[0]), batch[2])

    with pytest.raises(ValueError, match="other labels than the batch's field `target_key`"):
        scored(LastField(), Data(val=TensorDataset(X, Y.roll(1), Y)))


def test_a_step_that_cannot_run_is_not_replaced_by_a_plain_call():
    class Broken(Net):
        def validation_step(self, batch, batch_idx):
            raise KeyError("mask")

    with pytest.raises(ValueError, match=r"KeyError: 'mask'.*`forward=`"):
        scored(Broken(), Data())


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.accuracy, self.worst = (
            torchmetrics.Accuracy("multiclass", num_classes=3),
            ObjectiveMetric("min_recall", 3),
        )
        self.outputs, self.steps = {"val": []}, 0
        self.meter, self.hits = SimpleNamespace(rows=0, loss=torch.tensor(0.0)), np.zeros(3)
        self.register_buffer("rows", torch.tensor(0))

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.worst.update(logits, batch[1])
        self.outputs["val"].append(logits)
        self.rows += len(logits)
        self.steps += 1
        self.meter.rows += len(logits)
        self.meter.loss += F.cross_entropy(logits, batch[1])
        self.hits[batch[1][0]] += 1
        self.log_dict({"accuracy": self.accuracy, "worst": self.worst})


def test_no_logger_callback_or_metric_notices_a_pass_inside_a_validation():
    class Meddling(Callback):
        def on_validation_batch_end(self, run, module, *_):
            state = condition(module), torch.get_rng_state()
            evaluate(module, DataLoader(blobs([50] * 3, seed=7), 40), trainer=run)
            assert (condition(module), module.trainer) == (state[0], run)
            assert torch.equal(torch.get_rng_state(), state[1])

    results = []
    for name, callbacks in {"plain": [], "meddled": [Meddling()]}.items():
        model, logger = Counting(), CSVLogger(name)
        run = trainer(*callbacks, logger=logger)
        run.validate(model, Data(), verbose=False)
        run.fit(model, Data())
        with open(f"{logger.log_dir}/metrics.csv") as file:
            results.append(
                (
                    model.steps,
                    int(model.rows),
                    vars(model.meter),
                    model.hits.tolist(),
                    len(model.outputs["val"]),
                    file.read(),
                )
            )
    assert results[0] == results[1]


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_a_cast_leaves_the_models_own_tensors_alone(precision):
    model = Counting()
    model.last_loss = model.training_step((X, Y), 0)  # such a model cannot be deep-copied
    model.last_loss.backward()
    own, before = [(p, p.grad) for p in model.parameters()], weights(model)
    found = evaluate(model, Data().val_dataloader(), trainer=trainer(precision=precision))
    assert all(
        p is q and p.grad is grad for p, (q, grad) in zip(model.parameters(), own, strict=True)
    )
    assert same_weights(weights(model), before)
    assert {model.dtype, model.head.weight.dtype, model.body[1].running_var.dtype} == {
        torch.float32
    }
    assert (found.confusion - torch.tensor(counts(model.eval()(X).argmax(1)))).abs().sum() <= 4


@pytest.mark.parametrize("stage", ["validation", "validation_epoch"])
def test_weights_that_a_hook_swaps_in_for_validation_count_and_go_out_again(stage):
    def swap(self):
        self.head.weight.data.copy_(self.head.weight.data.flip(0))

    model, swapped = (
        type("Swapping", (Net,), {f"on_{stage}_start": swap, f"on_{stage}_end": swap})(),
        Net(),
    )
    swap(swapped)
    assert torch.equal(scored(model, Data()).confusion, confusion_of(swapped, Data().val_set))
    assert same_weights(weights(model), weights(Net()))


def test_arrays_and_series_are_read_by_position():
    found = evaluate(
        Net(), Data().val_dataloader(), forward=lambda model, batch: model(batch[0]).numpy()
    )
    assert torch.equal(found.confusion, confusion_of(Net(), Data().val_set))
    labels = Data().train_set.tensors[1]
    series = pd.Series(labels.numpy(), index=range(len(labels), 0, -1))
    assert tune(Net(), wrapper={"labels": series}).report == tune(Net()).report


@pytest.mark.parametrize(
    "targets", [X[:, 0], Y[:, None].expand(-1, 5)], ids=["regression", "tokens"]
)
def test_what_is_no_classifier_is_named(targets):
    with pytest.raises(ValueError, match="not regression, and not a class for each token"):
        scored(Net(), Data(val=TensorDataset(X, targets)))


def test_fine_tune_head_can_be_silent(capsys, caplog):
    with warnings.catch_warnings(action="error", category=UserWarning):
        fine_tune_head(Net(), SelMixDataModule(Data()), steps=10, verbose=False)
    assert (*capsys.readouterr(), caplog.text) == ("", "", "")


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


def margin(model, x, y):
    return F.cross_entropy(model(x) - 3 * F.one_hot(y, 3), y)


def distilled(model, x, y):
    student, teacher = model(x), model.other(model.body(x))
    return (
        F.cross_entropy(student, teacher.argmax(1)) + accuracy(student, y) + accuracy(teacher, y)
    )


def two_tasks(model, x, y):
    ours, theirs = model.head(features := model.body(x)) / 1.5, model.other(features)
    return (
        F.cross_entropy(ours, y)
        + F.cross_entropy(theirs, y.roll(1))
        + accuracy(ours, y)
        + accuracy(theirs, y)
    )


def reconstructs(model, x, y):
    logits = model.head(features := model.body(x))
    return accuracy(logits, y) + (model.decoder(features).mean() if len(x) == 64 else 0)


class Crowded(Net):
    def __init__(self, step):
        super().__init__()
        self.other, self.decoder, self.step = nn.Linear(8, 3), nn.Linear(8, 6), step

    def validation_step(self, batch, batch_idx):
        return self.step(self, *batch)


@pytest.mark.parametrize("step", [margin, distilled, two_tasks, reconstructs])
@pytest.mark.slow
def test_a_margin_a_teacher_another_task_or_a_decoder_is_not_taken_for_the_classifier(step):
    assert torch.equal(
        scored(Crowded(step), Data()).confusion, confusion_of(Net(), Data().val_set)
    )
    assert tune(Crowded(step), head="head").report == tune(Net()).report


def test_a_head_whose_loss_has_other_labels_is_not_guessed():
    model = Crowded(two_tasks)
    del model.decoder
    with pytest.raises(ValueError, match="'other' has no part in the logits"):
        tune(model)


def test_a_copy_that_only_validation_calls_is_refused():
    model = Crowded(lambda model, x, y: F.cross_entropy(model.other(model.body(x)), y))
    with pytest.raises(ValueError, match=r"'other' is not called.*WeightAveraging"):
        tune(model, head="other", freeze_backbone=False)


@pytest.mark.parametrize("outputs", [1, 3])
def test_squeezed_batches_of_one(outputs):
    class Squeezing(Net):
        def forward(self, x):
            return super().forward(x).squeeze()

        def validation_step(self, batch, batch_idx):
            return self(batch[0]).sigmoid()

    model, labels = Squeezing(outputs), Y[:30] % max(outputs, 2)
    logits = model.eval()(X[:30])
    found = evaluate(model, DataLoader(TensorDataset(X[:30], labels), 1))
    assert found.confusion.tolist() == counts(
        logits > 0 if outputs == 1 else logits.argmax(1), labels
    )


@each_way
def test_end_hooks_that_need_the_whole_epoch(way):
    class Gathering(Net):
        def on_validation_start(self):
            self.gathered = []

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.gathered.append(batch[1])

        def on_validation_end(self):
            assert len(torch.cat(self.gathered)) > 100

    model = Gathering()
    assert way(model, Data()).confusion.tolist() == counts(model.eval()(X).argmax(1))


@each_way
def test_a_models_config_names_the_classes(way):
    model = Net()
    model.config = SimpleNamespace(id2label={2: "fraud", 0: "fine", 1: "odd"})
    assert way(model, Data()).class_names == ("fine", "odd", "fraud")
