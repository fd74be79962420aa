"""The workloads that speed.py times: one call for a batch, by detlab or by torchvision."""

import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from detlab.config.resolver import resolve_config
from detlab.distributed import DistributedContext
from detlab.inference.loading import TrainedModel
from detlab.inference.predictor import Predictor
from detlab.models.hardware import get_default_device
from detlab.models.spec import EVAL_BATCH_SIZES, ModelSpec
from detlab.training.step import TrainStep
from detlab_detectors.contract import AnyDetector
from detlab_detectors.tensors import Noise, Targets, Term
from detlab_pipelines.batching.canvas import CanvasSpec
from detlab_pipelines.batching.decoding import decode_images
from detlab_pipelines.batching.train_batcher import TrainBatch
from detlab_pipelines.ground_truth import Category

DEVICE = get_default_device()
PEERS = ("fcos", "faster-rcnn", "retinanet", "ssd")
NUM_CLASSES, MAX_OBJECTS, MAX_BOXES = 80, 14, 100
LR = 1e-5
# Below an untrained network's scores, so that both sides suppress a full list of candidates.
SCORE_THRESHOLD = 0.001


@dataclass(frozen=True)
class Case:
    work: str
    detector: str
    batch: int
    height: int
    width: int
    backbone: str

    @classmethod
    def parse(cls, name: str, backbone: str) -> Self:
        work, detector, shape = name.split(":")
        batch, height, width = map(int, shape.split("x"))
        return cls(work, detector, batch, height, width, "vgg16" if detector == "ssd" else backbone)


def build_call(case: Case, side: str) -> Callable[[], object]:
    if side.startswith("torchvision"):
        return (build_peer_step if case.work == "step" else build_peer_prediction)(
            case, side.removeprefix("torchvision-")
        )
    return build_detlab_step(case, side) if case.work == "step" else build_detlab_prediction(case)


def make_random_batch(case: Case) -> tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]:
    rng, limit = torch.Generator().manual_seed(0), torch.tensor([case.width, case.height])
    boxes, labels = [], []
    for count in torch.randint(1, MAX_OBJECTS + 1, (case.batch,), generator=rng).tolist():
        sizes = 16 + torch.rand(count, 2, generator=rng).square() * limit / 3
        corners = torch.rand(count, 2, generator=rng) * (limit - sizes)
        boxes.append(torch.cat([corners, corners + sizes], dim=1).to(DEVICE))
        labels.append(torch.randint(1, NUM_CLASSES, (count,), generator=rng).to(DEVICE))
    return torch.rand(case.batch, case.height, case.width, 3, device=DEVICE).permute(0, 3, 1, 2), boxes, labels


