"""What the third release stored must open whole. Its own code wrote `stored/release-3`; never rewrite those files.

`expected.json` has what that release gave for the objects before they were stored, and for runs that were not broken.
The image checkpoints are compressed with xz, and are unpacked here to the bytes that the release wrote.
"""

import copy
import csv
import functools
import json
import lzma
import math
import runpy
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch.utils.data import TensorDataset

from lightning_fax import (
    AlphaScheduler,
    Audit,
    Comparison,
    FaXDataModule,
    Report,
    Rule,
    Scores,
    SelMixDataModule,
    SelMixFineTune,
    compare_focus,
    compare_outputs,
    evaluate_logits,
    focus,
    objectives,
    recipes,
)
from lightning_fax.cli import FaXCLI
from lightning_fax.objectives._binding import bind
from tests.stored.opening import upgraded
from tests.support import ROOT, Data, Net, Seen, blobs, confusion_of, trainer

STORED = ROOT / "tests/stored/release-3"
NAMES = ["a", "b", "c"]
KINDS = {"scores": Scores, "report": Report, "comparison": Comparison, "audit": Audit}
RESULTS = [
    *(f"scores-{name}" for name in ("plain", "groups", "overlapping", "labels")),
    *(f"report-{name}" for name in ("pool", "groups", "view")),
    *(f"comparison-{name}" for name in ("groups", "overlapping", "labels", "focus")),
    *(f"audit-{name}" for name in ("images", "table", "text")),
]
PICKLED_RESULTS = [
    *(name for name in RESULTS if name.startswith("scores")),
    *("report-groups", "comparison-groups", "comparison-labels", "audit-table", "audit-text"),
]
RULES = [
    f"rule-{name}"
    for name in ("logits", "features", "applied", "binary", "labels", "probabilities", "command")
]
pytestmark = pytest.mark.filterwarnings("ignore")

# The public attributes of each kind of result, and of the findings and checks within them.
ATTRIBUTES = {
    Scores: "objective value violation confusion class_names constraints group_names counts multilabel support "
    "accuracy recall precision f1 interval precision_interval",
    Report: "start best best_round values violations offsets notes view",
    Comparison: "best estimate tied intervals floors_met verdicts requirements refer seconds view notes offsets",
    Audit: "class_names samples tried notes altered_rows batch_keys",
    Rule: "takes class_names about multilabel",
    "constraints": "subject observed bound floor at_most verdict met rows_needed",
    "parts": "name pull interval suspect label explained_by config",
    "slices": "name label size error_rate error_rate_elsewhere q_value is_group",
    "suspect_labels": "split index given suggested given_probability suggested_probability file",
    "copies": "split index other_split other_index similarity same_label file other_file",
}


def read(name):
    return json.loads((STORED / name).read_text("utf-8"))


@functools.cache
def expected():
    return read("expected.json")


def attributes(found, kind):
    return {name: getattr(found, name) for name in ATTRIBUTES[kind].split()}


def values_of(found):
    """Return plain values. A result is read through its attributes, so that this does not rest on `to_dict`."""
    if isinstance(found, Scores):
        checks = [attributes(check, "constraints") for check in found.constraints]
        groups = {name: [one.value, one.interval] for name, one in found.groups.items()}
        return values_of({**attributes(found, Scores), "constraints": checks, "groups": groups})
    if isinstance(found, Comparison):
        tables = {"validation": found.validation, "test": found.test, **found.views}
        rows = {
            key: [[name, one.value, one.counts] for name, one in table.items()]
            for key, table in tables.items()
        }
        return values_of(
            {**attributes(found, Comparison), **rows, "of_best": found.validation[found.best]}
        )
    if isinstance(found, Audit):
        kinds = ("parts", "slices", "suspect_labels", "copies")
        findings = {
            kind: [attributes(one, kind) for one in getattr(found, kind)] for kind in kinds
        }
        return values_of({**attributes(found, Audit), **findings})
    if isinstance(found, Report | Rule):
        return values_of(attributes(found, Report if isinstance(found, Report) else Rule))
    if isinstance(found, torch.Tensor):
        return values_of(found.tolist())
    if hasattr(found, "items"):
        return {key: values_of(value) for key, value in found.items()}
    if isinstance(found, list | tuple):
        return [values_of(value) for value in found]
    return None if isinstance(found, float) and math.isnan(found) else found


