"""Draw what a FaX config shows the model as alpha grows."""

from collections.abc import Sequence

from lightning_fax._commands.configured import ConfiguredCommand
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write
from lightning_fax._util.text import show


class _Preview(ConfiguredCommand):
    def add_own_arguments(self) -> None:
        self.add_own(
            "--out",
            metavar="FILE",
            default="fax-preview.png",
            help="The figure to write. Default: fax-preview.png.",
        )
        self.parser.add_argument(
            "--ckpt_path", type=str | None
        )  # so that a config for `test` works here


def main(arguments: Sequence[str]) -> None:
    cli = _Preview(
        "preview", __doc__, "lightning-fax preview --config fax.yaml --out preview.png", arguments
    )
    try:
        from lightning_fax import plots
    except ImportError as error:
        raise UsageError(str(error)) from error
    with atomic_write(cli.config["out"], cli.files_read) as draft:
        figure, suffix = (
            plots.samples(cli.datamodule, model=cli.model),
            draft.suffix[1:].lower() or "png",
        )
        if suffix not in (formats := figure.canvas.get_supported_filetypes()):
            raise UsageError(
                f"The suffix of `--out` gives the format. Choose one of: {', '.join(formats)}."
            )
        figure.savefig(draft, format=suffix, dpi=150)
    show(f"Saved {cli.config['out']}")
