"""The swapped view: on its own, logged in a fit, and as the judge of whole runs."""

import copy
import os
import pickle
import random
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
)
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchvision.transforms import v2

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    compare_focus,
    evaluate_focus,
    focus,
    plots,
    schedules,
)
from lightning_fax.focus import _focusing as focusing
from lightning_fax.objectives import Constrained, MinHeadTailRecall, RecallAtLeast
from tests.support import Data, Net, blobs, confusion_of, same_weights, trainer, weights

HIDE, ALL = focus.Hide(columns=[3, 4, 5]), ("full", "focused", "swapped")


def leaky(size, seed, holds=True):
    """Blobs, sorted by class, whose last three columns give the class away or are those of a random sample."""
    x, y = blobs([size] * 3, seed).tensors
    x, y = x[y.argsort()], y.sort().values
    x[:, 3:] = (
        4
        * torch.eye(3)[
            y if holds else y[torch.randperm(len(y), generator=torch.Generator().manual_seed(0))]
        ]
    )
    return TensorDataset(x, y)


class Leaky(Data):
    def __init__(self):
        super().__init__(leaky(32, 0), leaky(150, 1), shuffle=True)
        self.test_set = leaky(600, 2, holds=False)

    def test_dataloader(self):
        return DataLoader(self.test_set, 600)


def reading(own, leak):
    model = nn.Linear(6, 3, bias=False)
    model.weight.data = torch.cat([own * torch.eye(3), leak * torch.eye(3)], 1)
    return model


def accuracy(model, dataset):
    return float(confusion_of(model, dataset).trace()) / len(dataset)


@pytest.mark.parametrize(
    ("leak", "verdict"), [(0, "hardly leans"), (0.15, "leans somewhat"), (9, "leans heavily")]
)
@pytest.mark.parametrize(
    "chosen", [HIDE, focus.Swapped(HIDE), lambda x: x * (torch.arange(6) < 3)]
)
def test_sorted_data_with_the_shortcut_predicts_the_score_without_it(chosen, leak, verdict):
    model, data = reading(1, leak), Leaky()
    found = evaluate_focus(model, FaXDataModule(data, focus=chosen), split="val", views=ALL)
    assert found["full"].value == pytest.approx(accuracy(model, data.val_set))
    assert found["focused"].value == pytest.approx(accuracy(reading(1, 0), data.val_set))
    assert found["swapped"].value == pytest.approx(accuracy(model, data.test_set), abs=0.06)
    assert verdict in str(found)


def test_the_verdict_holds_where_the_scores_are_equal_and_the_result_is_a_dict():
    found = evaluate_focus(
        reading(0, 1), FaXDataModule(Leaky(), focus=HIDE), views=["full", "Swapped"]
    )
    assert found["full"].value == pytest.approx(found["swapped"].value, abs=0.06)
    assert "leans heavily" in str(found)
    assert isinstance(found, dict)
    assert str(pickle.loads(pickle.dumps(found))) == str(copy.deepcopy(found)) == str(found)
    assert list(evaluate_focus(reading(0, 1), FaXDataModule(Leaky(), focus=HIDE))) == [
        "full",
        "focused",
    ]


def test_a_random_focus_scores_the_same_twice_and_leaves_the_generators_alone():
    data = FaXDataModule(Leaky(), focus=lambda x: x + random.random() * torch.randn_like(x))
    model = reading(1, 0)
    first = evaluate_focus(model, data, views=ALL)
    torch.rand(1), random.random()
    before = torch.get_rng_state(), random.getstate()
    assert evaluate_focus(model, data, views=ALL) == first
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_a_focus_that_changes_nothing_is_named():
    with pytest.warns(UserWarning, match="equals the full one"):
        evaluate_focus(reading(1, 0), FaXDataModule(Leaky(), focus=lambda x: x), views="swapped")