def assert_holds(now, then, tolerance=1e-6, place="result"):
    """Every stored value must still be there. Later releases may add keys, and reword the warnings."""
    if isinstance(then, dict):
        if (
            "combination_names" in then
        ):  # format 4 lists the names, where format 3 wrote the list as a text
            then = dict(then)
            names = then.pop("combination_names")
            then["combinations"] = names and [json.loads(name[len("groups ") :]) for name in names]
        if "final" in then:  # format 4 keeps a comparison's final scores among its details
            then = dict(then)
            final = now["details"].get("final")
            final = final and Scores.from_dict(final).to_dict()
            assert_holds(final, then.pop("final"), tolerance, place)
        for key in then.keys() - {"format_version"}:
            assert key in now, f"{place} has lost {key!r}"
            if key == "warnings":
                assert len(now[key]) >= len(then[key]), place
            else:
                assert_holds(now[key], then[key], tolerance, f"{place}[{key!r}]")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, tolerance, f"{place}[{index}]")
    else:
        assert now == (
            pytest.approx(then, abs=tolerance, nan_ok=True) if isinstance(then, float) else then
        ), place


def command(*arguments):
    """Run `python -m lightning_fax` in this process. An error or a missed requirement raises SystemExit."""
    argv = ["lightning-fax", *map(str, arguments)]
    with (
        mock.patch.multiple(sys, argv=argv, path=list(sys.path)),
        mock.patch.object(warnings, "formatwarning"),
    ):
        runpy.run_module("lightning_fax", run_name="__main__")


def saved_again(result):
    if not hasattr(result, "save"):
        return json.loads(json.dumps(result.to_dict()))
    Path("again.json").unlink(missing_ok=True)  # it may hold another kind of result
    result.save("again.json")
    return json.loads(Path("again.json").read_text("utf-8"))


def check_result(result, name):
    assert isinstance(result, KINDS[name.split("-")[0]])
    assert_holds(values_of(result), expected()[name])
    assert_holds(saved_again(result), read(f"{name}.json"))
    assert str(result)
    if not isinstance(result, Scores):
        result.save("page.html")
        assert "<table" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_opens_whole_from_json(name):
    kind = KINDS[name.split("-")[0]]
    result = kind.from_dict(read(f"{name}.json"))
    check_result(result, name)
    assert_holds(values_of(kind.from_dict(saved_again(result))), expected()[name])


@pytest.mark.parametrize("name", PICKLED_RESULTS)
def test_a_result_opens_whole_from_a_pickle(name):
    check_result(upgraded(STORED / f"{name}.pkl"), name)


def test_results_open_whole_from_torch_save():
    stored = upgraded(STORED / "results.pt")
    check_rule(stored.pop("rule-labels"), "rule-labels")
    assert list(stored) == [
        "scores-overlapping",
        "report-view",
        "comparison-focus",
        "audit-images",
    ]
    for name, result in stored.items():
        check_result(result, name)


@pytest.mark.parametrize("kind", ["images", "table", "text"])
def test_a_stored_audit_gives_the_focuses_that_it_found(kind):
    stored = read(f"audit-{kind}.json")
    parts = Audit.from_dict(stored).parts
    assert parts[0].suspect and parts[0].examples
    for part, then in zip(parts, stored["parts"], strict=True):
        config, found = then["config"]["init_args"]["focus"], part.focus
        assert isinstance(found, focus.Swapped)
        assert type(found.focus) is getattr(focus, config["class_path"].rpartition(".")[2])
        for name in config.get("init_args", {}).keys() & {"region", "columns", "token_ids"}:
            assert values_of(getattr(found.focus, name)) == config["init_args"][name]


def decisions_of(rule, inputs):
    decided = rule(torch.tensor(inputs))
    return values_of(
        {name: getattr(decided, name) for name in ("classes", "probabilities", "referred")}
    )


def renamed_kind(name):
    """Format 3 said "logits" of a rule that takes probabilities, and kept a flag beside that."""
    return {"takes": "probabilities"} if name == "rule-probabilities" else {}


def check_rule(rule, name):
    then = expected()[name]
    assert isinstance(rule, Rule)
    assert_holds(values_of(rule), then["attributes"] | renamed_kind(name))
    assert_holds(decisions_of(rule, then["inputs"]), then["decisions"], 1e-5)


@pytest.mark.parametrize("name", RULES)
def test_a_rule_decides_as_it_did_and_is_saved_again_whole(name):
    rule = Rule.load(STORED / f"{name}.json")
    check_rule(rule, name)
    stored = read(f"{name}.json") | renamed_kind(name)
    stored.pop("takes_probabilities", None)
    assert_holds(saved_again(rule), stored)
    check_rule(Rule.load("again.json"), name)


