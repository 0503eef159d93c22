"""The modules that users have. Each one works, or stops with its cause before the first step."""

from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from lightning_fax import SelMixDataModule, evaluate, fine_tune_head, objectives
from tests.oracle import gains_by_autograd
from tests.support import Data, Net, blobs, condition, confusion_of, same_weights, tune, weights


class ObjectiveWrapper(Net):
    def __init__(self, network):
        super().__init__()
        del self.body, self.head
        self.network = network

    def forward(self, x):
        return self.network(x)


def images():
    dataset = TensorDataset(torch.randn(12, 3, 32, 32), torch.arange(12) % 3)
    return Data(dataset, dataset, batch_size=4)


@pytest.mark.parametrize(
    ("build", "head"),
    [
        (lambda: torchvision.models.resnet18(num_classes=3), "fc"),
        (lambda: torchvision.models.mobilenet_v3_small(num_classes=3), "classifier.3"),
        (
            lambda: timm.create_model("vit_tiny_patch16_224", num_classes=3, img_size=32, depth=1),
            "head",
        ),
        (
            lambda: timm.create_model("convnext_atto", num_classes=3, depths=(1, 1, 1, 1)),
            "head.fc",
        ),
    ],
)
@pytest.mark.slow
def test_the_head_of_a_library_network_is_found(build, head):
    model, data = ObjectiveWrapper(build()), images()
    before = weights(model)
    selmix = tune(model, data, restore_best=False, options={"max_epochs": 1})
    changed = {
        name for name, value in weights(model).items() if not torch.equal(value, before[name])
    }
    assert changed == {f"network.{head}.weight", f"network.{head}.bias"}
    assert torch.equal(selmix.confusion, confusion_of(model, data.val_set))


def test_a_network_with_two_heads_is_scored_by_its_output():
    model = ObjectiveWrapper(
        timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, img_size=32, depth=1)
    )
    assert torch.equal(
        tune(model, data := images()).report.best.confusion, confusion_of(model, data.val_set)
    )


def test_a_network_with_no_linear_layer_is_refused():
    with pytest.raises(ValueError, match="has none"):
        tune(ObjectiveWrapper(torchvision.models.squeezenet1_1(num_classes=3)), images())


class Binary(Net):
    def __init__(self):
        super().__init__(classes=1)

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1])

    def validation_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)


def test_a_single_logit_is_a_head_with_a_row_of_zeros():
    data = Data(
        *(
            TensorDataset(x, (y == 0).float())
            for x, y in (blobs(n).tensors for n in ([8, 90], [60, 60]))
        )
    )
    model, (x, y) = Binary(), data.val_set.tensors
    selmix = tune(model, data, objective="mean_recall", smoothing=0, restore_best=False)
    features = model.eval().body(x).detach().double()
    counts = (2 * y.long() + (model(x)[:, 0] > 0)).bincount().view(2, 2)
    head = (
        F.pad(model.head.weight.detach().double(), (0, 0, 1, 0)),
        F.pad(model.head.bias.detach().double(), (1, 0)),
    )
    prototypes = torch.stack([features[y == k].mean(0) for k in (0, 1)])
    assert torch.equal(selmix.confusion, counts)
    assert torch.allclose(
        selmix.gain,
        gains_by_autograd(objectives.MeanRecall(), counts, prototypes, *head),
        atol=1e-6,
    )
    for report in (selmix.report, fine_tune_head(Binary(), data, steps=100, lr=0.05)):
        assert report.best.value > report.start.value + 0.05


