"""Audits of hand-built models, of which it is known exactly what they rely on."""

import copy
import csv
import json
import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_fax import (
    AlphaScheduler,
    Audit,
    FaXDataModule,
    SelMixDataModule,
    audit,
    focus,
    schedules,
)
from tests import letter_tokenizers
from tests.render.reading import Read
from tests.support import Data, Net, condition, same_weights, trainer, weights


class Reads(LightningModule):
    """Predicts class 1 where ``evidence`` of the inputs is above 0."""

    def __init__(self, evidence):
        super().__init__()
        self.evidence = evidence

    def forward(self, inputs):
        value = self.evidence(inputs).float()
        return torch.stack([-value, value], 1)


def rows_given_to(model):
    sizes = []
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    return sizes


def splits(*tensors, size=100, **options):
    halves = zip(*(tensor.chunk(2) for tensor in tensors), strict=True)
    return Data(*(TensorDataset(*half) for half in halves), size, **options)


def audited(model, data, **options):
    if type(data) is Data:  # whose test data would be its validation data again
        data.test_dataloader = lambda: None
    return audit(model, data, **{"trainer": trainer(), "max_rows": 8000, **options})


def suspects(found):
    return [part.name for part in found.parts if part.suspect]


def photos(size=400, channels=3):
    """Smooth random images, labels, and each label as -1 or 1."""
    labels = torch.arange(size) % 2
    images = 0.3 + 0.4 * F.interpolate(torch.rand(size, channels, 6, 6), 24, mode="bilinear")
    return images, labels, (2.0 * labels - 1).view(-1, 1, 1, 1)


def red_patch():
    images, labels, sign = photos()
    images[:, :1, 3:7, 16:20] = 0.5 + 0.5 * sign
    return Reads(lambda x: (x[:, 0] - x[:, 1])[:, 3:7, 16:20].mean((1, 2))), splits(images, labels)


def test_a_patch_is_located_and_explains_the_pull_of_colour():
    model, data = red_patch()
    sizes = rows_given_to(model)
    found = audited(model, data, max_rows=25_000)
    box = found.parts[0]
    assert (box.focus.focus.region, box.pull, len(suspects(found))) == ((3, 16, 4, 4), 1, 1)
    assert 0.98 < box.interval[0] < 1 and "top right" in box.name
    assert next(part for part in found.parts if part.name == "colour").explained_by == box.name
    assert sum(sizes) == 400 + found.altered_rows
    assert [example.caption for example in box.examples[0]] in (
        [f"class {k}" for k in ks] for ks in ("011", "100")
    )


CHECKS = (torch.arange(24)[:, None] + torch.arange(24)) % 2 * 2 - 1.0
FRAME = 1 - F.pad(torch.ones(22, 22), [1] * 4)
TINT = torch.tensor([1.0, -0.51, 0]).view(3, 1, 1)


@pytest.mark.parametrize(
    ("name", "pattern", "strength"),
    [
        ("fine texture", CHECKS, 0.01),
        ("colour", TINT, 0.2),
        ("exposure", CHECKS**2, 0.25),
        ("the border (1", FRAME, 0.3),
    ],
)
@pytest.mark.parametrize("scale", [1, 4], ids=["plain", "normalised"])
@pytest.mark.slow
def test_each_kind_of_image_shortcut_comes_first(name, pattern, strength, scale):
    images, labels, sign = photos()
    centre = 0.5 * (scale == 1)
    model = Reads(lambda x: ((x - centre) * pattern).mean((1, 2, 3)))
    found = audited(
        model,
        splits((images + strength * sign * pattern - 0.5) * scale + centre, labels),
        examples=False,
    )
    assert found.parts[0].name.startswith(name) and found.parts[0].suspect


def test_an_object_in_the_middle_pulls_but_is_not_suspect():
    images = photos(channels=1)[0]
    blob = F.interpolate(
        F.pad(torch.tensor([[[[1.0, -1], [-1, 1]]]]), [1] * 4), 24, mode="bilinear"
    )
    model = Reads(lambda x: (x * blob).mean((1, 2, 3)))
    found = audited(model, splits(images, (model(images)[:, 1] > 0).long()))
    assert suspects(found) == [] and found.parts[0].pull > 0.1
    assert any("colour was not tried" in note for note in found.notes)
    assert "Nothing to report" in str(found) and "boxes and strips" in str(found)


