"""Counting with several labels a sample: a 2 by 2 table (true, predicted) for each label, within each group."""

import torch
from torch import Tensor

from lightning_fax._data.multilabel import row_chunks


def entries(labels: Tensor, predicted: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the row of each decision that is not a true negative, and its place in a G by L by 2 by 2 table.

    Most decisions are true negatives, so leaving them out saves most of the work. Their place is given to those that
    do not count, because the label is unknown or the row is referred. ``with_true_negatives`` puts that right.
    """
    rows, columns = (labels | predicted).nonzero().T
    true, decided = labels[rows, columns], predicted[rows, columns]
    cells = columns if groups is None else groups[rows] * labels.shape[1] + columns
    return rows, 4 * cells + (2 * true + decided) * (true.minimum(decided) >= 0)


def with_true_negatives(table: Tensor, group_sizes: Tensor) -> Tensor:
    """Turn the sums of ``entries``, which end in G by L by 4, into counts that end in G by L by 2 by 2."""
    negatives = (group_sizes[..., None] - table.sum(-1)).clamp_min(0)
    return torch.cat([negatives[..., None], table[..., 1:]], -1).unflatten(-1, (2, 2))


def count_labels(
    labels: Tensor, predicted: Tensor, groups: Tensor | None, num_groups: int
) -> Tensor:
    """Return L by 2 by 2 counts, as scikit-learn's ``multilabel_confusion_matrix``, or G of those with groups."""
    table = torch.zeros(num_groups * labels.shape[1] * 4, dtype=torch.long, device=labels.device)
    for rows in row_chunks(labels):
        _, places = entries(
            labels[rows], predicted[rows], None if groups is None else groups[rows]
        )
        table += places.bincount(minlength=len(table))
    sizes = (
        table.new_tensor([len(labels)])
        if groups is None
        else groups.bincount(minlength=num_groups)
    )
    counts = with_true_negatives(table.view(num_groups, -1, 4), sizes)
    return counts[0] if groups is None else counts
