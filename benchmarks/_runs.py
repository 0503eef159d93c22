"""Running the cells of a table, one line of JSON each, so that an interrupted table goes on where it stopped."""

import argparse
import json
import logging
import os
import platform
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.utilities.warnings import PossibleUserWarning

RESULTS = Path(__file__).parent / "results"
FORMAT_VERSION = 1


def arguments(description: str | None, seeds: Iterable[int] = (0, 1, 2)) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", default="data", help="where data sets are, or are downloaded to")
    parser.add_argument(
        "--work", type=Path, default=Path("runs/benchmarks"), help="for checkpoints and features"
    )
    parser.add_argument(
        "--results", type=Path, default=RESULTS, help="an empty folder reruns everything"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=list(seeds))
    parser.add_argument(
        "--only", default="", help="run only the tables or rows whose name holds this text"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--accelerator", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    return args


def quiet_trainer(args: argparse.Namespace, **options: Any) -> Trainer:
    silent = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    return Trainer(accelerator=args.accelerator, devices=1, **{**silent, **options})


def read(table: str, folder: Path = RESULTS) -> list[dict[str, Any]]:
    path = folder / f"{table}.jsonl"
    return (
        [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        if path.exists()
        else []
    )


def cell(
    args: argparse.Namespace,
    table: str,
    row: str,
    seed: int,
    settings: dict[str, Any],
    run: Callable[[], dict[str, Any]],
) -> None:
    """Call ``run`` and store the scores that it returns, unless they are stored for these settings already."""
    identity = json.loads(json.dumps({"row": row, "seed": seed, "settings": settings}))
    if args.only not in f"{table} {row}" or any(
        identity.items() <= line.items() for line in read(table, args.results)
    ):
        return
    seed_everything(seed, verbose=False)
    start = time.process_time()
    scores = run()
    line = {
        **identity,
        "scores": scores,
        "cpu_seconds": round(time.process_time() - start),
        "hardware": _hardware(args),
    }
    args.results.mkdir(parents=True, exist_ok=True)
    with (args.results / f"{table}.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **line}) + "\n")
    print(f"{table} | {row} | seed {seed} | {scores}", flush=True)


def _hardware(args: argparse.Namespace) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    names = (
        [line for line in info.read_text().splitlines() if line.startswith("model name")]
        if info.exists()
        else []
    )
    return {
        "cpu": names[0].partition(":")[2].strip() if names else platform.processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if args.accelerator in ("gpu", "cuda") else None,
        "torch": torch.__version__,
        "lightning": lightning.__version__,
    }
