"""The peak memory of `lightning-fax classify` on a flat folder of 1,000 and of 100,000 images. It needs Linux."""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from PIL import Image

from benchmarks._runs import cell, quiet_trainer
from lightning_fax.recipes import ImageClassifier, ImageFolders

SETTINGS = {"architecture": "timm/lcnet_035", "image_size": 32, "classes": 100}


def checkpoint(args: argparse.Namespace, folder: Path) -> Path:
    for label in range(SETTINGS["classes"]):
        (folder / f"train/class {label}").mkdir(parents=True)
        Image.effect_noise((48, 36), label + 1).save(folder / f"train/class {label}/0.jpg")
    data = ImageFolders(
        str(folder / "train"), image_size=SETTINGS["image_size"], val_share=0, test_share=0
    )
    trainer = quiet_trainer(args, max_epochs=1, limit_val_batches=0)
    trainer.fit(ImageClassifier(SETTINGS["architecture"], pretrained=False), data)
    trainer.save_checkpoint(folder / "model.ckpt")
    return folder / "model.ckpt"


def run(args: argparse.Namespace, files: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trained, photo = checkpoint(args, folder), (folder / "train/class 50/0.jpg").read_bytes()
        (folder / "new").mkdir()
        for index in range(files):
            (folder / f"new/IMG_{index:07}.jpg").write_bytes(photo)
        command = [
            "classify",
            trained,
            folder / "new",
            "--out",
            folder / "out.csv",
            "--accelerator",
            args.accelerator,
        ]
        environment, peak = {**os.environ, "OMP_NUM_THREADS": str(args.threads)}, 0
        process = psutil.Popen([sys.executable, "-m", "lightning_fax", *command], env=environment)
        while process.poll() is None:
            memory, seconds = process.memory_info(), sum(process.cpu_times()[:2])
            peak = max(
                peak, memory.rss - memory.shared
            )  # the libraries' pages come and go by a hundred megabytes
            time.sleep(0.05)
        with (folder / "out.csv").open(encoding="utf-8") as table:
            return {"rows": sum(1 for _ in table) - 1, "peak_mb": peak / 1e6, "seconds": seconds}


def measure(args: argparse.Namespace) -> None:
    for files in (1_000, 100_000):
        cell(args, "classify_memory", f"{files:,} files", 0, SETTINGS, partial(run, args, files))