@pytest.mark.parametrize(("leak", "verdict"), [(0, "only 5 of 450 samples"), (99, "heavily")])
def test_a_part_that_few_samples_have_is_never_called_harmless(leak, verdict):
    data = Leaky()
    inputs = data.val_set.tensors[0]
    inputs[:, 3:] = 0
    inputs[:3, 4] = 1
    inputs[-2:, 3] = 1
    hiding = FaXDataModule(data, focus=lambda x: x * (torch.arange(6) < 3))
    said = str(evaluate_focus(reading(1, leak), hiding, split="val"))
    assert verdict in said
    assert "hardly" not in said


def test_donors_are_a_bounded_and_even_sample_of_batches_of_any_width(monkeypatch):
    monkeypatch.setattr(focusing, "_MAX_DONORS", 400)
    batches = (
        {"ids": torch.full((50, 2 + k % 3), k), "file": [str(k)] * 50, "epoch": 7}
        for k in range(100)
    )
    sources = []
    donors = FaXDataModule(Data(), focus=HIDE, input_key="ids").focusing.donors(batches)
    for _, drawn in donors.draw(20_000, torch.device("cpu"), torch.Generator().manual_seed(0)):
        assert drawn["file"] == [str(k) for k in drawn["ids"][:, 0].tolist()]
        assert (drawn["ids"].shape[1], drawn["epoch"]) == (2 + drawn["ids"][0, 0] % 3, 7)
        sources.append(drawn["ids"][:, 0])
    assert len(torch.cat(sources)) == 20_000
    assert (torch.cat(sources) // 25).bincount().tolist() == pytest.approx([5000] * 4, abs=1300)


@pytest.mark.parametrize("chosen", [focus.Hide(columns=-1), focus.Hide(region=(-1, -1, 1, 1))])
def test_batches_of_different_sizes_swap_real_values_and_keep_their_rows(chosen):
    batches = [(torch.full((20, steps, 2), float(steps)), torch.arange(20)) for steps in (3, 6)]
    swap = FaXDataModule(Data(), focus=chosen).focusing.swapper(batches)
    for inputs, labels in batches:
        inputs[:, 0, 0] = labels
        swapped, order = swap((inputs, labels))
        assert set(swapped[:, -1, -1].tolist()) == {3, 6}
        assert torch.equal(swapped[..., 0], inputs[..., 0])
        assert torch.equal(order, labels)


def test_the_figure_of_samples_undoes_a_normalisation_that_the_focus_knows():
    images, norm = torch.rand(2, 3, 4, 4), {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.25]}
    samples = TensorDataset(v2.Normalize(**norm)(images), torch.arange(2))
    chosen = focus.Compose([focus.Swapped(focus.Grayscale(**norm))])
    figure = plots.samples(
        FaXDataModule(Data(samples), focus=chosen, strategy="mirror"), alphas=[1]
    )
    assert torch.allclose(
        torch.tensor(figure.axes[1].images[0].get_array()), images[1].permute(1, 2, 0), atol=1e-5
    )


class Logged(Callback):
    def __init__(self):
        self.values, self.weights = [], []

    def on_validation_batch_start(self, trainer, module, batch, index):
        if index == 0 and not trainer.sanity_checking:
            self.weights.append(weights(module))

    def on_train_epoch_end(self, trainer, module):
        self.values.append(float(trainer.callback_metrics["fax/swapped"]))


@pytest.mark.parametrize("averaged", [False, True])
def test_the_logged_score_is_that_of_the_validated_weights_and_steers_the_callbacks(averaged):
    data, logged, best = (
        FaXDataModule(Leaky(), focus=HIDE),
        Logged(),
        ModelCheckpoint(monitor="fax/swapped", mode="max"),
    )
    callbacks = [EMAWeightAveraging(decay=0.8)] * averaged + [
        EarlyStopping("fax/swapped", mode="max", patience=1)
    ]
    scheduler = AlphaScheduler(schedules.Constant(1), objective="accuracy")
    trainer(*callbacks, scheduler, logged, best, enable_checkpointing=True, max_epochs=9).fit(
        Net(), data
    )
    assert 1 < len(logged.values) < 9
    assert float(best.best_model_score) == max(logged.values)
    for value, state in zip(logged.values, logged.weights, strict=True):
        model = Net()
        model.load_state_dict(state)
        assert value == pytest.approx(
            evaluate_focus(model, data, split="val", views="swapped")["swapped"].value
        )