@pytest.mark.parametrize("name", ["rule-logits", "rule-features", "rule-probabilities"])
def test_a_pickled_rule_decides_as_it_did(name):
    rule = upgraded(STORED / f"{name}.pkl")
    check_rule(rule, name)
    assert rule == Rule.load(STORED / f"{name}.json")


def test_pickled_decisions_and_views_keep_their_values():
    decisions, then = upgraded(STORED / "decisions.pkl"), expected()["rule-logits"]["decisions"]
    assert_holds(values_of({name: getattr(decisions, name) for name in then}), then)
    views = upgraded(STORED / "views.pkl")
    assert_holds(values_of(views), expected()["views"]["scores"])
    assert all(share in str(views) for share in expected()["views"]["changed"])


def summary_of(outputs):
    """Return what the rows hold, and what a comparison that needs all of it makes of them."""
    objective = "macro_f1" if outputs.labels.ndim == 2 else "worst_group"
    scores = compare_outputs(outputs, objective, methods="offsets").validation["as_is"]
    sums = [
        None if part is None else part.double().sum(0)
        for part in (outputs.logits, outputs.features)
    ]
    return values_of({"rows": len(outputs), "sums": sums, "scores": scores})


@pytest.mark.parametrize("name", ["outputs-groups", "outputs-overlapping", "outputs-labels"])
def test_pickled_outputs_are_compared_as_they_were(name):
    assert_holds(summary_of(upgraded(STORED / f"{name}.pkl")), expected()[name])


def grouped(counts, seed):
    """Samples are (inputs, label, group, patient). Each patient has two rows."""
    x, y = blobs(counts, seed).tensors
    return TensorDataset(x, y, (x[:, 5] > 0).long(), 1000 * seed + torch.arange(len(y)) // 2)


def without_bounds(report):
    """Return a stored report without what a new run computes otherwise: its bounds now allow for picking a round."""
    report = copy.deepcopy(report)
    for check in report["start"]["constraints"] + report["best"]["constraints"]:
        del check["bound"], check["rows_needed"]
    if report["start"]["violation"]:  # the margin is a part of it
        del report["violations"], report["start"]["violation"]
    return report


def scored_by(objective):
    x, y, groups, _ = grouped((60, 55, 50), 1).tensors
    scores = evaluate_logits(
        x[:, :3], y, objective, groups=groups, class_names=NAMES, train_counts=[120, 30, 6]
    )
    return values_of(
        [
            scores.value,
            scores.violation,
            [[check.bound, check.verdict] for check in scores.constraints],
        ]
    )


def test_pickled_objectives_and_a_half_filled_metric_score_as_they_did():
    stored, (x, y) = upgraded(STORED / "objectives.pkl"), blobs([20] * 3, 5).tensors
    for objective, then in zip(stored["objectives"], expected()["objectives"], strict=True):
        value, violation, checks = scored_by(objective)
        assert value == pytest.approx(then[0], abs=1e-6)
        # Release 3 had wider margins, which only the bounds and a violation of them show.
        has_margins = any(floor.confidence for floor in bind(objective).constraints)
        assert violation == pytest.approx(then[1], abs=0.05 if has_margins else 1e-6)
        assert_holds(checks, then[2], 0.05)
    stored["metric"].update(x[30:, :3], y[30:])
    assert float(stored["metric"].compute()) == pytest.approx(expected()["metric"])


def fax_run():
    """The batches are all alike, since Lightning starts a plain loader afresh when it resumes inside an epoch."""
    rows = TensorDataset(*(torch.cat([part] * 10) for part in blobs((8, 5, 3)).tensors))
    data = FaXDataModule(Data(rows), focus=focus.Swapped(focus.Hide(columns=[5])), strategy="mix")
    return AlphaScheduler(duration=4, objective="accuracy"), data


def pool_run(**options):
    objective = objectives.Constrained(
        "mean_recall", [objectives.RecallAtLeast(0.6, classes="c", confidence=0.9)]
    )
    data = SelMixDataModule(Data(), steps_per_epoch=5, unlabeled=blobs([9] * 3), class_names=NAMES)
    return SelMixFineTune(objective, lr=0.05, verbose=False, **options), data


def groups_run():
    base = Data(grouped((120, 30, 12), 0), grouped((60, 55, 50), 1))
    names = {"class_names": NAMES, "group_names": ["north", "south"]}
    data = SelMixDataModule(
        base, steps_per_epoch=5, group_key=2, keep_together=3, drop_keys=(2, 3), **names
    )
    return SelMixFineTune("worst_group", lr=0.05, verbose=False), data


RUNS = {"fax": fax_run, "pool": pool_run, "groups": groups_run}


def fitted(callback, data, checkpoint=None, *callbacks):
    """Train for four epochs, and return the last weights and the sum of each batch's inputs."""
    model, seen = Net(), Seen()
    trainer(callback, seen, *callbacks, max_epochs=4).fit(model, data, ckpt_path=checkpoint)
    return values_of(
        {"weights": model.state_dict(), "batches": [batch[0].sum() for batch in seen.train]}
    )


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("fax", "fax-mid-epoch.ckpt"),
        ("pool", "selmix-mid-round.ckpt"),
        ("pool", "selmix-best.ckpt"),
        ("groups", "selmix-groups-mid-round.ckpt"),
    ],
)
def test_a_resumed_run_goes_on_as_the_unbroken_run_did(run, name):
    (callback, data), then = RUNS[run](), expected()["runs"][run]
    done = torch.load(STORED / name, weights_only=True)["global_step"]
    found = fitted(callback, data, STORED / name)
    assert_holds(found, {**then, "batches": then["batches"][done:]}, 1e-4)
    if run != "fax":
        assert_holds(values_of(callback.report), without_bounds(expected()[f"report-{run}"]), 1e-4)


