"""Sample batches for tracing and verifying a graph: a few images, resized to fill each canvas."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch
from PIL import Image

from detlab.inference.image_rows import list_read_errors, read_image_rows
from detlab.inference.inputs import ImagePaths, ShardImages, open_images
from detlab.inference.loading import TrainedModel
from detlab.inference.recorded_data import open_recorded_dataset
from detlab.models.spec import ModelSpec
from detlab_pipelines.batching.canvas import CanvasSpec, Size
from detlab_pipelines.batching.eval_batcher import EvalBatch
from detlab_pipelines.errors import DataError
from detlab_pipelines.images import decode_upright_rgb
from detlab_pipelines.storage import StoragePath

# The fraction of the canvas height and width that each sample image fills, so that some images have padding.
FILL_FRACTIONS = ((1.0, 1.0), (0.9, 1.0), (1.0, 0.9))
NUM_SAMPLE_IMAGES = len(FILL_FRACTIONS)


def list_eval_canvases(canvas_spec: CanvasSpec) -> list[Size]:
    """Return every canvas that evaluation can use, in order of area if `canvas_spec.longer_side` is set."""
    if canvas_spec.longer_side is None:
        return list(canvas_spec.canvases)
    image_sizes = [*canvas_spec.canvases, *(canvas[::-1] for canvas in canvas_spec.canvases), (1, 1)]
    canvases = {canvas_spec.compute_eval_sizes(np.array(size))[1] for size in image_sizes}
    return sorted(canvases, key=lambda canvas: (canvas[0] * canvas[1], canvas))


def load_sample_images(paths: ImagePaths | None, model: TrainedModel, root: StoragePath) -> list[Image.Image]:
    """Return `NUM_SAMPLE_IMAGES` images: the first of `paths`, else of the run's `val` split, else random noise."""
    source = open_images(paths, None) if paths else _open_validation_images(model, root)
    if not source:
        noise = np.random.default_rng(0).integers(0, 256, (NUM_SAMPLE_IMAGES, 12, 12, 3), dtype=np.uint8)
        return [Image.fromarray(pixels) for pixels in noise]
    rows = source.read(0, min(NUM_SAMPLE_IMAGES, len(source)))
    if read_errors := list_read_errors(rows):
        raise DataError(read_errors[0])
    return list(islice(cycle(map(decode_upright_rgb, rows["image"].to_pylist())), NUM_SAMPLE_IMAGES))


def _open_validation_images(model: TrainedModel, root: StoragePath) -> ShardImages | None:
    try:
        dataset = open_recorded_dataset(model, root)
        return ShardImages(dataset, "val") if dataset else None
    except DataError:
        return None


def build_sample_batch(canvas: Size, spec: ModelSpec, images: Sequence[Image.Image]) -> EvalBatch:
    """Return an evaluation batch with every view of `images`, resized to fit `canvas`."""
    single_canvas_spec = spec.model_copy(update={"layout": restrict_to_canvas(canvas, spec.layout)})
    sizes = [np.multiply(canvas, fractions) * 1.5 for fractions in islice(cycle(FILL_FRACTIONS), len(images))]
    resized = [image.resize((int(width), int(height))) for image, (height, width) in zip(images, sizes, strict=True)]
    (batch,) = single_canvas_spec.build_eval_batcher(torch.device("cpu"), len(resized))(read_image_rows(resized))
    return batch


def restrict_to_canvas(canvas: Size, canvas_spec: CanvasSpec) -> CanvasSpec:
    """Return a copy of `canvas_spec` that resizes every image to fit `canvas`."""
    return canvas_spec.model_copy(update={"canvases": (canvas,), "longer_side": None})
