"""YOLOv1 (Redmon et al., 2016): the grid cell that contains an object's center predicts its class and a few boxes."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from detlab_detectors.assignment import IGNORED, apply_ignore_regions, assign_smallest_box, labels_of
from detlab_detectors.boxes import centers, centers_to_boxes, compute_iou, get_box_sizes
from detlab_detectors.contract import Detector, InputNeeds, Setup
from detlab_detectors.decoding.candidates import best_pairs, within_image
from detlab_detectors.grid import Grid, flatten_maps
from detlab_detectors.losses import masked_sum, one_hot
from detlab_detectors.networks.backbone import Backbone
from detlab_detectors.networks.darknet import NEGATIVE_SLOPE, build_darknet_conv
from detlab_detectors.networks.layers import Norm
from detlab_detectors.networks.passthrough import Passthrough, Stride, choose_stride
from detlab_detectors.networks.pyramid import head_conv
from detlab_detectors.recipes import DEFAULT_TRAINING, PAPER_TRAINING
from detlab_detectors.settings import DetectorConfig, Range, SearchSpace, decoding, shape, weight
from detlab_detectors.tensors import Detections, Noise, Positives, Targets, Term, pick


class YoloV1Config(DetectorConfig):
    head: Literal["conv", "fc"] = shape("conv", "convolutional, or fully connected, which fixes the input size")
    cells: int = shape(7, "grid size of the fc head; with either head, box sizes are relative to this many cells", ge=1)
    stride: Stride | None = shape(None, "output stride of the conv head: 32, or 16 for inputs below 416")
    predictors: int = shape(2, "box predictors per cell", ge=1)
    width: int | None = shape(None, "channels of the head; follows the backbone", ge=32, multiple_of=32)
    norm: Norm = shape("group", "normalization in the head; group norm does not depend on the batch")
    dropout: float = shape(0.5, "dropout probability in the fc head", ge=0, lt=1)
    box_weight: float = weight(5.0)
    object_weight: float = weight()
    background_weight: float = weight(0.5)
    class_weight: float = weight()
    one_per_cell: bool = decoding(False, "keep only each cell's highest-scoring box and class")
    score_threshold: float = 0.001


class YoloV1Outputs(NamedTuple):
    """P predictors in each of N cells. Assignment and loss use cell units, and cells need not be square."""

    encoded: Tensor  # (B, N, P, 4) center offset in the cell, then sqrt(width / cells), sqrt(height / cells)
    confidence: Tensor  # (B, N, P) the expected IoU
    classes: Tensor  # (B, N, C)
    grid: Grid  # at stride 1
    cell_size: Tensor  # (4,) width, height, width, height in pixels


class FullyConnectedNeck(nn.Module):
    """The backbone, four convolutions down to stride 64, and a fully connected layer over the whole image."""

    def __init__(self, config: YoloV1Config, setup: Setup) -> None:
        super().__init__()
        self.backbone = Backbone(setup, [32])
        width = config.width or 2 * self.backbone.head_width
        self.width = 4 * width
        self.layers = nn.Sequential(
            build_darknet_conv(self.backbone.channels[0], width, 3, config.norm),
            *(build_darknet_conv(width, width, 3, config.norm, stride) for stride in (2, 1, 1)),
            nn.Flatten(),
            nn.Linear(width * math.prod(math.ceil(side / 64) for side in setup.canvas), self.width),
            nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True),
            nn.Dropout(config.dropout),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, width, 1, 1)."""
        return self.layers(self.backbone(images)[0])[..., None, None]


