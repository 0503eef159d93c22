"""Mistakes in naming a checkpoint: an outdated one, or one that Lightning's own subcommands cannot use."""

import glob
import os
import warnings

from lightning_fax._model import checkpoints
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import AnyPath


def warn_of_later_runs(path: AnyPath | None) -> None:
    """Warn if a newer NAME-v1.ckpt lies beside NAME.ckpt.

    A second `fit` saves beside the first, so a command that is repeated from the shell's history gets the old model.
    """
    if path is None or not os.path.isfile(path):
        return
    stem, suffix = os.path.splitext(path)
    others = glob.glob(f"{glob.escape(stem)}-v[0-9]*{suffix}")
    latest = max(others, key=os.path.getmtime, default=None)
    if latest and os.path.getmtime(latest) >= os.path.getmtime(path):
        warnings.warn(
            f"A later run saved {latest}. This command uses {path}, as you asked.", stacklevel=1
        )


def explain(error: Exception, path: str | None, subcommand: str) -> None:
    """Raise a ``UsageError`` if the checkpoint is the cause of ``error``.

    This is called after a failure, so that a run which works does not read the file once more.
    """
    if path is None or not os.path.isfile(path):
        return
    try:
        checkpoint = checkpoints.read(path, "--ckpt_path")
    except UsageError as unreadable:
        # The file is to blame only if it has failed Lightning in the same way.
        if unreadable.__cause__ is None or type(unreadable.__cause__) is type(error):
            raise
        return
    if not isinstance(error, KeyError):
        return
    if subcommand == "fit" and "optimizer_states" not in checkpoint:
        raise UsageError(
            f"`--ckpt_path` resumes a run, and {path} has no optimiser's state to resume from, as "
            "after `compare --save`. To fine-tune its weights, give it as `--selmix.init_from`."
        ) from error
    if checkpoints.is_bare(checkpoint):
        raise UsageError(
            f"{path} is a bare state dict, and `{subcommand}` needs a Lightning checkpoint. "
            "`report` takes either."
        ) from error
