"""`export` of a user's own module, and of networks that name their device."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_fax._commands import export_formats
from lightning_fax._compare.rule import rule_in
from tests.commands.running import run, write_config
from tests.support import Data, Net, blobs

pytestmark = pytest.mark.filterwarnings("ignore")


class NoForward(Net):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(self.body, self.head)

    def forward(self, x):
        raise NotImplementedError

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.network(batch[0]), batch[1]))


class Doubling(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.forward(2 * batch[0]), batch[1]))


class Averaging(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy((self(batch[0]) + self(-batch[0])) / 2, batch[1]))


class Texts(Data):
    def val_dataloader(self):
        rows = [
            {"ids": torch.arange(k, k + 4), "mask": torch.ones(4), "labels": k % 3}
            for k in range(5)
        ]
        return DataLoader(rows, batch_size=4)


class TextNet(Net):
    """Takes its labels too, as Hugging Face's models do."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 8)

    def forward(self, ids, mask, labels=None):
        logits = self.head((self.words(ids) * mask.unsqueeze(-1)).mean(1))
        return {
            "logits": logits,
            "loss": None if labels is None else F.cross_entropy(logits, labels),
        }

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(**batch)["loss"])


def exported(model, *options, **config):
    """Return the exit status. The saved weights differ from those that the config builds."""
    nn.init.normal_(model.eval().head.weight)
    torch.save(model.state_dict(), "net.ckpt")
    write_config(model=f"{type(model).__module__}.{type(model).__name__}", **config)
    return run("export", "--config", "run.yaml", *options)


@pytest.mark.parametrize("kind", [Net, NoForward])
def test_an_own_module_is_exported_with_its_weights_and_class_names(kind):
    model, x, found = kind(), blobs([3] * 3, 7).tensors[0], {"class_names": ""}
    assert exported(model, "--data.batch_size", "4", "net.ckpt", "--out=net.pt2") == 0
    program = torch.export.load("net.pt2", extra_files=found)
    assert torch.allclose(program.module()(x), model.head(model.body(x)), atol=1e-5)
    assert json.loads(found["class_names"]) == ["ant", "bee", "cat"]
    assert Data().val_set.tensors[0][0].numpy().tobytes() not in Path("net.pt2").read_bytes()


@pytest.mark.slow
def test_named_inputs_keep_their_names_and_the_labels_are_none_of_them():
    onnxruntime, model = pytest.importorskip("onnxruntime"), TextNet()
    keys = ["--input_key=ids", "--target_key=labels"]
    assert exported(model, "--ckpt_path=net.ckpt", *keys, data=f"{__name__}.Texts") == 0
    inputs = {"ids": torch.randint(10, (3, 4)), "mask": torch.rand(3, 4)}
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {k: v.numpy() for k, v in inputs.items()}
    )
    assert torch.allclose(torch.tensor(logits), model(**inputs)["logits"], atol=1e-5)


class Squashing(Net):
    def __init__(self):
        super().__init__(1)

    def forward(self, x):
        return super().forward(x).sigmoid()

    def validation_step(self, batch, batch_idx):
        F.binary_cross_entropy(self(batch[0])[:, 0], batch[1].float())

    test_step = validation_step


class TwoClasses(Data):
    def __init__(self):
        super().__init__(blobs([40, 40]), blobs([40, 40], 1))


def test_a_model_that_ends_in_a_sigmoid_is_exported_with_its_rule():
    model, x = Squashing().eval(), blobs([5, 5], 7).tensors[0]
    torch.save(model.state_dict(), "net.ckpt")
    write_config(model=f"{__name__}.Squashing", data=f"{__name__}.TwoClasses")
    options = ["--methods=offsets", "--refer=0.2", "--save=tuned.ckpt"]
    assert run("compare", "--config=run.yaml", "--ckpt_path=net.ckpt", *options) == 0
    assert run("export", "--config=run.yaml", "tuned.ckpt", "--out=net.pt2") == 0
    checkpoint = torch.load("tuned.ckpt")
    model.load_state_dict(checkpoint["state_dict"])
    expected = rule_in(checkpoint).predict(model, x)
    outputs, probabilities, referred = torch.export.load("net.pt2").module()(x)
    assert torch.equal(outputs[:, 0] > 0.5, expected.classes.bool())
    assert torch.allclose(probabilities, expected.probabilities, atol=1e-5)
    assert torch.equal(referred, expected.referred)


class Auxiliary(Net):
    """Ends its call with a second layer that has an output for each class, on other features."""

    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(8, 3)

    def forward(self, x):
        features = self.body(x)
        logits = self.head(features)
        self.auxiliary(torch.zeros_like(features))
        return logits


class Plenty(Data):
    def __init__(self):
        super().__init__(blobs([40] * 3), blobs([40] * 3, 1))


@pytest.mark.slow
def test_an_export_judges_the_features_of_the_head_that_the_rule_names():
    torch.save(Auxiliary().state_dict(), "net.ckpt")
    write_config(model=f"{__name__}.Auxiliary", data=f"{__name__}.Plenty")
    options = ["--ckpt_path=net.ckpt", "--methods=offsets", "--save=tuned.ckpt"]
    assert run("compare", "--config=run.yaml", *options) == 0
    assert run("export", "--config=run.yaml", "tuned.ckpt", "--out=x.pt2", "--decisions=true") == 0
    usual = blobs([2] * 3, 7).tensors[0]
    *_, referred = torch.export.load("x.pt2").module()(torch.cat([usual, 100 * usual]))
    assert referred.tolist() == [False] * 6 + [True] * 6


def test_a_step_that_changes_the_inputs_is_refused():
    assert "computes `x` before it calls" in exported(Doubling(), "net.ckpt", "--out=net.pt2")
    assert not Path("net.pt2").exists()


def test_a_step_whose_logits_are_not_those_of_forward_is_refused():
    assert "Put all of that into its `forward`" in exported(
        Averaging(), "net.ckpt", "--out=net.pt2"
    )
    assert not Path("net.pt2").exists()


def test_a_pt2_file_runs_on_the_device_of_its_inputs(tmp_path):
    class Positions(nn.Module):
        def forward(self, x):
            steps = torch.arange(3, device=x.device).to(x.device, x.dtype) + torch.tensor(
                [0.5], device=x.device
            )
            return x.float() + steps + torch.ones(x.shape, device=x.device)

    program = export_formats.traced(Positions(), [{"x": torch.rand(4, 3)}])
    opened = export_formats.write_pt2(program, ["x"], {}, tmp_path / "net.pt2")
    assert opened({"x": torch.zeros(1, 3)}).tolist() == [[1.5, 2.5, 3.5]]
    assert opened({"x": torch.zeros(5, 3, device="meta")}).is_meta
