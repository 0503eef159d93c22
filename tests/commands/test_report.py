import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_fax import evaluate_logits
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass
from lightning_fax._scoring.estimates import interval_of
from lightning_fax._util.checks import UsageError
from lightning_fax.focus import BatchFocus
from lightning_fax.objectives import Constrained, RecallAtLeast
from lightning_fax.objectives._binding import bind
from tests.commands.running import run, write_config
from tests.render import test_numbers as numbers
from tests.render.reading import Read
from tests.support import Data, Net, blobs, confusion_of, trainer

NAMES = ("ant", "bee", "cat")


class OwnData(Net):
    def setup(self, stage):
        self.samples = Data().val_set

    def val_dataloader(self):
        return DataLoader([{"x": x, "y": y} for x, y in self.samples], batch_size=50)

    def validation_step(self, batch, batch_idx):
        super().validation_step((batch["x"], batch["y"]), batch_idx)


class Drawn(Data):
    def setup(self, stage):
        self.train_set, self.test_rows = random_split(blobs([100] * 3), [150, 150])


class Wide(Net):
    def __init__(self, classes: int = 3):
        super().__init__(classes)
        self.save_hyperparameters()


def report(*options, **config):
    write_config(**config)
    if not Path("net.ckpt").exists():
        torch.save(Net().state_dict(), "net.ckpt")
    return run("report", "--config", "run.yaml", "--ckpt_path", "net.ckpt", *options)


def recalls(model, samples, names=NAMES):
    counts = confusion_of(model, samples, len(names))
    return {name: f"{counts[k, k] / counts[k].sum():.3f}" for k, name in enumerate(names)}


def test_the_page_describes_the_checkpoint_and_its_surest_mistakes():
    model, (x, y) = Net().eval(), Data().test_rows.tensors
    model.head.bias.data += torch.tensor([0.0, 1.0, 1.5])
    torch.save(model.state_dict(), "net.ckpt")
    assert report(trainer={"devices": 2, "strategy": "ddp"}) == 0
    page = Read("report.html")
    assert page.column("classes", "Recall") == recalls(model, Data().test_rows)
    margins = (model(x).amax(1) - model(x)[range(len(y)), y]).detach()
    by_class = {name: margins.where(y == k, 0) for k, name in enumerate(NAMES)}
    surest = {
        f"sample {int(found.argmax())}": name for name, found in by_class.items() if found.any()
    }
    assert (
        len(surest) > 1
        and dict(list(page.column("mistakes", "True").items())[: len(surest)]) == surest
    )
    assert {file.name for file in Path().iterdir()} == {"run.yaml", "net.ckpt", "report.html"}


@pytest.mark.parametrize(("floor", "status", "state"), [(0.01, 0, "holds"), (0.99, 3, "missed")])
def test_the_status_tells_whether_the_floors_are_met(floor, status, state):
    assert report("--require", "recall[ant]>=0.5", "--require", f"recall[cat]>={floor}") == status
    assert Read("report.html").column("floors", "Verdict") == {
        "recall of ant": "holds",
        "recall of cat": state,
    }


def test_a_level_that_the_test_data_only_just_meets_is_not_confirmed(capsys):
    level = float(recalls(Net(), Data().test_rows)["ant"]) - 0.02
    assert report("--require", f"recall[ant]>={level:.3f}") == 3
    assert "The requirement is not confirmed on the test data." in capsys.readouterr().out


def test_every_number_on_the_page_is_the_checkpoints():
    assert report("--require", "recall[ant]>=0.5", "--confidence", 0.95) == 0
    x, y = Data().test_rows.tensors
    logits = Net().eval()(x).detach()
    objective = Constrained("mean_recall", [RecallAtLeast(0.5, classes=0, confidence=0.95)])
    found = evaluate_logits(logits, y, objective, class_names=NAMES)
    targets = Targets(OneClass(3), y)
    interval = interval_of(bind(objective), targets, logits.argmax(1))
    page = Read("report.html")
    rows = [int(name.split()[1]) for name in page.column("mistakes", "True")]
    assert (logits.argmax(1) != y)[rows].all()
    scores = found.to_dict()
    expected = {
        "": [numbers.verdict(scores), len(y), 3, numbers.tiles(scores, None, interval)],
        "floors": numbers.requirements(scores, None),
        "classes": numbers.classes(scores, None),
        "confusion": numbers.confusion(scores),
        "mistakes": [[row, float(logits[row].softmax(0).max())] for row in rows],
    }
    numbers.assert_shows(page, expected)


def test_a_module_with_its_own_loaders_and_named_fields():
    keys = ["--input_key", "x", "--target_key", "y"]
    assert report(*keys, model="tests.commands.test_report.OwnData", data=None) == 0
    page = Read("report.html")
    assert page.column("classes", "Recall") == recalls(
        Net(), Data().val_set, ["class 0", "class 1", "class 2"]
    )
    assert "validation data, 165 samples" in page.text[""]


