"""Cascade R-CNN (Cai and Vasconcelos, 2018): Faster R-CNN with three RoI stages in series, at rising IoU thresholds."""

from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from detlab_detectors.contract import Setup
from detlab_detectors.recipes import DEFAULT_TRAINING
from detlab_detectors.settings import Range, SearchSpace, value
from detlab_detectors.tensors import Detections, Noise, Targets, Term
from detlab_detectors.two_stage.base import TwoStageOutputs
from detlab_detectors.two_stage.faster_rcnn import FasterRcnn, FasterRcnnConfig
from detlab_detectors.two_stage.roi_stage import ROI_STD, RoiStage

STAGE_STDS = (ROI_STD, (0.05, 0.1), (0.033, 0.067))  # each stage's input needs smaller corrections
TERM_SUFFIXES = ("", "_2", "_3")  # the first stage's terms are those of Faster R-CNN
NUM_STAGES = len(STAGE_STDS)


class CascadeRcnnConfig(FasterRcnnConfig):
    class_agnostic: bool = True
    iou_increment: float = value(0.1, "added to positive_iou for each RoI stage after the first", ge=0)
    stage_weight_ratio: float = value(0.5, "a RoI stage's loss weights relative to the previous stage's", gt=0)

    @model_validator(mode="after")
    def _validate_last_threshold(self) -> Self:
        last_iou = self.positive_iou + (NUM_STAGES - 1) * self.iou_increment
        if last_iou > 1:
            raise ValueError(
                f"positive_iou={self.positive_iou} and iou_increment={self.iou_increment} give the last stage an IoU"
                f" threshold of {last_iou:g}, which must be at most 1"
            )
        return self


class CascadeRcnn(FasterRcnn):
    """Each stage has its own head, and trains on the boxes that the previous stage regressed."""

    Config = CascadeRcnnConfig
    search: ClassVar[SearchSpace] = {
        **FasterRcnn.search,
        "positive_iou": Range(0.4, 0.55),
        "iou_increment": Range(0.05, 0.12),
        "stage_weight_ratio": Range(0.5, 1.0),
    }
    recipes: ClassVar[dict[str, dict[str, Any]]] = {
        "default": DEFAULT_TRAINING,
        "paper": {
            **FasterRcnn.recipes["paper"],
            "detector.border_anchors": False,
            "detector.train_proposals": 2000,
            "detector.rpn_box_beta": 1 / 9,
            "detector.box_beta": 1.0,
        },
    }

    def __init__(self, config: CascadeRcnnConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.later_roi_heads = nn.ModuleList(self.build_roi_head() for _ in range(NUM_STAGES - 1))

    def get_roi_heads(self) -> list[nn.Module]:
        return [self.roi_head, *self.later_roi_heads]

    def build_roi_stages(self) -> list[RoiStage]:
        first = self.build_roi_stage()
        return [
            first._replace(
                positive_iou=first.positive_iou + index * self.values.iou_increment,
                std=std,
                noise_stream=first.noise_stream + index,
            )
            for index, std in enumerate(STAGE_STDS)
        ]

    def run_second_stage(
        self, outputs: TwoStageOutputs, proposals: Detections, targets: Targets, noise: Noise
    ) -> dict[str, Term]:
        terms: dict[str, Term] = {}
        for index, (stage, head) in enumerate(zip(self.build_roi_stages(), self.get_roi_heads(), strict=True)):
            rois = stage.sample_rois(proposals, targets, noise)
            roi_outputs = head(self.pool_roi_features(outputs.maps, rois.boxes), rois.boxes)
            for name, term in stage.compute_losses(roi_outputs, rois.boxes, rois.matched_gt_index, targets).items():
                terms[name + TERM_SUFFIXES[index]] = term
            if index < NUM_STAGES - 1:
                proposals = stage.refine_sampled_proposals(roi_outputs, rois, proposals, outputs.get_canvas_sizes())
        return terms

    def get_loss_weight(self, term: str) -> Tensor | float:
        for index in range(1, NUM_STAGES):
            if term.endswith(TERM_SUFFIXES[index]):
                first_weight = super().get_loss_weight(term.removesuffix(TERM_SUFFIXES[index]))
                return first_weight * self.values.stage_weight_ratio**index
        return super().get_loss_weight(term)

    def decode_proposals(self, maps: list[Tensor], proposals: Detections, sizes: Tensor) -> Detections:
        """Return the last stage's boxes, scored by the mean of the logits that each stage gives its own input."""
        stages, stage_logits = self.build_roi_stages(), []
        for index, head in enumerate(self.get_roi_heads()):
            roi_outputs = head(self.pool_roi_features(maps, proposals.boxes), proposals.boxes)
            stage_logits.append(roi_outputs.logits)
            if index < NUM_STAGES - 1:
                proposals = stages[index].refine_proposals(roi_outputs, proposals, sizes)
        mean_logits = torch.stack(stage_logits).mean(dim=0)
        return stages[-1].decode_candidates(roi_outputs._replace(logits=mean_logits), proposals, sizes)
