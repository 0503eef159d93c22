"""HAM10000 from its folder to the report, by the commands alone. The scores are read from what they print."""

import argparse
import os
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks._runs import arguments, cell

CONFIG = Path(__file__).parent.parent / "configs/ham10000.yaml"
PLAIN = "runs/ham10000/plain.ckpt"
FLOOR = ["--objective", "accuracy", "--require", "recall[melanoma]>=0.9", "--thumbnails", "false"]
ROWS = {
    "As trained": None,
    "`compare`": [],
    "`compare --methods offsets`": ["--methods", "offsets"],
    "`compare --confidence 0.95`": ["--confidence", "0.95"],
}
_FLOORS_BROKEN = 3


def command(data: Path, work: Path, accelerator: str, *words: str) -> str:
    places = ["--data.images", data / "images", "--data.table", data / "HAM10000_metadata.csv"]
    line = [sys.executable, "-m", "lightning_fax", *words, "--config", CONFIG, *places]
    done = subprocess.run([*line, "--trainer.accelerator", accelerator], cwd=work, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if done.returncode != _FLOORS_BROKEN:
        done.check_returncode()
    return done.stdout


@cache
def train(data: Path, work: Path, accelerator: str) -> None:
    work.mkdir(parents=True, exist_ok=True)
    command(data, work, accelerator, "fit", *["--ckpt_path", PLAIN] * (work / PLAIN).exists())


def scores(args: argparse.Namespace, options: list[str] | None) -> dict[str, Any]:
    setting = (Path(args.data, "ham10000").resolve(), args.work, args.accelerator)
    train(*setting)
    checkpoint, remedy = PLAIN, "as_is"
    if options is not None:
        name = "_".join(["tuned", *options[1:]])
        checkpoint = f"{name}.ckpt"
        outputs = ["--out", f"{name}.html", "--save", checkpoint]
        printed = command(*setting, "compare", "--ckpt_path", PLAIN, *FLOOR, *options, *outputs)
        (remedy,) = re.findall(r"data: (\w+) is best", printed)
    printed = command(*setting, "report", "--ckpt_path", checkpoint, *FLOOR, "--split", "test")
    return {"remedy": remedy, **read_report(printed)}


def read_report(printed: str) -> dict[str, Any]:
    """The first lines that fit are those on all the test data. Groups come after them."""
    melanoma = re.findall(r"^melanoma +(\S+) +(\S+) to (\S+) +(\S+) .* (\d+)$", printed, re.MULTILINE)[0]
    recall, low, high, precision, support = map(float, melanoma)
    mean_recall, accuracy = re.findall(r"^mean recall (\S+), .*?accuracy ([\d.]*\d)", printed, re.MULTILINE)[0]
    return {
        "accuracy": float(accuracy),
        "mean_recall": float(mean_recall),
        "melanomas": int(support),
        "recall": recall,
        "recall_low": low,
        "recall_high": high,
        "precision": precision,
    }


if __name__ == "__main__":
    args = arguments(__doc__)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    for row, options in ROWS.items():
        cell(args, "ham10000_commands", row, 0, yaml.safe_load(CONFIG.read_text()), partial(scores, args, options))
