"""What `Rule.predict` refers with `refer=0`: from the same source, of no known kind, and of withheld classes.

Each network is trained briefly on some classes of one data set, or is frozen, and `compare` fits its head. The data
folder holds HAM10000, MNIST and `cifar10-test.npz`.
"""

import argparse
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST

from benchmarks._real_features import IMAGE_NETWORK, ham10000_files
from benchmarks._runs import arguments, cell, quiet_trainer
from lightning_fax import compare
from lightning_fax.recipes import ImageNetwork, SmallConvNet

SETTINGS = {"side": 48, "train": 1280, "validation": 600, "same_source": 1200, "strange": 100}
_LOADED = 3600  # images of each data set


class Task(NamedTuple):
    source: str
    classes: int  # the rest are withheld
    pretrained: bool
    frozen: bool = False


TASKS = {
    "ResNet-18 on HAM10000": Task("HAM10000", 5, pretrained=True),
    "ResNet-18 on CIFAR-10": Task("CIFAR-10", 9, pretrained=True),
    "Frozen ResNet-18 on HAM10000": Task("HAM10000", 5, pretrained=True, frozen=True),
    "Frozen ResNet-18 on CIFAR-10": Task("CIFAR-10", 9, pretrained=True, frozen=True),
    "SmallConvNet on MNIST": Task("MNIST", 9, pretrained=False),
}


@cache
def images_of(source: str, folder: str) -> tuple[Tensor, Tensor]:
    """Return images and labels. HAM10000 has one image a lesion, and its commonest classes come first."""
    if source == "HAM10000":
        table, image = ham10000_files(argparse.Namespace(data=folder))
        table = table.drop_duplicates("lesion_id").sample(_LOADED, random_state=0)
        order = table.dx.value_counts().index
        images = [_resized(image(name)[None]) for name in table.image_id]
        return torch.cat(images), torch.tensor(order.get_indexer(table.dx))
    if source == "MNIST":
        digits = MNIST(folder, train=False, download=True)
        gray = digits.data[:_LOADED, None].expand(-1, 3, -1, -1)
        return _resized(gray / 255), digits.targets[:_LOADED]
    stored = np.load(Path(folder, "cifar10-test.npz"))
    photos = torch.tensor(stored["images"][:_LOADED]).permute(0, 3, 1, 2)
    return _resized(photos / 255), torch.tensor(stored["labels"][:_LOADED]).long()


def _resized(images: Tensor) -> Tensor:
    return F.interpolate(images, SETTINGS["side"], mode="bilinear", antialias=True)


def trained(task: Task, images: Tensor, labels: Tensor) -> tuple[nn.Module, nn.Module]:
    """Return a network and its head."""
    network: nn.Module = SmallConvNet(num_classes=task.classes, stride=2)
    if task.pretrained:
        network = ImageNetwork(IMAGE_NETWORK, task.classes, pretrained=True)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3 if task.pretrained else 1e-2)
    epochs = 1 if task.pretrained else 3
    for _ in range(0 if task.frozen else epochs):
        for rows in torch.randperm(len(images)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimizer.step()
    *_, head = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    return network.eval(), head


def run(args: argparse.Namespace, task: Task) -> dict[str, Any]:
    images, labels = images_of(task.source, args.data)
    known = (labels < task.classes).nonzero()[:, 0]
    sizes = [SETTINGS[name] for name in ("train", "validation", "same_source")]
    train, validation, same = known[torch.randperm(len(known))][: sum(sizes)].split(sizes)
    network, head = trained(task, images[train], labels[train])
    loader = DataLoader(TensorDataset(images[validation], labels[validation]), 100)
    found = compare(network, loader, "accuracy", methods="dfr", trainer=quiet_trainer(args))
    rule = found.rule("dfr")

    count = SETTINGS["strange"]
    colours = torch.rand(count, 3, 1, 1)
    colours[::2] = torch.linspace(0, 1, count // 2)[:, None, None, None]  # from black to white
    inputs = {
        "same source": images[same],
        "noise": torch.rand(count, *images.shape[1:]),
        "blank": colours.expand(-1, *images.shape[1:]),
        "withheld": images[labels >= task.classes][:count],
    }
    for source in ("HAM10000", "CIFAR-10", "MNIST"):
        if source != task.source:
            theirs = images_of(source, args.data)[0]
            inputs[source] = theirs[torch.randperm(len(theirs))[:count]]

    features: list[Tensor] = []
    head.register_forward_pre_hook(lambda _, given: features.append(given[0]))
    shares = {"accuracy": found.validation["dfr"].value}
    for name, batch in inputs.items():
        shares[name] = float(rule.predict(network, batch).referred.double().mean())
        shares[f"{name}, features alone"] = float(rule(features[-1]).referred.double().mean())
    return {name: round(share, 4) for name, share in shares.items()}


def main() -> None:
    args = arguments(__doc__, seeds=range(10, 15))
    for seed in args.seeds:
        for name, task in TASKS.items():
            cell(args, "unfamiliar", name, seed, SETTINGS, partial(run, args, task))


if __name__ == "__main__":
    main()
