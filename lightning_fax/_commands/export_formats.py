"""Writing a network as a torch.export program or as ONNX, for any device and with no paths of this machine."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

Inputs = dict[str, Tensor]
Exported = Callable[[Inputs], Any]  # gives the logits, or a sequence of all OUTPUTS
OUTPUTS = ["logits", "probabilities", "referred"]


def traced(network: nn.Module, examples: list[Inputs]) -> ExportedProgram:
    """Trace on the first example. The number of rows is left open, as are token counts and sizes that vary."""
    # torch would take a batch of one row for a fixed size.
    inputs = {name: torch.cat([tensor[:1], tensor[-1:]]) for name, tensor in examples[0].items()}
    shapes = torch.export.ShapesCollection()
    for name, tensor in inputs.items():
        varying = [
            axis
            for axis in range(1, tensor.ndim)
            if len({other[name].shape[axis] for other in examples}) > 1
        ]
        tokens = [1] if tensor.dtype == torch.long and tensor.ndim == 2 else []
        shapes[tensor] = {0: Dim.DYNAMIC, **dict.fromkeys(varying + tokens, Dim.AUTO)}
    return torch.export.export(
        network, tuple(inputs.values()), dynamic_shapes=shapes, strict=False
    )


def write_pt2(
    program: ExportedProgram, names: list[str], metadata: dict[str, str], path: Path
) -> Exported:
    """Write the file, open it again, and return a function that runs it."""
    _follow_the_inputs_device(program)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    program.example_inputs = (
        tuple(map(torch.zeros_like, program.example_inputs[0])),
        {},
    )  # they may be a user's data
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=metadata)
    opened = torch.export.load(path).module()
    return lambda inputs: opened(*(inputs[name] for name in names))


def write_onnx(
    program: ExportedProgram, names: list[str], metadata: dict[str, str], path: Path
) -> Exported:
    """Write the file, open it again, and return a function that runs it."""
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    outputs = OUTPUTS[: len(program.graph_signature.user_outputs)]
    converted: Any = torch.onnx.export(
        program, input_names=names, output_names=outputs, verbose=False
    )
    converted.rename_axes({str(given.shape[0]): "batch" for given in converted.model.graph.inputs})
    ClearMetadataAndDocStringPass()(
        converted.model
    )  # each node holds the stack trace of its source
    converted.model.metadata_props.update(metadata)
    converted.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: list(
        map(torch.from_numpy, session.run(None, {n: inputs[n].numpy() for n in names}))
    )


def _follow_the_inputs_device(program: ExportedProgram) -> None:
    """Tracing writes "cpu" for code such as ``torch.arange(n, device=x.device)``, which then fails on a GPU."""
    graph, aten = program.graph, torch.ops.aten
    (first_input,) = graph.find_nodes(
        op="placeholder", target=program.graph_signature.user_inputs[0]
    )
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target is aten.to.device:
            node.target, node.args = aten.to.dtype, (node.args[0], *node.args[2:])
        elif "device" in node.kwargs or node.target is aten.lift_fresh_copy.default:
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
            with graph.inserting_before(node.next):
                like = graph.call_function(
                    aten.new_empty.default, (first_input, [0]), {"dtype": node.meta["val"].dtype}
                )
                moved = graph.call_function(aten.type_as.default, (node, like))
            like.meta["val"], moved.meta["val"] = node.meta["val"].new_empty(0), node.meta["val"]
            node.replace_all_uses_with(moved, lambda user, moved=moved: user is not moved)
    program.graph_module.recompile()
