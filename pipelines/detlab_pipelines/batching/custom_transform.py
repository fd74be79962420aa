"""Running a user's `augment.transform` reproducibly, and validating its result."""

import pkgutil
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detlab_pipelines.batching.instances import Instances
from detlab_pipelines.errors import DataError

CROWD_LABEL = -1


def import_transform(name: str) -> Callable[..., Any]:
    """Return the function `name`, which is `module:function`."""
    try:
        function = pkgutil.resolve_name(name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise DataError(f"Cannot import augment.transform={name}: {error}. Is it on PYTHONPATH?") from error
    if not callable(function):
        raise DataError(f"augment.transform={name} is a {type(function).__name__}, not a function.")
    return function


def apply_custom_transform(
    name: str, image: Tensor, instances: Instances, seed: int, num_classes: int, file: str
) -> tuple[Tensor, Instances]:
    """Call the transform `name` on the CPU, with the `image` (3, H, W) of `file` and its `instances`."""
    boxes = torch.tensor(instances.boxes, dtype=torch.float32)
    labels = torch.tensor(np.where(instances.crowd, CROWD_LABEL, instances.labels), dtype=torch.int64)
    function = import_transform(name)
    try:
        with _seed_global_generators(seed):
            result = function(image.cpu(), boxes.clone(), labels.clone(), seed)
    except Exception as error:
        error.add_note(f"In augment.transform={name}, on the image {file}.")
        raise
    if cause := _find_result_error(result, num_classes):
        raise DataError(f"augment.transform={name} on the image {file}: {cause}.")
    new_image, new_boxes, new_labels = (tensor.as_subclass(Tensor).detach() for tensor in result)
    if new_boxes.equal(boxes) and new_labels.equal(labels):  # the extreme points are still valid
        transformed = instances
    else:
        image_index, label_array = np.zeros(len(new_boxes), int), new_labels.numpy()
        transformed = Instances.from_boxes(image_index, new_boxes.double().numpy(), label_array, label_array < 0)
    clipped, visible_fractions = transformed.clip(np.array([[(0, 0), (new_image.shape[2], new_image.shape[1])]]))
    return new_image.to(image.device), clipped.take(visible_fractions > 0)


def _find_result_error(result: Any, num_classes: int) -> str | None:
    if not (isinstance(result, tuple | list) and len(result) == 3 and all(map(torch.is_tensor, result))):
        return "it must return three tensors: the image, the boxes and the labels"
    image, boxes, labels = result
    if image.dtype != torch.uint8 or image.ndim != 3 or len(image) != 3 or not image.numel():
        return f"the image must be (3, H, W) uint8, and is {tuple(image.shape)} {image.dtype}"
    if labels.ndim != 1 or boxes.shape != (len(labels), 4):
        return f"boxes must be (G, 4) and labels (G,), and they are {tuple(boxes.shape)} and {tuple(labels.shape)}"
    if not (is_valid := boxes.isfinite().all(dim=1) & (boxes[:, 2:] >= boxes[:, :2]).all(dim=1)).all():
        return f"a box must be finite x1, y1, x2, y2 with x1 <= x2 and y1 <= y2, and is {boxes[~is_valid][0].tolist()}"
    if labels.is_floating_point() or not ((labels >= CROWD_LABEL) & (labels < num_classes)).all():
        return f"labels must be integers from {CROWD_LABEL} to {num_classes - 1}, and are {labels.unique().tolist()}"
    return None


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the global CPU generators of Python, NumPy and torch within the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
