"""Does `audit` find changed labels and copies, and how much memory does it add on large inputs?

These checks were designed on other seeds. At the end, the tables of docs/results-audit.md are rewritten.
"""

import argparse
import io
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import MNIST
from torchvision.transforms.v2 import functional as transforms

from benchmarks import _label_tasks, _real_features
from benchmarks._runs import arguments, cell, quiet_trainer
from benchmarks._shortcuts import _photos
from lightning_fax import Outputs, audit
from lightning_fax._audit.labels import find_wrong_labels
from lightning_fax._data.task import OneClass

COPIES = {"train": 1000, "validation": 300, "copies of each kind": 50}


def labels(args: argparse.Namespace, seed: int, name: str, case: str) -> dict[str, Any]:
    """Return how many labels each method lists, and how many of those were changed."""
    from cleanlab.filter import find_label_issues

    features, given, true = _label_tasks.changed_rows(args, seed, name, case)
    rows = Outputs(given, features=features).with_task(OneClass(int(true.max()) + 1))
    ours = [doubt.row for doubt in find_wrong_labels(rows, _label_tasks.SPLITS)]
    probabilities = _out_of_fold(features, given.numpy())
    issues = partial(find_label_issues, given.numpy(), probabilities, n_jobs=1)
    lists = {
        "ours": ours,
        "cleanlab": issues(),
        "confident": issues(filter_by="confident_learning"),
    }
    changed = (given != true).numpy()
    scores = {
        method: {"listed": len(changed[listed]), "changed": int(changed[listed].sum())}
        for method, listed in lists.items()
    }
    accuracy = float((probabilities.argmax(1) == true.numpy()).mean())
    return {**scores, "changed": int(changed.sum()), "accuracy": accuracy}


