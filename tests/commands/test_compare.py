from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging

from tests.commands.running import run, write_config
from tests.commands.test_report import NAMES, recalls
from tests.page.reading import Read
from tests.support import Data, Net, confusion_of, trainer

GIVEN = ("--config", "run.yaml", "--ckpt_path", "net.ckpt")


def compare(*options, callbacks=(), **config):
    write_config(**config)
    (fitted := trainer(*callbacks, max_epochs=1)).fit(Net(lr=0), Data())
    fitted.save_checkpoint("net.ckpt")
    before = Path("net.ckpt").read_bytes()
    status = run("compare", *GIVEN, "--methods", "offsets, refit", *options)
    assert Path("net.ckpt").read_bytes() == before
    return status


@pytest.mark.parametrize("averaged", [False, True])
def test_the_saved_checkpoint_is_the_model_that_the_page_describes(averaged):
    floor = ("--objective", "accuracy", "--require", "recall[cat]>=0.95")
    assert compare(*floor, "--save", "out/tuned.ckpt", callbacks=[WeightAveraging()] * averaged) == 0
    tuned, page = Net.load_from_checkpoint("out/tuned.ckpt"), Read("report.html")
    assert page.column("classes", "Recall") == recalls(tuned, Data().val_set)
    assert page.column("classes", "Before") == recalls(Net.load_from_checkpoint("net.ckpt"), Data().val_set)
    assert list(page.column("remedies", "Floors").values()) == ["broken", "met", "met"]
    counts, mistakes = confusion_of(tuned, Data().val_set), page.rows["mistakes"][1:]
    assert counts[2, 2] >= 0.95 * 50
    assert mistakes and all(counts[NAMES.index(true), NAMES.index(taken)] for _, true, taken, _ in mistakes)
    (tested,) = trainer(*[WeightAveraging()] * averaged).test(Net(), Data(), "out/tuned.ckpt", verbose=False)
    assert tested["test_accuracy"] == pytest.approx(counts.trace() / counts.sum())
    assert run("report", *GIVEN, *floor) == 3
    assert run("report", *GIVEN, *floor, "--ckpt_path", "out/tuned.ckpt") == 0


def test_floors_that_nothing_meets_give_status_3_and_both_files():
    assert compare("--require", "recall>=0.999", "--save", "tuned.ckpt") == 3
    assert "No method meets the floors" in Read("report.html").text[""]
    assert torch.load("tuned.ckpt")["state_dict"].keys() == Net().state_dict().keys()


def test_a_focus_ranks_by_the_swapped_view():
    assert compare(fax={"focus": {"class_path": "Hide", "init_args": {"columns": 0}}}) == 0
    page = Read("report.html")
    assert "in its swapped view" in page.text["remedies"] and "test data, 165 samples" in page.text[""]
    assert {row[0][:4] for row in page.rows["views"][1:]} >= {"full", "swap"}


class Tabled(Data):
    def __init__(self, table: str):
        super().__init__()


def test_a_file_that_the_data_names_is_an_input_too():
    Path("labels.csv").write_text("file,label")
    data = {"class_path": "tests.commands.test_compare.Tabled", "init_args": {"table": "labels.csv"}}
    assert "also an input" in compare("--save", "labels.csv", data=data)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--save", "./net.ckpt"], "also an input"),
        (["--save", "report.html"], "the same file"),
        (["--save", "."], "is a folder"),
        (["--methods", "magic"], "Unknown method 'magic'"),
    ],
)
def test_a_mistake_writes_nothing(options, cause):
    assert cause in compare(*options)
    assert {file.name for file in Path().iterdir()} == {"run.yaml", "net.ckpt"}
