"""Making a labelled data set long-tailed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset

from lightning_fax._data.columns import labels_in
from lightning_fax._data.task import OneClass
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError, count, number


def long_tailed(
    dataset: Dataset,
    imbalance: float = 100,
    *,
    largest: int | None = None,
    labels: Sequence[int] | Tensor | None = None,
    seed: int = 0,
) -> Subset:
    """Keep floor(largest * imbalance ** (-k / (K - 1))) random samples of class k.

    Args:
        dataset: Any map-style data set of (input, label) samples.
        imbalance: The first class's size over the last one's.
        largest: The first class's size. By default, all that it has.
        labels: Each sample's label. By default they are read from the data set.
        seed: Decides which samples stay.

    Returns:
        The samples that are kept, as a `Subset`.

    Raises:
        ValueError: If a class has too few samples, or the imbalance leaves the last class none.

    Examples:
        >>> balanced = torch.utils.data.TensorDataset(torch.zeros(300, 1), torch.arange(300) % 3)
        >>> len(long_tailed(balanced, imbalance=100))  # 100, 10 and 1
        111
    """
    samples: Any = dataset
    given = labels_in(dataset, 1) if labels is None else labels
    if given is None:
        given = torch.stack([torch.as_tensor(samples[index][1]) for index in range(len(samples))])
    found = OneClass().parse(given)
    if largest is None:
        largest = int((found == 0).sum())
    sizes = tail_sizes(largest, imbalance, int(found.max()) + 1)
    (kept,) = split_by_class(found, [sizes], seed)
    return Subset(dataset, kept.tolist())


def tail_sizes(largest: int, imbalance: float, num_classes: int) -> list[int]:
    largest = count("largest", largest)
    imbalance = number("imbalance", imbalance, 1)
    sizes = [
        math.floor(largest * imbalance ** (-k / max(num_classes - 1, 1)) + 1e-9)
        for k in range(num_classes)
    ]
    if sizes[-1] == 0:
        raise UsageError(
            f"An imbalance of {imbalance:g} from {largest} samples leaves the last class none. "
            "Lower it."
        )
    return sizes


def split_by_class(
    labels: Tensor, parts: Sequence[Sequence[int]], seed: int | None
) -> list[Tensor]:
    """Return disjoint indices, with ``parts[p][k]`` samples of class k in part p. With no seed, the first ones."""
    order = torch.arange(len(labels))
    if seed is not None:
        order = torch.randperm(len(labels), generator=draws.generator(seed, "split"))
    shuffled = labels[order]
    pieces = []
    for label, sizes in enumerate(zip(*parts, strict=True)):
        members = order[shuffled == label]
        if sum(sizes) > len(members):
            raise UsageError(
                f"Class {label} has {len(members)} samples, and {sum(sizes)} are asked for. Ask "
                "for fewer."
            )
        pieces.append(members[: sum(sizes)].split(list(sizes)))
    return [torch.cat(part).sort().values for part in zip(*pieces, strict=True)]
