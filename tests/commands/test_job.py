"""How the commands on a checkpoint set up and read a user's data."""

import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler, random_split

from lightning_fax._model import record
from tests.commands.running import run, write_config
from tests.render.reading import Read
from tests.support import TRAIN_COUNTS, VAL_COUNTS, Data, Net, blobs, confusion_of, trainer


class Opaque(Dataset):
    """Shows no labels."""

    def __init__(self, samples):
        self._samples = samples

    def __len__(self):
        return len(self._samples)

    def __getitem__(self, index):
        return self._samples[index]


class OneSplitAtATime(Data):
    """Each `setup` clears the other splits. The sampler draws the rarest class most often."""

    def setup(self, stage):
        self.train_set = Opaque(blobs(TRAIN_COUNTS)) if stage == "fit" else None
        self.val_set = Opaque(blobs(VAL_COUNTS, 1)) if stage == "fit" else None
        self.test_set = Opaque(blobs([40] * 3, 2)) if stage == "test" else None

    def train_dataloader(self):
        weights = [1000.0 if label == 2 else 1.0 for _, label in self.train_set]
        return DataLoader(self.train_set, 16, sampler=WeightedRandomSampler(weights, len(weights)))

    def test_dataloader(self):
        return DataLoader(self.test_set, 64)


class NoTest(Data):
    def test_dataloader(self):
        return None


def command(name, data, *options, **sections):
    write_config(data=f"{__name__}.{data.__name__}", **sections)
    torch.save(Net().state_dict(), "net.ckpt")
    return run(name, "--config=run.yaml", "--ckpt_path=net.ckpt", *options)


@pytest.mark.parametrize(
    ("split", "samples"), [("test", blobs([40] * 3, 2)), ("val", blobs(VAL_COUNTS, 1))]
)
def test_the_tail_is_found_in_data_that_shows_no_labels(split, samples, capsys):
    assert (
        command("report", OneSplitAtATime, "--objective=min_head_tail_recall", f"--split={split}")
        == 0
    )
    counts = confusion_of(Net(), samples)
    recall = counts.diagonal() / counts.sum(1)
    assert f"{min(recall[:2].mean(), recall[2]):.3f}" in capsys.readouterr().out


def test_compare_writes_its_page_for_such_data():
    assert (
        command(
            "compare", OneSplitAtATime, "--objective=min_head_tail_recall", "--methods=offsets"
        )
        == 0
    )
    assert "offsets" in Path("report.html").read_text("utf-8")


def test_a_test_loader_of_none_leaves_the_validation_data():
    assert command("report", NoTest) == 0
    assert "validation data" in Path("report.html").read_text("utf-8")


class Remembering(Data):
    """Its `setup` follows the state that a checkpoint gives it."""

    size = 30

    def setup(self, stage):
        self.val_set = blobs([self.size] * 3, 1)

    def test_dataloader(self):
        return None

    def load_state_dict(self, state):
        self.size = state["size"]


def test_compare_sets_the_data_up_with_the_checkpoints_state():
    write_config(data=f"{__name__}.Remembering")
    torch.save({"state_dict": Net().state_dict(), "Remembering": {"size": 20}}, "net.ckpt")
    assert run("compare", "--config=run.yaml", "--ckpt_path=net.ckpt", "--methods=offsets") == 0
    assert set(Read("report.html").column("classes", "Samples").values()) == {"20"}


class Shifted(Net):
    def __init__(self, classes: int, shift: float = 0.0, saves: bool = True):
        super().__init__(classes, lr=0)
        self.shift = shift
        if saves:
            self.save_hyperparameters()

    def forward(self, x):
        return super().forward(x) + self.shift * torch.eye(3)[2]


class Sized(Data):
    classes = 3

    def __init__(self, rows: int, shift: float = 3.0):
        super().__init__(val=blobs([rows] * 3, 1))
        self.save_hyperparameters()


class Linking(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.classes", "model.init_args.classes", apply_on="instantiate")
        parser.link_arguments("data.init_args.shift", "model.init_args.shift")
        parser.link_arguments("seed_everything", "data.init_args.rows")


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.slow
def test_linked_arguments_come_from_the_checkpoint_or_are_asked_for(saves, capsys):
    model = {"class_path": f"{__name__}.Shifted", "init_args": {"saves": saves}}
    write_config(model, f"{__name__}.Sized", seed_everything=20)
    cli = Linking(args=["fit", "--config=run.yaml"])
    options = [
        "--config=lightning_logs/version_0/config.yaml",
        f"--ckpt_path={cli.trainer.checkpoint_callback.best_model_path}",
        "--objective=accuracy",
    ]
    if not saves:
        assert re.search("model.shift.*link_arguments", run("report", *options))
        options += ["--model.classes=3", "--model.shift=3"]
    assert run("report", *options) == 0
    accuracy = confusion_of(cli.model, cli.datamodule.val_set).trace() / 60
    assert f"{accuracy:.3f}" in capsys.readouterr().out


def test_a_module_of_the_other_package_is_refused_by_that_cause(capsys):
    write_config(model="tests.projects.likenesses.Lightly")
    assert run("report", "--config=run.yaml") == 2
    assert "With `pytorch_lightning`" in capsys.readouterr().err


class Drawn(NoTest):
    def setup(self, stage):
        self.train_set, self.val_set = random_split(blobs([80] * 3), [0.5, 0.5])


class Leaking(NoTest):
    def __init__(self):
        super().__init__()
        self.val_set += Subset(self.train_set, range(12))


EASY = "--require=accuracy>=0.3", "--confidence=0.95"


@pytest.mark.parametrize("name", ["compare", "report"])
def test_a_drawn_split_confirms_only_under_the_runs_seed(name, capsys, recwarn):
    options = [*EASY, *["--methods=offsets"] * (name == "compare")]
    assert command(name, Drawn, *options) == 0
    assert "its own seed" not in capsys.readouterr().out
    assert command(name, Drawn, *options, seed_everything=False) == 3
    assert "its own seed" in " ".join(Read("report.html").text[""].split())


class Folded(NoTest):
    def __init__(self, fold: int = 0):
        super().__init__()
        self.save_hyperparameters()
        rows = blobs([40] * 3)
        held = range(20 * fold, 20 * fold + 60)
        self.val_set = Subset(rows, held)
        self.train_set = Subset(rows, [row for row in range(120) if row not in held])


@pytest.mark.parametrize("options", [["compare", "--methods=offsets"], ["report"]])
def test_rows_that_the_runs_own_settings_trained_on_are_left_out(options, capsys, recwarn):
    (fitted := trainer(max_epochs=1)).fit(Net(), Folded(fold=1))
    fitted.save_checkpoint("net.ckpt")
    write_config(data=f"{__name__}.Folded")
    assert run(*options, "--config=run.yaml", "--ckpt_path=net.ckpt") == 0
    assert "learned from 20 of the 60 validation rows" in capsys.readouterr().out


def test_report_leaves_out_training_rows_and_knows_what_compare_has_saved(capsys):
    assert command("report", Leaking, *EASY) == 0
    assert "12 of the 177 validation rows" in Read("report.html").text[""]
    assert command("compare", Leaking, "--methods=refit", "--save=tuned.ckpt") == 0
    record._saved.clear()  # as in another process
    tuned = "--config=run.yaml", "--ckpt_path=tuned.ckpt", *EASY
    assert run("report", *tuned) == 3
    assert run("compare", *tuned, "--methods=offsets") == 0
    assert "An earlier `apply` tuned this model" in capsys.readouterr().out
