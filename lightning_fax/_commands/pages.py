"""What the commands that write a page share: its options, the facts at its top, and the warnings that it repeats."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning_fax
from lightning_fax._commands.job import JOB_OPTIONS, Job
from lightning_fax._commands.usage import Option
from lightning_fax._render.page import Page, html
from lightning_fax._scoring.cautions import FewSamplesWarning
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import AnyPath, atomic_write, check_output, check_place
from lightning_fax._util.text import show
from lightning_fax.recipes._image_data import ImageData

TOKENIZER = Option(
    "--tokenizer",
    type=str | None,
    metavar="NAME",
    help="The name or folder of a Hugging Face tokenizer, which turns token ids into text. "
    "Default: the data's or the model's own.",
)


def page_options(default_file: str) -> list[Option]:
    """Return the options of a job that writes a page."""
    return [
        *JOB_OPTIONS,
        Option(
            "--out",
            default=default_file,
            metavar="FILE",
            help=f"The HTML page to write. Default: {default_file}.",
        ),
        Option(
            "--thumbnails",
            type=bool,
            default=True,
            metavar="false",
            help="Set it to false to leave every image and text of the data off the page.",
        ),
    ]


def check_page(job: Job) -> Path:
    """Return the file that `--out` names, if a page may be written there."""
    target = check_place(job.config["out"], job.config.inputs)
    if target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"`--out` is a web page, so {job.config['out']} must end in .html.")
    return check_output(job.config["out"])


def facts_of(job: Job) -> dict[str, str]:
    """Return the facts at the top of a page: the files, the model and the data that it describes."""
    config = job.config
    facts = {"Checkpoint": config["ckpt_path"]}
    if config.files:
        facts["Config"] = ", ".join(map(os.path.relpath, config.files))
    facts["Model"] = type(job.model).__name__
    if config.datamodule is not None:
        facts["Data"] = type(job.source.base).__name__
    for key, path in config.possible_paths("data").items():
        if os.path.exists(os.path.expanduser(path)):
            facts[f"Data's {key.rpartition('.')[2]}"] = path
    if isinstance(job.source.base, ImageData):
        for split, sentence in job.source.base.left_out.items():
            facts[f"Left out of {split}"] = sentence
    return facts


def save_page(job: Job, page: Page, warned: Sequence[str]) -> None:
    """Write a page to `--out`, with the job's facts and the warnings that it gave."""
    page = dataclasses.replace(
        page, facts={**facts_of(job), **page.facts}, warnings=[*page.warnings, *warned]
    )
    save_text(job, job.config["out"], html(page))
    show(f"Saved {job.config['out']}")


def save_text(job: Job, path: AnyPath, text: str) -> None:
    """Write a result's file, unless it is one of the job's inputs."""
    with atomic_write(path, job.config.inputs) as draft:
        draft.write_text(text, "utf-8", "backslashreplace", newline="")


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Yield a list that fills with this package's warnings, since whoever reads the page must see them too.

    The console still shows them.
    """
    warned: list[str] = []
    package = Path(lightning_fax.__file__).parent
    show_warning = warnings.showwarning

    def note(message: Any, category: Any, filename: str, *args: Any, **kwargs: Any) -> None:
        if category is UserWarning and Path(filename).is_relative_to(package):
            warned.append(str(message))
        show_warning(message, category, filename, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning, module="lightning_fax")
        warnings.filterwarnings("ignore", category=FewSamplesWarning)  # the tables say so
        warnings.showwarning = note
        yield warned
