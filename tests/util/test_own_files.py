"""A result replaces an earlier one of its kind, and no other file."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

from lightning_fax import Audit, Outputs, Report, compare_outputs
from lightning_fax._util.files import atomic_write, check_output
from lightning_fax._util.own_files import PREDICTIONS, SELMIX_CHECKPOINT
from lightning_fax.plots import _logging, _style
from lightning_fax.recipes import DigitsOnPhotos
from tests.support import ROOT, Net, tune

STORED = ROOT / "tests/stored"
USERS = {
    "csv": "file,label\n0.png,cat\n",
    "json": '{"format_version": 1, "images": []}',
    "html": "<html><p>Made with lightning-fax, by me</p></html>",
}


@pytest.fixture(scope="module")
def results():
    labels = torch.arange(120) % 2
    logits = torch.eye(2)[labels] + torch.randn(120, 2, generator=torch.Generator().manual_seed(0))
    comparison = compare_outputs(Outputs(labels, logits=logits), methods="offsets")
    stored = {
        name: json.loads((STORED / f"release-3/{name}.json").read_text())
        for name in ("audit-table", "report-pool")
    }
    return {
        "comparison": comparison,
        "rule": comparison.rule(),
        "audit": Audit.from_dict(stored["audit-table"]),
        "report": Report.from_dict(stored["report-pool"]),
    }


@pytest.mark.parametrize(
    "name",
    [
        *(f"{kind}.{suffix}" for kind in ("comparison", "audit") for suffix in USERS),
        *("report.html", "report.json", "rule.json"),
    ],
)
def test_a_result_replaces_itself_and_no_file_of_the_user(results, name):
    kind, suffix = name.split(".")
    Path(name).touch()  # as `mkstemp` leaves it
    results[kind].save(name)
    results[kind].save(name)
    Path(name).write_text(USERS[suffix])
    with pytest.raises(ValueError, match="would be lost"):
        results[kind].save(name)
    assert {file.name: file.read_text() for file in Path().iterdir()} == {name: USERS[suffix]}


def test_a_rule_is_not_replaced_by_another_kind_of_result(results):
    results["rule"].save("best.json")
    with pytest.raises(ValueError, match=r"another kind of result \(rule\)"):
        results["comparison"].save("best.json")


def test_a_table_that_the_user_has_added_to_is_theirs(results):
    results["audit"].save("suspects.csv")
    lines = Path("suspects.csv").read_text("utf-8").splitlines()
    Path("suspects.csv").write_text("\n".join(f"{line},checked" for line in lines), "utf-8")
    with pytest.raises(ValueError, match="would be lost"):
        results["audit"].save("suspects.csv")


@pytest.mark.parametrize(
    "text",
    ["file,class\n0.png,cat\n", "file,class,age\n0.png,cat,3\n", "file,class,ill\n0.png,a,yes\n"],
)
def test_a_label_table_is_not_taken_for_predictions(text):
    Path("labels.csv").write_text(text)
    with pytest.raises(ValueError, match="would be lost"):
        check_output("labels.csv", kind=PREDICTIONS)


def test_the_results_of_earlier_releases_are_known():
    check_output(shutil.copy(STORED / "release-2/predictions.csv", "."), kind=PREDICTIONS)
    check_output(shutil.copy(STORED / "selmix-1.ckpt", "."), kind=SELMIX_CHECKPOINT)
    for pattern in ("*/report*.json", "*/comparison*.json", "*/rule*.json", "*/*/run-*.pt"):
        for file in STORED.glob(pattern):
            check_output(shutil.copy(file, "."))
    with pytest.raises(ValueError, match="would be lost"):
        check_output(shutil.copy(STORED / "fax-1.ckpt", "."))


@pytest.mark.parametrize("suffix", _style.FORMATS)
def test_a_figure_is_known_by_its_signature(suffix):
    figure, name = Figure((0.3, 0.3)), f"figure.{suffix}"
    _style.save(figure, name, suffix)
    check_output(name)
    figure.savefig(name)
    with pytest.raises(ValueError, match="would be lost"):
        check_output(name)


def test_a_logged_figure_takes_another_name_than_the_users():
    class Logger:
        log_dir = "."

    Path("figures").mkdir()
    Path("figures/recall.png").write_text("mine")
    for _ in range(2):
        _logging._log(Figure((0.3, 0.3)), "recall", Logger(), None)
    assert sorted(file.name for file in Path("figures").iterdir()) == [
        "recall-v1.png",
        "recall.png",
    ]
    assert Path("figures/recall.png").read_text() == "mine"


def test_a_side_file_replaces_no_file_of_the_user():
    Path("model.onnx.data").write_text("mine")
    with pytest.raises(ValueError, match="would be lost"), atomic_write("model.onnx") as draft:
        draft.write_text("graph")
        draft.with_name("model.onnx.data").write_text("weights")
    assert [file.read_text() for file in Path().iterdir()] == ["mine"]


def test_best_path_replaces_only_a_checkpoint_from_selmix():
    tune(Net(), best_path="best.ckpt")
    tune(Net(), best_path="best.ckpt")
    torch.save(Net().state_dict(), "trained.ckpt")
    before = Path("trained.ckpt").read_bytes()
    with pytest.raises(ValueError, match="would be lost"):
        tune(Net(), best_path="trained.ckpt")
    assert Path("trained.ckpt").read_bytes() == before


def test_the_stand_in_data_replaces_no_image():
    Path("data/backgrounds").mkdir(parents=True)
    Path("data/backgrounds/3.png").write_text("mine")
    with pytest.raises(ValueError, match="would be lost"):
        DigitsOnPhotos("data", per_class=8).prepare_data()
    assert [file.read_text() for file in Path("data").rglob("*.*")] == ["mine"]
