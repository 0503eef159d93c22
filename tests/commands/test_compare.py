from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch.utils.data import DataLoader, TensorDataset

from lightning_fax._compare.rule import Rule, rule_in
from lightning_fax.recipes import ImageClassifier, ImageFolders
from lightning_fax.recipes._image_files import read_image, to_square
from tests.commands.running import run, write_config
from tests.commands.test_report import NAMES, recalls
from tests.recipes.files import class_folders
from tests.render.reading import Read
from tests.support import Data, Net, confusion_of, trainer

pytestmark = pytest.mark.usefixtures("short_searches")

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
@pytest.mark.slow
def test_the_saved_checkpoint_is_the_model_that_the_page_describes(averaged):
    floor = ("--objective", "accuracy", "--require", "recall[cat]>=0.95")
    # 50 rows are too few to confirm this level.
    assert (
        compare(*floor, "--save", "out/tuned.ckpt", callbacks=[WeightAveraging()] * averaged) == 3
    )
    tuned, page = Net.load_from_checkpoint("out/tuned.ckpt"), Read("report.html")
    assert page.column("classes", "Recall") == recalls(tuned, Data().test_rows)
    assert page.column("classes", "Recall before") == recalls(
        Net.load_from_checkpoint("net.ckpt"), Data().test_rows
    )
    assert [state == "missed" for state in page.column("remedies", "Requirements").values()] == [
        True,
        False,
        False,
    ]
    counts, mistakes = confusion_of(tuned, Data().test_rows), page.rows["mistakes"][1:]
    assert confusion_of(tuned, Data().val_set)[2, 2] >= 0.95 * 50
    assert mistakes and all(
        counts[NAMES.index(true), NAMES.index(taken)] for _, true, taken, _ in mistakes
    )
    (tested,) = trainer(*[WeightAveraging()] * averaged).test(
        Net(), Data(), "out/tuned.ckpt", verbose=False
    )
    assert tested["test_accuracy"] == pytest.approx(counts.trace() / counts.sum())
    assert run("report", *GIVEN, *floor) == 3
    run("report", *GIVEN, *floor, "--ckpt_path", "out/tuned.ckpt")
    assert Read("report.html").column("classes", "Recall") == page.column("classes", "Recall")


@pytest.mark.slow
def test_floors_that_nothing_meets_give_status_3_and_both_files():
    assert compare("--require", "recall>=0.999", "--save", "tuned.ckpt") == 3
    assert "missed" in Read("report.html").text[""]
    assert torch.load("tuned.ckpt")["state_dict"].keys() == Net().state_dict().keys()


@pytest.mark.slow
def test_the_checkpoint_and_the_json_file_carry_the_rule():
    assert compare("--refer", 0.2, "--save", "tuned.ckpt") == 0
    inputs = Data().test_rows.tensors[0]
    stored = rule_in(torch.load("tuned.ckpt"))(
        Net.load_from_checkpoint("tuned.ckpt").eval()(inputs)
    )
    assert (
        f"It refers {stored.referred.double().mean():.1%} of the test cases"
        in Read("report.html").text[""]
    )
    assert 0.1 < stored.referred.double().mean() < 0.3
    assert run("report", *GIVEN, "--ckpt_path", "tuned.ckpt", "--out", "again.html") == 0
    for column in ("Recall", "Samples"):
        pages = Read("again.html"), Read("report.html")
        assert pages[0].column("classes", column) == pages[1].column("classes", column)
    assert run("compare", *GIVEN, "--methods", "offsets", "--save", "rule.json") == 0
    classes = Rule.load("rule.json")(Net.load_from_checkpoint("net.ckpt").eval()(inputs)).classes
    accuracy = (classes == Data().test_rows.tensors[1]).double().mean()
    assert f"Accuracy{accuracy:.3f}" in Read("report.html").text[""]


