"""Write a trained classifier as ONNX (.onnx) or as a torch.export program (.pt2).

An ImageClassifier needs only its checkpoint. For a module of your own, add the config that trained it. The file takes
any number of rows, and carries its class names and its preprocessing as JSON. It is kept only if it gives the model's
own logits. With a checkpoint from `compare --save`, it can also give calibrated probabilities and the cases to refer.
"""

import importlib.util
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._commands import export_formats, trained
from lightning_fax._commands.checkpoint_command import CheckpointCommand
from lightning_fax._commands.errors import command_parser
from lightning_fax._commands.export_formats import Exported, Inputs
from lightning_fax._commands.own_module import find_network
from lightning_fax._compare.rule import Rule, rule_in
from lightning_fax._data.labels import class_names_of
from lightning_fax._data.outputs import as_logits
from lightning_fax._model.head import Shift
from lightning_fax._model.runner import running
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write, check_output
from lightning_fax._util.text import show

_EXAMPLE = (
    "lightning-fax export tuned.ckpt --out model.onnx\n"
    "  lightning-fax export --config train.yaml --ckpt_path tuned.ckpt --out model.pt2"
)
_FORMAT_VERSION = 3
_TOLERANCE = 1e-3  # of the largest logit, or of 1
_RESIZE_STEPS = {
    "crop": [
        "resize the shorter side to image_size, bilinear with antialiasing",
        "crop the centre square",
    ],
    "pad": [
        "resize the longer side to image_size, bilinear with antialiasing",
        "centre it on a black square",
    ],
    "squash": ["resize both sides to image_size, bilinear with antialiasing"],
}


@dataclass(frozen=True)
class _Exportable:
    """A network from tensors to logits, with some batches of its inputs and what its file should say of them."""

    network: nn.Module
    examples: list[Inputs]
    class_names: Sequence[str] | None
    preprocessing: dict[str, Any]
    rule: Rule | None
    multilabel: bool


class _Deciding(nn.Module):
    """Gives a network's logits, and a rule's calibrated probabilities and referrals for them."""

    def __init__(self, network: nn.Module, rule: Rule, example: Inputs) -> None:
        super().__init__()
        self.network, self._rule = network, rule
        logits = as_logits(network(*map(torch.clone, example.values())))
        self._gives_probabilities = not torch.equal(Shift.zero(logits).logits(logits), logits)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.network(*inputs)
        scores = logits.log() if self._gives_probabilities else logits.reshape(logits.shape[0], -1)
        if self._rule._takes_probabilities:
            scores = logits.clamp(1e-7, 1 - 1e-7).logit()
        _, probabilities, referred = self._rule._decide(
            nn.functional.pad(scores, (int(scores.shape[1] == 1), 0))
        )
        return logits, probabilities, referred


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("export", __doc__, _EXAMPLE)
    trained.add_arguments(parser, nargs="?")
    parser.add_argument(
        "--out",
        default="model.onnx",
        help="The file to write: .onnx or .pt2 (default: %(default)s).",
    )
    parser.add_argument(
        "--ckpt_path", help="Another way to name the checkpoint, as in the other commands."
    )
    parser.add_argument(
        "-c", "--config", action="append", help="Your module's config. Overrides may follow it."
    )
    parser.add_argument(
        "--decisions",
        choices=["true", "false"],
        help="Add the outputs `probabilities` and `referred`. By default, only if the checkpoint's rule refers cases.",
    )
    overrides = _overrides_among(arguments)
    args = parser.parse_args(
        [argument for k, argument in enumerate(arguments) if k not in overrides]
    )
    if (checkpoint := args.checkpoint or args.ckpt_path) is None:
        parser.error("name the checkpoint to export")
    write = _writer_for(args.out, checkpoint)
    if args.config or overrides:
        given = [
            *(f"--config={config}" for config in args.config or ()),
            *(arguments[k] for k in overrides),
        ]
        source = _from_config([*given, f"--ckpt_path={checkpoint}"], args)
    else:
        source = nullcontext(_from_images(trained.load(checkpoint, args.image_size, args.resize)))  # type: ignore[assignment]

    with source as model, atomic_write(args.out, [checkpoint]) as draft:
        shapes = (
            f"{name} {tuple(tensor.shape[1:])}" for name, tensor in model.examples[0].items()
        )
        show(f"Exporting a network that takes any number of {', '.join(shapes)}...")
        preprocessing = {"format_version": _FORMAT_VERSION, **model.preprocessing}
        metadata = {
            "class_names": json.dumps(model.class_names),
            "preprocessing": json.dumps(preprocessing),
        }
        metadata |= {"multilabel": "true"} if model.multilabel else {}
        network = model.network
        if args.decisions == "true" and model.rule is None:
            raise UsageError(
                f"{checkpoint} has no decision rule. Make one with `lightning-fax compare --save`."
            )
        if model.rule and (
            args.decisions == "true" if args.decisions else model.rule.about["refer"] > 0
        ):
            network = _Deciding(network, model.rule, model.examples[0]).eval()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # about torch's own calls
                program = export_formats.traced(network, model.examples)
                exported = write(program, list(model.examples[0]), metadata, draft)
        except (RuntimeError, ValueError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UsageError(
                f"torch cannot export this network to {draft.suffix}: {cause}"
            ) from error
        show("Checking the file's logits against the model's...")
        one_row = {name: tensor[:1] for name, tensor in model.examples[-1].items()}
        difference = max(
            _difference(network, exported, inputs) for inputs in (one_row, *model.examples)
        )
        del exported  # it may hold the file open
    show(f"Saved {args.out}. Its logits are within {difference:.1e} of the model's.")
    if model.multilabel:
        show(
            "A sample gets each label whose logit is above 0, or above 0.5 if the model ends in a sigmoid."
        )
    if isinstance(network, _Deciding):
        decision = "" if model.multilabel else " The class is that of the highest logit."
        show(f"Its outputs are {', '.join(export_formats.OUTPUTS)}.{decision}")
    elif model.rule and not args.decisions:
        show(
            "It returns the logits alone. `--decisions true` adds calibrated probabilities and the cases to refer."
        )


def _overrides_among(arguments: Sequence[str]) -> list[int]:
    """Return the places of the arguments that belong to the config, such as `--data.batch_size 64`."""
    places = []
    for k, argument in enumerate(arguments):
        if re.match(
            r"--(model|data|trainer|fax|selmix|seed_everything|weights_only|multilabel|\w+_key)\b",
            argument,
        ):
            places += [k] if "=" in argument or k + 1 == len(arguments) else [k, k + 1]
    return places


def _writer_for(out: str, checkpoint: str) -> Callable[..., Exported]:
    suffix = check_output(out, [checkpoint]).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise UsageError(
            f"The name {out} has no known file ending. End `--out` with .onnx, or with .pt2 for torch.export."
        )
    if suffix == ".onnx" and not all(
        map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))
    ):
        raise UsageError(
            'ONNX needs more packages: `pip install "lightning-fax[onnx]"`. A .pt2 file needs none.'
        )
    if suffix == ".onnx" and torch.__version__ < "2.11":
        raise UsageError(
            f"ONNX needs torch 2.11 or later, and this is {torch.__version__}. Upgrade it, or write .pt2."
        )
    return export_formats.write_onnx if suffix == ".onnx" else export_formats.write_pt2