class Text(Net):
    """In the style of Hugging Face: keyword inputs, a loss of its own, and an output object."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(8 * torch.eye(6))

    def forward(self, input_ids, attention_mask, labels=None):
        pooled = (self.embed(input_ids) * attention_mask[..., None]).sum(1) / attention_mask.sum(
            1, keepdim=True
        )
        logits = super().forward(pooled)
        return SimpleNamespace(
            logits=logits, loss=None if labels is None else F.cross_entropy(logits, labels)
        )

    def training_step(self, batch, batch_idx):
        return self(**batch).loss

    validation_step = training_step


def padded(samples):
    ids = pad_sequence(
        [sample["input_ids"] for sample in samples], batch_first=True, padding_value=-1
    )
    return {
        "input_ids": ids.clamp_min(0),
        "attention_mask": ids >= 0,
        "labels": torch.tensor([s["labels"] for s in samples]),
    }


def texts(counts):
    labels = blobs(counts).tensors[1].tolist()
    return [
        {"input_ids": F.pad(torch.randint(6, (3 + k % 5,)), (1, 0), value=y), "labels": y}
        for k, y in enumerate(labels)
    ]


def test_padded_text_in_mappings_with_a_pool():
    data, keys = (
        Data(texts([60, 20, 8]), texts([50] * 3), collate_fn=padded),
        {"input_key": "input_ids", "target_key": "labels"},
    )
    wrapper = {**keys, "unlabeled": [{"input_ids": text["input_ids"]} for text in texts([9] * 3)]}
    report = tune(model := Text(), data, wrapper=wrapper).report
    assert report.best.value > report.start.value + 0.1
    assert evaluate(model, data.val_dataloader(), "min_recall", **keys) == report.best
    cached = fine_tune_head(Text(), SelMixDataModule(data, **wrapper), "min_recall", steps=100)
    assert cached.start == report.start
    assert cached.best.value > cached.start.value + 0.1


class Functional(Net):
    def forward(self, x):
        return F.linear(self.body(x), self.head.weight, self.head.bias)


class FunctionalInTraining(Net):
    def forward(self, x):
        return (Functional if self.training else Net).forward(self, x)


class Shuffles(Net):
    def training_step(self, batch, batch_idx):
        order = torch.randperm(len(batch[0]))
        return super().training_step([part[order] for part in batch], batch_idx)


class OwnMixup(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(
            [0.9 * batch[0] + 0.1 * batch[0].roll(1, 0), batch[1]], batch_idx
        )


class ShufflesOnTransfer(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [part.roll(1, 0) for part in batch]


class Auxiliary(Net):
    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(8, 3)

    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        return F.cross_entropy(self.head(features), batch[1]) + F.cross_entropy(
            self.auxiliary(features), batch[1]
        )


class TestTimeAugmentation(Net):
    __test__ = False

    def logits(self, x):
        return self(x) + self(x + torch.tensor([0, 3, 0, 0, 0, 0]))

    def validation_step(self, batch, batch_idx):
        self.logits(batch[0])


class AdjustedInStep(Net):
    def logits(self, x):
        return self(x) + torch.tensor([0, 0, 3])

    def validation_step(self, batch, batch_idx):
        self.logits(batch[0]).argmax(1)


class AdjustedInForward(Net):
    def forward(self, x):
        return super().forward(x) + torch.tensor([0, 0, 3])


class Cosine(Net):
    def __init__(self):
        super().__init__()
        self.head.forward = lambda features: F.linear(
            F.normalize(features), F.normalize(self.head.weight)
        )


class HeadDefinedFirst(Net):
    def __init__(self):
        super().__init__()
        self._modules["body"] = self._modules.pop("body")


class NoValidationStep(Net):
    validation_step = Net.__base__.validation_step


class NaNFeature(Net):
    def forward(self, x):
        return super().forward(x.log())


class HeadNotOptimised(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.body.parameters(), 0.1)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (Functional, {}, "is not called"),
        (FunctionalInTraining, {}, "is not called"),
        (Shuffles, {}, "shuffles or mixes the rows"),
        (OwnMixup, {}, "shuffles or mixes the rows"),
        (
            ShufflesOnTransfer,
            {"sampling": torch.ones_like},
            "a transfer hook or `collate_fn` shuffles",
        ),
        (Auxiliary, {}, "'auxiliary' is not called.*candidates"),
        (Auxiliary, {"head": "head", "freeze_backbone": False}, "auxiliary classifier"),
        (TestTimeAugmentation, {}, "called 2 times a batch"),
        (HeadDefinedFirst, {}, "'head' runs after it.*candidates"),
        (NoValidationStep, {}, "has no `validation_step`"),
        (NaNFeature, {}, "NaN or infinite"),
        (HeadNotOptimised, {}, "in no optimiser"),
    ],
)
def test_ways_to_be_silently_wrong_stop_before_the_first_step(kind, settings, message):
    model = kind()
    before, state = weights(model), condition(model)
    with pytest.raises(ValueError, match=message):
        tune(model, restore_best=False, **settings)
    assert same_weights(weights(model), before)
    assert condition(model) == state


@pytest.mark.parametrize("kind", [TestTimeAugmentation, AdjustedInStep])
def test_returned_logits_are_the_ones_scored(kind):
    model = kind()
    model.validation_step = lambda batch, batch_idx: {"logits": model.logits(batch[0])}
    report, (x, y) = tune(model).report, Data().val_set.tensors
    assert torch.equal(
        report.best.confusion.flatten(),
        (3 * y + model.eval().logits(x).argmax(1)).bincount(minlength=9),
    )


class Harmless(Net):
    """Dropout, a temperature, a softmax, a penalty and work in place change nothing that SelMix relies on."""

    def forward(self, x):
        return (self.head(F.dropout(self.body(x.mul_(1)), 0.1, self.training)) / 2).log_softmax(1)

    def training_step(self, batch, batch_idx):
        return F.nll_loss(self(batch[0]), batch[1]) + 1e-4 * sum(
            p.square().sum() for p in self.parameters()
        )


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize(("kind", "head"), [(Harmless, None), (HeadDefinedFirst, "head")])
def test_harmless_modules_pass_the_checks(kind, head, frozen):
    assert tune(kind(), head=head, freeze_backbone=frozen).report.best_round > 0


def test_an_auxiliary_classifier_on_a_frozen_backbone_leaves_the_result_alone():
    assert tune(Auxiliary(), head="head").report == tune(Net()).report
