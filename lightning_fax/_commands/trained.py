"""An image classifier from its checkpoint alone, for `classify` and `export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_fax._commands.ckpt_path import warn_of_later_runs
from lightning_fax._commands.usage import Option
from lightning_fax._compare.rule import Rule, rule_in
from lightning_fax._data.task import Task
from lightning_fax._model import checkpoints
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.files import AnyPath
from lightning_fax.recipes._image_classifier import ImageClassifier, settings_in
from lightning_fax.recipes._image_data import image_state_keys
from lightning_fax.recipes._image_files import RESIZE_MODES

CHECKPOINT_HELP = "A checkpoint from `fit` or `compare`."
IMAGE_OPTIONS = [
    Option(
        "--image_size",
        type=int,
        help="The side of the square that the model gets, in [0, 1]. By default, what it was "
        "trained with.",
    ),
    Option(
        "--resize",
        choices=RESIZE_MODES,
        help="How an image becomes square. By default, as in the model's training.",
    ),
]


@dataclass(frozen=True)
class Trained:
    """A trained image network, with what it takes and what it gives.

    Attributes:
        network: Takes square images in [0, 1], which it normalises itself, and gives logits.
        task: Whether an image has one class or several labels.
        class_names: The name of each logit.
        image_size: The side of the square.
        resize: How an image becomes square.
        covariate_size: The width of the network's second input, or 0 if it has none.
        rule: The decision rule that `compare --save` stored, if there is one.
    """

    network: nn.Module
    task: Task
    class_names: list[str]
    image_size: int
    resize: str
    covariate_size: int
    rule: Rule | None


def plain_settings(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Return the settings of an ``ImageClassifier``, if they are all that it takes to build and run its network."""
    settings = settings_in(checkpoint)
    return None if settings is None or settings["own_forward"] else settings


def load(file: AnyPath, image_size: int | None = None, resize: str | None = None) -> Trained:
    """Build the network of a checkpoint. By default, its images are prepared as in training."""
    path = Path(file).expanduser()
    checkpoint = checkpoints.read(str(path), "checkpoint")
    warn_of_later_runs(path)
    settings = plain_settings(checkpoint)
    if settings is None:
        raise UsageError(
            f"{path} is not from a plain recipes.ImageClassifier, so it does not say how to run "
            "its network. `report` and `export` take a module of your own, with `--config` and "
            "the config that trained it."
        )

    model = ImageClassifier()
    checkpoints.load_weights(model, checkpoint, str(path), "checkpoint")
    if settings["pretrained"] is None and hasattr(model.network.backbone, "transform_input"):
        raise UsageError(
            f"{path} does not say whether its {model.architecture} was pretrained, which decides "
            "how it scales images. Record that with `compare --methods as_is --save NEW.ckpt` and "
            "the config that trained it."
        )
    if not all(weights.isfinite().all() for weights in model.parameters()):
        raise UsageError(
            f"The weights in {path} hold NaN or infinity: the training diverged. Lower its `lr`."
        )

    if image_size is None:
        image_size = model.image_size or _size_of_data(checkpoint, path)
    size = count("--image_size", image_size)
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, size, size), torch.zeros(1, model.covariate_size))
    except (AssertionError, RuntimeError) as error:
        raise UsageError(
            f"This {model.architecture} takes no images of {size} pixels. Change `--image_size`."
        ) from error
    return Trained(
        network=model.network,
        task=Task.of(model.multilabel),
        class_names=list(settings["class_names"]),
        image_size=size,
        resize=resize or model.resize,
        covariate_size=model.covariate_size,
        rule=rule_in(checkpoint),
    )


def _size_of_data(checkpoint: dict[str, Any], path: Path) -> int:
    """Return the image size in the DataModule's state, which is where the first release stored it."""
    for key in image_state_keys(checkpoint):
        if checkpoint[key]["image_size"]:
            return checkpoint[key]["image_size"]
    raise UsageError(
        f"{path} does not say how its images were prepared. If they were centre squares in "
        "[0, 1], not normalised, give their side as `--image_size`."
    )
