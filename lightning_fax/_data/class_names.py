"""Class names in a model's config, and the checks that data sets number their classes alike."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_fax._data.columns import class_names_in
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated


def configured_names(model: nn.Module, num_classes: int) -> tuple[str, ...] | None:
    """Return the names in the ``id2label`` of a Hugging Face classifier, which may be a submodule.

    Only a module that holds the classifying layer counts. A bare encoder's names are left over from another task.
    """
    last_layer = model
    for module in model.modules():
        if isinstance(module, nn.Linear) and max(module.out_features, 2) == num_classes:
            last_layer = module
    for module in model.modules():
        names: Any = getattr(getattr(module, "config", None), "id2label", None)
        fits = isinstance(names, dict) and set(names) == set(range(num_classes))
        if fits and names[0] != "LABEL_0" and (module is model or last_layer in module.modules()):
            return tuple(str(names[k]) for k in range(num_classes))
    return None


def check_same_classes(known: Sequence[str] | None, held_out: Any) -> None:
    """Each ``ImageFolder`` numbers its own subfolders, so a missing one shifts the labels of all that follow."""
    pairs = zip(known or (), class_names_in(held_out) or (), strict=False)
    for index, (ours, theirs) in enumerate(pairs):
        if ours.casefold() != theirs.casefold():
            raise UsageError(
                f"Class {index} is {ours!r} in training, but {theirs!r} in the held-out data. "
                "Number the classes alike in both, as `recipes.ImageFolders` does. If only the "
                "names differ, pass `class_names=` (`selmix.class_names` in a config)."
            )


def check_given_names(names: Sequence[str], held_out: Any) -> None:
    """Given names may rename the data set's classes. One name with two numbers means that the labels have shifted."""
    listed = [name.casefold() for name in class_names_in(held_out) or ()]
    given = {name.casefold(): index for index, name in enumerate(names)}
    for index, name in enumerate(listed):
        if given.get(name, index) != index:
            lacking = [repr(other) for other in names if other.casefold() not in listed]
            also = f", and has no class {join_truncated(lacking)}" if lacking else ""
            raise UsageError(
                f"`class_names` makes {names[given[name]]!r} class {given[name]}, but the data "
                f"set labels it {index}{also}. The scores would be wrong. Number the classes "
                "alike in both, as `recipes.ImageFolders` does."
            )
    if not given.keys() >= set(listed):
        check_enough_classes(held_out, len(names))


def check_enough_classes(held_out: Any, num_classes: int) -> None:
    """Refuse a data set that lacks some of the model's classes, if no names show which."""
    listed = class_names_in(held_out)
    if listed and len(listed) < num_classes:
        raise UsageError(
            f"The data set lists {len(listed)} classes, and the model has {num_classes}. If a "
            "class's folder is missing, the later labels have shifted and the scores would be "
            "wrong. Give a name for each of the model's classes as `class_names`, with the data "
            f"set's own among them ({join_truncated(listed)})."
        )
