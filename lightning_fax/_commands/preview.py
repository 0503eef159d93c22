"""Draw what a FaX config shows the model as alpha grows."""

from collections.abc import Sequence

from lightning.pytorch.cli import LightningArgumentParser

from lightning_fax._commands.configured import ConfiguredCommand
from lightning_fax._core.checks import UsageError
from lightning_fax._core.tables import show


class _Preview(ConfiguredCommand):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", default="fax-preview.png", help="Where to save the figure.")
        parser.add_argument("--ckpt_path", type=str | None, help="Ignored, so that a config for `fit` works here.")


def main(arguments: Sequence[str]) -> None:
    cli = _Preview("preview", __doc__, "lightning-fax preview --config fax.yaml --out preview.png", arguments)
    try:
        from lightning_fax import plots
    except ImportError as error:
        raise UsageError(str(error)) from error
    plots.samples(cli.datamodule, model=cli.model).savefig(cli.config["out"], dpi=150)
    show(f"Saved {cli.config['out']}")
