"""An image classifier from its checkpoint alone, for `classify` and `export`."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_fax._commands.ckpt_path import warn_of_later_runs
from lightning_fax._compare.rule import Rule, rule_in
from lightning_fax._model import checkpoints
from lightning_fax._util.checks import UsageError, count
from lightning_fax._util.files import AnyPath
from lightning_fax.recipes import ImageClassifier
from lightning_fax.recipes._image_files import RESIZE_MODES


@dataclass(frozen=True)
class Trained:
    """``network`` takes squares of ``image_size`` in [0, 1], made as ``resize`` says, and normalises them itself."""

    network: nn.Module
    class_names: list[str]
    image_size: int
    resize: str
    covariate_size: int
    rule: Rule | None
    multilabel: bool


def add_arguments(parser: argparse.ArgumentParser, **of_checkpoint: Any) -> None:
    parser.add_argument(
        "checkpoint", help="A checkpoint from `fit` or `compare`.", **of_checkpoint
    )
    parser.add_argument(
        "--image_size",
        type=int,
        help="The side of the square that the model gets, in [0, 1]. By default, what it was trained with.",
    )
    parser.add_argument(
        "--resize",
        choices=RESIZE_MODES,
        help="How an image becomes square. By default, as in the model's training.",
    )


def is_plain(checkpoint: dict[str, Any]) -> bool:
    """Whether the checkpoint alone says how to build and run its network."""
    return "ImageClassifier" in checkpoint and not checkpoint["ImageClassifier"].get("own_forward")


def load(file: AnyPath, image_size: int | None = None, resize: str | None = None) -> Trained:
    path = Path(file).expanduser()
    checkpoint = checkpoints.read(str(path), "checkpoint")
    warn_of_later_runs(path)
    if not is_plain(checkpoint):
        raise UsageError(
            f"{path} is not from a plain recipes.ImageClassifier, so it does not say how to run its network. "
            "`report` and `export` take a module of your own, with `--config` and the config that trained it."
        )
    stored = checkpoint["ImageClassifier"]
    model = ImageClassifier()
    model.on_load_checkpoint(checkpoint)
    if "pretrained" not in stored and hasattr(model.network.backbone, "transform_input"):
        raise UsageError(
            f"{path} does not say whether its {model.architecture} was pretrained, which decides how it scales images. "
            "Record that with `compare --methods as_is --save NEW.ckpt` and the config that trained it."
        )
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise UsageError(
            f"The weights in {path} are not those of a plain {model.architecture}."
        ) from error
    if not all(weights.isfinite().all() for weights in model.parameters()):
        raise UsageError(
            f"The weights in {path} hold NaN or infinity: the training diverged. Lower its `lr`."
        )
    size = count(
        "--image_size", _trained_size(checkpoint, path) if image_size is None else image_size
    )
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, size, size), torch.zeros(1, model.covariate_size))
    except (AssertionError, RuntimeError) as error:
        raise UsageError(
            f"This {model.architecture} takes no images of {size} pixels. Change `--image_size`."
        ) from error
    names, resize = list(stored["class_names"]), resize or model._resize
    return Trained(
        model.network,
        names,
        size,
        resize,
        model.covariate_size,
        rule_in(checkpoint),
        model.multilabel,
    )


def _trained_size(checkpoint: dict[str, Any], path: Path) -> int:
    """Format version 1 has the size in the DataModule's state alone."""
    for state in (
        checkpoint["ImageClassifier"],
        *checkpoints.image_data_states(checkpoint).values(),
    ):
        if state.get("image_size"):
            return state["image_size"]
    raise UsageError(
        f"{path} does not say how its images were prepared. If they were centre squares in [0, 1], not normalised, "
        "give their side as `--image_size`."
    )
