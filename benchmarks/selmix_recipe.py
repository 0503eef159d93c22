"""SelMix's own recipe on long-tailed CIFAR-10: FixMatch with logit adjustment, then SelMix with an unlabeled pool.

Both stages are the configs in configs/semi_supervised/cifar10, with a smaller network and fewer steps.
"""

import argparse
import itertools
import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import SelMixFineTune, compare, evaluate
from lightning_fax.cli import FaXCLI
from lightning_fax.recipes import LongTailedCIFAR
from lightning_fax.recipes._long_tail import split_by_class, tail_sizes

CONFIGS = Path(__file__).parents[1] / "configs/semi_supervised/cifar10"
OBJECTIVES = ("mean_recall", "min_recall")
FIRST_STAGE = {"steps": 4500, "ema_decay": 0.995}
FINE_TUNING = {"trainer.max_epochs": 12, "selmix.steps_per_epoch": 30}
LONGER = {"trainer.max_epochs": 40, "selmix.steps_per_epoch": 50}
RATES = (3e-4, 3e-3)  # tried with seed 0; the configs' own 3e-4 did better on validation data

NO_POOL, FROZEN = {"selmix.unlabeled": None}, {"selmix.freeze_backbone": True}
OUR_RULES = {"selmix.sampling": "ScaledSoftmax", "selmix.smoothing": 0.5, "selmix.offsets": True}
VARIANTS = {
    "backbone trains, pool": {},
    "backbone trains, no pool": NO_POOL,
    "backbone frozen, pool": FROZEN,
    "backbone frozen, no pool": FROZEN | NO_POOL,
    "backbone frozen, no pool, our default rules": FROZEN | NO_POOL | OUR_RULES,
}
CONTROLS = {
    "no partner": NO_POOL | {"selmix.beta_min": 1.0},
    "partners by the pool's true labels": {"true_pool_labels": True},
    "the pool as labelled data": NO_POOL | {"data.largest": 4500, "data.unlabeled_largest": 0},
}
BASELINES = ("as_is", "logit_adjustment", "offsets", "refit")


class Network(nn.Sequential):
    """Five convolutions with BatchNorm, which stand in for WRN-28-2 on a CPU."""

    def __init__(self, num_classes: int = 10) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs, stride in [
            (3, 16, 2),
            (16, 32, 2),
            (32, 32, 1),
            (32, 64, 2),
            (64, 64, 1),
        ]:
            layers += [
                nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(True),
            ]
        super().__init__(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes)
        )
        self.to(memory_format=torch.channels_last)


def data_files(args: argparse.Namespace) -> dict[str, str]:
    """Use `cifar10-lt-train.npz` and `cifar10-test.npz` where the data folder has them, and download otherwise."""
    files = {
        "train_file": Path(args.data, "cifar10-lt-train.npz"),
        "test_file": Path(args.data, "cifar10-test.npz"),
    }
    return {
        "root": args.data,
        **{name: str(path) for name, path in files.items() if path.exists()},
    }


def configured(args: argparse.Namespace, config: str, changes: dict[str, Any]) -> FaXCLI:
    """Build a shipped config, with the small network, a quiet Trainer and ``changes``."""
    settings = {
        "model.network": f"{__name__}.Network",
        **{f"data.{name}": path for name, path in data_files(args).items()},
        "data.num_workers": 0,
        "trainer.accelerator": args.accelerator,
        "trainer.devices": 1,
        "trainer.logger": False,
        "trainer.enable_progress_bar": False,
        "trainer.enable_model_summary": False,
        **changes,
    }
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in settings.items()
    ]
    return FaXCLI(
        run=False,
        save_config_callback=None,
        args=["--config", str(CONFIGS / f"{config}.yaml"), *flags],
    )


def first_stage(args: argparse.Namespace) -> Path:
    """Return the checkpoint of FixMatch with logit adjustment. It is trained once, and serves every seed."""
    path = args.work / f"fixmatch-{FIRST_STAGE['steps']}.ckpt"
    if not path.exists():
        saving = {
            "dirpath": str(args.work),
            "filename": "fixmatch-unfinished",
            "enable_version_counter": False,
        }
        callbacks = [
            {"class_path": "EMAWeightAveraging", "init_args": {"decay": FIRST_STAGE["ema_decay"]}},
            {
                "class_path": "ModelCheckpoint",
                "init_args": {**saving, "save_on_train_epoch_end": True},
            },
        ]
        changes = {"trainer.max_steps": FIRST_STAGE["steps"], "trainer.callbacks": callbacks}
        cli = configured(args, "first_stage", changes)
        cli.trainer.fit(cli.model, cli.datamodule)
        (args.work / "fixmatch-unfinished.ckpt").rename(path)
    return path


def second_stage(
    args: argparse.Namespace, objective: str, seed: int, changes: dict[str, Any]
) -> FaXCLI:
    settings = {
        "seed_everything": seed,
        "selmix.init_from": str(first_stage(args)),
        "selmix.verbose": False,
        "trainer.enable_checkpointing": False,
        "data.batch_size": 250,  # of validation and test passes only: the config sets the size of training batches
    }
    return configured(args, "min_recall", {"selmix.objective": objective} | settings | changes)