def test_a_runs_saved_config_gives_its_split_and_no_seed_gives_a_warning():
    write_config(
        "tests.commands.test_report.Wide", "tests.commands.test_report.Drawn", seed_everything=None
    )
    assert run("fit", "--config", "run.yaml", "--model.classes", 4, "--seed_everything", 5) == 0
    (checkpoint,) = Path().rglob("*.ckpt")
    assert run("report", "--config", "run.yaml", "--ckpt_path", checkpoint) == 0
    assert "may have been trained on" in Read("report.html").text[""]
    assert (
        run(
            "report", "--config", "lightning_logs/version_0/config.yaml", "--ckpt_path", checkpoint
        )
        == 0
    )
    torch.manual_seed(5)
    Wide(4), (data := Drawn()).setup("fit")
    held_out = data.test_rows.dataset.tensors[1][data.test_rows.indices].bincount(minlength=4)
    page = Read("report.html")
    assert page.column("classes", "Samples") == {
        f"class {k}": str(int(n)) for k, n in enumerate(held_out)
    }
    assert "may have been trained on" not in page.text[""]


@pytest.mark.slow
def test_images_give_thumbnails_files_and_the_focuss_views():
    for name, color in {"=red": "red", "<blue>": "blue"}.items():
        Path("photos", folder := name.strip("<>")).mkdir(parents=True)
        for index in range(8):
            Image.new("RGB", (12 + index, 9), color).save(f"photos/{folder}/{index}.png")
    model = {
        "class_path": "ImageClassifier",
        "init_args": {"architecture": "shufflenet_v2_x0_5", "pretrained": False},
    }
    data = {
        "class_path": "ImageFolders",
        "init_args": {"train": "elsewhere", "image_size": 8, "stable_split": False},
    }
    write_config(model, data, fax={"focus": "Grayscale"})
    given = ["--config", "run.yaml", "--data.train", "photos"]
    assert run("fit", *given) == 0
    given += ["--ckpt_path", next(Path().rglob("*.ckpt"))]
    assert run("report", *given) == 0
    page = Read("report.html")
    assert [row[0][:4] for row in page.rows["views"][1:]] == ["full", "focu", "swap"]
    assert (
        len(page.pictures) == 3 * 2 + 1
    )  # two test images in three views; after one step, one of them is wrong
    assert ".png" in page.text["mistakes"]
    assert run("report", *given, "--thumbnails", "false") == 0
    assert Read("report.html").pictures == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "net.ckpt"], "also an input"),
        (["--out", "run.yaml"], "also an input"),
        (["--out", "page.pdf"], "must end in .html"),
        (["--ckpt_path", "gone.ckpt"], "no such file"),
        (["--ckpt_path", "run.yaml"], "is damaged"),
        (["--ckpt_path", "null"], "Name the trained checkpoint"),
        (["--model.classes", "4"], "does not fit the model"),
        (["--objective", "best"], "Unknown objective"),
        (["--objective", "os.getcwd"], "takes one argument"),
        (["--objective", "worst_group"], "group"),
        (["--require", "recall[dog]>=0.5"], "Unknown class name 'dog'"),
        (["--confidence", "0.9"], "there are none"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_one_line_and_the_old_page_stays(options, cause):
    Path("report.html").write_text(old := "<footer>Made with lightning-fax.</footer>")
    message = report(*options)
    assert cause in message and "\n" not in message
    assert Path("report.html").read_text() == old


@pytest.mark.parametrize(
    "command", ["audit", "report", "compare", "preview", "demo", "classify", "export", "upgrade"]
)
def test_help_is_short_and_has_an_example(command, capsys):
    assert run(command, "--help") == 0
    shown = capsys.readouterr().out
    assert f"example:\n  lightning-fax {command} " in shown
    assert len(shown.splitlines()) < 60
    assert run("--help") == 0 and f"\n    {command} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reprot"], "reprot.*fit.*validate.*test.*predict.*audit.*report"),
        (["report"], "required: model\n`lightning-fax report --help`"),
        (["export"], "Name the checkpoint"),
        (["upgrade"], "required: file"),
        (["fit", "--config", "gone.yaml"], "does not exist.*gone.yaml"),
        (["fit", "--config", "run.yaml"], "parts/gone.yaml"),
    ],
)
def test_a_first_attempt_is_told_what_is_missing(arguments, cause, capsys):
    write_config(data="parts/gone.yaml")
    assert re.search(cause, f"{run(*arguments)}{capsys.readouterr().err}")


class MasklessTests(Data):
    def __init__(self):
        x, y = Data().val_set.tensors
        super().__init__(val=TensorDataset(x, y, torch.ones(len(y), 6)))

    def test_dataloader(self):
        x, y, masks = self.val_set[:100]
        return DataLoader(TensorDataset(x, y, masks[:, :0]), batch_size=50)


class Masking(BatchFocus):
    def __call__(self, batch, context):
        if not batch[2].numel():
            raise UsageError("No masks.")
        return [batch[0] * batch[2] / 2, *batch[1:]]


