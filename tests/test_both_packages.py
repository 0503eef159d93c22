"""Code that is built on ``pytorch_lightning`` gives what it gives on ``lightning.pytorch``."""

import importlib
import json
import logging

import lightning.pytorch
import pytest
import pytorch_lightning
from lightning.pytorch.utilities import rank_zero_info

from lightning_fax import (
    AlphaScheduler,
    FaXDataModule,
    SelMixDataModule,
    SelMixFineTune,
    compare,
    focus,
)
from tests.packages import QUIET, OldData, OldNet, trainer_of
from tests.support import Data, Net, confusion_of, same_weights, weights

METHODS = {
    "fax": ("AlphaScheduler", "FaXDataModule", {"focus": "torch.neg"}),
    "selmix": ("SelMixFineTune", "SelMixDataModule", {"steps_per_epoch": 2}),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_wrapper_serves_either_trainer_whatever_it_wraps(method):
    def fitted(package, model, data):
        if method == "fax":
            callback, data = AlphaScheduler(), FaXDataModule(data, focus=focus.Hide(columns=0))
        else:
            callback = SelMixFineTune(offsets=False, restore_best=False, verbose=False)
            data = SelMixDataModule(data, steps_per_epoch=2)
        trainer_of(package, callback, max_epochs=1).fit(model, data)
        return weights(model)

    expected = fitted(lightning.pytorch, Net(), Data())
    assert same_weights(fitted(pytorch_lightning, OldNet(), OldData()), expected)
    assert same_weights(fitted(pytorch_lightning, OldNet(), Data()), expected)


def test_a_missing_validation_loader_is_missing_in_either_package():
    run = trainer_of(pytorch_lightning, AlphaScheduler(), max_epochs=1)
    run.fit(OldNet(), FaXDataModule.from_loaders(Data().train_dataloader(), focus=abs))
    assert run.global_step == 10


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("package", "model", "data"),
    [("lightning.pytorch", Net, Data), ("pytorch_lightning", OldNet, OldData)],
)
def test_a_stock_command_line_takes_the_callback_alone_or_the_wrapper(
    package, model, data, method
):
    callback, wrapper, options = METHODS[method]
    base = {"class_path": f"{data.__module__}.{data.__name__}"}
    wrapped = {"class_path": f"lightning_fax.{wrapper}", "init_args": {"base": base, **options}}
    results = []
    for section, own_options in ((base, options), (wrapped, {})):
        entry = {"class_path": f"lightning_fax.{callback}", "init_args": own_options}
        config = {"trainer": {**QUIET, "max_epochs": 1, "callbacks": [entry]}, "data": section}
        cli = importlib.import_module(f"{package}.cli").LightningCLI(
            model,
            save_config_callback=None,
            seed_everything_default=0,
            args=["fit", f"--config={json.dumps(config)}"],
        )
        results.append(weights(cli.model))
    assert same_weights(*results)
    assert not same_weights(results[0], weights(Net()))


def test_compare_takes_the_old_packages_module_data_and_trainer():
    model, data = OldNet(), OldData()
    found = compare(model, data, methods="offsets", trainer=trainer_of(pytorch_lightning))
    expected = confusion_of(model, data.rows.val_set)
    assert found.validation["as_is"].confusion.tolist() == expected.tolist()


def test_the_old_name_still_silences_lightning(caplog):
    with caplog.at_level(logging.ERROR, logger="pytorch_lightning"):
        caplog.handler.setLevel(logging.INFO)
        rank_zero_info("chatter")
    assert "chatter" not in caplog.text
