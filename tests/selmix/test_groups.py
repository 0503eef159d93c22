"""Groups in the data, as `evaluate` and the callback see them and as the callback steers by them."""

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_fax import SelMixDataModule, evaluate
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.selmix.test_wrapper import rows_in, sorting
from tests.support import Data, Net, Seen, blobs, same_weights, tune, weights


def sites(counts, seed, aligned):
    """Column 2 tells the site, and the site mostly tells the class."""
    x, y = blobs(counts, seed).tensors
    site = torch.where(
        torch.rand(len(y), generator=torch.Generator().manual_seed(seed)) < aligned, y, 1 - y
    )
    return x + 4 * torch.eye(6)[2] * (site[:, None] - 0.5), y, site


TRAIN, VAL = sites([150, 150], 0, 0.9), sites([120, 101], 1, 0.6)
NAMES = ["north", "south"]


def leaning():
    model = Net(2)
    model.head.weight.data = torch.eye(2, 8) + torch.tensor([[-1], [1]]) * torch.eye(8)[2]
    return model


def by_hand(model, groups=VAL[2], size=2):
    counts = torch.zeros(size, 2, 2, dtype=torch.long)
    for group, label, predicted in zip(
        groups, VAL[1], model.eval()(VAL[0]).argmax(1), strict=True
    ):
        counts[group, label, predicted] += 1
    return counts


def plain():
    return Data(TensorDataset(*TRAIN[:2]), TensorDataset(*VAL[:2]))


def in_field(convert=lambda site: site):
    return Data(*(list(zip(x, convert(site), y, strict=True)) for x, y, site in (TRAIN, VAL)))


def as_text(site):
    return [NAMES[k] for k in site]


def as_attribute():
    data = plain()
    data.train_set.groups, data.val_set.groups = as_text(TRAIN[2]), as_text(VAL[2])
    data.val_set = Subset(data.val_set, range(len(VAL[1])))
    return data


MIDDLE = {"group_key": 1, "target_key": 2, "drop_keys": 1}
FORMS = {
    "integers": (in_field, {**MIDDLE, "group_names": NAMES}),
    "whole floats": (lambda: in_field(torch.Tensor.float), {**MIDDLE, "group_names": NAMES}),
    "strings": (lambda: in_field(as_text), MIDDLE),
    "lists": (plain, {"groups": {"Train": TRAIN[2], "val": VAL[2].numpy()}, "group_names": NAMES}),
    "series": (
        plain,
        {
            "groups": {
                "train": as_text(TRAIN[2]),
                "val": pd.Series(as_text(VAL[2]), range(300, 79, -1)),
            }
        },
    ),
    "attribute": (as_attribute, {}),
}


