"""Every config builds, and one of each recipe trains on tiny data."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lightning_fax.cli import FaXCLI
from tests.recipes.files import masked_folder, noise, save
from tests.support import ROOT

CONFIGS = ROOT / "configs"
EVERY = sorted(
    path.relative_to(CONFIGS).as_posix()
    for path in CONFIGS.rglob("*.yaml")
    if "parts" not in path.parts[-2:]
)
pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


class Building(FaXCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--ckpt_path", type=str | None)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.slow
def test_every_config_builds(name):
    with torch.device("cpu" if name.startswith("digits") else "meta"):
        cli = Building(
            run=False, args=["--config", str(CONFIGS / name), "--trainer.accelerator=cpu"]
        )
    written = yaml.safe_load((CONFIGS / name).read_text())
    wrapper = type(cli.datamodule).__name__
    assert (wrapper == "FaXDataModule", wrapper == "SelMixDataModule") == (
        "fax" in written,
        "selmix" in written,
    )


def fit(name, *arguments):
    short = ["accelerator=cpu", "max_epochs=2", "enable_progress_bar=false"]
    cli = Building(
        run=False,
        args=[
            "--config",
            str(CONFIGS / name),
            "--data.batch_size=4",
            *(f"--trainer.{s}" for s in short),
            *arguments,
        ],
    )
    cli.trainer.limit_train_batches = (
        1  # with Lightning 2.6.0, the command line reads 1 as 1.0, which means all
    )
    cli.trainer.fit(cli.model, cli.datamodule)
    assert cli.trainer.global_step == 2
    assert cli.trainer.callback_metrics["train_loss"].isfinite()
    return cli


def tiny_cifar(classes=10):
    for name, each in (("train", 8), ("test", 2)):
        images = np.stack([noise(k, (8, 8)) for k in range(each * classes)])
        np.savez(
            name,
            images=images,
            labels=np.arange(len(images)) % classes,
            classes=[f"c{k}" for k in range(classes)],
        )
    return ["--data.train_file=train.npz", "--data.test_file=test.npz", "--data.num_workers=0"]


def test_colored_mnist():
    Path("data/MNIST/raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        Path(f"data/MNIST/raw/{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 3, 28, 28) + noise(0, (28, 28)).tobytes()
        )
        Path(f"data/MNIST/raw/{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I3B", 2049, 3, 7, 1, 9)
        )
    cli = fit(
        "colored_mnist/blending.yaml", "--data.variance=0.035", "--data.test_coloring=average"
    )
    fit("colored_mnist/mixing_uncolored.yaml")
    assert "test_accuracy" in cli.trainer.test(cli.model, cli.datamodule, verbose=False)[0]


@pytest.mark.slow
def test_mixup_and_cutmix():
    fit("mixup/cifar10_preactresnet18/mixup_fax.yaml", *tiny_cifar())
    fit(
        "mixup/cifar100_pyramidnet200/cutmix_fax.yaml",
        *tiny_cifar(100),
        "--model.network.depth=11",
    )


@pytest.mark.slow
def test_plants_and_typing():
    masked_folder("data/plants")
    masked_folder("data/typing")
    save("data/backgrounds/wall.jpg", noise(0))
    small = ["--data.image_size=16", "--data.num_workers=0", "--model.pretrained=false"]
    assert fit("plants/blending.yaml", *small).model.network.head.in_features == 512 + 62
    fit("typing/random_blending.yaml", *small, "--fax.duration=1")
    for name in ("plants", "typing"):
        fit(f"{name}/stand_in.yaml", *small, "--data.per_class=8", "--fax.duration=1")


@pytest.mark.parametrize("setting", ["supervised", "semi_supervised"])
@pytest.mark.slow
def test_selmix_starts_from_the_first_stage(setting):
    data = [*tiny_cifar(), "--data.val_size=10", "--data.imbalance=4", "--data.largest=4"]
    data += ["--data.unlabeled_largest=4"] * (setting == "semi_supervised")
    fit(f"{setting}/cifar10/first_stage.yaml", *data)
    cli = fit(
        f"{setting}/cifar10/min_recall.yaml",
        *data,
        "--selmix.batch_size=4",
        "--selmix.objective=hmean_recall_head_tail_coverage",
    )
    first_stage = torch.load(f"runs/{setting}/cifar10/first_stage.ckpt")["state_dict"]
    assert all(torch.equal(value, first_stage[name]) for name, value in cli.model.named_buffers())
