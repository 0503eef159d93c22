"""Does `audit` find changed labels and resized copies?"""

import argparse
import io
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.transforms.v2 import functional as transforms

from benchmarks import _audit_tables, _real_features
from benchmarks._cifar_features import cifar_features
from benchmarks._runs import RESULTS, arguments, cell, quiet_trainer
from benchmarks._shortcuts import _photos
from lightning_fax import Outputs, audit
from lightning_fax._audit.labels import find_wrong_labels
from lightning_fax._data.task import OneClass

CHANGED, LABELLED_ROWS = 0.05, 3000
COPIES = {"train": 1000, "validation": 300, "copies": 100}


@cache
def _features(kind: str, work: Path, data: str) -> tuple[Tensor, Tensor]:
    args = argparse.Namespace(work=work, data=data)
    if kind == "CIFAR-10":
        held_out = cifar_features(args)[1]
        return held_out.features, held_out.labels
    found = _real_features.ham10000(args) if kind == "HAM10000" else _real_features.banking77(args)
    rows = (
        found["labels"] < 25
    )  # a third of Banking77's intents, so that each has over a hundred rows
    return found["features"][rows], found["labels"][rows]


def labels(args: argparse.Namespace, seed: int, kind: str) -> dict[str, Any]:
    """cleanlab gets out-of-fold probabilities from scikit-learn's logistic regression, with its penalty tuned."""
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.model_selection import cross_val_predict

    (features, true), rng = (
        _features(kind, args.work, args.data),
        torch.Generator().manual_seed(seed),
    )
    rows = torch.randperm(len(true), generator=rng)[:LABELLED_ROWS]
    features, true, classes = features[rows].float(), true[rows], int(true.max()) + 1
    changed = torch.randperm(len(true), generator=rng) < CHANGED * len(true)
    given = (true + changed * torch.randint(1, classes, true.shape, generator=rng)) % classes

    scaled, y = ((features - features.mean(0)) / features.std(0).mean()).numpy(), given.numpy()

    def held_out_loss(head: Any) -> float:
        return log_loss(
            y[:750],
            head.fit(scaled[750:], y[750:]).predict_proba(scaled[:750]),
            labels=range(classes),
        )

    head = min(
        (LogisticRegression(C=c, tol=1e-3, max_iter=300) for c in (0.003, 0.01, 0.03, 0.1)),
        key=held_out_loss,
    )
    probabilities = cross_val_predict(head, scaled, y, cv=4, method="predict_proba")
    ranked = partial(
        find_label_issues, y, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1
    )
    rows = Outputs(given, features=features).with_task(OneClass(classes))
    ours = np.array([doubt.row for doubt in find_wrong_labels(rows)], dtype=int)
    lists = {
        "ours": ours,
        "cleanlab": ranked(),
        "confident": ranked(filter_by="confident_learning"),
    }
    lists["equally_many"] = np.argsort(probabilities[np.arange(len(y)), y])[: len(ours)]
    hits = {name: int(changed[listed].sum()) for name, listed in lists.items()}
    precisions = {f"{name}_precision": hits[name] / max(len(lists[name]), 1) for name in lists}
    return {**precisions, **{f"{name}_recall": hits[name] / int(changed.sum()) for name in lists}}


def copies(args: argparse.Namespace, seed: int, kind: str) -> dict[str, Any]:
    """Each copy is scaled by 0.6 to 1.5 and saved as a JPEG of quality 60 to 95. The model is an untrained one."""
    rng, total = torch.Generator().manual_seed(seed), COPIES["train"] + COPIES["validation"]
    if kind == "HAM10000":
        table, image = _real_features.ham10000_files(args)
        names = table.drop_duplicates("lesion_id").sample(total, random_state=seed).image_id
        pictures, size = [transforms.to_pil_image(image(name)) for name in names], (48, 36)
    else:
        photos = _photos(args.data)[0]
        chosen = photos[torch.randperm(len(photos), generator=rng)[:total]]
        pictures, size = [transforms.to_pil_image(photo) for photo in chosen], (32, 32)
    for picture, (scale, quality) in zip(
        list(pictures), torch.rand(COPIES["copies"], 2, generator=rng).tolist(), strict=False
    ):
        saved = io.BytesIO()
        resized = picture.resize([round(side * (0.6 + 0.9 * scale)) for side in picture.size])
        resized.save(saved, "jpeg", quality=round(60 + 35 * quality))
        pictures.append(Image.open(saved))
    images = (
        torch.stack([transforms.pil_to_tensor(picture.resize(size)) for picture in pictures]) / 255
    )
    train, validation = (
        TensorDataset(part, torch.arange(len(part)) % 2)
        for part in images.tensor_split([COPIES["train"]])
    )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    data = LightningDataModule.from_datasets(train, validation, batch_size=100)
    found = audit(model, data, trainer=quiet_trainer(args), max_rows=2500, examples=False).copies
    true = sum(copy.index - COPIES["validation"] == copy.other_index for copy in found)
    return {"found": true / COPIES["copies"], "others": len(found) - true}


if __name__ == "__main__":
    args = arguments(__doc__, seeds=range(5))
    for seed in args.seeds:
        for kind in ("CIFAR-10", "HAM10000", "Banking77"):
            run = partial(labels, args, seed, kind)
            cell(args, "audit_labels", f"labels: {kind}", seed, {"rows": LABELLED_ROWS}, run)
        for kind in ("CIFAR-10", "HAM10000"):
            run = partial(copies, args, seed, kind)
            cell(args, "audit_copies", f"copies: {kind}", seed, COPIES, run)
    if args.results == RESULTS:
        _audit_tables.PAGE.write_text(_audit_tables.filled(), "utf-8")
