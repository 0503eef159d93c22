import os
import re
from pathlib import Path

import pytest
import torch

from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write, check_output, csv_text

OLD = "file,class,cat,dog\n0.png,cat,0.750000,0.250000\n"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "out.csv").write_text(OLD)
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "out.csv") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out.csv": OLD}


def test_a_write_makes_its_folder_and_takes_its_side_files_along(tmp_path):
    with atomic_write(tmp_path / "new" / "model.onnx") as draft:
        draft.write_text("graph")
        draft.with_suffix(".data").write_text("weights")
    written = {file.name: file.read_text() for file in (tmp_path / "new").iterdir()}
    assert written == {"model.onnx": "graph", "model.data": "weights"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("in.ckpt", "also an input"),
        ("link", "also an input"),
        (".", "is a folder"),
        ("in.ckpt/x", "may not write"),
    ],
)
def test_an_input_or_a_folder_is_not_overwritten(tmp_path, name, cause):
    (given := tmp_path / "in.ckpt").write_text("weights")
    (tmp_path / "link").symlink_to(given)
    with (
        pytest.raises(UsageError, match=cause),
        atomic_write(tmp_path / name, inputs=[None, given]) as draft,
    ):
        draft.write_text("result")
    assert given.read_text() == "weights"


@pytest.mark.parametrize(
    "name",
    ["a;=1+1;.png", "a\t@x", 'a;"=1', "a\n-1", "a;'b", "007", "1-2", "1e5", "MARCH1", "3/4"],
)
def test_no_part_of_a_name_starts_a_formula_or_becomes_a_number(name):
    cell = csv_text(name)
    assert not any(
        part.lstrip('"')[:1] in tuple("=+-@0123456789M") for part in re.split("[;\t\n]", cell)
    )
    assert re.sub("(^|[;\t\n])'", r"\1", cell) == name


@pytest.mark.parametrize(
    "name", ["0", "17", "007.png", "2024/1.jpg", "a;b", "mayfly", "marker1", "x-ray", ""]
)
def test_an_ordinary_name_stays_as_it_is(name):
    assert csv_text(name) == name


def test_a_name_with_a_final_slash_is_a_folder():
    with pytest.raises(UsageError, match="is a folder"):
        check_output("results/")


def test_a_draft_lies_in_a_folder_with_ordinary_permissions(tmp_path):
    (tmp_path / "ordinary").mkdir()
    with atomic_write("out.csv") as draft:
        assert draft.parent.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
        draft.touch()


def test_a_result_is_kept_if_it_cannot_replace_the_old_file(monkeypatch):
    def locked(draft, target):
        """Answer as Windows does while Excel has the file open."""
        raise PermissionError(13, "The process cannot access the file", str(draft))

    Path("out.csv").write_text(OLD)
    with pytest.raises(PermissionError) as refusal, atomic_write("out.csv") as draft:
        draft.write_text("new")
        monkeypatch.setattr(os, "replace", locked)
    kept = Path(refusal.value.filename)
    assert (Path("out.csv").read_text(), kept.read_text()) == (OLD, "new")


@pytest.mark.parametrize(
    "write", [lambda tensor, path: path.write_bytes(tensor.numpy().tobytes()), torch.save]
)
def test_a_full_disk_leaves_nothing(tmp_path, write):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises((OSError, RuntimeError)), atomic_write("out.ckpt") as draft:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write(torch.zeros(100_000), draft)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []
