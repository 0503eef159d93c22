"""Finding a data set's labels and class names without loading its samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_fax._data.fields import Key
from lightning_fax._data.logits import labels_of
from lightning_fax._util.checks import UsageError


def exposed_labels(dataset: Any, key: Key, multilabel: bool | None = False) -> Tensor | None:
    """Return every sample's label, or None where the data set does not show them."""
    if is_plain(dataset, Subset):
        labels = exposed_labels(dataset.dataset, key, multilabel)
        return (
            None if labels is None else labels[torch.as_tensor(dataset.indices, dtype=torch.long)]
        )
    if is_plain(dataset, ConcatDataset):
        parts = [exposed_labels(part, key, multilabel) for part in dataset.datasets]
        return (
            None
            if any(part is None for part in parts)
            else torch.cat([p for p in parts if p is not None])
        )
    if is_plain(dataset, TensorDataset):
        has_key = key in range(-len(dataset.tensors), len(dataset.tensors))
        return labels_of(dataset.tensors[key], multilabel) if has_key else None
    if isinstance(key, int) and key not in (1, -1):  # `targets` would be some other field
        return None
    try:
        return _from_attribute(dataset, multilabel)
    except UsageError:  # such as names, which the data set turns into indices as it loads
        return None


def class_names_of(num_classes: int | None, *sources: Any) -> tuple[str, ...] | None:
    """Return the first ``class_names`` or ``classes`` that a DataModule or a data set has, of any length for None."""
    for source in sources:
        if (
            getattr(source, "target_transform", None) is not None
        ):  # the names are those of other indices
            continue
        for attribute in ("class_names", "classes"):
            names = getattr(source, attribute, None)
            if (
                isinstance(names, list | tuple)
                and num_classes in (None, len(names))
                and all(isinstance(name, str) for name in names)
            ):
                return tuple(map(str, names))
        if names := class_names_of(num_classes, *_parts(source)):
            return names
    return None


def configured_names(model: nn.Module, num_classes: int) -> tuple[str, ...] | None:
    """Return the names in the ``id2label`` of a Hugging Face classifier, which may be a submodule.

    Only a module that holds the classifying layer counts. A bare encoder's names are left over from another task.
    """
    layers = [
        m
        for m in model.modules()
        if isinstance(m, nn.Linear) and max(m.out_features, 2) == num_classes
    ]
    for module in model.modules():
        known: Any = getattr(getattr(module, "config", None), "id2label", None)
        named = (
            isinstance(known, dict)
            and set(known) == set(range(num_classes))
            and known[0] != "LABEL_0"
        )
        if named and (module is model or any(layer in layers[-1:] for layer in module.modules())):
            return tuple(str(known[k]) for k in range(num_classes))
    return None


def check_same_classes(known: Sequence[str] | None, held_out: Any) -> None:
    """Each ``ImageFolder`` numbers its own subfolders, so a missing one shifts the labels of all that follow."""
    for index, (ours, theirs) in enumerate(
        zip(known or (), class_names_of(None, held_out) or (), strict=False)
    ):
        if ours.casefold() != theirs.casefold():
            raise UsageError(
                f"Class {index} is {ours!r} in training, but {theirs!r} in the held-out data. Number the classes "
                "alike in both, as `recipes.ImageFolders` does. If only the names differ, pass `class_names=` "
                "(`selmix.class_names` in a config)."
            )


def _parts(dataset: Any) -> list[Any]:
    if is_plain(dataset, Subset):
        return [dataset.dataset]
    return dataset.datasets if is_plain(dataset, ConcatDataset) else []


def _from_attribute(dataset: Any, multilabel: bool | None) -> Tensor | None:
    for attribute in ("targets", "labels"):
        values = getattr(dataset, attribute, None)
        if values is not None and hasattr(values, "__len__") and len(values) == len(dataset):
            labels = labels_of(values, multilabel)
            if (transform := getattr(dataset, "target_transform", None)) is not None:
                if labels.ndim == 2:
                    return None
                distinct, positions = labels.unique(return_inverse=True)
                labels = labels_of(
                    torch.stack([torch.as_tensor(transform(k)) for k in distinct.tolist()])
                )[positions]
            return labels
    return None


def is_plain(dataset: Any, kind: type[Any]) -> bool:
    """A subclass with a ``__getitem__`` of its own may return other labels than those that it holds."""
    return isinstance(dataset, kind) and type(dataset).__getitem__ is kind.__getitem__
