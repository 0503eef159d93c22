"""The configs in the manual's page on projects, which are for other programs than ours."""

import pkgutil
import re
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from tests.commands.running import run
from tests.support import ROOT, Seen, trainer
from tests.test_docs import Images, Model

PAGE = (ROOT / "docs/projects.md").read_text("utf-8")
FILES = dict(re.findall(r'```yaml title="(.*?)"\n(.*?)```', PAGE, re.DOTALL))


def instantiate(node):
    """Build what Hydra would."""
    if not isinstance(node, dict):
        return node
    kind = pkgutil.resolve_name(node.pop("_target_"))
    return kind(**{name: instantiate(value) for name, value in node.items()})


def test_the_readme_shows_the_configs_that_run_here():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert FILES["fax.yaml"] in readme
    assert FILES["selmix.yaml"] in readme


def test_the_config_for_hydra_hides_its_region():
    callback = instantiate(yaml.safe_load(FILES["callbacks/fax.yaml"])["fax"])
    trainer(callback, seen := Seen()).fit(Model(), Images())
    assert not seen.inputs(epoch=0)[:, :, :4, :4].any()


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.parametrize("name", ["fax.yaml", "selmix.yaml"])
@pytest.mark.slow
def test_the_configs_run_in_a_stock_cli(name):
    torch.save(Model().state_dict(), "trained.ckpt")
    Path(name).write_text(FILES[name])
    options = ["--trainer.max_epochs=2", "--trainer.accelerator=cpu"]
    options += ["--model=tests.test_docs.Model", "--data=tests.test_docs.Images"]
    cli = LightningCLI(args=["fit", f"--config={name}", *options])
    assert any(key.startswith(("fax/", "selmix/")) for key in cli.trainer.callback_metrics)

    saved = f"--config={cli.trainer.log_dir}/config.yaml"
    assert (
        run("report", saved, f"--ckpt_path={cli.trainer.checkpoint_callback.best_model_path}") == 0
    )
