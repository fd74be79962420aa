"""A detector's inference path as one ONNX graph, from padded views to final boxes in original image pixels."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from detlab.errors import UsageError
from detlab.exporting.folding import fold_input_norms
from detlab.exporting.samples import list_eval_canvases
from detlab.metrics.coco_results import assign_integer_ids
from detlab.models.spec import ModelSpec
from detlab_detectors.contract import AnyDetector
from detlab_detectors.networks.reparameterization import fold_layers
from detlab_detectors.tensors import View
from detlab_detectors.tta import predict_with_tta
from detlab_pipelines.batching.eval_batcher import EvalBatch
from detlab_pipelines.batching.transforms import PAD_VALUE

OPSET = 20
OUTPUT_NAMES = ("boxes", "scores", "labels")


def _get_view_input_names(index: int) -> tuple[str, str]:
    return (f"images_{index}", f"sizes_{index}") if index else ("images", "sizes")


def get_graph_inputs(batch: EvalBatch) -> dict[str, Tensor]:
    """Return the tensors of `batch` by input name: `images` and `sizes` per view, then `original_sizes`."""
    inputs: dict[str, Tensor] = {}
    for index, view in enumerate(batch.views):
        inputs |= zip(_get_view_input_names(index), (view.images.contiguous(), view.sizes), strict=True)
    return inputs | {"original_sizes": batch.original_sizes}


class ExportWrapper(nn.Module):
    """Returns the `OUTPUT_NAMES` tensors, then the raw network outputs, which are verifiable without detections."""

    def __init__(self, detector: AnyDetector, batch: EvalBatch) -> None:
        super().__init__()
        self.detector, self.flips = detector, [view.flipped for view in batch.views]
        self.eval()

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        views = [View(*view) for view in zip(inputs[:-1:2], inputs[1::2], self.flips, strict=True)]
        raw_outputs: list[Tensor] = []
        with self.detector.register_forward_hook(lambda _, __, outputs: raw_outputs.extend(_list_tensors(outputs))):
            detections = predict_with_tta(self.detector, views, inputs[-1])
        return *detections, *(tensor.flatten() for tensor in raw_outputs)


def _list_tensors(outputs: object) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(outputs) if isinstance(leaf, Tensor)]


def trace_detector(detector: AnyDetector, batch: EvalBatch) -> ir.Model:
    """Export `ExportWrapper` for the canvas of `batch`, with a dynamic batch size. `batch` needs at least 2 images."""
    inputs, batch_dimension = get_graph_inputs(batch), torch.export.Dim("batch")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            program = torch.onnx.export(
                ExportWrapper(fold_layers(detector), batch),
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=OUTPUT_NAMES,
                dynamic_shapes=([{0: batch_dimension}] * len(inputs),),
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:400]
            raise UsageError(f"PyTorch cannot export {type(detector).__name__} to ONNX: {cause}") from error
    assert program is not None
    if isinstance(_get_shape(program.model.graph.inputs[0])[0], int):
        raise UsageError(
            f"{type(detector).__name__} traces to a constant batch size. In `forward` and `candidates`, do not loop "
            "over images, and use x.shape[0] instead of len(x)."
        )
    fold_input_norms(program.model.graph)
    return program.model


def drop_raw_outputs(model: ir.Model) -> None:
    """Remove all outputs of `model` except `OUTPUT_NAMES`, and then its unused nodes and node metadata."""
    while len(model.graph.outputs) > len(OUTPUT_NAMES):
        model.graph.outputs.pop()
    # Node metadata enlarges the file and contains the paths of source files.
    ir.passes.Sequential(passes.RemoveUnusedNodesPass(), passes.ClearMetadataAndDocStringPass())(model)


def merge_graphs(models: Sequence[ir.Model]) -> ir.Model:
    """Return one model that dispatches to `models` by input height and width, and stores their weights once."""
    if len(models) == 1:
        return models[0]
    graphs = [model.graph for model in models]
    inputs = [_merge_values(values) for values in zip(*(graph.inputs for graph in graphs), strict=True)]
    outputs = [_merge_values(values) for values in zip(*(graph.outputs for graph in graphs), strict=True)]
    canvases = [[side for images in graph.inputs[:-1:2] for side in _get_shape(images)[2:]] for graph in graphs]
    for index, graph in enumerate(graphs):
        _convert_to_branch(graph, inputs, f"canvas{index}/")

    merged_graph = graphs[-1]
    for graph, sides in zip(graphs[-2::-1], canvases[-2::-1], strict=True):
        tape = ir.tape.Tape()
        view_sides = [tape.op("Shape", [images], {"start": 2}) for images in inputs[:-1:2]]
        input_sides = tape.op("Concat", view_sides, {"axis": 0})
        is_equal = tape.op("Equal", [input_sides, tape.op("Constant", [], {"value_ints": sides})])
        is_match = tape.op("ReduceMin", [is_equal])
        results = tape.op_multi_out(
            "If", [is_match], {"then_branch": graph, "else_branch": merged_graph}, num_outputs=3
        )
        merged_graph = ir.Graph([], results, nodes=tape.nodes, name="choice", opset_imports=dict(graph.opset_imports))
    merged_graph.inputs.extend(inputs)
    for result, output in zip(merged_graph.outputs, outputs, strict=True):
        result.name, result.type, result.shape = output.name, output.type, output.shape
    merged_model = ir.Model(merged_graph, ir_version=models[0].ir_version)
    return ir.passes.Sequential(
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateHashedInitializersPass(),
        passes.NameFixPass(),
    )(merged_model).model


def _get_shape(value: ir.Value) -> list[Any]:
    return list(value.shape or ())


def _merge_values(values: Sequence[ir.Value]) -> ir.Value:
    """Return a value with the name and type of `values`, and dynamic dimensions where their shapes differ."""
    dimensions = zip(*(_get_shape(value) for value in values), strict=True)
    shape = ir.Shape([sizes[0] if len(set(sizes)) == 1 else None for sizes in dimensions])
    return ir.Value(name=values[0].name, type=values[0].type, shape=shape)


def _convert_to_branch(graph: ir.Graph, inputs: Sequence[ir.Value], prefix: str) -> None:
    """Make `graph` a subgraph that reads the outer graph's `inputs`. `prefix` makes its value names unique."""
    for value in [*graph.initializers.values(), *(output for node in graph for output in node.outputs)]:
        value.name = f"{prefix}{value.name}"
    tape = ir.tape.Tape()
    for branch_input, outer_input in zip(graph.inputs, inputs, strict=True):
        # `Expand` is a no-op for the traced canvas, and fails for any other.
        shape = tape.op("Constant", [], {"value_ints": [1, *_get_shape(branch_input)[1:]]})
        branch_input.replace_all_uses_with(tape.op("Expand", [outer_input, shape]))
    graph.insert_before(graph[0], tape.nodes)
    graph.inputs.clear()


def build_metadata(spec: ModelSpec, batch: EvalBatch) -> dict[str, str]:
    """Return the ONNX metadata, with JSON-encoded values. `batch` is any valid input batch of the graph."""
    scales = [scale for scale in spec.get_test_scales() for _ in range(2 if spec.config.test.flip else 1)]
    views = [
        {"inputs": _get_view_input_names(index), "scale": scale, "flip": view.flipped}
        for index, (scale, view) in enumerate(zip(scales, batch.views, strict=True))
    ]
    metadata = {
        "classes": [category.name for category in spec.categories],
        "category_ids": assign_integer_ids([category.with_split_id("val") for category in spec.categories]),
        "preprocessing": {
            "pixels": "upright RGB from 0 to 1, resized bilinearly with antialiasing, at the canvas's top left",
            "resize": spec.layout.resize,
            "longer_side": spec.layout.longer_side,
            "canvases": list_eval_canvases(spec.layout),
            "multiple": spec.layout.multiple,
            "padding": PAD_VALUE,
            "views": views,
        },
        "detector": spec.config.detector,
        "notes": spec.notes,
    }
    return {key: json.dumps(value) for key, value in metadata.items()}