def test_the_views_fall_back_on_validation_data_where_test_data_has_no_masks():
    fax = {"focus": "tests.commands.test_report.Masking", "drop_keys": [2]}
    assert report(data="tests.commands.test_report.MasklessTests", fax=fax) == 0
    page = Read("report.html")
    assert "test data, 100 samples" in page.text[""] and "No masks" in page.text[""]
    assert "On the validation data" in page.text["views"]
    assert set(page.column("views", "Samples").values()) == {"165"}


def test_head_and_tail_come_from_the_training_data():
    assert report("--objective", "min_head_tail_recall") == 0
    assert f"recall{recalls(Net(), Data().test_rows)['cat']}95%" in Read("report.html").text[""]


def test_predict_without_a_writer_says_where_to_go():
    write_config()
    (fitted := trainer(max_epochs=1)).fit(Net(), Data())
    fitted.save_checkpoint("net.ckpt")
    with pytest.warns(UserWarning, match="writes nothing.*lightning-fax classify"):
        assert run("predict", "--config", "run.yaml", "--ckpt_path", "net.ckpt") == 0


def test_the_users_own_config_yaml_is_not_taken_for_a_saved_one():
    write_config(trainer={"logger": False})
    text = Path("run.yaml").rename("config.yaml").read_text()
    assert run("fit", "--config", "config.yaml") == 0
    assert Path("config.yaml").read_text() == text
    assert "max_epochs: 1" in Path("used-config.yaml").read_text()


class Sited(Data):
    def __init__(self):
        x, y = Data().val_set.tensors
        super().__init__(val=TensorDataset(x, y, torch.arange(len(y)) % 2))


def test_groups_come_from_a_field_of_the_batch():
    selmix = {
        "group_key": 2,
        "drop_keys": [2],
        "group_names": ["even", "odd"],
        "objective": "worst_group",
    }
    assert (
        report(
            "--require",
            "recall[2]@odd>=0.99",
            data="tests.commands.test_report.Sited",
            selmix=selmix,
        )
        == 3
    )
    x, y = Data().val_set.tensors
    right = (Net().eval()(x).argmax(1) == y).double()
    shown = Read("report.html").rows["groups"]
    assert {row[0]: row[3] for row in shown[1:3]} == {
        "even": f"{right[::2].mean():.3f}",
        "odd": f"{right[1::2].mean():.3f}",
    }


class Seeded(Data):
    def __init__(
        self, seed: int = 0, shares: tuple[float, float] = (0.5, 0.5), num_workers: int = 0
    ):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.parametrize("seed", [0, 5])
def test_the_page_says_where_the_datas_settings_are_not_the_runs(seed):
    (fitted := trainer(max_epochs=1)).fit(Net(), Seeded(seed, num_workers=2))
    fitted.save_checkpoint("net.ckpt")
    assert report(data="tests.commands.test_report.Seeded") == 0
    told = re.findall(r"was trained with: (.*?)\. If", Read("report.html").text[""])
    assert told == (["`seed` was 5 and is 0"] if seed else [])


@pytest.mark.parametrize("more", [[], ["--require", "recall[bee]>=0.01"]])
def test_a_config_may_give_one_floor_without_a_list(more):
    assert report(*more, require="recall[cat]>=0.99") == 3
    assert set(Read("report.html").column("floors", "Verdict")) == {
        "recall of cat",
        *["recall of bee"] * bool(more),
    }


class NoBees(Data):
    def __init__(self):
        super().__init__(val=blobs([20, 0, 20]))


@pytest.mark.parametrize("command", ["report", "compare"])
def test_a_floor_on_every_class_keeps_one_without_samples(command):
    write_config(data="tests.commands.test_report.NoBees")
    torch.save(Net().state_dict(), "net.ckpt")
    given = ["--config", "run.yaml", "--ckpt_path", "net.ckpt", "--require", "recall>=0.01"]
    given += ["--split", "val"] if command == "report" else ["--methods", "offsets"]
    assert run(command, *given) == 3
    assert Read("report.html").column("floors", "Verdict") == {
        "recall of class 0": "holds",
        "recall of class 1": "missed",
        "recall of class 2": "holds",
    }


@pytest.mark.parametrize(("rate", "sign"), [("recall", ">="), ("recall", "<="), ("F1", ">=")])
def test_a_floor_without_samples_is_broken_and_shows_no_figure(rate, sign, capsys):
    assert (
        report("--require", f"{rate}[1]{sign}0.5", data="tests.commands.test_report.NoBees") == 3
    )
    page = Read("report.html")
    assert page.column("floors", "Value") == {f"{rate} of class 1": "unknown"}
    assert "has no samples to show that: missed" in page.text[""]
    assert "is 0.000" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "cause"), [("run.yaml", "another kind of file"), ("bare.pt", "a bare state dict")]
)
def test_lightnings_commands_name_a_file_that_is_no_checkpoint(file, cause):
    write_config()
    torch.save(Net().state_dict(), "bare.pt")
    assert cause in run("test", "--config", "run.yaml", "--ckpt_path", file)
