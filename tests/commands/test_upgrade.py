"""`lightning-fax upgrade`. The tests in `tests/stored/` check that each kind of result comes out whole."""

import pickle
import pickletools
import shutil
from pathlib import Path

import pytest
import torch

from tests.commands.running import run
from tests.support import ROOT

STORED = ROOT / "tests/stored/release-3"


def test_the_original_is_kept_each_time_and_the_user_is_warned(capsys):
    shutil.copy(STORED / "scores-groups.pkl", "s.pkl")
    Path("s.pkl").chmod(0o600)
    assert not run("upgrade", "s.pkl")
    assert "can run any code" in capsys.readouterr().err
    first = Path("s.pkl").read_bytes()
    assert not run("upgrade", "s.pkl")
    assert Path("s.pkl.original").read_bytes() == (STORED / "scores-groups.pkl").read_bytes()
    assert Path("s.pkl.original1").read_bytes() == first
    assert pickle.loads(Path("s.pkl").read_bytes()) == pickle.loads(first)
    assert Path("s.pkl").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "name",
    [
        "scores-overlapping",
        "report-groups",
        "comparison-groups",
        "rule-features",
        "audit-table",
        "outputs-overlapping",
    ],
)
def test_a_result_pickles_under_its_public_name_alone(name):
    shutil.copy(STORED / f"{name}.pkl", "result.pkl")
    assert not run("upgrade", "result.pkl")
    texts = [str(text) for _, text, _ in pickletools.genops(Path("result.pkl").read_bytes())]
    assert "format_version" in texts
    assert [text for text in texts if text.startswith("lightning_fax._")] == []


def test_views_can_be_upgraded_twice():
    shutil.copy(STORED / "views.pkl", "views.pkl")
    printed = []
    for _ in range(2):
        assert not run("upgrade", "views.pkl")
        printed.append(str(pickle.loads(Path("views.pkl").read_bytes())))
    assert printed[0] == printed[1]


def test_a_checkpoint_keeps_all_that_it_held():
    shutil.copy(STORED / "selmix-best.ckpt", "best.ckpt")
    assert not run("upgrade", "best.ckpt")
    now, then = (torch.load(name) for name in ("best.ckpt", "best.ckpt.original"))
    assert repr(now) == repr(then)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((STORED / "used-fax.pkl").read_bytes(), "only serves to start a process"),
        ((STORED / "rule-logits.json").read_bytes(), "not a pickle"),
        ((STORED / "rule-logits.pkl").read_bytes()[:200], "damaged"),
        (b"cmy_project.models\nNet\n.", "your own modules"),
        (pickle.dumps(1) + pickle.dumps(2), "several pickles"),
    ],
    ids=["callback", "json", "cut", "own class", "two"],
)
def test_a_file_that_cannot_be_upgraded_stays_as_it_is(content, cause, capsys):
    Path("old.pkl").write_bytes(content)
    assert cause in f"{run('upgrade', 'old.pkl')}{capsys.readouterr().err}"
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == {"old.pkl": content}
