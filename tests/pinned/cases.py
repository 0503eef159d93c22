"""Results on small seeded data, computed through public names only.

`python -m tests.pinned.cases` rewrites results.json, and with the starts of some ids it rewrites only those cases. Do
that only for a change that is meant to move a result. A case returns a dict of results, and `pinned` keeps their
numbers and decisions without their wording.
"""

import copy
import json
import math
import sys
import tempfile
import warnings
import zlib
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    Trainer,
    seed_everything,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_fax as fax
from lightning_fax import focus, sampling, schedules
from lightning_fax import objectives as obj

RESULTS = Path(__file__).with_name("results.json")
NAMES = ["cat", "dog", "fox"]
SITES = ["north", "south"]
SIZES = {"train": 400, "val": 300, "test": 200}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def variants(**options):
    """Register one case for each variant, whose dict gives the function's arguments."""

    def register(function):
        CASES.update(
            {
                f"{function.__name__}_{name}": partial(function, **given)
                for name, given in options.items()
            }
        )
        return function

    return register


def run(name):
    """Return a case's results, which do not depend on the cases that ran before it."""
    torch.set_num_threads(1)
    seed_everything(0, verbose=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        warnings.catch_warnings(action="ignore"),
    ):
        return CASES[name]()


# What is kept of each kind of result


def fields(result, names):
    return {name: getattr(result, name) for name in names.split()}


def brief(scores):
    checks = [
        fields(one, "observed bound floor met verdict rows_needed") for one in scores.constraints
    ]
    return {**fields(scores, "value violation counts"), "constraints": checks}


def pinned(result):
    """Return plain values, fit for JSON."""
    match result:
        case fax.Scores():
            rates = fields(
                result, "accuracy support recall precision f1 interval precision_interval"
            )
            return pinned(
                {
                    **brief(result),
                    **rates,
                    "groups": {k: one.value for k, one in result.groups.items()},
                }
            )
        case fax.Report():
            rounds = fields(result, "best_round values violations offsets view")
            return pinned({**rounds, "start": brief(result.start), "best": brief(result.best)})
        case fax.Comparison():
            kept = fields(result, "best estimate intervals floors_met verdicts refer view offsets")
            splits = {"validation": result.validation, "test": result.test, **result.views}
            kept |= {
                split: {k: brief(one) for k, one in scores.items()}
                for split, scores in splits.items()
            }
            return pinned(
                {
                    **kept,
                    "tied": sorted(result.tied),
                    "requirements": list(result.requirements.values()),
                }
            )
        case fax.Rule():
            return pinned(fields(result, "takes class_names multilabel"))
        case fax.Audit():
            return pinned(findings(result))
        case nn.Module():
            return pinned(
                {name: checksum(weights) for name, weights in result.state_dict().items()}
            )
        case torch.Tensor() | np.ndarray():
            return pinned(result.tolist())
        case dict():
            return {str(key): pinned(value) for key, value in result.items()}
        case list() | tuple():
            return [pinned(value) for value in result]
        case float():
            return float(f"{result:.7g}") if math.isfinite(result) else str(result)
    return result


def checksum(values):
    """Return the mean size, and a projection that also changes when entries trade places."""
    values = values.detach().double().flatten()
    return [
        values.abs().mean(),
        values @ torch.arange(len(values)).double().cos() / len(values) ** 0.5,
    ]


def findings(found):
    def hidden(part):  # a part is known by its focus, since its name is wording
        inner = part.config and part.config["init_args"]["focus"]
        return inner and [inner["class_path"].rpartition(".")[2], inner.get("init_args", {})]

    return {
        "samples": found.samples,
        "parts": [
            {
                "focus": hidden(one),
                **fields(one, "pull interval suspect label"),
                "explained": bool(one.explained_by),
            }
            for one in found.parts
        ],
        "slices": [
            fields(one, "label size error_rate error_rate_elsewhere q_value is_group")
            for one in found.slices
        ],
        "labels": sorted(
            [one.split, one.index, one.given, one.suggested, one.suggested_probability]
            for one in found.suspect_labels
        ),
        "copies": sorted(
            [
                one.split,
                one.index,
                one.other_split,
                one.other_index,
                one.same_label,
                one.similarity,
            ]
            for one in found.copies
        ),
    }