def test_logging_changes_neither_the_training_nor_the_users_metrics():
    found = []
    for objective in (None, "min_recall"):
        torch.manual_seed(0)
        model, run = Net(), trainer(AlphaScheduler(objective=objective), limit_val_batches=3)
        run.fit(model, FaXDataModule(Leaky(), focus=HIDE, strategy="mirror"))
        found.append((weights(model), run.callback_metrics["val_loss"]))
    assert list(run.validate(model, Leaky(), verbose=False)[0]) == ["val_loss"]
    assert same_weights(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]


def compared(
    make_model=Net, data=None, make_trainer=lambda: trainer(num_sanity_val_steps=0), **options
):
    return compare_focus(
        make_model,
        FaXDataModule(data or Leaky(), focus=HIDE),
        make_trainer=make_trainer,
        **options,
    )


@pytest.mark.slow
def test_the_swapped_score_picks_the_run_that_does_best_without_the_shortcut():
    found = compared(
        extra_runs={"noise": {"focus": lambda x: x + torch.randn_like(x) * (torch.arange(6) > 2)}}
    )
    assert list(found.validation) == [
        "plain",
        "focused",
        "mixing",
        "swapping",
        "mirroring",
        "noise",
    ]
    assert found.views["full"]["plain"].value > 0.99
    assert found.test[found.best].value > found.test["plain"].value + 0.2
    for name in found.validation:
        found.apply(model := Net(), name)
        assert torch.equal(found.test[name].confusion, confusion_of(model, Leaky().test_set))
        assert found.validation[name].value == pytest.approx(found.test[name].value, abs=0.07)
    assert list(Path().iterdir()) == []
    with pytest.raises(ValueError, match="differ in name or shape"):
        found.apply(Net(classes=4))


class Fits(Callback):
    started, fails_at = 0, None

    def on_train_start(self, trainer, module):
        self.started += 1
        if self.started == self.fails_at:
            raise RuntimeError("interrupted")


@pytest.mark.slow
def test_an_interrupted_comparison_goes_on_from_its_folder():
    fits = Fits()
    options = {
        "runs": ["plain", "mirroring"],
        "seeds": 2,
        "make_trainer": lambda: trainer(fits, max_epochs=1),
    }
    whole = compared(**options)
    fits.fails_at = 8
    with pytest.raises(RuntimeError, match="interrupted"):
        compared(**options, folder="kept")
    resumed = compared(**options, folder="kept")
    assert (fits.started, resumed.validation, resumed.test) == (9, whole.validation, whole.test)
    assert whole.validation["plain"].confusion.sum() == 2 * 450


def test_without_a_folder_nothing_is_written_and_nothing_is_reused():
    fits = Fits()
    fits.fails_at = 2
    options = {"runs": ["plain", "focused"], "folder": None}
    with pytest.raises(RuntimeError, match="interrupted"):
        once(Net, None, fits, **options)
    assert list(Path().iterdir()) == []
    once(Net, None, fits, **options)
    assert fits.started == 4


def test_a_folder_keeps_each_run_by_its_name_and_seed():
    def make():
        model = Net()
        model.head = nn.LazyLinear(3)
        return model

    fits = Fits()
    options = {"runs": ["focused"], "extra_runs": {"../Focused": {}}}
    for seeds, started in (([3], 2), ([3], 2), ([3, 4], 4)):
        found = once(make, None, fits, seeds=seeds, **options)
        assert fits.started == started
    assert sorted(path.name for path in Path("kept").iterdir()) == [
        "..%2F^Focused-seed3.pt",
        "..%2F^Focused-seed4.pt",
        "focused-seed3.pt",
        "focused-seed4.pt",
    ]
    assert any("weights of 2 run(s)" in note for note in found.notes)
    found = once(make, None, fits, seeds=[4], **options)
    found.apply(model := make())
    assert torch.equal(found.test[found.best].confusion, confusion_of(model, Leaky().test_set))
    with pytest.raises(ValueError, match="another `folder`"):
        once(lambda: Net(classes=4), seeds=[3], **options)


