"""What earlier releases offered and stored. Their own code wrote the files in `stored/`; never rewrite them."""

import csv
import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_fax import (
    AlphaScheduler,
    Comparison,
    FaXDataModule,
    Report,
    Scores,
    SelMixDataModule,
    SelMixFineTune,
    compare_focus,
    evaluate_logits,
    focus,
    objectives,
    recipes,
    schedules,
)
from lightning_fax.cli import FaXCLI
from tests.commands.running import run
from tests.recipes.files import class_folders
from tests.stored.opening import upgraded
from tests.support import ROOT, Data, Net, blobs, confusion_of, trainer

FIRST, SECOND = ROOT / "tests/stored/release-1", ROOT / "tests/stored/release-2"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=[FIRST, SECOND], ids=["first", "second"])
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_text()) if path.suffix == ".json" else upgraded(path)


def holds(now, then):
    """Whether every stored value is still there. Later releases may add keys, and reword the warnings."""
    if isinstance(then, dict):
        values = {
            key: value for key, value in then.items() if key not in ("format_version", "warnings")
        }
        keeps_warnings = len(now.get("warnings", ())) >= len(then.get("warnings", ()))
        return keeps_warnings and all(holds(now[key], value) for key, value in values.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == (pytest.approx(then, nan_ok=True) if isinstance(then, float) else then)


def grouped(counts, seed):
    x, y = blobs(counts, seed).tensors
    return TensorDataset(x, y, (x[:, 5] > 0).long())


@pytest.mark.parametrize("method", ["fax", "selmix"])
@pytest.mark.slow
def test_a_saved_config_runs(release, method):
    cli = FaXCLI(args=["fit", f"--config={release / f'{method}-config.yaml'}"])
    assert (type(cli.datamodule).__name__.lower(), cli.trainer.global_step) == (
        f"{method}datamodule",
        2,
    )


def test_a_fax_run_resumes_inside_an_epoch(release):
    model, data = Net(), FaXDataModule(Data(), focus=torch.neg)
    trainer(AlphaScheduler(duration=4), max_epochs=4).fit(
        model, data, ckpt_path=release / "fax-mid-epoch.ckpt"
    )
    assert torch.allclose(
        model.head.weight, torch.tensor(read(release / "results.json")["fax"]), atol=1e-4
    )


def test_a_mirrored_run_resumes_inside_an_epoch():
    model, data = Net(), FaXDataModule(Data(), focus=focus.Hide(columns=[5]), strategy="mirror")
    scheduler = AlphaScheduler(schedules.Constant(0), objective="accuracy")
    trainer(scheduler, max_epochs=3).fit(model, data, ckpt_path=SECOND / "fax-mirror.ckpt")
    assert torch.allclose(
        model.head.weight, torch.tensor(read(SECOND / "results.json")["mirror"]), atol=1e-4
    )


@pytest.mark.parametrize("name", ["selmix-mid-round.ckpt", "selmix-best.ckpt"])
@pytest.mark.slow
def test_a_selmix_run_resumes(release, name):
    objective = objectives.Constrained("mean_recall", [objectives.RecallAtLeast(0.7, classes="c")])
    model, selmix = Net(), SelMixFineTune(objective, lr=0.05, verbose=False)
    data = SelMixDataModule(
        Data(), steps_per_epoch=5, unlabeled=blobs([9] * 3), class_names=["a", "b", "c"]
    )
    trainer(selmix, max_epochs=4).fit(model, data, ckpt_path=release / name)
    assert selmix.report.values == pytest.approx(read(release / "report.json")["values"])
    assert torch.equal(selmix.report.best.confusion, confusion_of(model, Data().val_set))


def test_a_selmix_run_with_groups_resumes():
    selmix = SelMixFineTune("worst_group", lr=0.05, verbose=False)
    base = Data(grouped((120, 30, 12), 0), grouped((60, 55, 50), 1))
    data = SelMixDataModule(
        base, steps_per_epoch=5, group_key=2, drop_keys=2, group_names=["north", "south"]
    )
    trainer(selmix, max_epochs=4).fit(Net(), data, ckpt_path=SECOND / "selmix-groups.ckpt")
    assert selmix.report.values == pytest.approx(read(SECOND / "report-groups.json")["values"])


def test_the_best_checkpoint_holds_the_best_round(release):
    model = Net.load_from_checkpoint(release / "selmix-best.ckpt")
    assert (
        confusion_of(model, Data().val_set).tolist()
        == read(release / "report.json")["best"]["confusion"]
    )


def test_a_report_opens_whole(release):
    stored = read(release / "report.json")
    assert holds(Report.from_dict(stored).to_dict(), stored)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("scores", Scores),
        ("report-groups", Report),
        ("comparison", Comparison),
        ("comparison-focus", Comparison),
    ],
)
def test_results_open_whole_from_json_and_from_pickles(name, kind):
    stored = read(SECOND / f"{name}.json")
    for result in (kind.from_dict(stored), read(SECOND / "results.pt")[name]):
        assert holds(result.to_dict(), stored)
        assert re.search("north|swapping", str(result) + json.dumps(result.to_dict()))
        if kind is not Scores:
            result.save("page.html")
            assert "<table" in Path("page.html").read_text(encoding="utf-8")


