"""Write a trained image classifier as ONNX (.onnx) or as a torch.export program (.pt2).

The file takes any number of images, and carries its class names and its preprocessing as JSON. It is kept only if it
gives the model's own logits.
"""

import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fax._commands import trained
from lightning_fax._commands.errors import command_parser
from lightning_fax._core.checks import UsageError
from lightning_fax._core.files import atomic_write, check_output
from lightning_fax._core.tables import show

_EXAMPLE = "lightning-fax export tuned.ckpt --out model.onnx"
_FORMAT_VERSION = 1
_TOLERANCE = 1e-3  # of the largest logit, or of 1
_Exported = Callable[..., Tensor]


def main(arguments: Sequence[str]) -> None:
    parser = command_parser("export", __doc__, _EXAMPLE)
    trained.add_arguments(parser)
    parser.add_argument("--out", default="model.onnx", help="The file to write: .onnx or .pt2 (default: %(default)s).")
    args = parser.parse_args(arguments)
    write = {".onnx": _write_onnx, ".pt2": _write_pt2}.get(check_output(args.out, [args.checkpoint]).suffix.lower())
    if write is None:
        raise UsageError(f"The name {args.out} says no format. End `--out` with .onnx, or with .pt2 for torch.export.")
    if write is _write_onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UsageError('ONNX needs more packages: `pip install "lightning-fax[onnx]"`. A .pt2 file needs none.')
    model = trained.load(args.checkpoint, args.image_size)

    with atomic_write(args.out, [args.checkpoint]) as draft:
        show(f"Exporting {len(model.class_names)} classes at {model.image_size} pixels...")
        inputs = _inputs(model, 2)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # about torch's own calls
                exported = write(model.network, inputs, _metadata(model), draft)
        except (torch.onnx.OnnxExporterError, torch._dynamo.exc.TorchDynamoException) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UsageError(f"torch cannot export this architecture to {draft.suffix}: {cause}") from error
        show("Checking the file's logits against the model's...")
        difference = max(_difference(model.network, exported, _inputs(model, rows)) for rows in (1, 5))
        del exported  # it may hold the file open
    show(f"Saved {args.out}. Its logits are within {difference:.1e} of the model's.")


def _inputs(model: trained.Trained, rows: int) -> dict[str, Tensor]:
    """Patches of colour under noise. Noise alone looks alike to a network, whatever its draw."""
    draws, size = torch.Generator().manual_seed(rows), model.image_size
    patches = nn.functional.interpolate(torch.rand(rows, 3, 4, 4, generator=draws), size)
    inputs = {"images": patches.lerp(torch.rand(rows, 3, size, size, generator=draws), 0.2)}
    if model.covariate_size:
        inputs["covariate"] = torch.eye(model.covariate_size)[torch.arange(rows) % model.covariate_size]
    return inputs


def _metadata(model: trained.Trained) -> dict[str, str]:
    preprocessing = {
        "format_version": _FORMAT_VERSION,
        "image_size": model.image_size,
        "steps": [
            "apply the EXIF rotation, and convert to 8-bit RGB",
            "resize the shorter side to image_size, bilinear with antialiasing",
            "crop the centre square",
            "divide by 255, as float32 of shape (batch, 3, image_size, image_size); the model normalises it itself",
        ],
        "covariate_size": model.covariate_size,
    }
    return {"class_names": json.dumps(model.class_names), "preprocessing": json.dumps(preprocessing)}


def _program(network: nn.Module, inputs: dict[str, Tensor]) -> torch.export.ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for tensor in inputs.values():
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(network, tuple(inputs.values()), dynamic_shapes=shapes)


def _write_pt2(network: nn.Module, inputs: dict[str, Tensor], metadata: dict[str, str], path: Path) -> _Exported:
    torch.export.save(_program(network, inputs), path, extra_files=metadata)
    module = torch.export.load(path).module()
    return lambda **given: module(*given.values())


def _write_onnx(network: nn.Module, inputs: dict[str, Tensor], metadata: dict[str, str], path: Path) -> _Exported:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program: Any = torch.onnx.export(
        _program(network, inputs), input_names=list(inputs), output_names=["logits"], verbose=False
    )
    program.rename_axes({str(program.model.graph.inputs[0].shape[0]): "batch"})
    program.model.metadata_props.update(metadata)
    program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda **given: torch.from_numpy(session.run(None, {name: x.numpy() for name, x in given.items()})[0])


@torch.no_grad()
def _difference(network: nn.Module, exported: _Exported, inputs: dict[str, Tensor]) -> float:
    expected = network(*inputs.values())
    difference = float((exported(**inputs) - expected).abs().max())
    if not difference <= _TOLERANCE * max(float(expected.abs().max()), 1):
        raise UsageError(
            f"The exported logits differ from the model's by {difference:.2g}, so nothing was written. "
            "Try the other format, or a newer torch."
        )
    return difference
