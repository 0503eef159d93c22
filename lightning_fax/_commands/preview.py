"""Draw what a FaX config shows the model as alpha grows."""

from collections.abc import Sequence

from lightning_fax._commands.config import Config
from lightning_fax._commands.usage import Command, Option
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write
from lightning_fax._util.text import show

_COMMAND = Command(
    "preview",
    __doc__,
    "lightning-fax preview --config fax.yaml --out preview.png",
    [
        Option(
            "--out",
            default="fax-preview.png",
            metavar="FILE",
            help="The figure to write. Default: fax-preview.png.",
        )
    ],
)


def main(arguments: Sequence[str]) -> None:
    config = Config(_COMMAND, arguments)
    try:
        from lightning_fax import plots
        from lightning_fax.plots import _style
    except ImportError as error:  # its message names the extra to install
        raise UsageError(str(error)) from error
    with atomic_write(config["out"], config.inputs) as draft:
        figure = plots.samples(config.datamodule, model=config.model)
        suffix = draft.suffix[1:].lower() or "png"
        formats = _style.FORMATS
        if suffix not in formats:
            raise UsageError(
                f"The suffix of `--out` gives the format. Choose one of: {', '.join(formats)}."
            )
        _style.save(figure, draft, suffix, dpi=150)
    show(f"Saved {config['out']}")