class HarderTests(Data):
    def test_dataloader(self):
        x, y = self.test_rows.tensors
        return DataLoader(TensorDataset(x, y.roll(len(y) // 2)), batch_size=50)


@pytest.mark.parametrize(("data", "status"), [("Data", 0), ("HarderTests", 3)])
def test_status_0_needs_the_test_data_to_meet_what_holds(data, status, capsys):
    options = ("--methods", "as_is", "--require", "recall[0]>=0.7")
    assert compare(*options, data=f"tests.commands.test_compare.{data}") == status
    printed = capsys.readouterr().out
    assert "The requirement holds on the validation data." in printed
    assert ("The test data misses it." in printed) == bool(status)


class NoBias(Net):
    def __init__(self):
        super().__init__(bias=False)

    def forward(self, x):
        return 5 * torch.nn.functional.normalize(self.body(x)) @ self.head.weight.T


def test_a_model_that_cannot_be_changed_still_gets_its_page():
    write_config({"class_path": "tests.commands.test_compare.NoBias"})
    torch.save(NoBias().state_dict(), "net.ckpt")
    assert run("compare", *GIVEN) == 0 and "The best method is " in Read("report.html").text[""]
    assert "--save rule.json" in run(
        "compare", *GIVEN, "--save", "tuned.ckpt", "--out", "second.html"
    )
    assert Path("second.html").exists() and not Path("tuned.ckpt").exists()


@pytest.mark.slow
def test_a_focus_ranks_by_the_swapped_view():
    assert compare(fax={"focus": {"class_path": "Hide", "init_args": {"columns": 0}}}) == 0
    page = Read("report.html")
    assert (
        "in its swapped view" in page.text["remedies"]
        and "test data, 165 samples" in page.text[""]
    )
    assert {row[0][:4] for row in page.rows["views"][1:]} >= {"full", "swap"}


class Tabled(Data):
    def __init__(self, table: str):
        super().__init__()


def test_a_file_that_the_data_names_is_an_input_too():
    Path("labels.csv").write_text("file,label")
    data = {
        "class_path": "tests.commands.test_compare.Tabled",
        "init_args": {"table": "labels.csv"},
    }
    assert "also an input" in compare("--save", "labels.csv", data=data)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--save", "./net.ckpt"], "also an input"),
        (["--save", "report.html"], "the same file"),
        (["--save", "."], "is a folder"),
        (["--save", "photos/cat/1.png"], "another kind of file"),
        (["--methods", "magic"], "Unknown method 'magic'"),
    ],
)
def test_a_mistake_writes_nothing(options, cause):
    assert cause in compare(*options)
    assert {file.name for file in Path().iterdir()} == {"run.yaml", "net.ckpt"}


@pytest.mark.slow
def test_save_replaces_only_what_it_saved():
    Path("labels.txt").write_text("mine")
    torch.save({"state_dict": {}}, "trained.ckpt")
    for name in ("labels.txt", "trained.ckpt"):
        before = Path(name).read_bytes()
        assert "would be lost" in compare("--save", name)
        assert Path(name).read_bytes() == before


@pytest.mark.slow
def test_what_compare_saves_cannot_resume_and_says_so():
    assert compare("--save", "tuned.ckpt") == 0
    assert "`--selmix.init_from`" in run(
        "fit", "--config", "run.yaml", "--ckpt_path", "tuned.ckpt"
    )


class Renamed(ImageFolders):
    pass


def fit_on_photos():
    class_folders("photos", {"ant": 8, "bee": 8})
    model = {
        "class_path": "ImageClassifier",
        "init_args": {"architecture": "shufflenet_v2_x0_5", "pretrained": False},
    }
    write_config(
        model, {"class_path": "ImageFolders", "init_args": {"train": "photos", "image_size": 8}}
    )
    assert run("fit", "--config", "run.yaml") == 0
    next(Path().rglob("*.ckpt")).rename("net.ckpt")


@pytest.mark.slow
def test_the_saved_checkpoint_lists_every_image_that_its_head_saw():
    def splits(path, key):
        return {name: set(keys.tolist()) for name, keys in torch.load(path)[key]["splits"].items()}

    fit_on_photos()
    class_folders("photos", {"ant": 30, "bee": 30})
    renamed = ["--data", "tests.commands.test_compare.Renamed", "--data.seed", 7]
    assert run("compare", *GIVEN, *renamed, "--methods", "refit", "--save", "tuned.ckpt") == 0
    before, after = splits("net.ckpt", "ImageFolders"), splits("tuned.ckpt", "Renamed")
    assert sum(map(len, after.values())) == 60 and all(
        before[name] < after[name] for name in before
    )
    assert splits("tuned.ckpt", "ImageFolders") == after


@pytest.mark.slow
def test_an_image_classifiers_bare_state_dict_gives_the_same_page_with_a_caution():
    fit_on_photos()
    torch.save(torch.load("net.ckpt")["state_dict"], "bare.pt")
    assert (
        run("report", *GIVEN)
        == run("report", *GIVEN, "--ckpt_path", "bare.pt", "--out", "bare.html")
        == 0
    )
    whole, bare = Read("report.html"), Read("bare.html")
    assert (
        bare.rows["classes"] == whole.rows["classes"]
        and bare.text["mistakes"] == whole.text["mistakes"]
    )
    assert (
        "does not list the images" in bare.text[""]
        and "does not list the images" not in whole.text[""]
    )
    assert "Configrun.yaml" in whole.text[""] and "Data's trainphotos" in whole.text[""]


@pytest.mark.slow
def test_classify_and_export_decide_by_the_saved_rule():
    onnxruntime = pytest.importorskip("onnxruntime")
    class_folders("photos", {"ant": 40, "bee": 40})
    model = {
        "class_path": "ImageClassifier",
        "init_args": {"architecture": "timm/test_resnet", "pretrained": False},
    }
    write_config(
        model, {"class_path": "ImageFolders", "init_args": {"train": "photos", "image_size": 8}}
    )
    assert run("fit", "--config", "run.yaml") == 0
    next(Path().rglob("*.ckpt")).rename("net.ckpt")
    assert (
        run("compare", *GIVEN, "--methods", "offsets", "--refer", 0.3, "--save", "tuned.ckpt") == 0
    )
    assert run("classify", "tuned.ckpt", "photos") == 0
    table = pd.read_csv("predictions.csv")
    assert list(table) == [
        "file",
        "class",
        "ant",
        "bee",
        "ant (calibrated)",
        "bee (calibrated)",
        "needs review",
    ]

    images = torch.stack(
        [to_square(read_image(Path("photos", name)), 8, "squash") for name in table.file]
    )
    model = ImageClassifier.load_from_checkpoint("tuned.ckpt")
    logits = model.eval()(images).detach()
    expected = rule_in(torch.load("tuned.ckpt")).predict(model, images)
    assert table["bee (calibrated)"].tolist() == pytest.approx(
        expected.probabilities[:, 1].tolist(), abs=1e-3
    )
    assert (
        ((table["needs review"] == "yes") != expected.referred.numpy()).sum()
        <= 1
        < expected.referred.sum()
        < 79
    )

    assert (
        run("export", "tuned.ckpt")
        == run("export", "tuned.ckpt", "--out", "plain.pt2", "--decisions", "false")
        == 0
    )
    assert run("export", "tuned.ckpt", "--out", "deciding.pt2", "--decisions", "true") == 0
    assert torch.allclose(torch.export.load("plain.pt2").module()(images), logits, atol=1e-4)
    by_onnx = onnxruntime.InferenceSession("model.onnx").run(
        ["logits", "probabilities", "referred"], {"images": images.numpy()}
    )
    for outputs in (
        map(torch.from_numpy, by_onnx),
        torch.export.load("deciding.pt2").module()(images),
    ):
        found, probabilities, referred = outputs
        assert torch.allclose(found, logits, atol=1e-4) and torch.allclose(
            probabilities, expected.probabilities, atol=1e-3
        )
        assert (referred != expected.referred).sum() <= 1
    assert "has no decision rule" in run("export", "net.ckpt", "--decisions", "true")
