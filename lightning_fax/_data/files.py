"""Finding the file that each sample of a data set comes from, without loading it."""

from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def files_of(dataset: Any) -> list[str]:
    """Return each sample's file, if the data set lists them as ours and torchvision's do. Otherwise return none."""
    if isinstance(dataset, Subset):
        files = files_of(dataset.dataset)
        return [files[index] for index in dataset.indices] if files else []
    if isinstance(dataset, ConcatDataset):
        parts = [files_of(part) for part in dataset.datasets]
        return [file for part in parts for file in part] if all(parts) else []
    if not hasattr(dataset, "__len__"):
        return []
    found = (getattr(dataset, name, None) for name in ("files", "imgs", "samples", "paths"))
    listed = next(
        (
            entries
            for entries in found
            if isinstance(entries, list) and len(entries) == len(dataset)
        ),
        [],
    )
    files = [entry[0] if isinstance(entry, tuple) else entry for entry in listed]
    is_path = (
        isinstance(file, Path) or (isinstance(file, str) and Path(file).suffix[1:].isalnum())
        for file in files
    )
    return list(map(str, files)) if all(is_path) else []