def steered(build, wrapper, *callbacks, objective="worst_group", **settings):
    model = leaning()
    return model, tune(
        model,
        build(),
        *callbacks,
        objective=objective,
        wrapper=wrapper,
        lr=0.03,
        **{"options": {"max_epochs": 10}, **settings},
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_form_gives_the_hand_count_and_the_same_run(form):
    build, options = FORMS[form]
    data = SelMixDataModule(build(), **options)
    scores = evaluate(leaning(), data.val_dataloader(), datamodule=data)
    assert (list(scores.groups), scores.counts.tolist()) == (NAMES, by_hand(leaning()).tolist())
    model, selmix = steered(build, options)
    assert torch.equal(selmix.report.best.counts, by_hand(model))
    assert selmix.report.best.value > selmix.report.start.value + 0.4
    assert same_weights(weights(model), weights(steered(*FORMS["integers"])[0]))


def test_crossed_fields_and_missing_groups():
    age = (VAL[0][:, 5] > 0).long()
    samples = [
        (x, y, NAMES[s], float("nan") if a else 10.0) for x, y, s, a in zip(*VAL, age, strict=True)
    ]
    scores = evaluate(leaning(), DataLoader(samples, 50), group_key=(2, 3), drop_keys=(2, 3))
    assert list(scores.groups) == [
        "north / 10",
        "north / missing",
        "south / 10",
        "south / missing",
    ]
    assert torch.equal(scores.counts, by_hand(leaning(), 2 * VAL[2] + age, 4))


def test_pairs_are_drawn_between_cells():
    def one_pair(gain):
        return torch.sparse_coo_tensor(
            [[1], [2]], [1.0], (4, 4)
        ).to_dense()  # class 1 in north, class 0 in south

    steered(*FORMS["lists"], seen := Seen(), sampling=one_pair)
    rows = rows_in(seen.inputs(), TRAIN[0])
    assert (2 * TRAIN[2] + TRAIN[1])[rows].view(-1, 2).unique(dim=0).tolist() == [[1, 2]]
    assert torch.cat([y for _, y in seen.train]).unique().tolist() == [1]


@pytest.mark.parametrize(
    "options", [{"groups": VAL[2]}, {"group_key": -1, "drop_keys": -1}], ids=["list", "field"]
)
@pytest.mark.slow
def test_groups_in_the_validation_data_alone(options):
    def build():
        return Data(
            TensorDataset(*TRAIN[:2]), TensorDataset(*VAL[: 2 if "groups" in options else 3])
        )

    model, selmix = steered(build, options)
    assert selmix.gain.shape == (2, 2)
    assert torch.equal(selmix.report.best.counts, by_hand(model))
    assert selmix.report.best.value > selmix.report.start.value


def test_groups_change_nothing_for_an_objective_that_does_not_read_them():
    grouped, selmix = steered(*FORMS["strings"], objective="mean_recall")
    assert list(selmix.report.best.groups) == NAMES
    assert torch.allclose(
        grouped.head.weight, steered(plain, {}, objective="mean_recall")[0].head.weight, atol=1e-5
    )


def test_one_group_gives_the_gain_of_the_classes():
    options = {"groups": {"train": ["all"] * 300, "val": ["all"] * 221}}
    assert torch.allclose(
        steered(plain, options)[1].gain,
        steered(plain, {}, objective="min_recall")[1].gain,
        atol=1e-5,
    )


def test_a_floor_for_each_group_is_met():
    objective = Constrained("accuracy", [RecallAtLeast(0.97, classes=1, groups="each")])
    model, _ = steered(
        *FORMS["strings"], objective=objective, options={"max_epochs": 1}, offsets=True
    )
    found = by_hand(model)[:, 1]
    assert (found[:, 1] / found.sum(1)).min() >= 0.97


def test_a_pool_needs_no_groups():
    options = {**MIDDLE, "unlabeled": TRAIN[0]}
    model, selmix = steered(in_field, options)
    assert torch.equal(selmix.report.best.counts, by_hand(model))


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("train", "Only the training data has the groups 7"),
        ("val", "Only the validation data has samples of [01] in 7"),
    ],
)
def test_a_group_that_one_split_lacks_is_named(split, message):
    groups = {"train": TRAIN[2].clone(), "val": VAL[2].clone()}
    groups[split][:30] = 7
    with pytest.warns(UserWarning, match=message):
        steered(plain, {"groups": groups})


class Shuffled(Data):
    def val_dataloader(self):
        return DataLoader(self.val_set, 64, shuffle=True)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (plain, {}, "is about groups, but the data has none"),
        (plain, {"group_key": 2}, "no such field"),
        (plain, {"group_key": -1}, "no such field"),
        (lambda: in_field(lambda site: site + 0.5), MIDDLE, "into bins"),
        (lambda: in_field(lambda site: torch.arange(len(site))), MIDDLE, "look like ids"),
        (plain, {"groups": range(221)}, "look like ids"),
        (plain, {"groups": [0, 1]}, "has 2 entries"),
        (plain, {"groups": {"valid": VAL[2]}}, "Choose one of: train, val, test"),
        (plain, {"groups": VAL[2], "group_names": ["north"]}, "has 1 names"),
        (plain, {"groups": VAL[2], "group_key": 2}, "Keep one"),
        (
            lambda: Shuffled(TensorDataset(*TRAIN[:2]), TensorDataset(*VAL[:2])),
            {"groups": VAL[2]},
            "loader shuffles",
        ),
        (
            lambda: Data(TensorDataset(*TRAIN[:2]), blobs([4, 4])),
            {"groups": [0, 1, 2, 3, 4] + [0] * 3},
            "10 cells, more than the 8",
        ),
    ],
)
def test_bad_groups_stop_before_the_first_step(build, options, message):
    with pytest.raises(ValueError, match=message):
        steered(build, options, seen := Seen())
    assert not seen.train