@pytest.mark.parametrize("release", ["release-2", "release-3"])
def test_a_run_of_an_earlier_release_opens_under_its_new_name(release):
    stored = min((Path(__file__).parents[1] / "stored" / release / "compare_focus").iterdir())
    Path("kept").mkdir()
    Path("kept/plain-seed0.pt").write_bytes(stored.read_bytes())
    fits = Fits()
    once(Net, None, fits).apply(model := Net())
    assert fits.started == 0
    assert same_weights(weights(model), torch.load(stored)["state_dict"])


def test_all_seeds_get_one_split_and_may_monitor_the_swapped_score():
    class Splitting(Leaky):
        def setup(self, stage):
            self.train_set, self.val_set = random_split(leaky(100, 0), [100, 200])

        def train_dataloader(self):
            splits.add(tuple(self.val_set.indices))
            return super().train_dataloader()

    splits, stop = set(), lambda: trainer(EarlyStopping("fax/swapped", mode="max"), max_epochs=2)
    found = compared(
        data=Splitting(), runs=["focused", "plain"], seeds=[3, 4], make_trainer=stop, view="full"
    )
    assert (found.best, len(splits)) == ("plain", 1)


def test_groups_and_names_come_from_a_selmix_wrapper_around_it():
    data = Leaky()
    data.val_set, data.test_set = (
        TensorDataset(*split.tensors, torch.arange(len(split)) % 2)
        for split in (data.val_set, data.test_set)
    )
    options = {
        "group_key": 2,
        "drop_keys": 2,
        "group_names": ["here", "there"],
        "class_names": list("abc"),
    }
    nested, stop = SelMixDataModule(FaXDataModule(data, focus=HIDE), **options), []

    def make_trainer():
        stop.append(EarlyStopping("fax/swapped", mode="max"))
        return trainer(stop[-1], max_epochs=1)

    found = compare_focus(Net, nested, "worst_group", runs="mirroring", make_trainer=make_trainer)
    found.apply(model := Net())
    scores = evaluate_focus(model, nested, "worst_group", split="val", views="swapped")["swapped"]
    assert scores == found.validation["mirroring"]
    assert (list(scores.groups), scores.class_names) == (["here", "there"], ("a", "b", "c"))
    assert float(stop[0].best_score) == pytest.approx(scores.value)
    there = confusion_of(model, TensorDataset(*(part[1::2] for part in data.test_set.tensors[:2])))
    assert torch.equal(found.test["mirroring"].groups["there"].confusion, there)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_model": Net()}, "must be a function"),
        ({"make_model": lambda model=Net(): model}, "would share weights"),  # noqa: B008
        ({"make_trainer": lambda: trainer(AlphaScheduler())}, "its own AlphaScheduler"),
        ({"runs": ["mirror"]}, "Choose one of: plain"),
        ({"extra_runs": {"mine": {"alpha": 0}}}, "a dict with some of"),
        (
            {"data": FaXDataModule.from_loaders(DataLoader(leaky(4, 0)), focus=HIDE).base},
            "validation data",
        ),
    ],
)
def test_mistakes_in_a_comparison(options, message):
    with pytest.raises(ValueError, match=message):
        compared(**options)


def test_the_verdict_goes_by_the_samples_that_the_focus_alters():
    x, y = blobs([300] * 3).tensors
    x[:, 3:] = 0
    x[::45, 3] = 1
    data = FaXDataModule(Data(val=TensorDataset(x, y)), focus=HIDE)
    flipped = int((x[::45, :3].argmax(1) != 0).sum())
    verdict = str(evaluate_focus(reading(1, 99), data))
    assert "leans heavily" in verdict
    assert f"alters 20 samples, and changes {flipped / 20:.0%} of their predictions" in verdict


