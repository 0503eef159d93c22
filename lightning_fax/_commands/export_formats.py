"""Writing a network as a torch.export program or as ONNX, for any device and with no paths of this machine."""

import importlib.util
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import show

OUTPUTS = ["logits", "probabilities", "referred"]
_TOLERANCE = 1e-3  # of the largest logit, or of 1

Inputs = dict[str, Tensor]
# Runs an exported file, and gives its logits, or a sequence of all OUTPUTS.
Exported = Callable[[Inputs], Any]


def check_format(path: Path) -> None:
    """Refuse a suffix that names no format, or one whose packages are not installed."""
    suffix = path.suffix.lower()
    if suffix == ".pt2":
        return
    if suffix != ".onnx":
        raise UsageError(
            f"The name {path.name} has no known file ending. End `--out` with .onnx, or with .pt2 "
            "for torch.export."
        )
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UsageError(
            'ONNX needs more packages: `pip install "lightning-fax[onnx]"`. A .pt2 file needs '
            "none."
        )
    if torch.__version__ < "2.11":
        raise UsageError(
            f"ONNX needs torch 2.11 or later, and this is {torch.__version__}. Upgrade it, or "
            "write .pt2."
        )


def export(
    network: nn.Module, examples: list[Inputs], metadata: dict[str, str], path: Path
) -> float:
    """Write a network, and return the largest difference between the file's outputs and its own.

    Raises:
        UsageError: If torch cannot export the network, or the file gives other outputs.
    """
    write = write_onnx if path.suffix.lower() == ".onnx" else write_pt2
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about torch's own calls
            exported = write(traced(network, examples), list(examples[0]), metadata, path)
    except (RuntimeError, ValueError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"torch cannot export this network to {path.suffix}: {cause}") from error
    show("Checking the file's logits against the model's...")
    one_row = {name: tensor[:1] for name, tensor in examples[-1].items()}
    return max(_difference(network, exported, inputs) for inputs in (one_row, *examples))


@torch.no_grad()
def _difference(network: nn.Module, exported: Exported, inputs: Inputs) -> float:
    # Each gets a copy, since a network may change its inputs in place.
    expected = _numbers(network(*map(torch.clone, inputs.values())))
    found = _numbers(exported({name: tensor.clone() for name, tensor in inputs.items()}))
    difference = float((found - expected).abs().max())
    allowed = _TOLERANCE * max(float(expected.abs().max()), 1)
    if not difference <= allowed:  # also if it is NaN
        raise UsageError(
            f"The exported logits differ from the model's by {difference:.2g}, so nothing was "
            "written. Try the other format, or a newer torch."
        )
    return difference


def _numbers(outputs: Any) -> Tensor:
    """Return the logits and any probabilities as one vector. The referrals are left out, as rounding may flip one."""
    parts = [outputs] if isinstance(outputs, Tensor) else outputs[:2]
    return torch.cat([part.flatten() for part in parts])


def traced(network: nn.Module, examples: list[Inputs]) -> ExportedProgram:
    """Trace on the first example. The number of rows is left open, as are token counts and sizes that vary."""
    # Two rows, since torch would take a batch of one row for a fixed size.
    inputs = {name: torch.cat([tensor[:1], tensor[-1:]]) for name, tensor in examples[0].items()}
    shapes = torch.export.ShapesCollection()
    for name, tensor in inputs.items():
        holds_tokens = tensor.dtype == torch.long and tensor.ndim == 2
        open_axes = {0: Dim.DYNAMIC}
        for axis in range(1, tensor.ndim):
            sizes = {example[name].shape[axis] for example in examples}
            if holds_tokens or len(sizes) > 1:
                open_axes[axis] = Dim.AUTO
        shapes[tensor] = open_axes
    return torch.export.export(
        network, tuple(inputs.values()), dynamic_shapes=shapes, strict=False
    )


def write_pt2(
    program: ExportedProgram, names: list[str], metadata: dict[str, str], path: Path
) -> Exported:
    """Write a torch.export file, open it again, and return a function that runs it."""
    _follow_the_inputs_device(program)
    # The stack traces name this machine's files, and the example inputs may be a user's data.
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
    zeros = tuple(map(torch.zeros_like, program.example_inputs[0]))
    program.example_inputs = (zeros, {})
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=metadata)
    opened = torch.export.load(path).module()
    return lambda inputs: opened(*(inputs[name] for name in names))


def write_onnx(
    program: ExportedProgram, names: list[str], metadata: dict[str, str], path: Path
) -> Exported:
    """Write an ONNX file, open it again, and return a function that runs it."""
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    output_names = OUTPUTS[: len(program.graph_signature.user_outputs)]
    converted: Any = torch.onnx.export(
        program, input_names=names, output_names=output_names, verbose=False
    )
    converted.rename_axes({str(given.shape[0]): "batch" for given in converted.model.graph.inputs})
    # Each node holds the stack trace of its source, which names this machine's files.
    ClearMetadataAndDocStringPass()(converted.model)
    converted.model.metadata_props.update(metadata)
    converted.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(inputs: Inputs) -> list[Tensor]:
        arrays = session.run(None, {name: inputs[name].numpy() for name in names})
        return [torch.from_numpy(array) for array in arrays]

    return run


def _follow_the_inputs_device(program: ExportedProgram) -> None:
    """Make the program create its tensors on the device of its first input.

    Tracing writes "cpu" for code such as ``torch.arange(n, device=x.device)``, which then fails on a GPU.
    """
    graph = program.graph
    aten = torch.ops.aten
    first_name = program.graph_signature.user_inputs[0]
    (first_input,) = graph.find_nodes(op="placeholder", target=first_name)
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:  # it asserts the device too
            graph.erase_node(node)
        elif node.target is aten.to.device:  # keep only the change of type
            node.target = aten.to.dtype
            node.args = (node.args[0], *node.args[2:])
        elif "device" in node.kwargs or node.target is aten.lift_fresh_copy.default:
            _move_to_device_of(first_input, node)
    program.graph_module.recompile()


def _move_to_device_of(given: torch.fx.Node, node: torch.fx.Node) -> None:
    """Replace ``node`` in its graph by ``node.type_as(given.new_empty(0, dtype=node.dtype))``."""
    graph = node.graph
    aten = torch.ops.aten
    value = node.meta["val"]
    node.kwargs = {name: setting for name, setting in node.kwargs.items() if name != "device"}
    with graph.inserting_before(node.next):
        like = graph.call_function(aten.new_empty.default, (given, [0]), {"dtype": value.dtype})
        moved = graph.call_function(aten.type_as.default, (node, like))
    like.meta["val"] = value.new_empty(0)
    moved.meta["val"] = value
    node.replace_all_uses_with(moved, lambda user: user is not moved)
