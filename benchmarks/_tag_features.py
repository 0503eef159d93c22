"""Two real data sets with several labels a sample, as fixed features.

The data folder holds `goemotions/` (Demszky et al., 2020) and `bibtex.npz` (Katakis, Tsoumakas and Vlahavas, 2008).
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from benchmarks._real_features import TEXT_NETWORK, _kept
from benchmarks._runs import arguments

TRAINING_COMMENTS, MOST_TOKENS = 20_000, 48
TRAINING_ENTRIES = 3_900
STRENGTHS = {"goemotions": (0.03, 0.3, 3.0), "bibtex": (0.01, 0.03, 0.1, 1.0)}  # scikit-learn's C


@_kept
@torch.no_grad()
def goemotions(args: argparse.Namespace) -> dict[str, Any]:
    """The mean of each comment's token vectors, for the first training comments and all the others."""
    from transformers import AutoModel, AutoTokenizer

    folder = Path(args.data, "goemotions")
    options = {"sep": "\t", "names": ["text", "labels"], "dtype": str, "na_filter": False}
    train, *others = (
        pd.read_csv(folder / f"{name}.tsv.gz", **options) for name in ("train", "dev", "test")
    )
    table = pd.concat([train[:TRAINING_COMMENTS], *others], ignore_index=True)
    classes = (folder / "labels.txt").read_text("utf-8").split()
    labels = torch.tensor(
        table.labels.str.get_dummies(",")[[str(k) for k in range(len(classes))]].to_numpy("int8")
    )

    tokenizer, encoder = (
        AutoTokenizer.from_pretrained(TEXT_NETWORK),
        AutoModel.from_pretrained(TEXT_NETWORK).eval(),
    )
    ids = tokenizer(table.text.tolist(), truncation=True, max_length=MOST_TOKENS)["input_ids"]
    features = torch.empty(len(table), encoder.config.hidden_size)
    for rows in tqdm(torch.tensor([len(row) for row in ids]).argsort().split(64), mininterval=30):
        tokens = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        features[rows] = (encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)
    return {
        "features": features,
        "labels": labels,
        "classes": classes,
        "training": TRAINING_COMMENTS,
    }


def bibtex(args: argparse.Namespace) -> dict[str, Any]:
    """The word flags, in one fixed random order."""
    stored = np.load(Path(args.data, "bibtex.npz"))
    features, labels = (
        torch.tensor(np.concatenate([stored[f"train_{kind}"], stored[f"test_{kind}"]]))
        for kind in ("features", "labels")
    )
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    found = {"features": features[order].float(), "labels": labels[order].to(torch.int8)}
    return {**found, "classes": stored["label_names"].tolist(), "training": TRAINING_ENTRIES}


def regressions(
    args: argparse.Namespace, name: str, data: dict[str, Any]
) -> dict[str, list[torch.Tensor]]:
    """Return the held-out logits of scikit-learn's logistic regression for each C, with class weights and without."""
    path, size = args.work / f"{name}-regressions.pt", data["training"]
    if not path.exists():
        features = data["features"].numpy()
        features = sparse.csr_matrix(features) if name == "bibtex" else features
        found: dict[str, list[torch.Tensor]] = {}
        for kind, weights in {"plain": None, "weighted": "balanced"}.items():
            columns = []
            for target in data["labels"][:size].T.numpy():
                model = LogisticRegression(class_weight=weights, warm_start=True, max_iter=300)
                fits = (
                    model.set_params(C=strength).fit(features[:size], target)
                    for strength in STRENGTHS[name]
                )
                columns.append([fit.decision_function(features[size:]) for fit in fits])
            found[kind] = list(
                torch.tensor(np.array(columns), dtype=torch.float32).permute(1, 2, 0).contiguous()
            )
        torch.save(found, path)
    return torch.load(path)


if __name__ == "__main__":
    goemotions(arguments(__doc__))