def misleading():
    """The validation data's last three columns point to the wrong class, so swapping them helps."""
    data = Leaky()
    data.val_set.tensors[0][:, 3:] = data.val_set.tensors[0][:, 3:].roll(1, 1)
    return data


def test_no_more_is_promised_than_the_lower_of_the_swapped_and_the_full_score():
    found = evaluate_focus(
        reading(1, 1), FaXDataModule(misleading(), focus=HIDE), split="val", views=ALL
    )
    assert found["full"].value < found["swapped"].value - 0.1
    assert f"Expect about {found['full'].value:.3f}" in str(found)
    comparison = compared(data=misleading(), runs="plain")
    assert (
        comparison.estimate
        == comparison.views["full"]["plain"].value
        < comparison.validation["plain"].value
    )


def test_a_run_that_swapped_samples_flatter_is_ranked_by_its_full_score():
    heads = [reading(0, 0), reading(1, 1)]

    def make_model():
        model = Net(lr=0)
        model.body, model.head = nn.Identity(), heads.pop()
        return model

    found = compared(make_model, misleading(), runs=["plain", "focused"])
    swapped, full = found.validation, found.views["full"]
    assert swapped["plain"].value > swapped["focused"].value > full["plain"].value
    assert (found.best, found.tied) == ("focused", ())
    assert found.intervals["plain"][0] < swapped["plain"].value < found.intervals["plain"][1]


def test_seeds_differ_where_each_fit_is_seeded_anew_and_scoring_prepares_no_data():
    drawn, calls = [], []

    class AsUnderDDP(Leaky):
        def prepare_data(self):
            calls.append("prepare")

        def train_dataloader(self):
            if self.trainer.state.fn == "fit":
                reset_seed()
                drawn.append(float(torch.rand(())))
            return super().train_dataloader()

    seed_everything(7, verbose=False)
    compared(data=AsUnderDDP(), runs="plain", seeds=2, make_trainer=lambda: trainer(max_steps=1))
    assert len(set(drawn)) == 2
    assert os.environ["PL_GLOBAL_SEED"] == "7"
    assert len(calls) == 3  # before the runs, and by each fit


def test_runs_are_compared_on_groups_that_overlap():
    flags = torch.rand(450, 2) > 0.5
    data = SelMixDataModule(
        FaXDataModule(Leaky(), focus=HIDE), groups={"val": flags.long()}, overlapping_groups=True
    )
    found = compare_focus(Net, data, runs="plain", make_trainer=lambda: trainer(max_steps=1))
    assert found.validation["plain"].counts.sum((1, 2)).tolist() == flags.sum(0).tolist()


def test_a_group_may_be_named_like_a_list():
    names = ["groups [0-18]", "adults"] * 225
    data = SelMixDataModule(FaXDataModule(Leaky(), focus=HIDE), groups={"val": names})
    found = compare_focus(Net, data, runs="plain", make_trainer=lambda: trainer(max_steps=1))
    opened = type(found).from_dict(found.to_dict())
    assert opened.validation["plain"].group_names == ("adults", "groups [0-18]")


def once(make_model=Net, data=None, *callbacks, options=None, **settings):
    def make_trainer():
        return trainer(
            *callbacks,
            max_epochs=1,
            num_sanity_val_steps=0,
            limit_val_batches=0,
            **(options or {}),
        )

    return compared(
        make_model, data, make_trainer, **{"runs": "plain", "folder": "kept", **settings}
    )


class BuiltInSetup(Net):
    def __init__(self):
        super().__init__()
        self.head = None

    def setup(self, stage):
        self.head = self.head or nn.Linear(
            8, len(self.trainer.datamodule.train_set.tensors[1].unique())
        )


@pytest.mark.parametrize("make", [Net, BuiltInSetup])
def test_a_stored_run_is_scored_on_todays_data(make):
    fits, data = Fits(), Leaky()
    once(make, data, fits)
    data.test_set = leaky(70, 9)
    found = once(make, data, fits, objective="min_recall")
    found.apply(model := make())
    assert fits.started == 1
    assert torch.equal(found.test["plain"].confusion, confusion_of(model, data.test_set))
    assert "code is not" in str(found)


