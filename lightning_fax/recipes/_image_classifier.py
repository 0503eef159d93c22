"""A classifier that takes its classes from the data."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from lightning_fax._data.wrapper import unwrapped
from lightning_fax._stored import migrated, stamped
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import datamodule_of, first_of
from lightning_fax.recipes._classifier import Classifier
from lightning_fax.recipes._following import origin_of
from lightning_fax.recipes._image_data import ImageData, image_state_keys
from lightning_fax.recipes._image_network import ImageNetwork, match_checkpoint
from lightning_fax.recipes._listing import folded

_KEY = "ImageClassifier"


def settings_in(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what an ``ImageClassifier`` stored of itself, or None for the checkpoint of another module."""
    return migrated(_KEY, checkpoint[_KEY]) if _KEY in checkpoint else None


class ImageClassifier(Classifier):
    """A torchvision or timm network, sized by the DataModule's `class_names`, which its checkpoints then carry.

    It also follows the DataModule's `multilabel`, which an `ImageTable` with several labels an image sets. In
    turn, the package's image DataModules take their split and their image size from a trained or loaded model.

    Args:
        architecture: A torchvision model's name, such as "resnet18", or a timm model's after "timm/".
        pretrained: Start from the architecture's default weights, which are downloaded.
        options: The optimiser's settings, as in ``Classifier``.

    Attributes:
        class_names: The name of each logit.

    Raises:
        ValueError: In `fit`, if the architecture is unknown, or the DataModule has no class names.

    Examples:
        >>> model = ImageClassifier("resnet18", pretrained=False, lr=1e-3)  # `fit` builds it for the data's classes
        >>> model.architecture
        'resnet18'
    """

    image_data_state: dict[str, Any] | None = None  # of the `ImageData` that it was trained on

    def __init__(
        self, architecture: str = "resnet18", *, pretrained: bool = True, **options: Any
    ) -> None:
        super().__init__(nn.Identity(), **options)
        self.architecture = architecture
        self.pretrained = pretrained
        self.class_names: list[str] | None = None
        self.covariate_size = 0
        self.image_size: int | None = None  # known only for the package's own DataModules
        self.resize = "crop"

    def setup(self, stage: str) -> None:
        if stage == "fit":  # in other stages, the checkpoint decides
            self._follow_data(may_build=True)
            self._record_shape(self._image_data())
        super().setup(stage)

    def on_train_start(self) -> None:
        self._start(self.trainer.train_dataloader)
        data = self._image_data()
        origin = origin_of(first_of(self.trainer.train_dataloader))
        if data is None and origin:  # the run has bare loaders
            data = origin.data
            self._record_shape(data)
        if data:
            self.image_data_state = data.state_for_model()

    def on_validation_start(self) -> None:
        self._start(self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._start(self.trainer.test_dataloaders)

    def on_predict_start(self) -> None:
        self._start(self.trainer.predict_dataloaders)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        settings = {
            "architecture": self.architecture,
            "pretrained": self.pretrained,
            "class_names": self.class_names,
            "covariate_size": self.covariate_size,
            "multilabel": self.multilabel,
            "image_size": self.image_size,
            "resize": self.resize,
            "own_forward": type(self).forward is not Classifier.forward,
        }
        checkpoint[_KEY] = stamped(settings)
        if self.image_data_state and not image_state_keys(checkpoint):  # the run had bare loaders
            checkpoint[ImageData.__qualname__] = self.image_data_state

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = settings_in(checkpoint)
        if stored is None:
            raise UsageError(
                "This checkpoint is not from an ImageClassifier. Load it with the module that "
                "wrote it."
            )
        data = self._image_data()
        data_key = data.state_key_in(checkpoint) if data else None
        if self.class_names is None:
            self.architecture = stored["architecture"]
            self.image_size = stored["image_size"]
            self.resize = stored["resize"]
        elif data_key is not None:
            self._widen(stored["class_names"])
        self._build(
            stored["class_names"], stored["covariate_size"], stored["multilabel"], pretrained=False
        )
        if stored["pretrained"] is not None:
            self.pretrained = stored["pretrained"]
        match_checkpoint(self.network.backbone, self.pretrained, checkpoint["state_dict"])
        key = data_key or next(iter(image_state_keys(checkpoint)), None)
        self.image_data_state = checkpoint[key] if key else None
        if data and data_key:
            # Lightning does not find a split that another class of DataModule has stored.
            data.follow(self.image_data_state)
            if self.trainer.state.fn == "fit":
                self._record_shape(data)

    def _record_shape(self, data: ImageData | None) -> None:
        """Note how training prepares the images. Another DataModule's way is not known."""
        self.image_size = data.image_size if data else None
        self.resize = data.resize if data else "crop"

    def _start(self, loaders: Any) -> None:
        self._follow_data(may_build=False)
        loader: Any = None if loaders is None else first_of(loaders)
        origin = origin_of(loader)
        # The loop has begun to read a bare loader, so it is too late to change it.
        if origin and origin.data is not self._image_data():
            origin.follow(loader, self, may_change=False)

    def _image_data(self) -> ImageData | None:
        with suppress(RuntimeError):  # without a Trainer
            if isinstance(data := unwrapped(datamodule_of(self.trainer)), ImageData):
                return data
        return None

    def _widen(self, names: list[str]) -> None:
        """Replace the head by a wider one if a resumed checkpoint has classes that now have no images."""
        is_wider = Counter(map(folded, self.class_names or [])) < Counter(map(folded, names))
        if is_wider and isinstance(self.network, ImageNetwork):
            self.network.head = nn.Linear(self.network.head.in_features, len(names))
            self.class_names = names

    def _follow_data(self, may_build: bool) -> None:
        data = datamodule_of(self.trainer)
        names = getattr(data, "class_names", None)
        if self.class_names is None and not may_build:
            raise UsageError(
                "This ImageClassifier is not trained. Pass a checkpoint as `ckpt_path`."
            )
        if names is not None:
            multilabel = getattr(data, "multilabel", self.multilabel)
            covariate_size = getattr(data, "covariate_size", 0)
            self._build(list(names), covariate_size, multilabel, self.pretrained)
        elif self.class_names is None:
            raise UsageError(
                "ImageClassifier needs a DataModule with `class_names`, such as ImageFolders."
            )

    def _build(
        self, names: list[str], covariate_size: int, multilabel: bool, pretrained: bool
    ) -> None:
        if self.class_names is None:
            self.network = ImageNetwork(
                self.architecture, len(names), pretrained=pretrained, covariate_size=covariate_size
            )
            self.class_names = names
            self.covariate_size = covariate_size
            self.multilabel = multilabel
        elif multilabel != self.multilabel:
            raise UsageError(
                "Of the data and the trained weights, one has several labels an image and the "
                "other one class. Set the data's `label_separator` or `label_columns` as in "
                "training."
            )
        elif list(map(folded, names)) != list(map(folded, self.class_names)):
            raise UsageError(
                f"The data and the trained weights differ in their classes: {self.class_names} "
                f"and {names}. Use data with the classes that the model was trained on."
            )