def test_an_attribute_of_ids_is_left_aside():
    dataset = TensorDataset(*VAL[:2])
    dataset.groups = range(221)
    with pytest.warns(UserWarning, match=r"are not used.*ids"):
        assert evaluate(leaning(), DataLoader(dataset, 64)).groups == {}


def test_a_list_cannot_follow_a_collate_that_sorts():
    data = Data(TensorDataset(*TRAIN[:2]), TensorDataset(*VAL[:2]), collate_fn=sorting)
    with pytest.raises(ValueError, match="sorts or drops samples"):
        evaluate(
            leaning(), data.val_dataloader(), datamodule=SelMixDataModule(data, groups=VAL[2])
        )


def test_a_step_may_pop_the_group_and_keys_may_be_repeated():
    class Popping(Net):
        def validation_step(self, batch, batch_idx):
            batch.pop("site")
            self(batch["x"])

    keys, samples = (
        {"input_key": "x", "target_key": "y"},
        [{"x": x, "y": y, "site": s} for x, y, s in zip(*VAL, strict=True)],
    )
    data = SelMixDataModule(Data(val=samples), group_key="site", **keys)
    assert torch.equal(
        evaluate(Popping(2), data.val_dataloader(), datamodule=data, **keys).counts,
        by_hand(Net(2)),
    )
    with pytest.warns(UserWarning, match="no field .'sight'., so there are no groups"):
        evaluate(
            Popping(2),
            data.val_dataloader(),
            datamodule=SelMixDataModule(data.base, group_key="sight", **keys),
        )


def test_the_callbacks_step_may_pop_the_group():
    class Popping(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["x"], batch["y"]), batch_idx)

        def validation_step(self, batch, batch_idx):
            batch.pop("site")
            self(batch["x"])

    samples = [{"x": x, "y": y, "site": site} for x, y, site in zip(*VAL, strict=True)]
    keys = {"input_key": "x", "target_key": "y", "group_key": "site"}
    model = Popping(2)
    selmix = tune(
        model, Data(samples, samples), objective="worst_group", wrapper=keys, offsets=True
    )
    assert torch.equal(selmix.report.best.counts, by_hand(model))


def test_sites_that_are_held_out_for_validation_are_drawn_by_class():
    with pytest.warns(UserWarning, match="has the groups 5; 6, so pairs are drawn by class"):
        _, selmix = steered(plain, {"groups": {"train": TRAIN[2] + 5, "val": VAL[2]}})
    assert selmix.report == steered(plain, {"groups": VAL[2]})[1].report


@pytest.mark.parametrize(
    "names", [None, ["none here", "north", "south", "east"]], ids=["one missing", "one absent"]
)
def test_a_number_means_that_group(names):
    site = (VAL[2] + 1).double()
    site[:20] = 3
    site[20] = 1 if names else torch.nan
    objective = Constrained(
        "accuracy", [RecallAtLeast(0.9, classes=0, groups=[2], confidence=None)]
    )
    loader, rows = DataLoader(TensorDataset(*VAL[:2], site), 64), (site == 2) & (VAL[1] == 0)
    (check,) = evaluate(
        leaning(), loader, objective, group_key=2, drop_keys=2, group_names=names
    ).constraints
    assert check.value == pytest.approx(
        float((leaning().eval()(VAL[0][rows]).argmax(1) == 0).double().mean())
    )
