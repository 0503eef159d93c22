"""Keeping the run's checkpoint callbacks from writing over ``init_from``, which may be their own file."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_warn


def protect(trainer: Trainer, init_from: str) -> None:
    """This outlasts the fit's other changes, since these callbacks also write after an exception."""
    version = trainer.strategy.broadcast(_free_version(init_from))
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            vars(saver)["format_checkpoint_name"] = _NamesAround(saver, init_from, version)
        elif isinstance(saver, OnExceptionCheckpoint) and is_same_file(saver.ckpt_path, init_from):
            saver.filename += f"-v{version}"  # it also deletes its file after a fit that ends well
            _warn(init_from, saver.ckpt_path)


def is_same_file(one: str, other: str) -> bool:
    (files, one), (other_files, other) = url_to_fs(one), url_to_fs(other)
    if "file" not in files.protocol or "file" not in other_files.protocol:
        return (files.protocol, one) == (other_files.protocol, other)
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


@dataclass
class _NamesAround:
    """A name may hold metrics, so it is known only when it is made. The new one is what a version counter gives."""

    saver: ModelCheckpoint
    init_from: str
    version: int
    warned: bool = False

    def __call__(self, metrics: Any, filename: str | None = None, ver: int | None = None, **options: Any) -> str:
        name = type(self.saver).format_checkpoint_name
        path = name(self.saver, metrics, filename, ver, **options)
        if ver is None and is_same_file(path, self.init_from):  # with `ver`, Lightning is looking for a free name
            path = name(self.saver, metrics, filename, self.version, **options)
            if not self.warned:
                _warn(self.init_from, path)
            self.warned = True
        return path


def _free_version(path: str) -> int:
    """Free beside a link, such as last.ckpt, and beside its target."""
    files, path = url_to_fs(path)
    names = [os.path.splitext(name) for name in (path, os.path.realpath(path))]
    return next(n for n in itertools.count(1) if not any(files.exists(f"{stem}-v{n}{end}") for stem, end in names))


def _warn(init_from: str, path: str) -> None:
    rank_zero_warn(
        f"A checkpoint callback's file is `init_from`, {init_from}. That stays, and it writes {path} instead."
    )
