"""Finding the file that a table's cell names."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._listing import as_seen, clean, images_under, is_image_file


class Finder:
    """Finds a file by its path, or else by that path in any letter case and with any extension, or none."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._exact: dict[str, Path] = {}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for found in images_under(root):
            name = clean(found)
            self._exact[name] = root / found
            self._by_stem[_loose(name).rpartition("/")[2]].append(name)
        self._folder = root.absolute().as_posix()

    def matches(self, written: str, anywhere: bool = False) -> list[str]:
        """Return the files that the path ``written`` may mean.

        With ``anywhere``, the path may also start above the folder, or leave its first subfolders out.
        """
        name = str(PurePosixPath(clean(written).replace("\\", "/")))
        if name in self._exact:
            return [name]
        wanted = _loose(name)
        namesakes = self._by_stem.get(wanted.rpartition("/")[2], [])
        found = [other for other in namesakes if _loose(other) == wanted]
        if anywhere and not found:
            ending = f"/{wanted.lstrip('/')}"
            found = [
                other
                for other in namesakes
                if f"/{_loose(f'{self._folder}/{other}')}".endswith(ending)
            ]
        return found

    def find(self, written: str, where: str, anywhere: bool = True) -> tuple[str, Path]:
        found = self.matches(written, anywhere)
        if len(found) != 1:
            problem = f"fits several files, {found[:5]}," if found else "is missing"
            raise UsageError(
                f"{where}: {as_seen(written)} {problem} in {self.root}. Correct the row, or the "
                "files."
            )
        return found[0], self._exact[found[0]]


def _loose(name: str) -> str:
    return (name.rpartition(".")[0] if is_image_file(name) else name).casefold()