def test_the_best_checkpoint_holds_the_result():
    model = Net.load_from_checkpoint(STORED / "selmix-best.ckpt")
    assert (
        confusion_of(model, Data().val_set).tolist()
        == expected()["report-pool"]["best"]["confusion"]
    )


def focus_comparison(folder):
    data = FaXDataModule(Data(), focus=focus.Hide(columns=[5]))
    make_trainer = functools.partial(trainer, max_epochs=1)
    return compare_focus(
        Net, data, runs=["plain", "swapping"], make_trainer=make_trainer, folder=folder
    )


def test_a_folder_of_compare_focus_runs_gives_the_same_results_and_is_kept():
    shutil.copytree(STORED / "compare_focus", "runs")
    found, then = values_of(focus_comparison("runs")), expected()["comparison-focus"]
    assert_holds(found, {key: then[key] for key in ("best", "validation", "test")})
    assert all(
        Path("runs", run.name).read_bytes() == run.read_bytes()
        for run in (STORED / "compare_focus").iterdir()
    )


def rule_of(checkpoint):
    Path("inner.json").write_text(
        json.dumps(torch.load(checkpoint, weights_only=True)["lightning_fax.Rule"])
    )
    return Rule.load("inner.json")


def test_a_checkpoint_from_compare_holds_the_tuned_model_and_its_rule():
    model = Net.load_from_checkpoint(STORED / "tuned.ckpt").eval()
    assert_holds(values_of(model(blobs([5] * 3).tensors[0])), expected()["tuned"]["logits"], 1e-5)
    check_rule(rule_of(STORED / "tuned.ckpt"), "tuned")
    command("report", "--config", STORED / "own-config.yaml", "--ckpt_path", STORED / "tuned.ckpt")
    assert "<table" in Path("report.html").read_text("utf-8")


