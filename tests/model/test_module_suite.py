"""For many kinds of module, `compare` reports what Lightning's own loops count, before and after `apply`."""

import copy

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import LightningDataModule
from sklearn.metrics import confusion_matrix
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from lightning_fax import SelMixDataModule, compare
from lightning_fax.objectives import Constrained, RecallAtLeast
from tests.model.modules import CASES, COLUMNS, SIDE, TOKENS, WORDS
from tests.support import condition, same_weights, trainer, weights

pytestmark = pytest.mark.usefixtures("short_searches")


def samples(case, counts):
    """Return overlapping classes, so that a model makes mistakes and each remedy changes some predictions."""
    labels = torch.arange(case.classes).repeat_interleave(torch.tensor(counts[: case.classes]))
    labels = labels[torch.randperm(len(labels))]
    evidence = torch.randn(len(labels), COLUMNS) + 1.5 * F.one_hot(labels, COLUMNS)
    fields = {"inputs": evidence, "labels": labels}
    if case.data == "images":
        fields["inputs"] = evidence[:, :3, None, None] + 0.1 * torch.randn(
            len(labels), 3, SIDE, SIDE
        )
    if case.data == "text":
        mask = torch.arange(TOKENS) < torch.randint(3, TOKENS + 1, (len(labels), 1))
        words = (
            torch.multinomial(
                (1 + 2 * (torch.arange(3, WORDS) % 3 == labels[:, None])).float(), TOKENS, True
            )
            + 3
        )
        fields.update(inputs=words * mask, mask=mask.long())
    if case.ignored is not None:
        labels[::7] = case.ignored
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


class Splits(LightningDataModule):
    def __init__(self, case):
        super().__init__()
        self.train, self.val, self.test = (
            samples(case, counts) for counts in ([48, 14, 6], [30] * 3, [32] * 3)
        )

    def train_dataloader(self):
        return DataLoader(self.train, 34)

    def val_dataloader(self):
        return DataLoader(self.val, 32)

    def test_dataloader(self):
        return DataLoader(self.test, 48)


def trained(case, data):
    model, batch = case.build(), default_collate(data.train)
    optimizer = torch.optim.Adam(model.parameters(), 0.05 if case.data == "table" else 0.01)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            module.momentum = 0.8
    for _ in range(case.steps):
        model.loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.after_training()
    return model


def trainer_for(case, model):
    if isinstance(model, pytorch_lightning.LightningModule):
        return pytorch_lightning.Trainer(
            accelerator="cpu", logger=False, enable_progress_bar=False
        )
    return trainer(*case.callbacks, **case.trainer)


def counted(case, model, loop, loader):
    """The oracle: scikit-learn on what the module's own step predicts under `Trainer.validate` or `Trainer.test`."""
    model.tally = []
    getattr(trainer_for(case, model), loop)(model, loader, verbose=False)
    labels, predicted = (torch.cat(part) for part in zip(*model.tally, strict=True))
    model.tally = None
    return confusion_matrix(labels, predicted, labels=range(case.classes)).tolist()


def state(model):
    return {**weights(model), **dict(enumerate(copy.deepcopy(getattr(model, "shadow", []))))}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_the_table_describes_the_module_before_and_after_apply(case):
    data = Splits(case)
    model = trained(case, data)
    before, modes, methods = state(model), condition(model), case.methods
    wrapped = SelMixDataModule(data, input_key="inputs", target_key="labels")

    # Offsets that gain nothing are left out. A floor forces some, so that there is something to refuse.
    objective = (
        Constrained("mean_recall", [RecallAtLeast(0.8, classes=2)])
        if case.refusal
        else "mean_recall"
    )
    comparison = compare(
        model, wrapped, objective, methods=methods, trainer=trainer_for(case, model)
    )
    assert same_weights(state(model), before)
    assert condition(model) == modes
    assert comparison.validation["as_is"].confusion.tolist() == counted(
        case, model, "validate", data.val_dataloader()
    )

    tables = {name: scores.confusion.tolist() for name, scores in comparison.test.items()}
    assert any(tables[method] != tables["as_is"] for method in methods), (
        f"no method changes anything: {tables}"
    )
    for method in methods:
        if case.refusal is None:
            comparison.apply(model, method)
            assert counted(case, model, "test", data.test_dataloader()) == tables[method], method
        else:
            with pytest.raises(ValueError, match=f"{case.refusal}.*The model was not modified"):
                comparison.apply(model, method)
            assert same_weights(state(model), before)
    comparison.apply(model, "as_is")
    torch.testing.assert_close(
        state(model), before, check_dtype=False, rtol=0.01, atol=0
    )  # Lightning may have cast it
