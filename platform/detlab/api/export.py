"""`detlab.export`: converting a checkpoint to a verified ONNX model."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from detlab.arguments import RunReference
from detlab.config.resolver import Settings
from detlab.config.schema import IMAGE_SIDE_RANGE
from detlab.console import progress_bar
from detlab.errors import UsageError
from detlab.exporting.samples import build_sample_batch, list_eval_canvases, load_sample_images, restrict_to_canvas
from detlab.inference.inputs import ImagePaths
from detlab.inference.loading import load_model
from detlab.logs import redirect_to_log_file
from detlab.models.spec import ModelSpec
from detlab.outputs import reserve_output_files
from detlab.run_store.storage import get_storage_root

if TYPE_CHECKING:
    from detlab.exporting.verification import DetectionAgreement


@dataclass(frozen=True)
class ExportResult:
    name: str
    file: str
    megabytes: float
    canvases: list[tuple[int, int]]
    inputs: list[str]
    network_error: float  # maximum error of a raw output, relative to that output's largest magnitude
    agreement: DetectionAgreement
    notes: list[str]


def export(
    run: RunReference,
    *,
    out: str | Path,
    canvas: str | None = None,
    images: ImagePaths | None = None,
    storage: str | Path | None = None,
    settings: Settings | None = None,
) -> ExportResult:
    """Export a run's best checkpoint to ONNX, including decoding. Write it only if onnxruntime agrees with PyTorch.

    Args:
        run: A run's name, MLflow id, checkpoint path or result, or a `models:/` URI.
        out: Output path, ending in `.onnx`.
        canvas: The only input size to support, as "HxW". By default, the model accepts every validation canvas.
        images: Images, of which the first few verify the model. Defaults to the run's validation images.
        storage: Root directory or URI of shards and runs. Defaults to `$DETLAB_STORAGE`, then `$DETLAB_HOME`.
        settings: Overrides of test-time augmentation and decoding settings, by dotted key.

    Returns:
        The file's path and size, its canvases and input names, and the measured differences from PyTorch.
    """
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise UsageError(f"Export requires detlab's `onnx` extra: pip install {' '.join(missing)}")
    if not str(out).lower().endswith(".onnx"):
        raise UsageError(f"--out {out}: expected a file name that ends in .onnx.")
    (output_file,) = reserve_output_files("export", out=out)
    assert output_file is not None
    import onnx_ir as ir

    from detlab.exporting.graph import build_metadata, drop_raw_outputs, get_graph_inputs, merge_graphs, trace_detector
    from detlab.exporting.verification import check_detections, check_network

    redirect_to_log_file("torch.onnx", "onnxscript", "onnx_ir")
    model = load_model(run, torch.device("cpu"), settings, storage)
    detector = model.detector.to(memory_format=torch.contiguous_format)
    spec = _apply_canvas_option(model.spec, canvas) if canvas else model.spec
    sample_images = load_sample_images(images, model, get_storage_root(storage))
    canvases = list_eval_canvases(spec.layout)

    graphs, network_errors, batches = [], [], []
    with progress_bar("Exporting", "canvases") as update:
        for index, canvas_size in enumerate(canvases):
            update(index, len(canvases))
            single_batch, trace_batch, full_batch = (
                build_sample_batch(canvas_size, spec, sample_images[:batch_size])
                for batch_size in (1, 2, len(sample_images))
            )
            graphs.append(trace_detector(detector, trace_batch))
            network_errors.append(check_network(graphs[-1], detector, full_batch))
            drop_raw_outputs(graphs[-1])
            batches += [single_batch, full_batch]

    merged_model = merge_graphs(graphs)
    merged_model.metadata_props.update(build_metadata(spec, trace_batch))
    content = ir.to_proto(merged_model).SerializeToString()
    agreement = check_detections(content, detector, batches)
    output_file.write_bytes(content)

    notes = list(spec.notes)
    if not agreement.detections:
        notes.append(
            "Decoding was not verified, since the sample images have no detections. Specify others with --images."
        )
    if agreement.matched < agreement.detections:
        notes.append("Some detections differ from PyTorch's, which is expected where boxes have equal scores.")
    return ExportResult(
        name=model.name,
        file=str(output_file.path),
        megabytes=len(content) / 1e6,
        canvases=canvases,
        inputs=list(get_graph_inputs(trace_batch)),
        network_error=max(network_errors),
        agreement=agreement,
        notes=notes,
    )


def _apply_canvas_option(spec: ModelSpec, canvas: str) -> ModelSpec:
    """Return `spec` restricted to the input size `canvas`, given as "HxW"."""
    height, width = map(int, canvas.lower().split("x")) if re.fullmatch(r"\d+[xX]\d+", canvas) else (0, 0)
    if spec.needs.fixed_size and (height, width) not in spec.layout.canvases:
        height, width = spec.layout.canvases[0]
        raise UsageError(f"--canvas {canvas}: this detector has the fixed input size {height}x{width}.")
    if any(side not in IMAGE_SIDE_RANGE or side % spec.layout.multiple for side in (height, width)):
        raise UsageError(
            f"--canvas {canvas}: expected HxW, in multiples of {spec.layout.multiple} "
            f"from {IMAGE_SIDE_RANGE[0]} to {IMAGE_SIDE_RANGE[-1]}."
        )
    return spec.model_copy(update={"layout": restrict_to_canvas((height, width), spec.layout)})