def write_photos():
    """Class k is a little brighter in channel k. The table also has a site, a patient and several labels."""
    rows = ["file,label,site,patient,tags"]
    for index in range(72):
        label = index // 2 % 3
        pixels = (np.arange(16 * 20 * 3) * (2 * index + 7) % 97).reshape(
            16, 20, 3
        ) + index * 13 % 40
        path = Path("photos", ["ant", "bee", "cat"][label], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + 90 * np.eye(3)[label]).astype(np.uint8)).save(path)
        tags = ";".join(["red"] * (label == 0) + ["warm"] * (label < 2))
        site = ["north", "south"][index // 6 % 2]
        rows.append(
            f"{path.parent.name}/{path.name},{path.parent.name},{site},p{index // 2},{tags}"
        )
    Path("photos.csv").write_text("\n".join(rows) + "\n")


def unpacked(name):
    Path(name).write_bytes(lzma.decompress((STORED / f"{name}.xz").read_bytes()))
    return name


def classified(checkpoint):
    def cell(text):
        try:
            return float(text)
        except ValueError:
            return text

    command("classify", checkpoint, "photos/bee", "--out", "now.csv")
    with open("now.csv", encoding="utf-8-sig") as file:
        return [{name: cell(text) for name, text in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", ["images.ckpt", "images-tuned.ckpt", "images-labels.ckpt"])
def test_an_image_checkpoint_classifies_as_it_did(name):
    write_photos()
    assert_holds(classified(unpacked(name)), expected()[name], 2e-4)


def held_out_of(data):
    """Know each held-out image by the mean of its pixels, which needs nothing but the loaders."""
    loaders = {"val": data.val_dataloader(), "test": data.test_dataloader()}
    return {
        name: sorted(float(x.mean()) for batch in loader for x in batch[0])
        for name, loader in loaders.items()
    }


@pytest.mark.parametrize("name", ["images.ckpt", "images-tuned.ckpt"])
def test_an_image_checkpoint_keeps_its_split(name):
    write_photos()
    settings = yaml.safe_load((STORED / "images-config.yaml").read_text())["data"]["init_args"]
    given = {
        key: settings[key] for key in ("group_column", "keep_together", "image_size", "val_share")
    }
    data = recipes.ImageTable(
        "photos", "photos.csv", **given, num_workers=0, seed=7
    )  # this seed has another split
    trainer().test(recipes.ImageClassifier(), data, ckpt_path=unpacked(name), verbose=False)
    assert_holds(held_out_of(data), expected()["held_out"], 1e-5)


@pytest.mark.slow
def test_a_saved_config_for_images_draws_the_split_that_it_drew():
    write_photos()
    cli = FaXCLI(args=["fit", f"--config={STORED / 'images-config.yaml'}"])
    assert_holds(held_out_of(cli.datamodule), expected()["held_out"], 1e-5)


def outcome_of(cli):
    """Return what shows that each setting of a config took effect."""
    reports = [
        callback.report
        for callback in cli.trainer.callbacks
        if isinstance(callback, SelMixFineTune)
    ]
    return values_of(
        {"steps": cli.trainer.global_step, "weights": cli.model.state_dict(), "reports": reports}
    )


@pytest.mark.parametrize("name", ["fax-config.yaml", "selmix-config.yaml"])
@pytest.mark.slow
def test_a_saved_config_trains_as_it_did(name, monkeypatch):
    # `Softmax` has changed on purpose to the authors' rule, so the run gets the one that it had.
    monkeypatch.setattr(
        "lightning_fax.sampling.Softmax.__call__",
        lambda rule, gain: ((gain - gain.max()) * rule.s).exp(),
    )
    monkeypatch.setattr("lightning_fax._selmix.algorithm.largest_multiplier", lambda *_: 0.0)
    then = expected()[name]
    then = then | {"reports": list(map(without_bounds, then["reports"]))}
    assert_holds(outcome_of(FaXCLI(args=["fit", f"--config={STORED / name}"])), then, 1e-4)


def shipped_run(config):
    """Run a CIFAR config for one step on a few small images, from untrained weights."""
    for name, size in (("train", 80), ("test", 20)):
        images = (np.arange(size * 192) * 7919 % 251).astype(np.uint8).reshape(size, 8, 8, 3)
        np.savez(
            name, images=images, labels=np.arange(size) % 10, classes=[f"c{k}" for k in range(10)]
        )
    Path("runs/supervised/cifar10").mkdir(parents=True)
    weights = recipes.Classifier(recipes.ResNet32(num_classes=10)).state_dict()
    torch.save({"state_dict": weights}, "runs/supervised/cifar10/first_stage.ckpt")
    small = {
        "data": "train_file=train.npz test_file=test.npz num_workers=0 val_size=10 imbalance=4 largest=4",
        "trainer": "accelerator=cpu max_epochs=1 enable_progress_bar=false logger=false enable_checkpointing=false",
        "selmix": "batch_size=4 steps_per_epoch=1 verbose=false",
    }
    overrides = [
        f"--{section}.{setting}"
        for section, settings in small.items()
        for setting in settings.split()
    ]
    found = outcome_of(FaXCLI(args=["fit", f"--config={config}", *overrides]))
    (report,) = found["reports"]
    floors = [[check["subject"], check["floor"]] for check in report["start"]["constraints"]]
    return {"steps": found["steps"], "objective": report["start"]["objective"], "floors": floors}


@pytest.mark.slow
def test_a_copy_of_a_shipped_config_runs_with_its_objective():
    found = shipped_run(STORED / "supervised/cifar10/hmean_recall_coverage.yaml")
    assert_holds(found, expected()["shipped"])
