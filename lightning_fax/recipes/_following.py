"""Making image data follow a trained model, which carries the split and the settings that it was trained with."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_fax._util.checks import UsageError


def data_state_of(model: nn.Module | None) -> dict[str, Any] | None:
    """Return the state of the data that an ``ImageClassifier`` was trained on. It may be a part of ``model``."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return next(filter(None, (vars(part).get("image_data_state") for part in parts)), None)


@dataclass
class Origin:
    """Where a data set came from. Its loader may have been made before the data met the model.

    Attributes:
        data: The ``ImageData`` that made it.
        split: Which of its splits it is.
        loader: The loader that ``data`` put it in.
        followed: The state that ``data`` followed at that time.
    """

    data: Any
    split: str
    loader: weakref.ref[DataLoader]
    followed: dict[str, Any] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a loader's workers need no DataModule, with its Trainer

    def follow(self, loader: DataLoader, model: nn.Module, may_change: bool = True) -> None:
        """Give a loader the images and the size that go with the model, or refuse one that cannot be changed."""
        state = data_state_of(model)
        if state is None or state is self.followed:
            return
        self.data.follow(state)
        fresh = getattr(self.data, f"{self.split}_dataloader")()
        if _samples(fresh) == _samples(loader):
            self.followed = state
        elif may_change and loader is self.loader():
            fresh.dataset.image_origin.loader = self.loader
            vars(loader).update(vars(fresh))
        else:
            raise UsageError(
                "This loader does not have the split, the classes and the image size that the "
                "model was trained with. Pass its DataModule in its place, or make the loader "
                "again: that DataModule now follows the model."
            )


def origin_of(loader: Any) -> Origin | None:
    return getattr(getattr(loader, "dataset", None), "image_origin", None)


def _samples(loader: DataLoader) -> tuple[Any, ...]:
    images: Any = loader.dataset
    rows = None
    if isinstance(images, Subset):
        images, rows = images.dataset, images.indices
    return rows, images.entries, images.classes, images.size, images.resize
