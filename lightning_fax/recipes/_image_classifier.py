"""A classifier that takes its classes from the data."""

from collections import Counter
from contextlib import suppress
from typing import Any

from torch import nn

from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model import checkpoints
from lightning_fax._util.checks import UsageError, format_version
from lightning_fax._util.trainer import datamodule_of
from lightning_fax.recipes._classifier import Classifier
from lightning_fax.recipes._image_data import ImageData
from lightning_fax.recipes._image_network import ImageNetwork
from lightning_fax.recipes._listing import folded

_FORMAT_VERSION = 3
_KEY = "ImageClassifier"


class ImageClassifier(Classifier):
    """A torchvision or timm network, sized by the DataModule's `class_names`, which its checkpoints then carry.

    It also follows the DataModule's `multilabel`, which an `ImageTable` with several labels an image sets.

    Args:
        architecture: A torchvision model's name, such as "resnet18", or a timm model's after "timm/".
        pretrained: Start from the architecture's default weights, which are downloaded.
        options: The optimiser's settings, as in :class:`Classifier`.

    Attributes:
        class_names: The name of each logit.

    Raises:
        ValueError: In `fit`, if the architecture is unknown, or the DataModule has no class names.

    Examples:
        >>> model = ImageClassifier("resnet18", pretrained=False, lr=1e-3)  # `fit` builds it for the data's classes
        >>> model.architecture
        'resnet18'
    """

    _image_size: int | None = None  # known only for the package's own DataModules
    _resize = "crop"

    def __init__(
        self, architecture: str = "resnet18", *, pretrained: bool = True, **options: Any
    ) -> None:
        super().__init__(nn.Identity(), **options)
        self.architecture, self.pretrained = architecture, pretrained
        self.class_names: list[str] | None = None
        self.covariate_size = 0

    def setup(self, stage: str) -> None:
        if stage == "fit":  # in other stages, the checkpoint decides
            self._follow_data(may_build=True)
            self._image_size = getattr(self._image_data(), "image_size", None)
            self._resize = getattr(self._image_data(), "resize", "crop")

    def on_train_start(self) -> None:
        self._follow_data(may_build=False)

    def on_validation_start(self) -> None:
        self._follow_data(may_build=False)

    def on_test_start(self) -> None:
        self._follow_data(may_build=False)

    def on_predict_start(self) -> None:
        self._follow_data(may_build=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = ("architecture", "pretrained", "class_names", "covariate_size", "multilabel")
        checkpoint[_KEY] = {
            "format_version": _FORMAT_VERSION,
            **{name: getattr(self, name) for name in stored},
            "image_size": self._image_size,
            "resize": self._resize,
            "own_forward": type(self).forward is not Classifier.forward,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _KEY not in checkpoint:
            raise UsageError(
                "This checkpoint is not from an ImageClassifier. Load it with the module that wrote it."
            )
        stored = checkpoint[_KEY]
        format_version(_KEY, stored, _FORMAT_VERSION)
        if self.class_names is None:
            self.architecture, self._image_size = stored["architecture"], stored.get("image_size")
            self._resize = stored.get("resize", "crop")  # versions 1 and 2 always cropped
        elif (data := self._image_data()) is not None and checkpoints.data_state(
            checkpoint, data
        ) is not None:
            self._widen(stored["class_names"])
        self._build(
            stored["class_names"],
            stored["covariate_size"],
            stored.get("multilabel", False),
            pretrained=False,
        )
        self.pretrained = stored.get("pretrained", self.pretrained)  # version 1 lacks it
        if hasattr(
            self.network.backbone, "transform_input"
        ):  # GoogLeNet and Inception rescale for their weights
            self.network.backbone.transform_input = self.pretrained
        self._hand_over_split(checkpoint)

    def _image_data(self) -> ImageData | None:
        with suppress(RuntimeError):  # without a Trainer
            if isinstance(data := unwrapped(datamodule_of(self.trainer)), ImageData):
                return data
        return None

    def _widen(self, names: list[str]) -> None:
        """Replace the head by a wider one if a resumed checkpoint has classes that now have no images."""
        is_wider = Counter(map(folded, self.class_names or [])) < Counter(map(folded, names))
        if is_wider and isinstance(self.network, ImageNetwork):
            self.network.head, self.class_names = (
                nn.Linear(self.network.head.in_features, len(names)),
                names,
            )

    def _hand_over_split(self, checkpoint: dict[str, Any]) -> None:
        """Load the checkpoint's split if another class of DataModule stored it, which Lightning would not find."""
        data = self._image_data()
        if (
            data
            and type(data).__qualname__ not in checkpoint
            and (state := checkpoints.data_state(checkpoint, data))
        ):
            data.load_state_dict(state)

    def _follow_data(self, may_build: bool) -> None:
        data = datamodule_of(self.trainer)
        names = getattr(data, "class_names", None)
        if self.class_names is None and not may_build:
            raise UsageError(
                "This ImageClassifier is not trained. Pass a checkpoint as `ckpt_path`."
            )
        if names is not None:
            multilabel = getattr(data, "multilabel", self.multilabel)
            self._build(
                list(names), getattr(data, "covariate_size", 0), multilabel, self.pretrained
            )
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
            self.class_names, self.covariate_size, self.multilabel = (
                names,
                covariate_size,
                multilabel,
            )
        elif multilabel != self.multilabel:
            raise UsageError(
                "Of the data and the trained weights, one has several labels an image and the other one class. Set "
                "the data's `label_separator` or `label_columns` as in training."
            )
        elif list(map(folded, names)) != list(map(folded, self.class_names)):
            raise UsageError(
                f"The data and the trained weights differ in their classes: {self.class_names} and {names}. "
                "Use data with the classes that the model was trained on."
            )
