"""Find what a checkpoint relies on, where it fails, and which labels and splits look wrong. Write it as a page."""

import json
from collections.abc import Sequence
from pathlib import Path

from lightning_fax._audit.audit import DEFAULT_MAX_ROWS, DEFAULT_MAX_SAMPLES, audit_runner
from lightning_fax._commands import pages
from lightning_fax._commands.job import Job
from lightning_fax._commands.new_folder import NewFolder, list_sample
from lightning_fax._commands.usage import Command, Option
from lightning_fax._render import audit as render
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import check_output
from lightning_fax._util.own_files import AUDIT, SUSPECT_LABELS
from lightning_fax._util.text import show
from lightning_fax.focus._combined import AnyFocus

_COMMAND = Command(
    "audit",
    __doc__,
    "lightning-fax audit --config train.yaml --ckpt_path trained.ckpt --out audit.html",
    [
        *pages.page_options("audit.html"),
        Option(
            "--new_data",
            type=str | None,
            metavar="FOLDER",
            help="Unlabelled images from where the model will be used. The audit says whether "
            "they differ from the validation data, and lists a sample to label.",
        ),
        pages.TOKENIZER,
        Option(
            "--column_names",
            type=list[str] | None,
            metavar="[A,B]",
            help="For tables: the name of each column.",
        ),
        Option(
            "--parts",
            type=dict[str, AnyFocus] | None,
            metavar="PARTS",
            help="Further parts to measure, each a name and the focus that hides it, such as "
            '"{the logo: {class_path: Hide, init_args: {region: [0, 0, 8, 8]}}}".',
        ),
        Option(
            "--max_rows",
            type=int,
            default=DEFAULT_MAX_ROWS,
            metavar="N",
            help=f"The most altered samples to run the model on. Default: {DEFAULT_MAX_ROWS}.",
        ),
        Option(
            "--max_samples",
            type=int,
            default=DEFAULT_MAX_SAMPLES,
            metavar="N",
            help=f"The most samples to read from each split. Default: {DEFAULT_MAX_SAMPLES}.",
        ),
    ],
)


def main(arguments: Sequence[str]) -> None:
    job = Job(_COMMAND, arguments)
    config = job.config
    pages.check_page(job)
    page_file = Path(config["out"])
    labels_file = page_file.with_name(f"{page_file.stem}-labels.csv")
    json_file = page_file.with_name(f"{page_file.stem}-findings.json")
    check_output(labels_file, config.inputs, SUSPECT_LABELS)
    check_output(json_file, config.inputs, AUDIT)
    folder = None if config["new_data"] is None else NewFolder(config["new_data"])

    with pages.noting_warnings() as warned:
        if job.restore("val") is None:
            raise UsageError(
                "An audit needs validation data. Add it to the config's `data` section."
            )
        if folder:
            folder.prepare_like(job)
        # The data is set up once more, since its `setup` may follow the checkpoint's state.
        job.new_source()
        found = audit_runner(
            job.runner,
            new_data=folder,
            tokenizer=config["tokenizer"],
            column_names=config["column_names"],
            parts=config["parts"],
            max_rows=config["max_rows"],
            max_samples=config["max_samples"],
            examples=config["thumbnails"],
        )

    if folder and found.shift:
        found.shift.details.update(list_sample(job, folder, page_file))
    show(render.text(found, labels_file.name))
    title = f"Audit of {Path(config['ckpt_path']).name}"
    page = render.html(found, title, pages.facts_of(job), warned, labels_file.name)
    pages.save_text(job, page_file, page)
    pages.save_text(job, labels_file, render.labels_csv(found))
    pages.save_text(job, json_file, json.dumps(found.to_dict()))
    show(
        f"\nSaved {page_file}, the suspect labels as {labels_file}, and all findings as "
        f"{json_file}"
    )