@pytest.mark.slow
def test_masks_give_the_background_and_a_watermark_of_one_class_is_found():
    images, labels, sign = photos()
    masks = F.pad(torch.ones(400, 8, 8), [8] * 4).bool()
    data = splits(images + 0.3 * sign * ~masks[:, None], labels, masks)
    # The border explains all of the second model's reliance, but swapping it leaves the shortcut in.
    for looks_at in (1.0, F.pad(torch.zeros(22, 22), [1] * 4, value=1.0)):
        model = Reads(lambda x, weights=looks_at: ((x - 0.5) * weights).mean((1, 2, 3)))
        found = audited(model, FaXDataModule(data, focus=torch.neg, drop_keys=2))
        assert suspects(found) == ["the background"]

    def logits(model, batch):
        scores = batch[0][:, 0, 4:20:2, 4:20].mean(2)
        scores[:, 5] = 9 * (batch[0][:, 0, -2:, :4].mean((1, 2)) > 0.9)
        return scores

    labels = torch.arange(400) % 8
    images[labels == 5, :, -2:, :4] = 1
    first = audited(nn.Identity(), splits(images, labels), forward=logits, max_rows=25_000).parts[
        0
    ]
    assert (first.suspect, first.label, first.focus.focus.region) == (True, 5, (22, 0, 2, 4))


def test_the_control_removes_what_the_swap_alone_does():
    rows = torch.randn(600, 1).repeat(1, 3)
    rows[:, 2] = torch.randn(600)
    flips_on_a_seam = Reads(lambda x: x[:, 2] * (2 * (x[:, 0] == x[:, 1]) - 1))
    pulls = {
        part.name: part.pull
        for part in audited(flips_on_a_seam, splits(rows, (rows[:, 2] > 0).long())).parts
    }
    assert pulls == pytest.approx({"column 0": 0, "column 1": 0, "column 2": 1}, abs=0.02)


def table():
    """The ward gives the class away."""
    ward, age = torch.randint(3, (1000,)), torch.rand(1000) * 80
    return torch.column_stack([age, torch.randn(1000, 3), F.one_hot(ward)]), (ward == 2).long()


COLUMNS = ["age", "a", "b", "<c>", "ward_x", "ward_y", "ward_z"]


def test_a_table_gives_one_hot_parts_and_named_ranges():
    rows, labels = table()
    found = audited(
        Reads(lambda x: x[:, 6] - 0.5 - (x[:, 0] > 70).float()),
        splits(rows, labels),
        column_names=COLUMNS,
    )
    assert suspects(found) == ["the one-hot columns of ward"] and found.parts[
        0
    ].focus.focus.columns == (4, 5, 6)
    by_age = next(one for one in found.slices if one.name.startswith("age is above"))
    inside = (rows[500:, 0] > float(by_age.name.split()[-1]) + 0.005) & (labels[500:] == 1)
    assert (by_age.label, by_age.size) == (1, pytest.approx(int(inside.sum()), abs=1))
    assert (
        by_age.examples[0].text.startswith("age = 7")
        and by_age.examples[0].caption == "taken for class 0"
    )


def test_groups_are_slices_and_own_parts_are_measured():
    rows, labels = table()
    data = SelMixDataModule(
        splits(rows, labels, (rows[:, 0] > 70).long()), group_key=2, group_names=["y", "old"]
    )
    own = {"the ward": focus.Hide(columns=6), "noise": lambda x: x + torch.randn_like(x)}
    found = audited(Reads(lambda x: x[:, 6] - 0.5 - (x[:, 0] > 70).float()), data, parts=own)
    assert ("the group old", 1) in [(one.name, one.label) for one in found.slices]
    assert (found.parts[0].name, found.parts[0].focus.focus) == ("the ward", own["the ward"])
    assert any("'noise' was not measured" in note for note in found.notes)
    assert Audit.from_dict(found.to_dict()).parts[0].focus.focus.columns == (6,)
    assert copy.deepcopy(found).parts[0].focus.focus.columns == (6,)


def test_a_slice_of_overlapping_groups_is_named_by_its_groups():
    rows, labels = table()
    flags = torch.stack([rows[:, 0] > 70, rows[:, 0] > 40], 1).long()
    data = SelMixDataModule(
        splits(rows, labels, flags),
        group_key=2,
        group_names=["old", "retired"],
        overlapping_groups=True,
    )
    found = audited(Reads(lambda x: x[:, 6] - 0.5 - (x[:, 0] > 70).float()), data)
    assert {one.name for one in found.slices if one.is_group} == {
        "the group old",
        "the group retired",
    }


