"""Write a trained classifier as ONNX (.onnx) or as a torch.export program (.pt2).

An ImageClassifier needs only its checkpoint. For a module of your own, add the config that trained it. The file takes
any number of rows, and carries its class names and its preprocessing as JSON. It is kept only if it gives the model's
own logits. With a checkpoint from `compare --save`, it can also give calibrated probabilities and the cases to refer.
"""

import argparse
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_fax._commands import export_formats, trained
from lightning_fax._commands.export_formats import Inputs
from lightning_fax._commands.job import JOB_OPTIONS, Job
from lightning_fax._commands.own_module import find_network
from lightning_fax._commands.usage import Command, Option
from lightning_fax._compare.rule import Rule, rule_in
from lightning_fax._data.outputs import as_logits
from lightning_fax._data.task import Task
from lightning_fax._model.head_layer import linear_layers
from lightning_fax._model.image_statistics import watching_images
from lightning_fax._model.predicting import watching_head
from lightning_fax._stored import stamped
from lightning_fax._util.checks import UsageError
from lightning_fax._util.files import atomic_write, check_output
from lightning_fax._util.text import show

_COMMAND = Command(
    "export",
    __doc__,
    "lightning-fax export tuned.ckpt --out model.onnx\n"
    "  lightning-fax export --config train.yaml --ckpt_path tuned.ckpt --out model.pt2",
    [
        Option("checkpoint", nargs="?", help=trained.CHECKPOINT_HELP),
        *trained.IMAGE_OPTIONS,
        Option(
            "--out",
            default="model.onnx",
            help="The file to write: .onnx or .pt2 (default: %(default)s).",
        ),
        Option(
            "--ckpt_path", help="Another way to name the checkpoint, as in the other commands."
        ),
        Option(
            "-c",
            "--config",
            action="append",
            default=[],
            help="Your module's config. Overrides may follow it.",
        ),
        Option(
            "--decisions",
            choices=["true", "false"],
            help="Add the outputs `probabilities` and `referred`. By default, only if the "
            "checkpoint's rule refers cases.",
        ),
    ],
)
_OVERRIDE = re.compile(
    r"--(model|data|trainer|fax|selmix|seed_everything|weights_only|multilabel|\w+_key)\b"
)
_ON_CPU = ["--trainer.accelerator=cpu", "--trainer.devices=1", "--trainer.precision=32-true"]
_EXAMPLE_ROWS = 5
_READING_A_CLASS = (
    "A sample's class is that of its highest logit. A single output says the second class when "
    "above 0, or above 0.5 if the model ends in a sigmoid."
)
_READING_TAGS = (
    "A sample gets each label whose logit is above 0, or above 0.5 if the model ends in a sigmoid."
)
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
    task: Task
    class_names: Sequence[str] | None
    preprocessing: dict[str, Any]
    rule: Rule | None
    head_name: str | None = None  # of the rule's head, within `network`

    def metadata(self) -> dict[str, str]:
        return {
            "class_names": json.dumps(self.class_names),
            "preprocessing": json.dumps(stamped(self.preprocessing)),
            **self.task.choose(one_class={}, tags={"multilabel": "true"}),
        }


def main(arguments: Sequence[str]) -> None:
    own, overrides = _split_off_overrides(arguments)
    args = _COMMAND.parse(own)
    checkpoint = args.checkpoint or args.ckpt_path
    if checkpoint is None:
        raise UsageError("Name the checkpoint to export, as in `lightning-fax export tuned.ckpt`.")
    export_formats.check_format(check_output(args.out, [checkpoint]))

    with _opened(checkpoint, args, overrides) as model:
        shapes = [f"{name} {tuple(x.shape[1:])}" for name, x in model.examples[0].items()]
        show(f"Exporting a network that takes any number of {', '.join(shapes)}...")
        if args.decisions == "true" and model.rule is None:
            raise UsageError(
                f"{checkpoint} has no decision rule. Make one with `lightning-fax compare --save`."
            )
        network = model.network
        refers = model.rule and model.rule.about["refer"]
        if model.rule and (args.decisions == "true" if args.decisions else refers):
            network = _Deciding(network, model.rule, model.examples[0], model.head_name).eval()
        with atomic_write(args.out, [checkpoint]) as draft:
            difference = export_formats.export(network, model.examples, model.metadata(), draft)

    show(f"Saved {args.out}. Its logits are within {difference:.1e} of the model's.")
    show(model.task.choose(one_class=_READING_A_CLASS, tags=_READING_TAGS))
    if isinstance(network, _Deciding):
        show(f"Its outputs are {', '.join(export_formats.OUTPUTS)}.")
    elif model.rule and args.decisions is None:
        show(
            "It returns the logits alone. `--decisions true` adds calibrated probabilities and "
            "the cases to refer."
        )