def _out_of_fold(features: Tensor, given: np.ndarray) -> np.ndarray:
    """Return the probabilities that cleanlab gets: scikit-learn's logistic regression, with its penalty tuned."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.model_selection import cross_val_predict

    scaled = ((features - features.mean(0)) / features.std(0).mean()).numpy()

    def held_out_loss(head: Any) -> float:
        probabilities = head.fit(scaled[750:], given[750:]).predict_proba(scaled[:750])
        return log_loss(given[:750], probabilities, labels=head.classes_)

    heads = (LogisticRegression(C=c, tol=1e-3, max_iter=300) for c in (0.003, 0.01, 0.03, 0.1))
    best = min(heads, key=held_out_loss)
    return cross_val_predict(best, scaled, given, cv=4, method="predict_proba")


def _cropped(picture: Image.Image) -> Image.Image:
    """Keep 80% to 95% of each side, at a random place."""
    side, *place = torch.rand(3).tolist()
    size = np.array(picture.size) * (0.8 + 0.15 * side)
    corner = (picture.size - size) * place
    return picture.crop((*corner, *(corner + size)))


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "resized": lambda picture: picture,
    "mirrored": ImageOps.mirror,
    "turned": lambda picture: picture.rotate(90 * int(torch.randint(1, 4, ())), expand=True),
    "cropped": _cropped,
}


@cache
def _pictures(data: str, kind: str) -> tuple[list[Image.Image], tuple[int, int]]:
    """Return 3,000 images of different things, and the size at which the model gets them."""
    if kind == "HAM10000":
        table, image = _real_features.ham10000_files(argparse.Namespace(data=data))
        names = table.drop_duplicates("lesion_id").sample(3000, random_state=0).image_id
        return [transforms.to_pil_image(image(name)) for name in names], (48, 36)
    images = _photos(data)[0] if kind == "CIFAR-10" else MNIST(data, False, download=True).data
    return [transforms.to_pil_image(image).convert("RGB") for image in images[:3000]], (32, 32)


def copies(args: argparse.Namespace, kind: str) -> dict[str, Any]:
    """Each copy is also scaled by 0.6 to 1.5 and saved as a JPEG of quality 60 to 95. The model is untrained."""
    pictures, size = _pictures(args.data, kind)
    chosen = torch.randperm(len(pictures))[: COPIES["train"] + COPIES["validation"]]
    pictures = [pictures[row] for row in chosen]
    changes = np.repeat([*CHANGES], COPIES["copies of each kind"])
    for row, change in enumerate(changes):
        scale, quality = torch.rand(2).tolist()
        picture = CHANGES[change](pictures[row])
        saved = io.BytesIO()
        resized = picture.resize([round(side * (0.6 + 0.9 * scale)) for side in picture.size])
        resized.save(saved, "jpeg", quality=round(60 + 35 * quality))
        pictures.append(Image.open(saved))

    images = torch.stack([transforms.pil_to_tensor(one.resize(size)) for one in pictures]) / 255
    data = {
        split: DataLoader(TensorDataset(part, torch.arange(len(part)) % 2), 100)
        for split, part in zip(
            ("train", "val"), images.tensor_split([COPIES["train"]]), strict=True
        )
    }
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    model[2].bias.data[0] = 10  # it predicts one class, which spares the search for parts
    found = audit(model, data, trainer=quiet_trainer(args), max_rows=2500, examples=False).copies
    true = [
        one.other_index for one in found if one.index - COPIES["validation"] == one.other_index
    ]
    is_found = np.isin(np.arange(len(changes)), true)
    shares = {change: float(is_found[changes == change].mean()) for change in CHANGES}
    return {**shares, "others": len(found) - len(true)}


class _Contrast(nn.Module):
    """A model that costs next to nothing, and whose predictions differ between samples."""

    def __init__(self, features: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.features = features
        self.head = nn.Linear(8, 2, bias=False)
        self.head.weight.data -= self.head.weight.data.mean(1, keepdim=True)

    def forward(self, inputs: Any) -> Tensor:
        return self.head(self.features(inputs).float())


def _token_ids(rows: int, length: int) -> Tensor:
    """Ids of 30,000 words, of which the first are far commoner, as in real texts."""
    return torch.rand(rows, length).mul_(np.log(30_000)).exp_().long()


def _strings() -> list[str]:
    return [" ".join(map("w{:x}x".format, _token_ids(1, 840)[0].tolist())) for _ in range(22_000)]


# What makes the inputs, the model's features, and the batch size.
LARGE: dict[str, tuple[Callable[[], Any], Callable[[Any], Tensor], int]] = {
    "Table, 24,000 by 1,000": (lambda: torch.randn(24_000, 1000), lambda x: x[:, :8], 256),
    "Token ids, 24,000 by 500": (lambda: _token_ids(24_000, 500), lambda x: x[:, :8] % 7, 64),
    "Strings, 22,000 of 840 words": (
        _strings,
        lambda texts: torch.tensor([[*text[:8].encode()] for text in texts]),
        64,
    ),
    "Images, 200 of 720 by 720": (
        lambda: torch.rand(200, 3, 720, 720),
        lambda x: F.adaptive_avg_pool2d(x[:, 0, ::20, ::20], (2, 4)).flatten(1),
        16,
    ),
}


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _added_memory(args: argparse.Namespace, kind: str) -> dict[str, Any]:
    """Most rows are validation data, of which the audit keeps the most."""
    import psutil

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    make, features, batch_size = LARGE[kind]
    inputs = make()
    size = inputs.nbytes if isinstance(inputs, Tensor) else sum(map(len, inputs))
    samples = [(row, number % 2) for number, row in enumerate(inputs)]
    data = {
        "train": DataLoader(samples[: len(samples) // 5], batch_size),
        "val": DataLoader(samples[len(samples) // 5 :], batch_size),
    }
    model = _Contrast(features)
    batch, _ = next(iter(data["val"]))
    model(batch)
    tokenizer = [f"w{word}" for word in range(30_000)] if kind.startswith("Token") else None
    before = psutil.Process().memory_info().rss / 1e6
    start = time.process_time()
    found = audit(model, data, trainer=quiet_trainer(args), tokenizer=tokenizer, max_rows=2500)
    return {
        "data_mb": size / 1e6,
        "added_mb": _peak_mb() - before,
        "seconds": time.process_time() - start,
        "parts": len(found.parts),
    }


def memory(args: argparse.Namespace, kind: str) -> dict[str, Any]:
    """Measure in a new process, whose peak no earlier run has raised."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_added_memory, args, kind).result()


if __name__ == "__main__":
    args = arguments(__doc__, seeds=range(5))
    for kind in LARGE:
        cell(args, "audit_memory", kind, 0, {}, partial(memory, args, kind))
    for seed in args.seeds:
        for kind in ("CIFAR-10", "HAM10000", "MNIST"):
            cell(args, "audit_copies", kind, seed, COPIES, partial(copies, args, kind))
        fresh = seed + 5  # the limit below which no label is listed was chosen on seeds 0 to 4
        for case in _label_tasks.CASES:
            for name in _label_tasks.SOURCES:
                run = partial(labels, args, fresh, name, case)
                cell(args, "audit_labels", f"{case}: {name}", fresh, _label_tasks.SIZES, run)