def test_a_file_that_is_not_a_whole_run_is_kept_and_named():
    once()
    (path,) = Path("kept").iterdir()
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match=f"{path.name} exists and would be lost"):
        once()
    assert path.stat().st_size == 300


def test_runs_that_share_a_frozen_backbone_do_not_inherit_its_statistics():
    shared = Net().body.requires_grad_(False)

    def make(body):
        model = Net()
        model.body = body
        return model

    options = {"runs": ["plain", "focused"], "folder": None}
    apart, together = (
        once(lambda: make(copy.deepcopy(shared)), **options),
        once(lambda: make(shared), **options),
    )
    assert together.test == apart.test
    together.apply(model := Net(), "plain")
    assert torch.equal(together.test["plain"].confusion, confusion_of(model, Leaky().test_set))


def test_repeated_seeds_and_repeated_rows_are_not_more_samples():
    objective = Constrained("accuracy", [RecallAtLeast(0.1, classes=2, confidence=0.95)])

    def bounds(copies, seeds):
        data = Leaky()
        data.val_set = TensorDataset(
            *(part.repeat_interleave(copies, 0) for part in leaky(40, 1, False).tensors)
        )
        patients = {"val": torch.arange(120).repeat_interleave(copies)}
        nested = SelMixDataModule(FaXDataModule(data, focus=HIDE), keep_together=patients)
        options = {
            "runs": "plain",
            "view": "full",
            "seeds": seeds,
            "make_trainer": lambda: trainer(max_epochs=1),
        }
        found = compare_focus(Net, nested, objective, **options)
        return found.validation["plain"].constraints[0].value, *found.intervals["plain"]

    single = bounds(1, [0])
    assert bounds(1, [0, 0, 0]) == pytest.approx(single, abs=0.005)
    assert bounds(5, [0]) == pytest.approx(single, abs=0.02)


def test_the_test_data_is_judged_by_its_own_value():
    level = float(once().test["plain"].recall[2]) - 0.001
    objective = Constrained("accuracy", [RecallAtLeast(level, classes=2, confidence=0.95)])
    (check,) = once(objective=objective).test["plain"].constraints
    assert check.verdict == "holds"


class Freeing(Leaky):
    """It frees its data after each stage, and has no usable test data."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def setup(self, stage):
        self.val_set = leaky(150, 1)
        if stage == "test" and self.fault == "no files":
            raise FileNotFoundError("test.csv")

    def teardown(self, stage):
        del self.val_set

    def test_dataloader(self):
        return (
            None
            if self.fault == "no loader"
            else DataLoader(TensorDataset(torch.ones(4, 6), torch.full((4,), -1)))
        )


@pytest.mark.parametrize("fault", ["no files", "no loader", "no labels"])
def test_unusable_test_data_is_left_out(fault):
    found = once(data=Freeing(fault))
    assert (found.test, found.validation["plain"].support.sum()) == ({}, 450)
    assert any("test data" in note for note in found.notes) == (fault != "no loader")


@pytest.mark.parametrize(
    "kind", [lambda samples: samples, list], ids=["labels exposed", "labels read"]
)
def test_the_training_data_tells_head_from_tail(kind):
    data = Data(kind(blobs([40, 5, 30])))
    found, listed = (
        once(data=data, objective=o) for o in ("min_head_tail_recall", MinHeadTailRecall(tail=[1]))
    )
    assert found.validation["plain"].value == listed.validation["plain"].value


def test_the_swapped_score_is_refused_where_the_weights_are_split_between_processes():
    def make_trainer():
        return trainer(strategy=ModelParallelStrategy())

    with pytest.raises(ValueError, match="only a part of the weights"):
        compared(make_trainer=make_trainer)
    with pytest.raises(ValueError, match="only a part of the weights"):
        AlphaScheduler(objective="accuracy").setup(make_trainer(), Net(), "fit")
