"""The worked example of docs/new-data.md, by the commands alone: from follow-up nevi to a clinic that biopsies them."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from benchmarks._runs import arguments, cell

SETTINGS = {
    "followed_nevi": 1200,
    "clinic_images": 1500,
    "image_size": 64,
    "epochs": 2,
    "requirement": "recall[melanoma]>=0.7",
}
_NOT_MET = 3


def prepare(args: argparse.Namespace, folder: Path, seed: int) -> pd.Series:
    """Write the config, its table and the clinic's folder. Return the diagnoses of the clinic's images.

    Each source gets half of the melanomas, by lesion. The clinic has one image of each lesion.
    """
    data = Path(args.data, "ham10000").resolve()
    table = pd.read_csv(data / "HAM10000_metadata.csv").sample(frac=1, random_state=seed)
    table["label"] = table.dx.map({"mel": "melanoma", "nv": "nevus"})
    table["file"] = table.image_id + ".jpg"
    melanomas = table[table.dx == "mel"]
    is_known = melanomas.lesion_id.isin(melanomas.lesion_id.unique()[::2])
    followed, biopsied = (
        table[(table.dx == "nv") & (table.dx_type == kind)] for kind in ("follow_up", "histo")
    )
    known = pd.concat([melanomas[is_known], followed[: SETTINGS["followed_nevi"]]])
    clinic = pd.concat([melanomas[~is_known], biopsied]).drop_duplicates("lesion_id")
    clinic = clinic.sample(SETTINGS["clinic_images"], random_state=seed)

    (folder / "clinic").mkdir(parents=True, exist_ok=True)
    for file in clinic.file:
        shutil.copy(data / "images" / file, folder / "clinic")
    known[["file", "label", "lesion_id"]].to_csv(folder / "labels.csv", index=False)
    model = {"architecture": "timm/resnet18.a1_in1k", "optimizer": "adam", "lr": 0.001}
    images = {"images": str(data / "images"), "table": "labels.csv", "keep_together": "lesion_id"}
    images |= {"image_size": SETTINGS["image_size"], "val_share": 0.25, "test_share": 0.1}
    saving = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": ".", "filename": "plain"}}
    config = {
        "seed_everything": seed,
        "model": {
            "class_path": "lightning_fax.recipes.ImageClassifier",
            "init_args": model | {"weight_decay": 0, "milestones": [SETTINGS["epochs"] - 1]},
        },
        "data": {"class_path": "lightning_fax.recipes.ImageTable", "init_args": images},
        "trainer": {
            "max_epochs": SETTINGS["epochs"],
            "accelerator": args.accelerator,
            "enable_progress_bar": False,
            "callbacks": [saving],
        },
    }
    (folder / "train.yaml").write_text(yaml.safe_dump(config))
    return clinic.set_index("file").label


def command(folder: Path, line: str) -> str:
    """Run a command, and return what it printed. That is also kept in the folder's log."""
    words = [sys.executable, "-m", "lightning_fax", *shlex.split(line)[1:]]
    done = subprocess.run(words, cwd=folder, stdout=subprocess.PIPE, text=True)
    with (folder / "log.txt").open("a", encoding="utf-8") as log:
        log.write(f"$ {line}\n{done.stdout}\n")
    if done.returncode != _NOT_MET:
        done.check_returncode()
    return " ".join(done.stdout.split())


def recalls(folder: Path, checkpoint: str, truth: pd.Series) -> dict[str, float]:
    """Return each class's recall on some of the clinic's images. A referred case counts by its class."""
    command(folder, f"lightning-fax classify {checkpoint} clinic --out predicted.csv")
    table = pd.read_csv(folder / "predicted.csv", encoding="utf-8-sig")
    predicted = table.set_index(table.file.map(os.path.basename))
    is_right = predicted["class"][truth.index] == truth
    return is_right.groupby(truth).mean().to_dict()


def run(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    folder = args.work / f"new-data-{seed}"
    diagnoses = prepare(args, folder, seed)
    if not (folder / "plain.ckpt").exists():
        command(folder, "lightning-fax fit --config train.yaml")
    (folder / "audit-to-label.csv").unlink(missing_ok=True)
    command(
        folder,
        "lightning-fax audit --config train.yaml --ckpt_path plain.ckpt --new_data clinic "
        "--max_rows 5000",
    )
    found = json.loads((folder / "audit-findings.json").read_text("utf-8"))
    shift = found["shift"]

    # The published diagnoses stand for the labels that the clinic would give.
    sample = pd.read_csv(folder / "audit-to-label.csv", encoding="utf-8-sig")
    sample["label"] = sample.file.map(diagnoses)
    sample.to_csv(folder / "audit-to-label.csv", index=False)
    others = diagnoses.drop(sample.file)

    result = {
        "validation": found["scores"]["validation"]["mean_recall"],
        "differs": shift["differs"] and "frequencies" not in shift["details"],
        "auc": shift["auc"],
        "plain": recalls(folder, "plain.ckpt", others),
    }
    requirement = f" --require '{SETTINGS['requirement']}'"
    for name, options in {"printed": "", "required": requirement}.items():
        printed = command(folder, shift["details"]["adapting"] + options)
        estimate = re.search(r"expect .*? of about (\d\.\d+)", printed)
        result[name] = {
            "estimate": estimate and float(estimate[1]),
            "holds": "The requirement holds" in printed,
            **recalls(folder, "adapted.ckpt", others),
        }
    return result


if __name__ == "__main__":
    args = arguments(__doc__)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    for seed in args.seeds:
        cell(args, "new_data_commands", "HAM10000", seed, SETTINGS, partial(run, args, seed))
