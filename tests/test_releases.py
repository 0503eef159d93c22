"""What an earlier release offered and stored. Its own code wrote the files in `stored/`; never rewrite them."""

import functools
import importlib
import inspect
import json

import pytest
import torch

from lightning_fax import AlphaScheduler, FaXDataModule, Report, SelMixDataModule, SelMixFineTune, objectives
from lightning_fax.cli import FaXCLI
from tests.support import ROOT, Data, Net, blobs, confusion_of, trainer

RELEASE = ROOT / "tests/stored/release-1"
API = json.loads((RELEASE / "api.json").read_text())
RESULTS = json.loads((RELEASE / "results.json").read_text())
REPORT = json.loads((RELEASE / "report.json").read_text())
CHANGED_DEFAULTS = {"sharpness": "None"}  # from 50 to a rule by the number of classes


def holds(now, then):
    """Whether every stored value is still there. Later releases may add keys."""
    if isinstance(then, dict):
        return all(key == "format_version" or holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


def test_every_public_name_takes_the_arguments_that_it_took():
    for path, then in API.items():
        module, name = path.split(":")
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        now = inspect.signature(found).parameters if then is not None else {}
        for position, (argument, kind, default) in enumerate(then or ()):
            assert now[argument].kind.name == kind, (path, argument)
            assert kind != "POSITIONAL_OR_KEYWORD" or list(now)[position] == argument, (path, argument)
            default = CHANGED_DEFAULTS.get(argument, default)
            assert default is None or repr(now[argument].default) == default, (path, argument)
        added = [p for p in now.values() if p.name not in [argument for argument, *_ in then]]
        assert all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in added), path


def test_every_config_is_where_it_was():
    assert [path for path in (RELEASE / "configs.txt").read_text().split() if not (ROOT / path).is_file()] == []


def test_a_fax_run_resumes_inside_an_epoch():
    model, data = Net(), FaXDataModule(Data(), focus=torch.neg)
    trainer(AlphaScheduler(duration=4), max_epochs=4).fit(model, data, ckpt_path=RELEASE / "fax-mid-epoch.ckpt")
    assert torch.allclose(model.head.weight, torch.tensor(RESULTS["fax"]), atol=1e-4)


@pytest.mark.parametrize("name", ["selmix-mid-round.ckpt", "selmix-best.ckpt"])
def test_a_selmix_run_resumes(name):
    objective = objectives.Constrained("mean_recall", [objectives.RecallAtLeast(0.7, classes="c")])
    model, selmix = Net(), SelMixFineTune(objective, lr=0.05, verbose=False)
    data = SelMixDataModule(Data(), steps_per_epoch=5, unlabeled=blobs([9] * 3), class_names=["a", "b", "c"])
    trainer(selmix, max_epochs=4).fit(model, data, ckpt_path=RELEASE / name)
    assert selmix.report.values == pytest.approx(REPORT["values"])
    assert torch.equal(selmix.report.best.confusion, confusion_of(model, Data().val_set))


def test_the_best_checkpoint_holds_the_best_round():
    model = Net.load_from_checkpoint(RELEASE / "selmix-best.ckpt")
    assert confusion_of(model, Data().val_set).tolist() == REPORT["best"]["confusion"]


def test_a_report_opens_whole():
    assert holds(Report.from_dict(REPORT).to_dict(), REPORT)


@pytest.mark.parametrize("method", ["fax", "selmix"])
@pytest.mark.filterwarnings("ignore")
def test_a_saved_config_runs(method):
    cli = FaXCLI(args=["fit", f"--config={RELEASE / f'{method}-config.yaml'}"])
    assert (type(cli.datamodule).__name__.lower(), cli.trainer.global_step) == (f"{method}datamodule", 2)


@pytest.mark.filterwarnings("ignore")
def test_pickles_open_and_work():
    stored, (x, y) = torch.load(RELEASE / "pickled.pt", weights_only=False), blobs([5] * 3).tensors
    model, logits = stored["model"], torch.tensor(RESULTS["logits"])
    assert torch.allclose(model(x), logits, atol=1e-6)
    assert model.metric(logits, y) == pytest.approx(min((logits.argmax(1) == k)[y == k].sum() / 5 for k in range(3)))
    assert holds(stored["report"].to_dict(), REPORT)
    assert "recall of c" in str(stored["report"])
    joint = stored["report"].start.confusion.double() / len(Data().val_set)
    assert holds([[float(o(joint)), float(o.violation(joint))] for o in stored["objectives"]], RESULTS["objectives"])
    assert all(objective.surrogate(joint).isfinite() for objective in stored["objectives"])
    assert (stored["schedule"](0.4), stored["sampling"](torch.zeros(1)).item()) == (0.25, 1)

    images = torch.utils.data.TensorDataset(torch.rand(15, 3, 8, 8), y, torch.rand(15, 8, 8) < 0.5)
    model.network, seen = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3)), []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for chosen in stored["focuses"]:
        data = FaXDataModule.from_loaders(torch.utils.data.DataLoader(images, 15), focus=chosen, drop_keys=2)
        trainer(AlphaScheduler(), max_epochs=1, limit_val_batches=0).fit(model, data)
        assert not torch.equal(seen.pop(), images.tensors[0])
