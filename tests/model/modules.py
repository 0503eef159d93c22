"""Modules as users write them, for the suite. Each is built from a tiny configuration, and nothing is downloaded."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import pytorch_lightning
import timm
import torch
import transformers
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.nn import functional as F
from torchvision import models

CLASSES, COLUMNS, WIDTH, SIDE, TOKENS, WORDS = 3, 6, 8, 16, 6, 16


class Steps:
    """By default the step shows only its loss. With ``tally`` set to a list, it also records its own predictions."""

    tally = None

    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def forward(self, inputs):
        return self.net(inputs)

    def logits(self, batch):
        return self(batch["inputs"])

    def loss(self, batch):
        return self.criterion(self.logits(batch), batch["labels"])

    def criterion(self, logits, labels):
        if logits.shape[1] == 1:
            return F.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits))
        return F.cross_entropy(logits, labels)

    def record(self, logits, batch):
        if self.tally is not None:
            self.tally.append(
                (
                    batch["labels"],
                    logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long(),
                )
            )

    def validation_step(self, batch, batch_idx):
        self.record(logits := self.logits(batch), batch)
        self.log("loss", self.criterion(logits, batch["labels"]))

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def after_training(self):
        """Bring averaged copies to where a long fit would leave them."""


class Plain(Steps, LightningModule):
    pass


class OldPackage(Steps, pytorch_lightning.LightningModule):
    def logits(self, batch):
        return self(batch["inputs"].flip(1) * 0.5 + 1)


class OldPackageWithHook(OldPackage):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "inputs": batch["inputs"] + 0.5}


class Text(Plain):
    def logits(self, batch):
        return self.net(input_ids=batch["inputs"], attention_mask=batch["mask"]).logits


class TextWithOwnLoss(Text):
    def validation_step(self, batch, batch_idx):
        output = self.net(
            input_ids=batch["inputs"], attention_mask=batch["mask"], labels=batch["labels"]
        )
        self.record(output.logits, batch)
        self.log("loss", output.loss)


class Pixels(Plain):
    def logits(self, batch):
        return self.net(pixel_values=batch["inputs"]).logits


class Deciding(Plain):
    """The step takes an argmax of ``decide(net, inputs)``."""

    def __init__(self, decide, net=None):
        super().__init__(net)
        self.decide = decide

    def validation_step(self, batch, batch_idx):
        self.record(scores := self.decide(self.net, batch["inputs"]), batch)
        self.log("accuracy", (scores.argmax(1) == batch["labels"]).float().mean())


class Ignoring(Plain):
    def criterion(self, logits, labels):
        return F.cross_entropy(logits, labels, ignore_index=255)


class Auxiliary(Plain):
    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(WIDTH, CLASSES)

    def loss(self, batch):
        return super().loss(batch) + F.cross_entropy(
            self.auxiliary(self.net[:2](batch["inputs"])), batch["labels"]
        )

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log(
            "auxiliary",
            F.cross_entropy(self.auxiliary(self.net[:2](batch["inputs"])), batch["labels"]),
        )


class UnusedAverage(Plain):
    def after_training(self):
        self.average = timm.utils.ModelEmaV3(self.net)


class UsedAverage(Plain):
    def loss(self, batch):
        return F.cross_entropy(self(batch["inputs"]), batch["labels"])

    def after_training(self):
        self.average = torch.optim.swa_utils.AveragedModel(lagging(self.net))

    def logits(self, batch):
        return self.average(batch["inputs"])

    def predict_step(self, batch, batch_idx):
        return self.logits(batch)


class SwapsModules(Plain):
    def after_training(self):
        self.average = lagging(self.net)

    def swap(self):
        self.net, self.average = self.average, self.net

    def on_validation_start(self):
        self.swap()

    on_validation_end = on_test_start = on_test_end = on_validation_start
    on_predict_start = on_predict_end = on_validation_start


class SwapsWeights(SwapsModules):
    def swap(self):
        exchange(self.net.parameters(), self.average.parameters())


class SwapsForAnEpoch(Plain):
    """The average is a plain list, which only the end hook puts right again."""

    def after_training(self):
        self.shadow = [parameter.detach() for parameter in lagging(self.net).parameters()]

    def on_validation_epoch_start(self):
        exchange(self.net.parameters(), self.shadow)

    on_validation_epoch_end = on_test_epoch_start = on_test_epoch_end = on_validation_epoch_start


class SwapsForABatch(Plain):
    def after_training(self):
        self.average = lagging(self.net)

    def on_validation_batch_start(self, *_):
        exchange(self.net.parameters(), self.average.parameters())

    on_validation_batch_end = on_test_batch_start = on_test_batch_end = on_validation_batch_start


class SwappingCallback(Callback):
    def on_validation_start(self, trainer, module):
        exchange(module.net.parameters(), module.average.parameters())

    on_validation_end = on_test_start = on_test_end = on_validation_start
    on_predict_start = on_predict_end = on_validation_start


class LeftToACallback(Plain):
    def after_training(self):
        self.average = lagging(self.net)


class AsksTheTrainer(Plain):
    def on_validation_start(self):
        self.shift = (
            len(self.trainer.val_dataloaders.dataset) / 100 / self.trainer.num_val_batches[0]
        )

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "inputs": batch["inputs"] + self.shift}

    def validation_step(self, *args):
        super().validation_step(*args)


def lagging(net):
    """Return a copy with other weights, as a moving average has."""
    average = copy.deepcopy(net).requires_grad_(False)
    for parameter in average.parameters():
        parameter += 0.15 * torch.randn_like(parameter)
    return average


@torch.no_grad()
def exchange(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        kept = one.clone()
        one.copy_(other)
        other.copy_(kept)


def mlp(*head):
    return nn.Sequential(
        nn.Linear(COLUMNS, WIDTH), nn.Tanh(), *(head or [nn.Linear(WIDTH, CLASSES)])
    )


def convolution(outputs=CLASSES, **options):
    return nn.Sequential(
        nn.Unflatten(1, (WIDTH, 1)), nn.Conv1d(WIDTH, outputs, 1, **options), nn.Flatten()
    )


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(CLASSES, WIDTH))

    def forward(self, features):
        return 4 * F.linear(F.normalize(features), F.normalize(self.centres))


class CosineLinear(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, CLASSES, bias=False)
        self.weight.data *= torch.tensor([[6.0], [1], [0.2]])

    def forward(self, features):
        return 4 * F.linear(F.normalize(features), F.normalize(self.weight))


class LowRank(nn.Module):
    def __init__(self, trained=True):
        super().__init__()
        self.base, self.down, self.up = (
            nn.Linear(WIDTH, CLASSES),
            nn.Linear(WIDTH, 2),
            nn.Linear(2, CLASSES, False),
        )
        self.up.requires_grad_(trained).weight.data *= trained

    def forward(self, features):
        return self.base(features) + self.up(self.down(features))


class Ensemble(nn.ModuleList):
    def forward(self, inputs):
        return torch.stack([member(inputs) for member in self]).mean(0)


class MeanOfTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        return self.head(self.table(tokens)).mean(1)


class Upcast(nn.Module):
    def forward(self, values):
        return values.float()


def hugging_face(kind, module=Text, **options):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "vocab_size": WORDS,
    }
    tokens = {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "max_position_embeddings": 2 * TOKENS,
    }
    config = transformers.AutoConfig.for_model(
        kind, **{"num_labels": CLASSES, **sizes, **tokens, **options}
    )
    images = module is Pixels
    builder = (
        transformers.AutoModelForImageClassification
        if images
        else transformers.AutoModelForSequenceClassification
    )
    return module(builder.from_config(config))


def from_timm(name, **options):
    return Plain(timm.create_model(name, num_classes=CLASSES, **options))


def squeezenet():
    """Its own classifier, a convolution and then a ReLU, on a short stem."""
    net = models.squeezenet1_1(num_classes=CLASSES)
    net.features = nn.Sequential(nn.Conv2d(3, 512, 4, 8), nn.Tanh())
    return Plain(net)


@dataclass
class Case:
    """Each of ``methods`` must go into the model or, where there is a ``refusal``, be refused with that cause."""

    build: Callable[[], nn.Module]
    methods: tuple[str, ...] = ("logit_adjustment", "balanced")
    refusal: str | None = None
    data: str = "table"
    classes: int = CLASSES
    steps: int = 10  # of training
    ignored: int | None = None
    callbacks: tuple = ()
    trainer: dict = field(default_factory=dict)


OFFSETS, NEW_HEAD = ("logit_adjustment",), ("balanced",)
SEARCHED = ("offsets", "refit")
NO_BIAS = {"methods": OFFSETS, "refusal": "No bias of this model has one entry for each class"}
CHANGED = {"methods": ("offsets",), "refusal": "The logits are changed after the bias"}
BF16_MIXED, BF16_TRUE = {"precision": "bf16-mixed"}, {"precision": "bf16-true"}
NO_GRAD = {
    "inference_mode": False
}  # TorchScript cannot run a graph that it has trained in inference mode
VIT = {"patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2, "img_size": SIDE}

IMAGES = {
    "torchvision mobilenet": lambda: Plain(
        models.MobileNetV2(CLASSES, 0.25, [[1, 32, 1, 2], [2, 32, 1, 2]])
    ),
    "torchvision shufflenet": lambda: Plain(
        models.ShuffleNetV2([1, 1, 1], [8, 8, 16, 16, 16], CLASSES)
    ),
    "torchvision densenet": lambda: Plain(models.DenseNet(4, (1, 1), 8, num_classes=CLASSES)),
    "torchvision vit": lambda: Plain(
        models.VisionTransformer(SIDE, 8, 1, 2, 16, 16, num_classes=CLASSES)
    ),
    "torchvision swin": lambda: Plain(
        models.SwinTransformer([4, 4], 8, [2], [2], [2, 2], num_classes=CLASSES)
    ),
    "timm resnet": lambda: from_timm("test_resnet", channels=(8, 8, 8, 8), stem_width=8),
    "timm vit": lambda: from_timm("vit_tiny_patch16_224", **VIT),
    "hugging face vit": lambda: hugging_face("vit", Pixels, image_size=SIDE, patch_size=8),
}
CASES = {
    **{name: Case(build, data="images") for name, build in IMAGES.items()},
    "torchvision squeezenet": Case(squeezenet, data="images", **CHANGED),
    "timm deit with two heads": Case(
        lambda: from_timm("deit_tiny_distilled_patch16_224", **VIT), OFFSETS, data="images"
    ),
    "bert": Case(lambda: hugging_face("bert"), data="text"),
    "distilbert with its own loss": Case(
        lambda: hugging_face("distilbert", TextWithOwnLoss, hidden_dim=16), data="text"
    ),
    "roberta": Case(lambda: hugging_face("roberta"), data="text"),
    "gpt2": Case(lambda: hugging_face("gpt2"), NEW_HEAD, data="text"),
    "llama with its own loss": Case(
        lambda: hugging_face("llama", TextWithOwnLoss), NEW_HEAD, data="text"
    ),
    "qwen2 in bf16": Case(
        lambda: hugging_face("qwen2", num_key_value_heads=1),
        NEW_HEAD,
        data="text",
        trainer=BF16_MIXED,
    ),
    "llama with one logit": Case(
        lambda: hugging_face("llama", num_labels=1), NEW_HEAD, steps=0, data="text", classes=2
    ),
    "mean of the tokens' logits": Case(lambda: Plain(MeanOfTokens()), OFFSETS, data="text"),
    "plain": Case(Plain, SEARCHED),
    "no bias": Case(lambda: Plain(mlp(nn.Linear(WIDTH, CLASSES, False))), NEW_HEAD),
    "log-softmax": Case(lambda: Plain(mlp(nn.Linear(WIDTH, CLASSES), nn.LogSoftmax(1)))),
    "softmax": Case(lambda: Deciding(lambda net, x: net(x).softmax(1))),
    "sigmoid": Case(lambda: Deciding(lambda net, x: net(x).sigmoid())),
    "temperature": Case(lambda: Deciding(lambda net, x: net(x) / 3)),
    "prior added in the step": Case(
        lambda: Deciding(lambda net, x: net(x) + torch.tensor([1.0, 0, -1])), OFFSETS
    ),
    "cosine head on an embedding": Case(
        lambda: Plain(mlp(nn.Linear(WIDTH, WIDTH), Cosine())), **NO_BIAS
    ),
    "cosine nn.Linear": Case(lambda: Plain(mlp(CosineLinear())), **NO_BIAS),
    "convolution head": Case(lambda: Plain(mlp(convolution())), ("offsets", *OFFSETS)),
    "convolution head with no bias": Case(lambda: Plain(mlp(convolution(bias=False))), **NO_BIAS),
    "convolution head, temperature": Case(
        lambda: Deciding(lambda net, x: net(x) / 3, mlp(convolution())), OFFSETS
    ),
    "hidden layer of three": Case(
        lambda: Plain(
            mlp(
                nn.Linear(WIDTH, 3),
                nn.Tanh(),
                nn.Unflatten(1, (3, 1)),
                nn.Conv1d(3, 3, 1),
                nn.Flatten(),
            )
        ),
        OFFSETS,
    ),
    "batch norm after the head": Case(
        lambda: Plain(mlp(nn.Linear(WIDTH, CLASSES), nn.BatchNorm1d(CLASSES))), OFFSETS
    ),
    "weight norm": Case(
        lambda: Plain(mlp(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, CLASSES)))),
        OFFSETS,
    ),
    "low-rank adapter": Case(lambda: Plain(mlp(LowRank())), OFFSETS),
    "adapter that is still zero": Case(lambda: Plain(mlp(LowRank(trained=False)))),
    "ensemble": Case(lambda: Plain(Ensemble([mlp(), mlp()])), OFFSETS),
    "auxiliary head": Case(Auxiliary),
    "averaged views": Case(lambda: Deciding(lambda net, x: (net(x) + net(x.roll(1, 1) / 2)) / 2)),
    "views in one call": Case(
        lambda: Deciding(
            lambda net, x: net(torch.cat([x, x.roll(1, 1) / 2])).unflatten(0, (2, -1)).mean(0)
        ),
        OFFSETS,
    ),
    "averaged probabilities": Case(
        lambda: Deciding(
            lambda net, x: (net(x).softmax(1) + net(3 * x.roll(1, 1)).softmax(1)) / 2
        ),
        **CHANGED,
    ),
    "unused average": Case(UnusedAverage),
    "average that validation calls": Case(UsedAverage),
    "hooks swap modules": Case(SwapsModules),
    "hooks swap weights": Case(SwapsWeights, OFFSETS),
    "hooks swap weights for a batch": Case(
        SwapsForABatch, OFFSETS, "`Trainer.predict` does not use"
    ),
    "hooks swap in a list": Case(SwapsForAnEpoch, OFFSETS, "a validation hook replaces it"),
    "a callback swaps weights": Case(LeftToACallback, OFFSETS, callbacks=(SwappingCallback(),)),
    "asks the trainer": Case(AsksTheTrainer),
    "pytorch_lightning": Case(OldPackage),
    "pytorch_lightning with a hook": Case(OldPackageWithHook),
    "bf16-mixed": Case(Plain, SEARCHED, trainer=BF16_MIXED),
    "bf16-mixed, cast back": Case(
        lambda: Plain(mlp(Upcast(), nn.Linear(WIDTH, CLASSES), Upcast())), trainer=BF16_MIXED
    ),
    "bf16-true": Case(Plain, SEARCHED, trainer=BF16_TRUE),
    "bf16-true convolution head": Case(
        lambda: Plain(mlp(convolution())), OFFSETS, trainer=BF16_TRUE
    ),
    "64-true": Case(Plain, trainer={"precision": "64-true"}),
    "single logit": Case(lambda: Plain(mlp(nn.Linear(WIDTH, 1))), classes=2),
    "single logit from a convolution": Case(
        lambda: Plain(mlp(convolution(1))), OFFSETS, classes=2
    ),
    "compiled network": Case(lambda: Plain(torch.compile(mlp(), backend="eager"))),
    "scripted backbone": Case(
        lambda: Plain(nn.Sequential(torch.jit.script(mlp()[:2]), nn.Linear(WIDTH, CLASSES))),
        trainer=NO_GRAD,
    ),
    "scripted network": Case(lambda: Plain(torch.jit.script(mlp())), OFFSETS, trainer=NO_GRAD),
    "scripted network that the step calls": Case(
        lambda: Deciding(lambda net, x: net(x), torch.jit.script(mlp())), OFFSETS, trainer=NO_GRAD
    ),
    "labels of -100": Case(Plain, ignored=-100),
    "labels of 255": Case(Ignoring, ignored=255),
}
