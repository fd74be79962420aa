"""The table of detector names, and construction by name."""

import difflib
import importlib
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from detlab_detectors.contract import AnyDetector, Detector, Setup
from detlab_detectors.errors import SettingError

CATALOGUE = {
    "faster-rcnn": "detlab_detectors.two_stage.faster_rcnn:FasterRcnn",
    "faster-rcnn-c4": "detlab_detectors.two_stage.faster_rcnn_c4:FasterRcnnC4",
    "cascade-rcnn": "detlab_detectors.two_stage.cascade_rcnn:CascadeRcnn",
    "retinanet": "detlab_detectors.anchor_based.retinanet:RetinaNet",
    "ssd": "detlab_detectors.anchor_based.ssd:Ssd",
    "refinedet": "detlab_detectors.anchor_based.refinedet:RefineDet",
    "yolov1": "detlab_detectors.dense.yolov1:YoloV1",
    "yolov2": "detlab_detectors.anchor_based.yolov2:YoloV2",
    "yolov3": "detlab_detectors.anchor_based.yolov3:YoloV3",
    "yolov4": "detlab_detectors.anchor_based.yolov4:YoloV4",
    "yolov5": "detlab_detectors.anchor_based.yolov5:YoloV5",
    "yolov7": "detlab_detectors.anchor_based.yolov7:YoloV7",
    "densebox": "detlab_detectors.dense.densebox:DenseBox",
    "unitbox": "detlab_detectors.dense.unitbox:UnitBox",
    "fcos": "detlab_detectors.dense.fcos:Fcos",
    "fsaf": "detlab_detectors.dense.fsaf:Fsaf",
    "foveabox": "detlab_detectors.dense.foveabox:FoveaBox",
    "centernet": "detlab_detectors.keypoint.centernet:CenterNet",
    "cornernet": "detlab_detectors.keypoint.cornernet:CornerNet",
    "centernet-triplets": "detlab_detectors.keypoint.centernet_triplets:CenterNetTriplets",
    "extremenet": "detlab_detectors.keypoint.extremenet:ExtremeNet",
}


def get_detector_class(name: str) -> type[Detector[Any, Any]]:
    """Import and return the detector class for `name`: a key of `CATALOGUE`, or `module:Class`."""
    module_name, _, class_name = CATALOGUE.get(name, name).partition(":")
    if not class_name:
        close_matches = difflib.get_close_matches(name.lower(), CATALOGUE, n=1)
        hint = (
            f"Did you mean '{close_matches[0]}'?"
            if close_matches
            else f"Choose from {', '.join(CATALOGUE)}, or module:Class."
        )
        raise SettingError(f"There is no detector '{name}'. {hint}")
    if not module_name or module_name.startswith(".") or module_name.endswith(".py"):
        raise SettingError(f"'{name}' does not name a module. For the class Mine in the file mine.py, give mine:Mine.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise SettingError(f"Cannot import the detector '{name}': {error}. Is it on PYTHONPATH?") from error
    detector_class = getattr(module, class_name, None)
    if not (isinstance(detector_class, type) and issubclass(detector_class, Detector)):
        raise SettingError(f"{module.__file__} has no subclass of Detector called '{class_name}'.")
    return detector_class


def build(name: str, box_sizes: Tensor | None = None, **settings: Any) -> AnyDetector:
    """Build the detector `name` for use outside the platform. `settings` are fields of `Setup` and of its config.

    `box_sizes` (G, 2) are the widths and heights of the training boxes in input pixels, to which anchors are fitted.
    """
    detector_class = get_detector_class(name)
    setup = Setup(**{field.name: settings.pop(field.name) for field in fields(Setup) if field.name in settings})
    config = detector_class.Config(**settings).fit_max_detections(max_objects=0)
    box_sizes = torch.zeros(0, 2) if box_sizes is None else box_sizes
    return detector_class(detector_class.fit(config, setup, box_sizes), setup)