def _from_images(model: trained.Trained) -> _Exportable:
    """The example is patches of colour under noise. Noise alone looks alike to a network, whatever its draw."""
    draws, size, rows = torch.Generator().manual_seed(0), model.image_size, 5
    patches = nn.functional.interpolate(torch.rand(rows, 3, 4, 4, generator=draws), size)
    inputs = {"images": patches.lerp(torch.rand(rows, 3, size, size, generator=draws), 0.2)}
    if model.covariate_size:
        inputs["covariate"] = torch.eye(model.covariate_size)[
            torch.arange(rows) % model.covariate_size
        ]
    steps = [
        "apply the EXIF rotation, put transparent images on white, and convert to 8-bit RGB",
        *_RESIZE_STEPS[model.resize],
        "divide by 255, as float32 of shape (batch, 3, image_size, image_size); the model normalises it itself",
    ]
    preprocessing = {
        "image_size": size,
        "resize": model.resize,
        "steps": steps,
        "covariate_size": model.covariate_size,
    }
    return _Exportable(
        model.network, [inputs], model.class_names, preprocessing, model.rule, model.multilabel
    )


@contextmanager
def _from_config(arguments: list[str], args: Any) -> Iterator[_Exportable]:
    """The model stays as validation sees it while the block runs, as a hook may swap in averaged weights."""
    on_cpu = ["--trainer.accelerator=cpu", "--trainer.devices=1", "--trainer.precision=32-true"]
    cli = CheckpointCommand("export", __doc__, _EXAMPLE, [*arguments, *on_cpu])
    if trained.is_plain(cli.checkpoint) and cli.checkpoint["ImageClassifier"].get("image_size"):
        yield _from_images(trained.load(cli.config["ckpt_path"], args.image_size, args.resize))
        return
    splits = [split for split in ("val", "test") if cli.has(split)]
    if splits:
        cli.restore(splits[0])
    if (
        loader := next((found for found in map(cli.loader, splits) if found is not None), None)
    ) is None:
        raise UsageError(
            "`export` traces the model on validation or test data. Add one of them to the config's `data` section."
        )
    with running(cli.model, cli.trainer, cli.data) as runner:
        network, examples = find_network(runner, loader)
        names = runner.layout.class_names or class_names_of(
            None, cli.data, getattr(loader, "dataset", None)
        )
        steps = [
            f"prepare {', '.join(examples[0])} as the held-out data of {type(runner.data).__name__} is prepared"
        ]
        yield _Exportable(
            network.eval(),
            examples,
            names,
            {"steps": steps},
            rule_in(cli.checkpoint),
            bool(runner.multilabel),
        )


@torch.no_grad()
def _difference(network: nn.Module, exported: Exported, inputs: Inputs) -> float:
    """The flags of referral are left out, as rounding may flip one."""
    outputs = (
        network(*map(torch.clone, inputs.values())),
        exported({n: tensor.clone() for n, tensor in inputs.items()}),
    )
    expected, found = (
        torch.cat(
            [part.flatten() for part in ([output] if isinstance(output, Tensor) else output[:2])]
        )
        for output in outputs
    )
    difference = float((found - expected).abs().max())
    if not difference <= _TOLERANCE * max(float(expected.abs().max()), 1):
        raise UsageError(
            f"The exported logits differ from the model's by {difference:.2g}, so nothing was written. "
            "Try the other format, or a newer torch."
        )
    return difference