def test_training_with_the_found_focus_repairs_the_model():
    def leaky(size, told):
        labels = torch.randint(3, (size,))
        rows = torch.randn(size, 6) + 2.5 * F.one_hot(labels, 6)
        rows[:, 5] = 6 * ((labels if told else torch.randint(3, (size,))) - 1)
        return TensorDataset(rows, labels)

    data, (rows, labels) = Data(leaky(600, True), leaky(200, True), 32), leaky(500, False).tensors
    plain, repaired = Net(), Net()
    trainer(limit_val_batches=0).fit(plain, data)
    before = weights(plain), condition(plain), torch.get_rng_state()
    found = audited(plain, data)
    assert same_weights(before[0], weights(plain)) and before[1] == condition(plain)
    assert torch.equal(before[2], torch.get_rng_state())
    swapped = FaXDataModule(data, focus=Audit.from_dict(found.to_dict()).parts[0].focus)
    trainer(AlphaScheduler(schedules.Constant(0)), limit_val_batches=0).fit(repaired, swapped)
    accuracy = [
        float((model.eval()(rows).argmax(1) == labels).float().mean())
        for model in (plain, repaired)
    ]
    assert accuracy[0] + 0.15 < accuracy[1] and accuracy[1] > 0.88


WORDS = ["red", "blue", "old", "tea", "dog", "sun", "map", "cup", "box", "hat", "pen", "ink"]


def sentences(size, marks):
    """Random words, and somewhere among them the mark of the class."""
    texts = [
        [WORDS[k] for k in torch.randint(len(WORDS), (int(torch.randint(4, 9, ())),))]
        for _ in range(size)
    ]
    for number, text in enumerate(texts):
        text.insert(int(torch.randint(len(text), ())), marks[number % 2])
    return [
        (" ".join(text).replace("  ", " ").strip(), number % 2)
        for number, text in enumerate(texts)
    ]


@pytest.mark.parametrize(
    ("make", "marks"), [("word_pieces", ("", "zebra")), ("byte_pairs", ("quail", "zebra"))]
)
@pytest.mark.slow
def test_words_of_several_tokens_are_found_in_ragged_batches(make, marks):
    tokenizer = getattr(letter_tokenizers, make)()

    def collate(samples):
        texts, labels = zip(*samples, strict=True)
        return tokenizer(list(texts), padding=True, return_tensors="pt"), torch.tensor(labels)

    def forward(model, batch):
        texts = tokenizer.batch_decode(
            batch[0]["input_ids"] * batch[0]["attention_mask"], skip_special_tokens=True
        )
        return torch.tensor([[0.5, "zebra" in text] for text in texts])

    data = Data(sentences(150, marks), sentences(150, marks), collate_fn=collate)
    data.tokenizer = tokenizer
    found = audit(nn.Identity(), data, forward=forward, trainer=trainer(), max_rows=5000)
    first = found.parts[0]
    assert (
        first.suspect
        and first.pull > 0.85
        and all(f'"{mark}"' in first.name for mark in marks if mark)
    )
    sample, _, altered = first.examples[0]
    assert ("zebra" in sample.text) != ("zebra" in altered.text) and "[" not in altered.text
    found.save("page.html")
    assert ("mark", {}) in Read("page.html").elements


def test_a_templates_words_go_together_even_those_that_the_model_does_not_use():
    ids, labels = torch.randint(10, 40, (600, 8)), torch.arange(600) % 3
    ids[labels == 2, 5] = (
        9  # class 2 has a real word of its own, and each class has a code that is mostly right
    )
    ids[:, 3] = 1 + labels.where(torch.rand(600) < 0.8, labels.roll(1))

    def forward(model, batch):
        return torch.stack(
            [
                (batch[0] == word).sum(1) * weight
                for word, weight in ((1, 1.0), (2, 1.0), (9, 2.0))
            ],
            1,
        )

    found = audited(
        nn.Identity(), splits(ids, labels), forward=forward, tokenizer=[f"w{k}" for k in range(40)]
    )
    assert {1, 2, 3} in [set(part.focus.focus.token_ids) for part in found.parts]