def _split_off_overrides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the command's own arguments, and those that belong to the config, such as `--data.batch_size 64`.

    argparse cannot do this, since it would take the value of an unknown option for the checkpoint.
    """
    own = []
    overrides = []
    remaining = iter(arguments)
    for argument in remaining:
        if not _OVERRIDE.match(argument):
            own.append(argument)
            continue
        overrides.append(argument)
        if "=" not in argument:
            overrides += itertools.islice(remaining, 1)
    return own, overrides


@contextmanager
def _opened(
    checkpoint: str, args: argparse.Namespace, overrides: list[str]
) -> Iterator[_Exportable]:
    """Yield what to export: an image network that the checkpoint describes, or else the config's module."""
    settings = [f"--config={file}" for file in args.config] + overrides
    if settings:
        command = replace(_COMMAND, options=JOB_OPTIONS)
        job = Job(command, [*settings, f"--ckpt_path={checkpoint}", *_ON_CPU])
        plain = trained.plain_settings(job.checkpoint)
        if plain is None or not plain["image_size"]:
            with _own_module(job) as model:
                yield model
            return
    yield _image_network(trained.load(checkpoint, args.image_size, args.resize))


def _image_network(model: trained.Trained) -> _Exportable:
    # The example is patches of colour under noise. Noise alone looks alike to a network,
    # whatever its draw, so it would check little.
    generator = torch.Generator().manual_seed(0)
    size = model.image_size
    patches = F.interpolate(torch.rand(_EXAMPLE_ROWS, 3, 4, 4, generator=generator), size)
    noise = torch.rand(_EXAMPLE_ROWS, 3, size, size, generator=generator)
    inputs = {"images": patches.lerp(noise, 0.2)}
    if model.covariate_size:
        values = torch.arange(_EXAMPLE_ROWS) % model.covariate_size
        inputs["covariate"] = F.one_hot(values, model.covariate_size).float()

    steps = [
        "apply the EXIF rotation, put transparent images on white, and convert to 8-bit RGB",
        *_RESIZE_STEPS[model.resize],
        "divide by 255, as float32 of shape (batch, 3, image_size, image_size); the model "
        "normalises it itself",
    ]
    preprocessing = {
        "image_size": size,
        "resize": model.resize,
        "steps": steps,
        "covariate_size": model.covariate_size,
    }
    return _Exportable(
        model.network, [inputs], model.task, model.class_names, preprocessing, model.rule
    )


@contextmanager
def _own_module(job: Job) -> Iterator[_Exportable]:
    """Yield the network of a user's module, held as validation sees it, since a hook may swap in averaged weights."""
    split = job.restore("val", "test")
    if split is None:
        raise UsageError(
            "`export` traces the model on validation or test data. Add one of them to the "
            "config's `data` section."
        )
    loader = job.loader(split)
    with job.runner as runner:
        network, examples = find_network(runner, loader)
        step = (
            f"prepare {', '.join(examples[0])} as the held-out data of "
            f"{type(job.source.base).__name__} is prepared"
        )
        rule = rule_in(job.checkpoint)
        yield _Exportable(
            network.eval(),
            examples,
            runner.task,
            job.class_names(split),
            {"steps": [step]},
            rule,
            _name_in(network, runner.model, rule.details.model.head) if rule else None,
        )


def _name_in(network: nn.Module, model: nn.Module, name: str | None) -> str | None:
    """Return the name that a linear layer of the model has in the network, which wraps the model or a part of it."""
    layer = linear_layers(model).get(name or "")
    return next((key for key, found in linear_layers(network).items() if found is layer), None)


class _Deciding(nn.Module):
    """Gives a network's logits, and a rule's calibrated probabilities and referrals for them."""

    @torch.no_grad()
    def __init__(
        self, network: nn.Module, rule: Rule, example: Inputs, head_name: str | None
    ) -> None:
        super().__init__()
        self.network = network
        self._rule = rule
        self._head_name = head_name
        if rule.takes == "features":
            raise UsageError(
                "The checkpoint's rule takes features, so it cannot follow the network's logits. "
                "Pass `--decisions false`."
            )
        # An exported graph cannot branch on its values, so an old rule goes by the example.
        self._kind = rule.details.kind_of(as_logits(network(*map(torch.clone, example.values()))))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        details = self._rule.details
        with (
            watching_head(self.network, details.task.num_classes, self._head_name) as calls,
            watching_images(self.network) as images,
        ):
            outputs = self.network(*inputs)
        # A single output x stands for (0, x).
        by_class = F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
        decisions = details.decide(self._kind.logits(details.task, by_class))
        # The head may run once for each view of the inputs.
        views = [call.features for call in calls if call.logits.ndim == 2]
        features = torch.stack(views).mean(0) if views else None
        decisions = details.referring(decisions, features, images[0] if images else None)
        return outputs, decisions.probabilities, decisions.referred