def make_jpegs(case: Case) -> list[bytes]:
    pixels = np.random.default_rng(0).integers(0, 256, (case.height // 4, case.width // 4, 3), np.uint8)
    image = Image.fromarray(pixels).resize((case.width, case.height), Image.Resampling.BICUBIC)
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return [content.getvalue()] * case.batch


def build_detlab_model(case: Case, optimizer: str = "sgd") -> tuple[ModelSpec, AnyDetector]:
    """Build the `paper` recipe's network, which is torchvision's. Weights from a file freeze like pretrained ones."""
    with tempfile.TemporaryDirectory() as directory:
        save_file(timm.create_model(case.backbone).state_dict(), weights := Path(directory, "random.safetensors"))
        settings = {"backbone": case.backbone, "pretrained": weights, "batch_size": case.batch, "ema": False}
        settings |= {"optimizer": optimizer, "detector.score_threshold": SCORE_THRESHOLD}
        settings |= {"frozen_stages": 1}
        config = resolve_config(case.detector, "paper" if case.detector in PEERS else "default", settings=settings)
        layout = CanvasSpec(resize="letterbox", multiple=1, canvases=((case.height, case.width),))
        spec = ModelSpec(
            config=config, categories=[Category(name=str(n), id=n) for n in range(NUM_CLASSES)], layout=layout
        )
        fitted = config.detector_class.fit(config.detector_config, spec.setup, torch.zeros(0, 2))
        spec = spec.model_copy(update={"config": config.with_detector_config(fitted)})
        return spec, spec.build_detector()


def build_detlab_step(case: Case, side: str) -> Callable[[], object]:
    """`side` is `detlab`, `detlab-muon` or `bare-network`, optionally with an execution mode: `detlab:replayed`."""
    spec, detector = build_detlab_model(case, "muon" if side.startswith("detlab-muon") else "sgd")
    if side.startswith("bare-network"):
        detector.losses = sum_outputs
    execution = side.partition(":")[2] or ("captured" if DEVICE.type == "cuda" else "eager")
    step = TrainStep(detector, spec.config, DistributedContext(DEVICE), execution)
    images, boxes, labels = make_random_batch(case)
    targets = Targets.pad(boxes, labels, slots=None if execution == "eager" else MAX_BOXES)
    batch = TrainBatch(images, targets, Noise(torch.arange(case.batch, device=DEVICE)))

    def call() -> None:
        step(batch, LR, 1)
        if step.executor.warnings:  # a fallback must not be reported as this execution mode
            raise RuntimeError(step.executor.warnings[0])

    return call


def sum_outputs(outputs: Any, targets: Targets, noise: Noise) -> dict[str, Term]:
    total = sum(leaf.float().mean() for leaf in tree_leaves(outputs) if getattr(leaf, "requires_grad", False))
    return {"outputs": Term(total, targets.valid.sum())}


def build_detlab_prediction(case: Case) -> Callable[[], object]:
    spec, detector = build_detlab_model(case)
    detector.to(DEVICE, memory_format=torch.channels_last).eval()
    predictor, encoded = Predictor(TrainedModel("untrained", None, spec, detector)), make_jpegs(case)
    return lambda: predictor(encoded)


def build_peer_model(case: Case, mode: str) -> torch.nn.Module:
    size = {"min_size": min(case.height, case.width), "max_size": max(case.height, case.width)}
    frozen = {"backbone_name": case.backbone, "weights": None, "trainable_layers": 3}
    if case.detector == "ssd":
        model = detection.ssd.SSD(
            detection.ssd._vgg_extractor(torchvision.models.vgg16(), highres=False, trainable_layers=3),
            detection.anchor_utils.DefaultBoxGenerator([[2], [2, 3], [2, 3], [2, 3], [2], [2]]),
            (300, 300),
            NUM_CLASSES + 1,
        )
    elif case.detector == "faster-rcnn":
        model = detection.FasterRCNN(
            resnet_fpn_backbone(**frozen), NUM_CLASSES + 1, box_score_thresh=SCORE_THRESHOLD, **size
        )
    else:
        coarsest = 256 if case.detector == "fcos" else timm.create_model(case.backbone).num_features
        pyramid = resnet_fpn_backbone(**frozen, returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(coarsest, 256))
        model_class = detection.FCOS if case.detector == "fcos" else detection.RetinaNet
        model = model_class(pyramid, NUM_CLASSES, score_thresh=SCORE_THRESHOLD, **size)
    for norm in model.modules():
        if isinstance(norm, torchvision.ops.FrozenBatchNorm2d):
            norm.weight.fill_(0.5)  # otherwise random activations grow with the depth until they overflow
    return model.to(DEVICE, memory_format=torch.contiguous_format if mode == "default" else torch.channels_last)


def build_peer_step(case: Case, mode: str) -> Callable[[], object]:
    model, (images, boxes, labels) = build_peer_model(case, mode).train(), make_random_batch(case)
    if mode == "compiled":  # the parts of it that have fixed shapes
        for part in (model.backbone, model.rpn.head if case.detector == "faster-rcnn" else model.head):
            part.compile(dynamic=False)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trainable, LR, momentum=0.9, weight_decay=1e-4, fused=mode != "default")
    targets = [{"boxes": rows, "labels": classes} for rows, classes in zip(boxes, labels, strict=True)]
    image_list = list(images.contiguous())

    def call() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=mode != "default"):
            loss = sum(model(image_list, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return call


def build_peer_prediction(case: Case, mode: str) -> Callable[[], object]:
    model, encoded = build_peer_model(case, mode).eval(), make_jpegs(case)

    @torch.no_grad()
    def call() -> object:
        results, size = [], EVAL_BATCH_SIZES[DEVICE.type]
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=mode != "default"):
            for start in range(0, len(encoded), size):
                results += model([image / 255 for image in decode_images(encoded[start : start + size], DEVICE)])
        return [{name: part.cpu() for name, part in result.items()} for result in results]

    return call