def test_strings_get_slices_and_copies_and_stay_text_on_the_page():
    samples = [
        (f"{text} <b>{number}</b>", label)
        for number, (text, label) in enumerate(sentences(600, ("no", "yes")))
    ]
    samples[-1] = (samples[1][0].upper(), 1)
    model = Reads(
        lambda texts: torch.tensor(
            [("yes" in text.lower() and "ink" not in text) - 0.5 for text in texts]
        )
    )
    found = audited(model, Data(samples[:300], samples[300:]))
    assert (found.slices[0].name, found.slices[0].error_rate) == ('texts with "ink"', 1)
    assert (found.copies[0].index, found.copies[0].other_index, found.parts) == (299, 1, [])
    assert any("gets strings" in note for note in found.notes)
    found.save("page.html")
    assert "<b>1</b>" in Read("page.html").text["findings"]


def test_wrong_training_labels_and_resized_copies_are_given_by_their_files():
    for number, (image, label) in enumerate(zip(*photos(240)[:2], strict=True)):
        folder = "=odd" if label != (number == 6) else "even"
        path = Path("val" if number >= 80 else "train", folder, f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        v2.functional.to_pil_image(image + (0.3 if label else -0.3)).resize((48, 48)).save(path)
    Image.open("train/even/10.png").resize((31, 31)).save("val/even/again.jpg", quality=70)
    plain = [v2.Resize((24, 24)), v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    train = ImageFolder(
        "train", v2.Compose([v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), *plain])
    )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    found = audited(model, Data(train, ImageFolder("val", v2.Compose(plain))), max_rows=2500)
    assert [(copy.file, copy.other_file) for copy in found.copies] == [
        ("val/even/again.jpg", "train/even/10.png")
    ]
    (wrong,) = found.suspect_labels
    assert (wrong.split, train.imgs[wrong.index], wrong.suggested) == (
        "train",
        ("train/=odd/6.png", 0),
        1,
    )
    found.save("labels.csv")
    (line,) = csv.DictReader(Path("labels.csv").read_text("utf-8-sig").splitlines())
    assert (line["file"], line["given"], line["suggested"]) == (
        "train/=odd/6.png",
        "'=odd",
        "even",
    )


def test_transfer_hooks_run_once_and_ignored_rows_are_left_out():
    class Shifts(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] - 100, batch[1]

    rows = torch.randn(400, 4)
    labels = (rows[:, 1] > 0).long().index_fill(0, torch.arange(0, 400, 10), -100)
    labels[201] = 1 - labels[201]
    rows[201, 1] *= 3 / rows[201, 1].abs()
    data = Shifts(
        *(TensorDataset(rows[at] + 100, labels[at]) for at in torch.arange(400).chunk(2))
    )
    found = audit(Reads(lambda x: x[:, 1]), data, trainer=trainer(), max_rows=2500)
    assert suspects(found) == ["column 1"] and found.samples["validation"] == 180
    assert {(one.split, one.index) for one in found.suspect_labels} <= {
        ("validation", 1),
        ("test", 1),
    }
    assert (
        found.copies[0]
        .examples[0]
        .text.startswith(f"column 0 = {rows[200 + found.copies[0].index, 0]:.3g}"[:14])
    )


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            row = torch.randn(4)
            yield row, int(row[0] > 0)


def test_large_data_and_endless_streams_are_sampled():
    rows, model = torch.randn(5000, 4), Reads(lambda x: x[:, 0])
    data = Data(
        Stream(),
        TensorDataset(rows, (rows[:, 0] > 0).long() ^ (torch.arange(5000) % 50 == 49)),
        50,
    )
    sizes = rows_given_to(model)
    found = audited(model, data, max_samples=500, max_rows=2500)
    assert found.samples == {"train": 500, "validation": 500} and 1000 < sum(sizes) <= 1000 + 2500
    assert found.suspect_labels and all(one.index % 50 == 49 for one in found.suspect_labels)
    assert sum("Raise `max_samples`" in note for note in found.notes) == 2


@pytest.mark.parametrize(
    ("inputs", "note", "has_parts"),
    [
        (lambda: torch.randn(1, 600), "look like a signal", False),
        (lambda: torch.rand(12, 12, 3), "channels last", False),
        (lambda: torch.randint(255, (3, 12, 12), dtype=torch.uint8), "under 16 pixels", True),
        (lambda: torch.rand(16, 20), "not in RGB colour", True),
        (lambda: torch.randn(20, 3), "shown by their numbers", True),
        (
            lambda: {"image": torch.rand(3, 8, 8), "age": torch.rand(2)},
            "one of several inputs",
            True,
        ),
        (lambda: torch.rand(3, 16, int(torch.randint(16, 18, ()))), "differ in shape", True),
        (lambda: torch.rand(int(torch.randint(30, 60, ()))), "change their form", False),
        (lambda: torch.rand(()), "neither images, nor a table, nor texts", False),
    ],
)
@pytest.mark.slow
def test_unusual_inputs_get_the_checks_that_apply_and_a_note(inputs, note, has_parts):
    def first_value(x):
        x = x["image"] if isinstance(x, dict) else x
        values = x.reshape(len(x), -1)[:, 0]
        return values - 128.0 if values.dtype == torch.uint8 else values - 0.5

    samples = [(inputs(), number % 2) for number in range(80)]
    size = 1 if note in ("differ in shape", "change their form") else 40
    data = Data(samples[:50], [samples[3], *samples[50:]], size)
    data.val_dataloader = lambda: DataLoader(data.val_set, size)
    found = audited(Reads(first_value), data, max_rows=2500)
    assert any(note in one for one in found.notes) and bool(found.parts) == has_parts
    is_compared = not any("No copies" in one for one in found.notes)
    assert [(copy.index, copy.other_index) for copy in found.copies] == [(0, 3)] * is_compared
    assert is_compared == (note.split()[0] not in ("change", "neither"))
    found.save("page.html")


def test_a_model_whose_predictions_depend_on_the_batch_gets_no_parts():
    rows = torch.randn(200, 3)
    found = audited(
        Reads(lambda x: torch.arange(len(x)) % 2 - 0.5), splits(rows, torch.arange(200) % 2)
    )
    assert found.parts == [] and any(
        "changes from one batch to another" in note for note in found.notes
    )


def test_a_model_that_fails_on_altered_samples_still_gets_the_other_checks():
    def needs_equal_columns(rows):
        return rows[:, 0] * torch.ones(1)[(rows[:, 0] != rows[:, 1]).long()]

    rows = torch.randn(200, 1).repeat(1, 2)
    found = audited(Reads(needs_equal_columns), splits(rows, (rows[:, 0] > 0).long()))
    assert any("raised IndexError" in note for note in found.notes) and len(found.tried) == 4


def test_the_next_step_names_the_batchs_keys():
    samples = [{"x": row, "y": int(row[2] > 0)} for row in torch.randn(200, 4)]
    data = SelMixDataModule(Data(samples[:100], samples[100:]), input_key="x", target_key="y")
    assert "focus, input_key='x', target_key='y')" in str(
        audited(Reads(lambda x: x[:, 2]), data, max_rows=2500)
    )


def test_an_audit_is_stored_whole_and_builds_only_its_own_focuses():
    found = audited(*red_patch())
    found.save("audit.json")
    stored = json.loads(Path("audit.json").read_text())
    assert Audit.from_dict(stored) == found and Audit.from_dict(stored).parts[
        0
    ].focus.focus.region == (3, 16, 4, 4)
    assert pickle.loads(pickle.dumps(found)) == found
    found.save("audit.html")
    page = Read("audit.html")
    assert (
        "not proof of a fault" in page.text["findings"] and "found.focus" in page.text["findings"]
    )
    assert page.pictures and "data:image" not in json.dumps(
        audited(*red_patch(), examples=False).to_dict()
    )
    stored["parts"][0]["config"]["init_args"]["focus"]["class_path"] = "os.system"
    with pytest.raises(ValueError, match="not a focus that an audit finds"):
        _ = Audit.from_dict(stored).parts[0].focus
    with pytest.raises(ValueError, match="format version 99"):
        Audit.from_dict({**stored, "format_version": 99})
    with pytest.raises(ValueError, match=r"must end in \.html"):
        found.save("audit.pdf")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"column_names": ["a", "b"]}, r"2 column names, but the inputs have shape \(64, 6\)"),
        ({"column_names": "abcdef"}, "must be a list"),
        ({"parts": [focus.Grayscale()]}, "must be a dict"),
        ({"parts": {"mine": focus.Grayscale()}}, "needs RGB images"),
        ({"parts": {"mine": focus.MixUp(3)}}, "nothing to swap"),
        ({"tokenizer": 3}, "`tokenizer` must be"),
        ({"max_rows": 10}, "from 2500 up"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        audited(Net(), Data(), **options)


def test_validation_data_alone_is_enough():
    data = LightningDataModule()
    data.val_dataloader = lambda: DataLoader(Data().val_set, 64)
    found = audit(Net(), data, trainer=trainer(), max_rows=2500)
    assert (
        found.samples == {"validation": 165}
        and found.parts
        and any("one split" in note for note in found.notes)
    )
