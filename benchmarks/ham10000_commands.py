"""The manual's HAM10000 example, by the commands alone. The scores are read from the page that `compare` writes."""

import argparse
import html
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks._runs import arguments, cell

CONFIG = Path(__file__).parent.parent / "configs/ham10000.yaml"
PLAIN = "runs/ham10000/plain.ckpt"
OPTIONS = [
    "--objective",
    "mean_recall",
    "--require",
    "recall[melanoma]>=0.8",
    "--confidence",
    "0.95",
]
_NOT_MET = 3


def command(args: argparse.Namespace, seed: int, *words: str) -> None:
    """The seed draws the split and the training."""
    data = Path(args.data, "ham10000").resolve()
    settings = [
        "--data.images",
        data / "images",
        "--data.table",
        data / "HAM10000_metadata.csv",
        "--data.seed",
        seed,
    ]
    settings += ["--seed_everything", seed, "--trainer.accelerator", args.accelerator]
    line = [sys.executable, "-m", "lightning_fax", *words, "--config", CONFIG, *settings]
    done = subprocess.run(list(map(str, line)), cwd=args.work / f"seed-{seed}")
    if done.returncode != _NOT_MET:
        done.check_returncode()


def run(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    (folder := args.work / f"seed-{seed}").mkdir(parents=True, exist_ok=True)
    if not (folder / PLAIN).exists():
        command(args, seed, "fit")
    command(
        args,
        seed,
        "compare",
        "--ckpt_path",
        PLAIN,
        *OPTIONS,
        "--thumbnails",
        "false",
        "--save",
        "tuned.ckpt",
    )
    page = (folder / "report.html").read_text("utf-8")
    (summary,) = re.findall(r'<p class="summary">(.*?)</p>', page, re.DOTALL)
    (classes,) = re.findall(r'<section id="classes">(.*?)</section>', page, re.DOTALL)
    rows = [
        re.findall(r"<t[hd].*?>(.*?)</t[hd]>", row, re.DOTALL)
        for row in re.findall(r"<tr>(.*?)</tr>", classes, re.DOTALL)[1:]
    ]
    cells = [[re.sub(r"<.*?>|,", "", text) for text in row] for row in rows]
    return {
        "remedy": summary.removeprefix("The best method is ").split()[0],
        "summary": html.unescape(summary),
        "classes": {
            name: {"samples": int(n), "before": float(a), "after": float(b)}
            for name, a, b, *_, n in cells
        },
    }


if __name__ == "__main__":
    args = arguments(__doc__)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    for seed in args.seeds:
        settings = {**yaml.safe_load(CONFIG.read_text()), "options": OPTIONS}
        cell(args, "ham10000_commands", "`compare`", seed, settings, partial(run, args, seed))
