"""Find what a checkpoint relies on, where it fails, and which labels and splits look wrong. Write it as a page."""

import json
from collections.abc import Sequence
from pathlib import Path

from lightning_fax._audit.audit import DEFAULT_MAX_SAMPLES, audit
from lightning_fax._audit.swaps import DEFAULT_MAX_ROWS
from lightning_fax._commands.assessment import PageCommand
from lightning_fax._commands.cautions import noting_warnings
from lightning_fax._commands.evidence import TOKENIZER_HELP
from lightning_fax._render import audit_text
from lightning_fax._render.page import audit_page
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write, check_output
from lightning_fax._util.text import show
from lightning_fax.focus._combined import AnyFocus

_EXAMPLE = "lightning-fax audit --config train.yaml --ckpt_path trained.ckpt --out audit.html"


class _Audit(PageCommand):
    default_page = "audit.html"

    def add_own_arguments(self) -> None:
        super().add_own_arguments()
        add = self.add_own
        add("--tokenizer", type=str | None, metavar="NAME", help=TOKENIZER_HELP)
        add(
            "--column_names",
            type=list[str] | None,
            metavar="[A,B]",
            help="For tables: the name of each column.",
        )
        add(
            "--parts",
            type=dict[str, AnyFocus] | None,
            metavar="PARTS",
            help="Further parts to measure, each a name and the focus that hides it, such as "
            '"{the logo: {class_path: Hide, init_args: {region: [0, 0, 8, 8]}}}".',
        )
        add(
            "--max_rows",
            type=int,
            default=DEFAULT_MAX_ROWS,
            metavar="N",
            help=f"The most altered samples to run the model on. Default: {DEFAULT_MAX_ROWS}.",
        )
        add(
            "--max_samples",
            type=int,
            default=DEFAULT_MAX_SAMPLES,
            metavar="N",
            help=f"The most samples to read from each split. Default: {DEFAULT_MAX_SAMPLES}.",
        )


def main(arguments: Sequence[str]) -> None:
    cli = _Audit("audit", __doc__, _EXAMPLE, arguments)
    page = Path(cli.config["out"])
    labels_file, json_file = (
        page.with_name(f"{page.stem}-labels.csv"),
        page.with_name(f"{page.stem}-findings.json"),
    )
    for path in (labels_file, json_file):
        check_output(path, cli.inputs)
    if not cli.has("val"):
        raise UsageError("An audit needs validation data. Add it to the config's `data` section.")
    with noting_warnings() as cautions:
        cli.restore("val")
        options = {
            name: cli.config[name]
            for name in ("tokenizer", "column_names", "max_rows", "max_samples")
        }
        options.update(parts=cli.config_init["parts"], examples=cli.config["thumbnails"])
        found = audit(cli.model, cli.data, trainer=cli.trainer, **options).to_dict()
    show(audit_text.summary(found, labels_file.name))
    title = f"Audit of {Path(cli.config['ckpt_path']).name}"
    files = {
        page: audit_page.render(
            found, title, cli.sources(), [*dict.fromkeys(cautions)], labels_file.name
        ),
        labels_file: audit_text.labels_csv(found),
        json_file: json.dumps(found),
    }
    for path, text in files.items():
        with atomic_write(path, cli.inputs) as draft:
            draft.write_text(text, "utf-8", "backslashreplace", newline="")
    show(f"\nSaved {page}, the suspect labels as {labels_file}, and all findings as {json_file}")
