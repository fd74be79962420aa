"""A synthetic COCO dataset of colored shapes, which a detector learns from scratch in seconds."""

import colorsys
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = {"disc": (24, 0.0), "diamond": (4, 0.33), "triangle": (3, 0.62)}  # vertex count, mean hue
HEIGHT, WIDTH = 96, 128


def write_shapes(directory: Path, train: int = 256, val: int = 48, seed: int = 0, test: int = 0) -> Path:
    """Write a dataset to `directory` and return that path. `train`, `val` and `test` are image counts."""
    rng = np.random.default_rng(seed)
    (directory / "annotations").mkdir(parents=True, exist_ok=True)
    for split, num_images in (("train", train), ("val", val), ("test", test)):
        if not num_images:
            continue
        (directory / split).mkdir(exist_ok=True)
        images = []
        annotations: list[dict[str, object]] = []
        for image_id in range(num_images):
            image, objects = _generate_image(rng)
            image.save(directory / split / f"{split}_{image_id}.jpg", quality=92)
            images.append({"id": image_id, "file_name": f"{split}_{image_id}.jpg", "height": HEIGHT, "width": WIDTH})
            for label, polygon in objects:
                corner, extent = polygon.min(axis=0), np.ptp(polygon, axis=0)
                geometry = {"bbox": [*corner, *extent], "segmentation": [polygon.ravel().tolist()], "iscrowd": 0}
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1, **geometry}
                )
        categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return directory


def _generate_image(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, np.ndarray]]]:
    background = rng.integers(20, 90, (6, 8, 3), dtype=np.uint8)
    image = Image.fromarray(background).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    objects = []
    bounding_circles: list[tuple[np.ndarray, float]] = []
    for _ in range(rng.integers(2, 6)):
        label, radius = int(rng.integers(len(CLASSES))), rng.uniform(11, 22)
        center = rng.uniform(radius, np.array([WIDTH, HEIGHT]) - radius)
        if all(
            np.linalg.norm(center - other_center) > radius + other_radius
            for other_center, other_radius in bounding_circles
        ):
            num_vertices, hue = list(CLASSES.values())[label]
            angles = np.arange(num_vertices) * 2 * np.pi / num_vertices
            polygon = (center + radius * np.stack([np.sin(angles), -np.cos(angles)], axis=1)).round(1)
            color = colorsys.hsv_to_rgb((hue + rng.normal(0, 0.04)) % 1, rng.uniform(0.6, 1), rng.uniform(0.7, 1))
            ImageDraw.Draw(image).polygon(polygon.ravel().tolist(), tuple(round(255 * channel) for channel in color))
            objects.append((label, polygon))
            bounding_circles.append((center, radius))
    return image, objects