class YoloV1(Detector[YoloV1Config, YoloV1Outputs]):
    Config = YoloV1Config
    family = "dense"
    search: ClassVar[SearchSpace] = {
        "box_weight": Range(1.0, 10.0, log=True),
        "background_weight": Range(0.1, 1.0, log=True),
    }
    decoding_search: ClassVar[SearchSpace] = {"nms_iou": Range(0.3, 0.7)}
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": DEFAULT_TRAINING,
        "paper": {
            **PAPER_TRAINING,
            "backbone": "yolov1",
            "pretrained": False,
            "frozen_stages": -1,
            "frozen_norm": False,
            "image_size": "448x448",
            "epochs": 135,
            "batch_size": 64,
            "base_lr": 0.01 / 4,
            "weight_decay": 5e-4,
            "decay_at": (75 / 135, 105 / 135),
            "augment.scale": (0.8, 1.2),
            "augment.color": 0.5,
            "detector.head": "fc",
            "detector.width": 1024,
            "detector.norm": "batch",
        },
    }

    @classmethod
    def needs(cls, config: YoloV1Config, backbone: str) -> InputNeeds:
        return InputNeeds(resize="warp", multiple=64, fixed_size=True) if config.head == "fc" else InputNeeds()

    @classmethod
    def fit(cls, config: YoloV1Config, setup: Setup, box_sizes: Tensor) -> YoloV1Config:
        return config.model_copy(update={"stride": config.stride or choose_stride(setup.canvas)})

    def __init__(self, config: YoloV1Config, setup: Setup) -> None:
        super().__init__(config, setup)
        assert config.stride
        self.neck = (
            FullyConnectedNeck(config, setup)
            if config.head == "fc"
            else Passthrough(setup, config.stride, config.width, config.norm)
        )
        self.resolved_settings["width"] = self.neck.width // (4 if config.head == "fc" else 1)
        # Boxes start at their cell's center, with different sizes so that each predictor matches some objects.
        sqrt_sizes = [0.2 + 0.7 * (index + 1) / (config.predictors + 1) for index in range(config.predictors)]
        initial_bias = [bias for sqrt_size in sqrt_sizes for bias in (0.5, 0.5, sqrt_size, sqrt_size, 0.05)]
        initial_bias += [1 / setup.num_classes] * setup.num_classes
        initial_bias *= config.cells**2 if config.head == "fc" else 1
        self.head = head_conv(self.neck.width, len(initial_bias), kernel=1)
        self.head.bias = nn.Parameter(torch.tensor(initial_bias))

    def forward(self, images: Tensor) -> YoloV1Outputs:
        config = self.config
        maps = self.head(self.neck(images))
        rows, columns = (config.cells, config.cells) if config.head == "fc" else maps.shape[-2:]
        raw = flatten_maps([maps], 5 * config.predictors + self.setup.num_classes)
        predictions = raw[..., : 5 * config.predictors].unflatten(-1, (config.predictors, 5))
        cell_size = [raw.new_full((), side) for side in (images.shape[-1] / columns, images.shape[-2] / rows)]
        grid = Grid(((rows, columns),), (1,), raw.device)
        classes = raw[..., 5 * config.predictors :]
        return YoloV1Outputs(predictions[..., :4], predictions[..., 4], classes, grid, torch.stack(cell_size * 2))

    def encode_boxes(self, grid: Grid, boxes: Tensor) -> Tensor:
        """Return the regression targets for `boxes` (B, N, P, 4), which are in cell units."""
        offsets = centers(boxes) - (grid.points()[:, None] - 0.5)
        return torch.cat([offsets, (get_box_sizes(boxes) / self.config.cells).sqrt()], dim=-1)

    def decode_boxes(self, grid: Grid, encoded: Tensor) -> Tensor:
        """Invert `encode_boxes`."""
        return centers_to_boxes(
            grid.points()[:, None] - 0.5 + encoded[..., :2], encoded[..., 2:].square() * self.config.cells
        )

    def assign_targets(self, outputs: YoloV1Outputs, targets: Targets) -> Tensor:
        """Return (B, N): the index of the smallest box whose center lies in each cell."""
        cells = outputs.grid.find_cell_indices(centers(targets.boxes / outputs.cell_size))[..., 0]
        matched_gt_index = assign_smallest_box(cells, targets, outputs.classes.shape[1])
        return apply_ignore_regions(matched_gt_index, outputs.grid.points() * outputs.cell_size[:2], targets)

    def losses(self, outputs: YoloV1Outputs, targets: Targets, noise: Noise) -> dict[str, Term]:
        matched_gt_index = self.assign_targets(outputs, targets)
        gt_boxes = (pick(targets.boxes, matched_gt_index) / outputs.cell_size)[:, :, None]
        pred_boxes = self.decode_boxes(outputs.grid, outputs.encoded.detach())
        iou = compute_iou(pred_boxes, gt_boxes)
        center_residuals = centers(pred_boxes) - centers(gt_boxes)
        size_residuals = get_box_sizes(pred_boxes) - get_box_sizes(gt_boxes)
        distance = (center_residuals.square() + size_residuals.square()).sum(dim=-1)
        # The predictor of highest IoU is responsible or, if all IoUs are 0, the nearest one.
        best_predictor = torch.where(iou > 0, iou, -distance).argmax(dim=-1)
        responsible = one_hot(best_predictor, self.config.predictors) & (matched_gt_index >= 0)[..., None]

        box_losses = (outputs.encoded - self.encode_boxes(outputs.grid, gt_boxes)).square().sum(dim=-1)
        classes = one_hot(labels_of(matched_gt_index, targets), self.setup.num_classes).float()
        sums = {
            "box": masked_sum(box_losses, responsible),
            "object": masked_sum((outputs.confidence - iou).square(), responsible),
            "background": masked_sum(
                outputs.confidence.square(), ~responsible & (matched_gt_index != IGNORED)[..., None]
            ),
            "class": masked_sum((outputs.classes - classes).square().sum(dim=-1), matched_gt_index >= 0),
        }
        batch_size = iou.new_full((), len(iou))
        return {name: Term(total, batch_size) for name, total in sums.items()}

    def candidates(self, outputs: YoloV1Outputs, sizes: Tensor) -> Detections:
        # The outputs are linear, so clamp them: two negative values would give a positive score.
        scores = outputs.confidence.clamp(0, 1)[..., None] * outputs.classes.clamp(0, 1)[:, :, None]
        if self.config.one_per_cell:
            is_best = one_hot(scores.flatten(2).argmax(dim=-1), self.config.predictors * self.setup.num_classes)
            scores = scores * is_best.view_as(scores)
        scores = scores.flatten(1, 2)
        locations, labels, scores = best_pairs(
            scores, [scores.shape[1]], self.config.score_threshold, self.config.max_candidates
        )
        boxes = self.decode_boxes(outputs.grid, outputs.encoded).flatten(1, 2) * outputs.cell_size
        return within_image(Detections(pick(boxes, locations), scores, labels), sizes)

    def positives(self, outputs: YoloV1Outputs, targets: Targets) -> Positives:
        return Positives(outputs.grid.cells() * outputs.cell_size, self.assign_targets(outputs, targets))
