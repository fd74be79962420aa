"""YOLOv2 (Redmon and Farhadi, 2017): k-means anchors on one grid, with objectness that predicts the IoU."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional as F

from detlab_detectors.anchor_based.yolo import DARKNET_TRAINING, Yolo, YoloAssignment, YoloConfig, YoloOutputs
from detlab_detectors.boxes import compute_iou
from detlab_detectors.contract import Setup
from detlab_detectors.losses import masked_sum
from detlab_detectors.networks.passthrough import Passthrough, Stride, choose_stride
from detlab_detectors.recipes import DEFAULT_TRAINING
from detlab_detectors.settings import shape, value, weight
from detlab_detectors.tensors import Targets, pick

VOC_ANCHOR_CELLS = ((1.3221, 1.73145), (3.19275, 4.00944), (5.05587, 8.09892), (9.47112, 4.84053), (11.2364, 10.0071))


class YoloV2Config(YoloConfig):
    stride: Stride | None = shape(None, "output stride: 32, or 16 for inputs below 416")
    anchor_images: int = value(256, "for this many images, unassigned predictions regress to their anchors", ge=0)
    anchor_weight: float = weight(0.01)
    ignore_iou: float = 0.6
    object_weight: float = 2.5
    background_weight: float = 0.5


def compute_box_losses(raw: Tensor, offsets: Tensor | float, log_scales: Tensor | float) -> Tensor:
    return 0.5 * ((raw[..., :2].sigmoid() - offsets).square() + (raw[..., 2:4] - log_scales).square()).sum(dim=-1)


class YoloV2(Yolo[YoloV2Config]):
    Config = YoloV2Config
    center_ranges = (1.0,)
    paper_anchors = tuple((32 * width, 32 * height) for width, height in VOC_ANCHOR_CELLS)
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": DEFAULT_TRAINING,
        "paper": {
            **DARKNET_TRAINING,
            "backbone": "darknet19",
            "epochs": 310,  # 80,000 steps on VOC07+12
            "decay_at": (0.5, 0.75),
            "detector.width": 1024,
            "detector.stride": 32,
            "detector.anchor_images": 12800,
        },
    }

    @classmethod
    def fit(cls, config: YoloV2Config, setup: Setup, box_sizes: Tensor) -> YoloV2Config:
        config = config.model_copy(update={"stride": config.stride or choose_stride(setup.canvas)})
        return super().fit(config, setup, box_sizes)

    def __init__(self, config: YoloV2Config, setup: Setup) -> None:
        super().__init__(config, setup)
        assert config.stride
        self.neck = Passthrough(setup, config.stride, config.width, config.norm)
        self.resolved_settings["width"] = self.neck.width
        # A squared error on a sigmoid has almost no gradient near 0, so objectness starts well above it.
        self.head = self.build_output_layer(self.neck.width, objectness=0.1)

    def forward(self, images: Tensor) -> YoloOutputs:
        return self.flatten_outputs([self.head(self.neck(images))], [self.neck.stride])

    def sum_losses(self, outputs: YoloOutputs, targets: Targets, assignment: YoloAssignment) -> dict[str, Tensor]:
        locations, is_assigned, negative = assignment
        assigned_raw = pick(outputs.raw, locations)
        box_losses = compute_box_losses(assigned_raw, *self.encode_boxes(outputs.grid, locations, targets.boxes))
        iou = compute_iou(pick(self.decode_boxes(outputs).detach(), locations), targets.boxes)
        prior_losses = compute_box_losses(outputs.raw, 0.5, 0.0)
        unassigned_prior_loss = prior_losses.sum() - masked_sum(pick(prior_losses, locations), is_assigned)
        return {
            "box": masked_sum(self.compute_box_weights(outputs.grid, targets.boxes) * box_losses, is_assigned),
            "object": masked_sum((assigned_raw[..., 4].sigmoid() - iou).square(), is_assigned),
            "background": masked_sum(outputs.raw[..., 4].sigmoid().square(), negative),
            "class": masked_sum(
                F.cross_entropy(assigned_raw[..., 5:].mT, targets.labels, reduction="none"), is_assigned
            ),
            "anchor": unassigned_prior_loss * (self.images_seen < self.values.anchor_images),
        }

    def compute_class_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)