def test_a_folder_of_compare_focus_runs_gives_the_same_results_and_is_kept():
    """These runs are trained again, since their names do not cover the training data."""
    shutil.copytree(SECOND / "compare_focus", "runs")
    data = FaXDataModule(
        Data(val=Data().val_set), focus=focus.Hide(columns=[5])
    )  # they were tested on this set
    make_trainer = functools.partial(trainer, max_epochs=1)
    found = compare_focus(
        Net, data, runs=["plain", "swapping"], make_trainer=make_trainer, folder="runs"
    )
    assert all(
        Path("runs", run.name).read_bytes() == run.read_bytes()
        for run in (SECOND / "compare_focus").iterdir()
    )
    then = read(SECOND / "comparison-focus.json")["test"]
    assert {name: scores.confusion.tolist() for name, scores in found.test.items()} == {
        name: scores["confusion"] for name, scores in then.items()
    }


def test_pickles_open_and_work(release):
    stored, results, (x, y) = (
        read(release / "pickled.pt"),
        read(release / "results.json"),
        blobs([5] * 3).tensors,
    )
    model, logits = stored["model"], torch.tensor(results["logits"])
    assert torch.allclose(model(x), logits, atol=1e-6)
    assert model.metric(logits, y) == pytest.approx(
        min((logits.argmax(1) == k)[y == k].sum() / 5 for k in range(3))
    )
    assert holds(stored["report"].to_dict(), read(release / "report.json"))
    assert "recall of c" in str(stored["report"])
    joint = stored["report"].start.confusion.double() / len(Data().val_set)
    assert holds(
        [[float(o(joint)), float(o.violation(joint))] for o in stored["objectives"]],
        results["objectives"],
    )
    assert all(objective.surrogate(joint).isfinite() for objective in stored["objectives"])
    assert (stored["schedule"](0.4), stored["sampling"](torch.ones(1)).item()) == (0.25, 1)

    images = TensorDataset(torch.rand(15, 3, 8, 8), y, torch.rand(15, 8, 8) < 0.5)
    model.network, seen = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3)), []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for chosen in stored["focuses"]:
        data = FaXDataModule.from_loaders(
            torch.utils.data.DataLoader(images, 15), focus=chosen, drop_keys=2
        )
        trainer(AlphaScheduler(), max_epochs=1, limit_val_batches=0).fit(model, data)
        assert not torch.equal(seen.pop(), images.tensors[0])


def test_the_second_releases_other_pickles_work():
    stored, results = read(SECOND / "results.pt"), read(SECOND / "results.json")
    x, y, groups = grouped((60, 55, 50), 1).tensors
    names = {"groups": groups, "class_names": ["a", "b", "c"], "train_counts": [120, 30, 6]}
    scores = [
        evaluate_logits(Net().eval()(x).detach(), y, objective, **names)
        for objective in stored["objectives"]
    ]
    for found, (value, violation) in zip(scores, results["scored"], strict=True):
        assert found.value == pytest.approx(value)
        if any(
            check.confidence for check in found.constraints
        ):  # that release's margins were wider
            assert 0.5 * violation < found.violation < violation
        else:
            assert found.violation == pytest.approx(violation)
    assert holds(
        {view: found.to_dict() for view, found in stored["views"].items()}, results["views"]
    )
    assert "swapped" in str(stored["views"])
    assert [schedule(0.4) for schedule in stored["schedules"]] == [0.4] * 3
    assert all(rule(torch.tensor([[1.0, 2.0]])).argmax() == 1 for rule in stored["sampling"])
    assert torch.allclose(
        stored["network"](torch.ones(1, 3, 8, 8)), torch.tensor(results["network"]), atol=1e-5
    )


def held_out_names(data):
    subset = data.test_dataloader().dataset
    return sorted(subset.dataset.names[row] for row in subset.indices)


def test_an_image_checkpoint_keeps_its_predictions_and_its_split():
    class_folders("photos", {"ant": 8, "bee": 8, "cat": 8})
    assert not run("classify", SECOND / "images.ckpt", "photos", "--out", "now.csv")
    with (
        open("now.csv", encoding="utf-8-sig") as now,
        open(SECOND / "predictions.csv", encoding="utf-8-sig") as then,
    ):
        for new, old in zip(csv.reader(now), csv.reader(then), strict=True):
            assert new[:2] == old[:2]
            assert new[:5] == old or list(map(float, new[2:5])) == pytest.approx(
                list(map(float, old[2:])), abs=2e-5
            )

    data = recipes.ImageFolders(
        "photos", image_size=16, seed=7
    )  # this seed alone would draw another split
    trainer().test(
        recipes.ImageClassifier(), data, ckpt_path=SECOND / "images.ckpt", verbose=False
    )
    assert held_out_names(data) == read(SECOND / "results.json")["held_out"]["photos"]


def test_a_saved_config_for_images_draws_the_split_that_it_drew():
    class_folders("photos", {"ant": 8, "bee": 8, "cat": 8})
    cli = FaXCLI(args=["fit", f"--config={SECOND / 'images-config.yaml'}"])
    assert held_out_names(cli.datamodule) == read(SECOND / "results.json")["held_out"]["photos"]
