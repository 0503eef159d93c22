"""Copies between splits, in inputs of several fields and in changed images."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_fax import audit
from tests.render.reading import Read
from tests.support import trainer


def audited(train, val, evidence, batch_size=50, **options):
    """The model's predictions never change, which spares the search for parts."""

    def forward(model, batch):
        return F.pad(evidence(batch).float().sigmoid()[:, None] + 1, (1, 0))

    data = {"train": DataLoader(train, batch_size), "val": DataLoader(val, batch_size)}
    return audit(nn.Identity(), data, forward=forward, trainer=trainer(), **options)


def pairs(found):
    return sorted((copy.index, copy.other_index) for copy in found.copies)


def labelled(inputs):
    return [(value, number % 2) for number, value in enumerate(inputs)]


@pytest.mark.parametrize("batch_size", [1, 50])
@pytest.mark.parametrize("nested", [False, True])
def test_a_copy_agrees_in_every_field_that_the_model_reads(batch_size, nested):
    rows = [
        {"x": torch.tensor([k % 2, 1.5]), "job": torch.tensor([k // 2 % 3]), "age": k // 6}
        for k in range(60)
    ]
    rows = [{**row, "id": k, "file": f"{k}.csv"} for k, row in enumerate([*rows, rows[21]])]
    samples = labelled(rows) if nested else [{**row, "y": row["id"] % 2} for row in rows]

    def evidence(batch):
        inputs = batch[0] if nested else batch
        return inputs["x"][:, 0] + inputs["job"][:, 0] - inputs["age"] / 5

    found = audited(samples[:40], samples[40:], evidence, batch_size)
    assert pairs(found) == [(20, 21)]
    assert any("in each of 3 input fields" in sentence for sentence in found.tried)


def test_a_pair_of_texts_is_a_copy_only_if_both_are():
    def text(k):
        return " ".join(f"w{k}x{place}" for place in range(6))

    texts = [{"premise": text(k % 20), "claim": text(100 + k)} for k in range(90)]
    texts.append({key: value.upper() for key, value in texts[45].items()})
    samples = labelled(texts)
    found = audited(samples[:60], samples[60:], lambda batch: torch.zeros(len(batch[1])))
    assert pairs(found) == [(30, 45)]


@pytest.mark.parametrize(
    ("train", "val", "are_copies"),
    [
        ([[-1.0, 3]], [[-2.0, 3]], False),
        ([[1.7e9, 3]], [[1.7e9 + 1, 3]], False),
        ([[torch.nan, 3]], [[0.0, 3]], False),
        ([[torch.nan, 0.0]], [[-torch.nan, -0.0]], True),
    ],
)
def test_rows_are_copies_only_if_they_are_equal(train, val, are_copies):
    splits = (labelled(torch.tensor(rows * 2, dtype=torch.float64)) for rows in (train, val))
    assert bool(audited(*splits, lambda batch: batch[0][:, 1]).copies) == are_copies


def test_texts_of_one_word_are_not_taken_for_each_other():
    samples = labelled(f"name{k * k}" for k in range(800))
    assert not audited(samples[:400], samples[400:], lambda batch: 0 * batch[1], 400).copies


def test_mirrored_and_turned_images_are_found_and_the_kinds_are_named():
    images = F.interpolate(torch.rand(150, 3, 6, 6), 32, mode="bilinear")
    changed = [
        image.rot90(k % 4, (1, 2)).flip([2] * (k // 4 % 2)) + 0.01 * torch.randn(3, 32, 32)
        for k, image in enumerate(images[:24])
    ]

    def with_validation(val):
        return audited(
            labelled(images[:100]), labelled(val), lambda batch: batch[0].mean((1, 2, 3))
        )

    assert pairs(with_validation([*changed, *images[100:]])) == [(k, k) for k in range(24)]
    none = with_validation(images[100:])
    none.save("page.html")
    assert not none.copies
    for said in (str(none), Read("page.html").text["findings"]):
        assert "mirrored" in said and "cropped" in said
