"""Groups that overlap, against crossing them and against ignoring them, on the targets of HateXplain's posts.

A post is harmless or toxic (offensive or hate). The test score is the worst recall of either class among the posts
about one target, where a post counts for every target that it is about.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from benchmarks._runs import arguments, cell
from lightning_fax import Outputs, compare_outputs, evaluate_logits

SETTINGS = {"dimensions": 128, "shares": [0.4, 0.3, 0.3]}
TARGETS = ["African", "Women", "Islam", "Homosexual", "Jewish", "Arab", "Caucasian", "Refugee"]
# Each way's objective, and the form in which it gets the data frame of flags.
WAYS: dict[str, tuple[str, Callable[[pd.DataFrame], Any]]] = {
    "overlapping": ("worst_group", lambda flags: flags),
    "crossed": ("worst_group", lambda flags: flags.to_numpy()),
    "ignored": ("min_recall", lambda flags: None),
}


def splits_of(args: argparse.Namespace, seed: int) -> list[dict[str, Any]]:
    """Return training, validation and test data, with TF-IDF features and a logistic regression's logits."""
    table = pd.read_csv(Path(args.data, "hatexplain.csv.gz"), keep_default_na=False)
    flags, labels = (
        table.targets.str.get_dummies("|")[TARGETS],
        (table.label != "normal").to_numpy(int),
    )
    ends = (np.cumsum(SETTINGS["shares"])[:2] * len(table)).astype(int)
    parts = np.split(np.random.default_rng(seed).permutation(len(table)), ends)
    words = (
        TfidfVectorizer(min_df=2, sublinear_tf=True)
        .fit(table.text.iloc[parts[0]])
        .transform(table.text)
    )
    features = (
        TruncatedSVD(SETTINGS["dimensions"], random_state=seed)
        .fit(words[parts[0]])
        .transform(words)
    )
    features /= features[parts[0]].std()
    logits = (
        LogisticRegression(C=0.03)
        .fit(features[parts[0]], labels[parts[0]])
        .decision_function(features)
    )
    return [
        {
            "labels": labels[rows],
            "logits": logits[rows],
            "features": features[rows],
            "groups": flags.iloc[rows],
        }
        for rows in parts
    ]


def run(
    splits: list[dict[str, Any]], objective: str, groups_of: Callable[[pd.DataFrame], Any]
) -> dict[str, Any]:
    train, validation, test = (
        Outputs(**{**split, "groups": groups_of(split["groups"])}) for split in splits
    )
    found, rows = compare_outputs(validation, objective, train=train, test=test), splits[2]

    def on_test(method: str) -> dict[str, float]:
        rule = found.rule(method)
        margins = torch.as_tensor(rule(torch.tensor(rows[rule.takes]).float()).classes) - 0.5
        scores = evaluate_logits(
            margins, rows["labels"], "worst_group", groups=rows["groups"], overlapping_groups=True
        )
        by_target = mean(float(group.recall.mean()) for group in scores.groups.values())
        return {
            "worst": round(scores.value, 4),
            "mean": round(by_target, 4),
            "accuracy": round(scores.accuracy, 4),
        }

    groups = len(found.validation[found.best].groups)
    summary = {"pick": found.best, "groups": groups, "estimate": round(found.estimate, 4)}
    return {**summary, "as_is": on_test("as_is"), "picked": on_test(found.best)}


def main() -> None:
    args = arguments(__doc__, seeds=range(5))
    for seed in args.seeds:
        splits = splits_of(args, seed)
        for name, way in WAYS.items():
            cell(args, "overlapping_groups", name, seed, SETTINGS, partial(run, splits, *way))


if __name__ == "__main__":
    main()
