"""The config.yaml that a run has saved, which lists every setting that its release had."""

from collections.abc import Sequence
from pathlib import Path

from jsonargparse import Namespace

from lightning_fax._stored import EARLIER_IMAGE_DEFAULTS

_HEADERS = (b"# lightning.pytorch==", b"# pytorch_lightning==")


def is_saved_by_a_run(file: Path) -> bool:
    return file.read_bytes().startswith(_HEADERS)


def is_recipe(class_path: str | None) -> bool:
    return (class_path or "").startswith("lightning_fax.recipes.")


def keep_image_defaults(config: Namespace, files: Sequence[Path]) -> None:
    """Give a config that was saved before an image setting existed the value that held then."""
    if not is_recipe(config.get("data.class_path")):
        return
    for file in filter(is_saved_by_a_run, files):
        text = file.read_text("utf-8")
        for name, value in EARLIER_IMAGE_DEFAULTS.items():
            key = f"data.init_args.{name}"
            is_unset = key in config and config[key] is None
            if is_unset and " image_size:" in text and f" {name}:" not in text:
                config[key] = value
