"""Finding the images in a user's folders, in the same order on every system, and comparing names as people do."""

import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from torchvision.datasets.folder import IMG_EXTENSIONS

from lightning_fax._util.checks import UsageError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_EXTENSIONS = (*IMG_EXTENSIONS, ".avif", ".gif", ".heic", ".heif", ".jfif")
# A zero-width space, a byte order mark, the NUL of a fixed-width export, and a terminal's colour code.
_INVISIBLE = re.compile(r"[\u200b\ufeff\x00]|\x1b\[[\d;]*m")
# What archivers, network drives and operating systems leave in a folder.
_JUNK = (
    *("__macosx", "@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"),
    *("$recycle.bin", "system volume information", "lost+found"),
)


def existing_folder(path: str | Path) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"There is no folder {str(path)!r}. Give its path, from the working directory or in "
            "full."
        )
    return folder


def _refuse(folder: str, error: OSError) -> None:
    raise UsageError(f"Cannot open the folder {error.filename}: {error.strerror}.") from error


def images_under(
    root: Path, unreadable: Callable[[str, OSError], None] = _refuse
) -> Iterator[str]:
    """Yield each image's path below ``root``, written with "/". Links are followed, but not in a circle."""

    def walk(prefix: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(root / prefix)
        if real in above:
            return
        try:
            names = sorted(os.listdir(root / prefix), key=clean)
        except OSError as error:
            unreadable(prefix, error)
            return
        for name in filter(is_visible, names):
            path = os.path.join(root, prefix, name)
            if os.path.isdir(path):
                yield from walk(f"{prefix}{name}/", above | {real})
            elif is_image_file(name):
                yield prefix + name
            elif not os.path.exists(path):
                warnings.warn(f"The link {path} leads nowhere, and is skipped.", stacklevel=1)

    existing_folder(root)
    return walk("", frozenset())


def look_alikes(names: list[str], way_out: str) -> Iterator[str]:
    """Yield a message for each two names that may be two spellings of one class."""
    first: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"(?<![\d.,])0+(?=\d)", "", name.rstrip(".,;").replace("_", " "))
        key = folded(plain) if len(plain) > 1 else plain or name  # "A" is not "a"
        other = first.setdefault(key, name)
        if other != name:
            yield (
                f"{other!r} and {name!r} would be two classes. If they are one, {way_out}. If "
                "not, give them names that differ more."
            )


def is_image_file(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _JUNK


def clean(name: str) -> str:
    """Strip a name and compose its accents, which macOS stores as characters of their own."""
    return unicodedata.normalize("NFC", name).strip()


def as_seen(name: str) -> str:
    """Return a name without the differences that cannot be seen."""
    return " ".join(_INVISIBLE.sub("", clean(name)).split())


def folded(name: str) -> str:
    """Return what two spellings of one name share."""
    return unicodedata.normalize("NFKC", as_seen(name)).casefold()
