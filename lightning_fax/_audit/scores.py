"""The model's scores on each split, so that a fall between them is seen."""

from statistics import fmean
from typing import Any

import torch

from lightning_fax._data.outputs import Outputs
from lightning_fax._model.head import Head


def split_scores(splits: dict[str, Outputs], head: Head | None) -> dict[str, dict[str, Any]]:
    """Return the accuracy, the mean recall and the ROC AUC of each split that has labels.

    The means are over the classes that the split has. With only one, the AUC is None.
    """
    from sklearn.metrics import roc_auc_score

    scores = {}
    for name, outputs in splits.items():
        task = outputs.task
        is_labelled = task.is_labelled(outputs.labels)
        labelled = outputs if is_labelled.all() else outputs[is_labelled]  # a copy may be large
        if len(labelled) == 0:
            continue
        # The training rows keep only their features.
        logits: Any = (
            head.logits(labelled) if head and labelled.logits is None else labelled.logits
        )
        tally = task.tally(task.count(labelled.labels, task.predict(logits))).shares(False)

        aucs = []
        rows = torch.arange(len(labelled))
        for label, column in enumerate(task.probabilities(logits.double()).T):
            truth = task.at(labelled.labels, rows, torch.tensor(label))
            if (truth == 0).any() and (truth == 1).any():
                aucs.append(roc_auc_score(truth[truth >= 0], column[truth >= 0]))
        scores[name] = {
            "accuracy": float(tally.correct),
            "mean_recall": float(tally.recall[tally.present].mean().nan_to_num()),
            "roc_auc": fmean(aucs) if aucs else None,
        }
    return scores
