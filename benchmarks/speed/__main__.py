"""Measure speed and memory. `--only` picks the tables or the rows whose name holds some text.

With `--accelerator gpu`, this measures the aims for a GPU in place of the tables for a CPU.
"""

from benchmarks._runs import arguments
from benchmarks.speed import (
    cached_head,
    classify,
    compare,
    gain,
    gpu,
    many_classes,
    remedies,
    scaling,
    steps,
)

args = arguments(__doc__, seeds=[0])
if args.accelerator == "cpu":
    # `compare` goes first and `many_classes` last, since both read the memory of this process.
    for part in (compare, steps, remedies, cached_head, gain, scaling, classify, many_classes):
        part.measure(args)
else:
    gpu.measure(args)
