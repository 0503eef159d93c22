import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from lightning_fax import Audit
from tests import letter_tokenizers
from tests.audit.test_audit import sentences
from tests.commands.running import run, write_config
from tests.render.reading import Read
from tests.support import Data


class Posts(Data):
    """Class 1 has the word "zebra". The first validation post has it too, and is labelled 0."""

    def __init__(self):
        torch.manual_seed(0)
        texts, labels = zip(*sentences(200, ("", "zebra")), strict=True)
        texts = [*texts[:100], "a zebra in a hat", *texts[101:]]
        ids = letter_tokenizers.word_pieces()(texts, padding=True, return_tensors="pt")[
            "input_ids"
        ]
        super().__init__(*map(TensorDataset, ids.chunk(2), torch.tensor(labels).chunk(2)), 50)


class FindsZ(LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 2)
        self.head.load_state_dict(
            {"weight": torch.tensor([[0.0], [4.0]]), "bias": torch.tensor([2.0, 0.0])}
        )

    def forward(self, ids):
        return self.head((ids == 30).any(1, keepdim=True).float())

    def training_step(self, batch):
        Path("agreement").write_text(
            str(float((self(batch[0]).argmax(1) == batch[1]).float().mean()))
        )
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def command(name, *options):
    write_config(f"{__name__}.FindsZ", f"{__name__}.Posts")
    torch.save(FindsZ().state_dict(), "net.ckpt")
    letter_tokenizers.word_pieces().save_pretrained(Path("letters").resolve())
    return run(name, "--config", "run.yaml", "--ckpt_path", "net.ckpt", *options)


@pytest.mark.slow
def test_the_printed_focus_goes_straight_into_a_fit(capsys):
    assert command("audit", "--tokenizer", "letters", "--max_rows", 2500) == 0
    printed, page = capsys.readouterr().out, Read("audit.html")
    assert (
        'relies on the word "zebra"' in printed
        and "FaXDataModule" not in printed + page.text["findings"]
    )
    section = re.search(r"^fax:\n(?: .*\n)+", printed, re.MULTILINE)[0]
    assert yaml.safe_load(section)["fax"]["focus"]["init_args"]["focus"]["init_args"]["words"] == [
        "zebra"
    ]
    assert section in page.text["findings"] and "zebra" in page.text["parts"]
    assert Audit.from_dict(json.loads(Path("audit-findings.json").read_text())).parts[0].suspect
    assert (
        Path("audit-labels.csv")
        .read_text("utf-8-sig")
        .startswith("split,index,file,given,suggested")
    )
    Path("fax.yaml").write_text(section)
    assert run("fit", "--config", "run.yaml", "--config", "fax.yaml") == 0
    assert float(Path("agreement").read_text()) < 0.75


def test_own_parts_and_a_page_without_the_data():
    own = "{the start: {class_path: Hide, init_args: {columns: [0, 1, 2]}}}"
    assert (
        command(
            "audit",
            "--parts",
            own,
            "--max_rows",
            2500,
            "--thumbnails",
            "false",
            "--out",
            "a/b.html",
        )
        == 0
    )
    page = Read("a/b.html")
    assert "the start" in page.text["parts"] and "blockquote" not in dict(page.elements)
    assert sorted(file.name for file in Path("a").iterdir()) == [
        "b-findings.json",
        "b-labels.csv",
        "b.html",
    ]


def test_the_report_shows_its_worst_mistakes_as_texts():
    assert command("report", "--tokenizer", "letters") == 0
    assert Read("report.html").column("mistakes", "Predicted") == {"a zebra in a hat": "class 1"}
    assert command("report", "--tokenizer", "letters", "--thumbnails", "false") == 0
    assert list(Read("report.html").column("mistakes", "Predicted")) == ["sample 0"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "audit.csv"], "must end in .html"),
        (["--tokenizer", "./no/such/folder"], "could not be loaded"),
    ],
)
def test_a_mistake_gets_one_line(options, cause):
    message = command("audit", *options)
    assert cause in message and "\n" not in message and not Path("audit.html").exists()