def decided(rule, outputs):
    """The probabilities of a few rows fix the rule's weights and calibration, and a hash covers every decision."""
    decisions = rule(outputs)
    flags = [decisions.classes.long().tolist(), decisions.referred.long().tolist()]
    return {
        "rule": rule,
        "referred": decisions.referred.sum(),
        "decisions": zlib.crc32(json.dumps(flags).encode()),
        "probabilities": decisions.probabilities[:4],
        "mean_probabilities": decisions.probabilities.mean(0),
    }


# Data and models. NumPy's RandomState gives the same numbers in every release.


def floats(values):
    return torch.tensor(values, dtype=torch.float32)


def table(split, classes=3, multilabel=False):
    """Return rows with rare classes and a noisier second site. The last column gives the class away in training."""
    size, random = SIZES[split], np.random.RandomState(list(SIZES).index(split))
    labels = random.choice(classes, size, p=[0.6, 0.27, 0.13] if classes == 3 else [0.78, 0.22])
    flags = random.rand(size, 3) < [0.4, 0.25, 0.12] if multilabel else np.eye(3)[labels]
    sites = (random.rand(size) < 0.4).astype(np.int64)
    inputs = random.randn(size, 6) * (1 + 0.3 * sites[:, None])
    inputs[:, :3] += 2.0 * flags
    inputs[:, 5] = 0.5 * inputs[:, 5] + 0.5 * (
        random.permutation(labels) if split == "test" else labels
    )
    first_patient = 1000 * list(SIZES).index(split)  # no patient is in two splits
    return {
        "inputs": floats(inputs),
        "labels": floats(flags) if multilabel else torch.tensor(labels),
        "sites": torch.tensor(sites),
        "about": torch.tensor(random.rand(size, 2) < 0.55).long(),
        "patients": torch.tensor(np.argsort(np.argsort(labels, kind="stable")) // 3)
        + first_patient,
    }


class Data(LightningDataModule):
    def __init__(self, splits, *extra, class_names=NAMES):
        super().__init__()
        self.class_names = class_names
        keys = ["inputs", "labels", *extra]
        self.sets = {
            split: TensorDataset(*(rows[key] for key in keys)) for split, rows in splits.items()
        }

    def train_dataloader(self):
        return DataLoader(self.sets["train"], 50, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.sets["val"], 100)

    def test_dataloader(self):
        return DataLoader(self.sets["test"], 100)


class Model(LightningModule):
    def __init__(self, width=6, outputs=3, first=None):
        super().__init__()
        self.backbone = nn.Sequential(first or nn.Flatten(), nn.Linear(width, 8), nn.Tanh())
        self.head = nn.Linear(8, outputs)
        random = np.random.RandomState(7)
        for weights in self.parameters():
            weights.data = floats(random.randn(*weights.shape) * 0.5 / weights.shape[-1] ** 0.5)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def loss(self, batch):
        logits, labels = self(batch[0]), batch[1]
        if logits.shape[1] == 1:
            return F.binary_cross_entropy_with_logits(logits[:, 0], labels.float())
        if labels.ndim == 2 and (labels.sum(1) - 1).abs().max() > 0.5:
            return F.binary_cross_entropy_with_logits(logits, labels)
        return F.cross_entropy(logits, labels)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trained(model, rows, steps=30, lr=0.3):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        model.loss([rows["inputs"], rows["labels"]]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model


def problem(classes=3, multilabel=False):
    splits = {split: table(split, classes, multilabel) for split in SIZES}
    return trained(Model(outputs=1 if classes == 2 else 3), splits["train"]), splits


def trainer(*callbacks, epochs=3):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return Trainer(
        accelerator="cpu", devices=1, max_epochs=epochs, callbacks=list(callbacks), **quiet
    )


def wrapped(splits, extra=None, class_names=NAMES, **options):
    """Return a SelMix wrapper, whose batches have the field `extra` as groups or as `keep_together`."""
    roles = {
        None: {},
        "sites": {"group_key": 2, "group_names": SITES},
        "about": {"group_key": 2, "group_names": ["young", "urban"], "overlapping_groups": True},
        "patients": {"keep_together": 2},
    }
    data = Data(splits, *([extra] if extra else []), class_names=class_names)
    return fax.SelMixDataModule(data, **roles[extra], **options)


def roles(rows, extra):
    """Return the same as arguments of `Outputs` and `evaluate_logits`."""
    about = [
        [name for name, flag in zip(["young", "urban"], row, strict=True) if flag]
        for row in rows["about"].tolist()
    ]
    return {
        None: {},
        "sites": {"groups": [SITES[site] for site in rows["sites"].tolist()]},
        "about": {"groups": about, "overlapping_groups": True},
        "patients": {"keep_together": rows["patients"]},
    }[extra]


def fox(level=0.7, **options):
    return obj.Constrained("accuracy", [obj.RecallAtLeast(level, classes="fox", **options)])


def few_missed_foxes(confusion):
    return confusion.trace() - 3 * (confusion[2].sum() - confusion[2, 2])


class OwnObjective(obj.Objective):
    def __call__(self, confusion):
        return (confusion.diagonal() / confusion.sum(1).clamp_min(1e-9)).min()

    def surrogate(self, confusion):
        return -(-5 * confusion.diagonal() / confusion.sum(1).clamp_min(1e-9)).logsumexp(0) / 5

    def violation(self, confusion):
        return (confusion[:, 2].sum() - 0.17).clamp_min(0)


class OwnGroupObjective(obj.Objective):
    needs_groups = True

    def __call__(self, confusion):
        return (
            confusion.diagonal(dim1=1, dim2=2).sum(1) / confusion.sum((1, 2)).clamp_min(1e-9)
        ).min()


# compare and compare_outputs

SHORTCUT = focus.Hide(columns=[5])
PRECISE = obj.Constrained("mean_recall", [obj.PrecisionAtLeast(0.6, confidence=0.95)])
FAIR = obj.Constrained("accuracy", [obj.GapAtMost(obj.Recall("dog"), 0.1)])


@variants(
    plain={"objective": "min_recall"},
    groups={
        "objective": "worst_group",
        "extra": "sites",
        "methods": ["reweighted", "dfr", "selmix"],
    },
    overlapping_groups={
        "objective": "worst_group",
        "extra": "about",
        "methods": ["offsets", "reweighted"],
    },
    keep_together={"objective": "mean_recall", "extra": "patients", "methods": ["offsets", "dfr"]},
    confidence_and_refer={
        "objective": fox(0.6, confidence=0.95),
        "refer": 0.1,
        "methods": ["balanced"],
    },
    one_logit={"objective": "min_recall", "classes": 2, "methods": ["offsets", "balanced"]},
    multilabel={"objective": "macro_f1", "multilabel": True},
    shortcut={"objective": "mean_recall", "shortcut": True, "methods": ["offsets", "balanced"]},
)
def compare_model(objective, extra=None, classes=3, multilabel=False, shortcut=False, **options):
    model, splits = problem(classes, multilabel)
    data = wrapped(splits, extra) if extra else Data(splits, class_names=NAMES[:classes])
    data = fax.FaXDataModule(data, focus=SHORTCUT) if shortcut else data
    comparison = fax.compare(model, data, objective, trainer=trainer(), **options)
    results = {"comparison": comparison}
    for method in comparison.validation:
        rule = comparison.apply(changed := copy.deepcopy(model), method)
        results[method] = {
            **decided(rule, changed(splits["test"]["inputs"]).detach()),
            "head": changed.head,
        }
    return results


@variants(
    logits={"objective": "mean_recall"},
    validation_only={"objective": "macro_f1", "splits": ["val"]},
    probabilities={"objective": "min_recall", "given": ["probabilities"]},
    features={"objective": "hmean_recall", "given": ["logits", "features"], "methods": ["refit"]},
    features_only={"objective": "mean_recall", "given": ["features"], "methods": ["balanced"]},
    one_logit={"objective": obj.FBeta(2, classes="dog"), "classes": 2},
    groups={"objective": "worst_group", "extra": "sites"},
    group_floor={"objective": fox(0.6, groups="each"), "extra": "sites"},
    group_gap={"objective": FAIR, "extra": "sites", "methods": ["offsets"]},
    overlapping_groups={"objective": fox(0.6, groups="each"), "extra": "about"},
    keep_together={"objective": fox(0.5, confidence=0.95), "extra": "patients"},
    requirement={"objective": fox()},
    requirement_missed={
        "objective": obj.Constrained("accuracy", [obj.RecallAtLeast(0.97)]),
        "classes": 2,
    },
    confidence={"objective": fox(confidence=0.95)},
    refer={"objective": fox(), "refer": 0.15, "methods": ["offsets"]},
    at_prior={"objective": obj.AtPrior(obj.MacroFBeta(), {"fox": 0.03})},
    coverage={"objective": "mean_recall_coverage"},
    own_function={"objective": few_missed_foxes},
    own_subclass={"objective": OwnObjective()},
    multilabel={"objective": "micro_f1", "multilabel": True},
    multilabel_confidence={
        "objective": PRECISE,
        "multilabel": True,
        "given": ["logits", "features"],
    },
    multilabel_probabilities={
        "objective": "macro_f1",
        "multilabel": True,
        "given": ["probabilities"],
        "refer": 0.1,
    },
    multilabel_groups={"objective": fox(groups="each"), "multilabel": True, "extra": "sites"},
)
def compare_outputs(
    objective, extra=None, classes=3, multilabel=False, given=("logits",), splits=SIZES, **options
):
    model, rows = problem(classes, multilabel)

    @torch.no_grad()
    def outputs(split):
        logits = model(rows[split]["inputs"])
        values = {"logits": logits, "features": model.backbone(rows[split]["inputs"])}
        if "probabilities" in given:
            values = {"logits": logits.sigmoid() if multilabel else logits.softmax(1)}
        else:
            values = {name: values[name] for name in given}
        return fax.Outputs(rows[split]["labels"], **values, **roles(rows[split], extra))

    others = {split: outputs(split) for split in splits if split != "val"}
    comparison = fax.compare_outputs(
        outputs("val"), objective, class_names=NAMES[:classes], **others, **options
    )
    test = outputs("test")
    comparison.rule().save("rule.json")
    rules = {method: decided(comparison.rule(method), test) for method in comparison.validation}
    return {"comparison": comparison, **rules, "loaded": decided(fax.Rule.load("rule.json"), test)}


# evaluate, evaluate_logits and ObjectiveMetric

BOUNDS = obj.Constrained(
    "macro_f1",
    [
        obj.RecallAtLeast(0.45),
        obj.PrecisionAtLeast(0.7, classes="dog", confidence=0.9),
        obj.AtLeast("mean_recall", 0.6, confidence=0.95),
        obj.AtLeast("min_recall", 0.3, confidence=0.95),
    ],
)
SCORED = {
    "plain": {"objective": "min_recall"},
    "requirements": {"objective": BOUNDS},
    "groups": {"objective": FAIR, "extra": "sites"},
    "multilabel": {"objective": PRECISE, "multilabel": True},
}
SCORED_BY_ROW = {
    "overlapping_groups": {"objective": "worst_group", "extra": "about"},
    "keep_together": {"objective": BOUNDS, "extra": "patients"},
    "one_logit": {"objective": "gmean_recall", "classes": 2},
}


@variants(**SCORED, **SCORED_BY_ROW)
def evaluate_model(objective, extra=None, classes=3, multilabel=False):
    model, splits = problem(classes, multilabel)
    data = wrapped(splits, extra, NAMES[:classes])
    return {
        "scores": fax.evaluate(
            model, data.test_dataloader(), objective, datamodule=data, trainer=trainer()
        )
    }


@variants(**SCORED, **SCORED_BY_ROW)
def evaluate_logits(objective, extra=None, classes=3, multilabel=False):
    model, splits = problem(classes, multilabel)
    rows = splits["val"]
    if multilabel:
        rows["labels"][::7, 1] = -1  # unknown
    logits, options = model(rows["inputs"]).detach().numpy(), roles(rows, extra)
    return {
        "scores": fax.evaluate_logits(
            logits, rows["labels"], objective, class_names=NAMES[:classes], **options
        )
    }


@variants(**SCORED)
def evaluate_metric(objective, extra=None, multilabel=False):
    model, splits = problem(multilabel=multilabel)
    metric = fax.ObjectiveMetric(
        objective, 3, class_names=NAMES, group_names=SITES if extra else None
    )
    for inputs, *others in Data(splits, *([extra] if extra else [])).val_dataloader():
        metric.update(model(inputs).detach(), *others)
    return {"value": metric.compute(), "scores": metric.scores()}


# Objectives

COUNTS = [[[50, 6, 2], [9, 20, 3], [5, 4, 7]], [[30, 8, 5], [4, 17, 1], [6, 1, 9]]]
NEGLECTED = [[[55, 3, 0], [12, 20, 0], [9, 7, 0]], [[40, 3, 0], [5, 17, 0], [0, 0, 0]]]
OBJECTIVES = {
    "accuracy": obj.Accuracy(),
    "mean_recall": obj.MeanRecall(),
    "min_recall": obj.MinRecall(),
    "min_recall_soft": obj.MinRecall(sharpness=3),
    "hmean_recall": obj.HMeanRecall(),
    "gmean_recall": obj.GMeanRecall(),
    "min_head_tail_recall": obj.MinHeadTailRecall(),
    "min_coverage": obj.MinCoverage(),
    "macro_f_beta": obj.MacroFBeta(2),
    "f_beta": obj.FBeta(0.5, classes=["dog", "fox"]),
    "recall": obj.Recall("fox"),
    "precision": obj.Precision(["cat", "fox"]),
    "specificity": obj.Specificity("dog"),
    "cost_matrix": obj.CostMatrix([[0, 1, 2], [3, 0, 1], [8, 4, 0]]),
    "worst_group": obj.WorstGroup(),
    "at_prior": obj.AtPrior(
        obj.Constrained("macro_f1", [obj.PrecisionAtLeast(0.4)]), {"fox": 0.02}
    ),
    "recall_at_least": fox(),
    "recall_at_least_confidence": fox(confidence=0.95),
    "recall_at_least_groups": fox(groups="each"),
    "precision_at_least": PRECISE,
    "coverage_at_least": obj.Constrained("mean_recall", [obj.CoverageAtLeast()]),
    "coverage_at_least_head_tail": obj.Constrained(
        "hmean_recall", [obj.CoverageAtLeast(head_tail=True)]
    ),
    "at_least": obj.Constrained(obj.Recall("fox"), [obj.AtLeast(obj.Specificity("fox"), 0.95)]),
    "at_least_groups": obj.Constrained(
        "accuracy", [obj.AtLeast("mean_recall", 0.7, groups=["south"])]
    ),
    "at_most": obj.Constrained(
        few_missed_foxes, [obj.AtMost(lambda confusion: confusion[:, 0].sum(), 0.5)]
    ),
    "gap_at_most": FAIR,
    "gap_at_most_confidence": obj.Constrained(
        "accuracy", [obj.GapAtMost(obj.Recall("dog"), 0.1, confidence=0.95)]
    ),
    "several_bounds": BOUNDS,
    "own_subclass": OwnObjective(),
    "own_subclass_constrained": obj.Constrained(
        OwnObjective(), [obj.RecallAtLeast(0.8, classes="dog")]
    ),
    "own_subclass_groups": OwnGroupObjective(),
}


@variants(**{name: {"given": given} for name, given in OBJECTIVES.items()})
def objective(given):
    results = {}
    for name, counts in {
        "usual": torch.tensor(COUNTS),
        "neglected": torch.tensor(NEGLECTED),
    }.items():
        bound = given.bind([240, 110, 50], NAMES, sample_size=int(counts.sum()), group_names=SITES)
        joint = (
            (counts if bound.needs_groups else counts.sum(0)).double() / counts.sum()
        ).requires_grad_()
        surrogate = bound.surrogate(joint)
        sites, labels, predicted = (
            torch.ones_like(counts).nonzero().repeat_interleave(counts.flatten(), 0).T
        )
        logits, groups = (
            2.0 * F.one_hot(predicted, 3) - 1,
            [SITES[site] for site in sites.tolist()],
        )
        scores = fax.evaluate_logits(
            logits, labels, given, groups=groups, class_names=NAMES, train_counts=[240, 110, 50]
        )
        results[name] = {
            "value": bound(joint),
            "surrogate": surrogate,
            "gradient": torch.autograd.grad(surrogate, joint)[0],
            "violation": bound.violation(joint),
            "with_groups": [
                scores.value,
                scores.violation,
                *(one.value for one in scores.groups.values()),
            ],
        }
    return results


@case
def objective_names():
    model, splits = problem()
    logits, labels = model(splits["val"]["inputs"]).detach(), splits["val"]["labels"]
    names = ["accuracy", "macro_f1", "micro_f1", "min_coverage", "min_head_tail_recall"]
    names += [f"{mean}_recall" for mean in ["mean", "min", "hmean", "gmean"]]
    names += [
        f"{mean}_recall{part}_coverage"
        for mean in ["mean", "hmean"]
        for part in ["", "_head_tail"]
    ]
    scores = {
        name: fax.evaluate_logits(logits, labels, name, train_counts=[240, 110, 50])
        for name in names
    }
    return {name: [one.value, one.violation] for name, one in scores.items()}


# SelMix

TUNED = {
    "plain": {"objective": "min_recall"},
    "without_offsets": {"objective": "min_recall", "offsets": False},
    "groups": {"objective": "worst_group", "extra": "sites"},
    "overlapping_groups": {"objective": "worst_group", "extra": "about", "offsets": False},
    "pool": {"objective": "mean_recall", "pool": True, "pseudo_label_every": 2, "offsets": False},
    "requirement": {"objective": fox(0.7, confidence=0.95)},
    "shortcut": {"objective": "mean_recall", "shortcut": True, "offsets": False},
}
PUBLISHED = {
    "sampling": sampling.Softmax(),
    "smoothing": 0,
    "freeze_backbone": False,
    "offsets": False,
}


def pairs(splits, extra=None, pool=False, shortcut=False):
    if shortcut:
        return fax.SelMixDataModule(
            fax.FaXDataModule(Data(splits), focus=SHORTCUT), steps_per_epoch=8
        )
    return wrapped(
        splits, extra, steps_per_epoch=8, unlabeled=splits["test"]["inputs"] if pool else None
    )


@variants(**TUNED, published={"objective": "hmean_recall", **PUBLISHED})
def selmix_callback(objective, extra=None, pool=False, shortcut=False, **options):
    model, splits = problem()
    selmix = fax.SelMixFineTune(objective, lr=0.1, verbose=False, **options)
    trainer(selmix).fit(model, pairs(splits, extra, pool, shortcut))
    return {"model": model, **fields(selmix, "report confusion gain pair_distribution")}


@variants(
    **TUNED,
    proportional={
        "objective": "gmean_recall",
        "sampling": sampling.Proportional(),
        "beta_min": 0.8,
    },
)
def selmix_head(objective, extra=None, pool=False, shortcut=False, **options):
    model, splits = problem()
    data = pairs(splits, extra, pool, shortcut)
    report = fax.fine_tune_head(
        model, data, objective, steps=40, lr=0.03, trainer=trainer(), verbose=False, **options
    )
    return {"model": model, "report": report}


# FaX


def images(split, size=120):
    """Return 8 by 8 images of two classes, with a faint object, and a corner that gives the class away."""
    random = np.random.RandomState(10 + list(SIZES).index(split))
    labels = random.randint(2, size=size)
    inputs = 0.6 * random.rand(size, 3, 8, 8)
    inputs[:, :, 3:6, 3:6] += 0.05 * labels[:, None, None, None]
    inputs[:, :, :2, :2] = labels[:, None, None, None]
    masks = torch.zeros(size, 1, 8, 8)
    masks[:, :, 2:7, 2:7] = 1
    return {"inputs": floats(inputs), "labels": torch.tensor(labels), "masks": masks}


class Logged(Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_end(self, trainer, module):
        self.epochs.append(
            {key: float(value) for key, value in trainer.callback_metrics.items() if "fax/" in key}
        )


@variants(
    mix={},
    mix_by_step={
        "scheduler": {"schedule": schedules.PiecewiseLinear([(0.5, 0.2)]), "interval": "step"}
    },
    blend={"strategy": "blend", "scheduler": {"schedule": schedules.Linear(0.2, 0.9)}},
    random_blend={"strategy": "random_blend", "scheduler": {"duration": 2}},
    mirror={"strategy": "mirror", "scheduler": {"schedule": schedules.Step(0.5, 0.5)}},
    swap={
        "focus": focus.Swapped(SHORTCUT),
        "scheduler": {"schedule": schedules.Constant(0), "objective": "accuracy"},
    },
    mixup={"focus": focus.MixUp(3)},
)
def fax_table(scheduler=None, **options):
    model, logged = Model(), Logged()
    data = fax.FaXDataModule(
        Data({split: table(split) for split in SIZES}), **{"focus": SHORTCUT, **options}
    )
    trainer(fax.AlphaScheduler(**scheduler or {}), logged).fit(model, data)
    return {"model": model, "logged": logged.epochs}


@variants(
    swap_region={"focus": focus.Swapped(focus.Hide(region=(0, 0, 2, 2)))},
    swap_colour={"focus": focus.Swapped(focus.Grayscale())},
    swap_background={"focus": focus.Swapped(focus.Foreground(2)), "drop_keys": [2]},
    swap_several={"focus": focus.Swapped(focus.Compose([focus.Blur(1.0), focus.FixedExposure()]))},
    random_colour={"focus": focus.RandomColor()},
    colour_jitter={"focus": focus.ColorJitter()},
)
def fax_images(**options):
    model, data = (
        Model(192, 2),
        Data({split: images(split) for split in SIZES}, "masks", class_names=NAMES[:2]),
    )
    trainer(fax.AlphaScheduler(), epochs=2).fit(model, fax.FaXDataModule(data, **options))
    return {"model": model}


@case
def fax_evaluate_focus():
    model, splits = problem()
    data, views = fax.FaXDataModule(Data(splits), focus=SHORTCUT), ["full", "focused", "swapped"]
    return {
        "views": fax.evaluate_focus(
            model, data, "mean_recall", split="val", views=views, trainer=trainer()
        )
    }


@case
def fax_compare_focus():
    data = fax.FaXDataModule(Data({split: table(split) for split in SIZES}), focus=SHORTCUT)
    comparison = fax.compare_focus(Model, data, make_trainer=partial(trainer, epochs=2))
    comparison.apply(model := Model())
    return {"comparison": comparison, "model": model}


# audit


def spoiled(splits, classes):
    """Copy a few training samples into the test data, and make a few validation labels wrong."""
    for key in splits["test"]:
        splits["test"][key][:3] = splits["train"][key][10:13]
    splits["val"]["labels"][20:24] = (splits["val"]["labels"][20:24] + 1) % classes
    return splits


@case
def audit_images():
    splits = spoiled({split: images(split) for split in SIZES}, 2)
    model, data = (
        trained(Model(192, 2), splits["train"], lr=0.1),
        Data(splits, class_names=NAMES[:2]),
    )
    return {"audit": fax.audit(model, data, trainer=trainer(), max_rows=2500)}


@case
def audit_table():
    splits = {split: table(split) for split in SIZES}
    for rows in splits.values():
        rows["inputs"][:, 5] += 3 * rows["labels"] - 3
    rows = splits["val"]
    misled = (rows["inputs"][:, 4] > 1) & (rows["labels"] == 0)
    rows["inputs"][misled, 5] += 7
    model, data = trained(Model(), splits["train"]), wrapped(spoiled(splits, 3), "sites")
    own = {"the evidence": focus.Hide(columns=[0, 1, 2])}
    return {
        "audit": fax.audit(
            model, data, trainer=trainer(), column_names=list("abcdef"), parts=own, max_rows=2500
        )
    }


@case
def audit_texts():
    def texts(split):
        random = np.random.RandomState(20 + list(SIZES).index(split))
        labels, tokens = random.randint(2, size=200), random.randint(4, 60, size=(200, 10))
        tokens[np.arange(10) >= random.randint(7, 11, size=(200, 1))] = 0
        negated = (random.rand(200) < 0.12) & (split == "val")
        tokens[np.arange(200), random.randint(6, size=200)] = 1 + (labels ^ negated)
        tokens[negated, 6] = 3
        return {"inputs": torch.tensor(tokens), "labels": torch.tensor(labels)}

    splits = spoiled({split: texts(split) for split in SIZES}, 2)
    model = trained(
        Model(8, 2, nn.EmbeddingBag(60, 8, mode="sum", padding_idx=0)), splits["train"], steps=60
    )
    words = ["[PAD]", "purr", "bark", "never", *(f"word{index}" for index in range(4, 60))]
    data = Data(splits, class_names=NAMES[:2])
    return {"audit": fax.audit(model, data, trainer=trainer(), tokenizer=words, max_rows=2500)}


def rewrite(starts):
    """Write one line for each result of a case, so that a diff shows which results moved."""
    stored = json.loads(RESULTS.read_text()) if starts else {}
    stored |= {name: pinned(run(name)) for name in CASES if name.startswith(starts or "")}
    blocks = []
    for name in CASES:
        lines = ",\n".join(
            f'  "{key}": {json.dumps(value)}' for key, value in stored[name].items()
        )
        blocks.append(f' "{name}": {{\n{lines}\n }}')
    RESULTS.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    rewrite(tuple(sys.argv[1:]))