def pool_labels(args: argparse.Namespace) -> Tensor:
    """Return the true labels of the pool, which the DataModule keeps to itself."""
    labels = LongTailedCIFAR(**data_files(args))._load(train=True)[1]
    return labels[
        split_by_class(labels, [tail_sizes(1500, 100, 10), tail_sizes(3000, 100, 10)], seed=0)[1]
    ]


class Oracle:
    """A ``forward`` that answers with the pool's true labels. Each pass reads the pool in order."""

    def __init__(self, labels: Tensor) -> None:
        self.labels = itertools.cycle(labels.tolist())

    def __call__(self, model: nn.Module, batch: Any) -> Tensor:
        logits = model(batch[0])
        labels = torch.tensor(list(itertools.islice(self.labels, len(logits))))
        return 10 * F.one_hot(labels, logits.shape[1]).to(logits)


def recalls(recall: Tensor) -> dict[str, Any]:
    by_class = [round(value, 4) for value in recall.tolist()]
    return {
        "mean_recall": float(recall.mean()),
        "min_recall": float(recall.min()),
        "recall": by_class,
    }


def fine_tuned(
    args: argparse.Namespace, objective: str, seed: int, changes: dict[str, Any]
) -> dict[str, Any]:
    changes, truth = dict(changes), pool_labels(args)
    oracle = changes.pop("true_pool_labels", False)
    cli = second_stage(args, objective, seed, changes)
    selmix = next(
        callback for callback in cli.trainer.callbacks if isinstance(callback, SelMixFineTune)
    )
    if oracle:
        selmix._forward = Oracle(truth)
    cli.trainer.fit(cli.model, cli.datamodule)
    test = evaluate(cli.model, cli.datamodule.test_dataloader(), trainer=quiet_trainer(args))
    scores = recalls(test.recall) | {
        "validation": selmix.report.best.value,
        "best_round": selmix.report.best_round,
        "rounds": [round(value, 4) for value in selmix.report.values],
        "likeliest_pair": float(selmix.pair_distribution.max()),
    }
    if (guesses := selmix.state_dict()["pseudo_labels"]) is not None:
        assert not oracle or torch.equal(guesses, truth)
        scores["tail_precision_in_pool"] = float((guesses == truth)[guesses >= 7].double().mean())
    return scores


def before_fine_tuning(args: argparse.Namespace) -> FaXCLI:
    cli = second_stage(args, "mean_recall", 0, NO_POOL)
    cli.model.load_state_dict(torch.load(first_stage(args))["state_dict"])
    return cli


def rarest_classes(args: argparse.Namespace) -> dict[str, Any]:
    """Measure how well the first stage knows the three rarest classes, in its labelled images and in the pool."""
    cli = before_fine_tuning(args)
    data = cli.datamodule.base
    data.setup("fit")
    labelled, pool = (
        evaluate(cli.model, DataLoader(images, 250), trainer=quiet_trainer(args))
        for images in (data.train_set, replace(data.unlabeled, targets=pool_labels(args)))
    )
    return {
        "labelled_recall": float(labelled.recall[7:].mean()),
        "pool_recall": float(pool.recall[7:].mean()),
        "pool_images": int(pool.confusion[7:].sum()),
        "pool_predicted": int(pool.confusion[:, 7:].sum()),
        "pool_correct": int(pool.confusion.diagonal()[7:].sum()),
    }


def baseline(args: argparse.Namespace, objective: str, method: str) -> dict[str, Any]:
    """Score one of the simple remedies of ``compare`` on the first stage's model."""
    cli = before_fine_tuning(args)
    found = compare(
        cli.model, cli.datamodule, objective, methods=[method], trainer=quiet_trainer(args)
    )
    return recalls(found.test[method].recall) | {"validation": found.validation[method].value}


def main() -> None:
    args = arguments(__doc__, seeds=(1, 2, 3))
    warnings.filterwarnings("ignore", "LightningCLI's args parameter")

    def store(
        row: str, seed: int, settings: dict[str, Any], run: Callable[[], dict[str, Any]]
    ) -> None:
        cell(args, "selmix_recipe", row, seed, {"first_stage": FIRST_STAGE, **settings}, run)

    def selmix(objective: str, name: str, seed: int, changes: dict[str, Any]) -> None:
        changes = FINE_TUNING | changes
        store(
            f"{objective}: {name}",
            seed,
            changes,
            partial(fine_tuned, args, objective, seed, changes),
        )

    first_stage(args)
    store("the rarest classes before fine-tuning", 0, {}, partial(rarest_classes, args))
    for objective, method in itertools.product(OBJECTIVES, BASELINES):
        store(f"{objective}: {method}", 0, {}, partial(baseline, args, objective, method))
    for objective, rate in itertools.product(OBJECTIVES, RATES):
        selmix(objective, f"trial of the rate {rate:g}", 0, {"selmix.lr": rate})
    for objective in OBJECTIVES:
        selmix(
            objective,
            "backbone frozen, no pool, ten times the rate",
            1,
            FROZEN | NO_POOL | {"selmix.lr": 3e-3},
        )
    for seed, objective in itertools.product(args.seeds, OBJECTIVES):
        for name, changes in (
            VARIANTS | CONTROLS if objective == "mean_recall" else VARIANTS
        ).items():
            selmix(objective, name, seed, changes)
    for name in ("backbone trains, pool", "backbone trains, no pool"):
        selmix("mean_recall", f"{name}, longer", args.seeds[0], VARIANTS[name] | LONGER)


if __name__ == "__main__":
    main()
