"""Rewrite a pickle that an earlier release wrote, so that this one loads it."""

import itertools
import pickle
import shutil
import sys
import zipfile
from types import SimpleNamespace

import torch

from lightning_fax._commands.old_pickles import OldUnpickler
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write, check_place
from lightning_fax._util.text import show


def upgrade(file: str) -> None:
    """Rewrite a pickle of an earlier release, and keep the original beside it.

    Loading a pickle can run any code, so upgrade only files that you trust. JSON files, configs and ordinary
    checkpoints open as they are, and need no upgrade.

    Args:
        file: A file that `pickle.dump` or `torch.save` wrote.
    """
    path = check_place(file)
    if not path.is_file():
        raise UsageError(f"There is no file {file}. Give the pickle to upgrade.")
    print("Loading a pickle can run any code. Upgrade only files that you trust.", file=sys.stderr)

    # `torch.save` writes a zip archive around the pickle.
    is_archive = zipfile.is_zipfile(path)
    with path.open("rb") as stream:
        try:
            if is_archive:
                module = SimpleNamespace(__name__="pickle", Unpickler=OldUnpickler)
                content = torch.load(stream, "cpu", pickle_module=module, weights_only=False)
            else:
                content = OldUnpickler(stream).load()
        except UsageError:
            raise
        except (ImportError, AttributeError) as error:
            raise UsageError(
                f"{file} holds an object whose class cannot be imported ({error}). Run `python -m "
                "lightning_fax upgrade` in the folder that has your own modules."
            ) from error
        except Exception as error:  # the unpickler raises whatever the bytes lead it to
            raise UsageError(
                f"{file} is damaged, or is not a pickle ({error!r}). JSON files and configs open "
                "as they are."
            ) from error
        if not is_archive and stream.read(1):
            raise UsageError(
                f"{file} holds several pickles in a row, and only one can be upgraded. Save each "
                "object to its own file, with the release that wrote it."
            )

    names = (f"{path.name}.original{number or ''}" for number in itertools.count())
    original = next(copy for copy in map(path.with_name, names) if not copy.exists())
    with atomic_write(path, is_backed_up=True) as draft:
        with draft.open("wb") as stream:
            (torch.save if is_archive else pickle.dump)(content, stream)
        shutil.copymode(path, draft)
        shutil.copy2(path, original)
    show(f"Upgraded {file}. The original is kept as {original}.")
