"""Training settings that several detectors share. A recipe maps dotted keys of the training config to values."""

from typing import Any

# The base of every default recipe. At three times this learning rate, a ResNet loses much of its pretraining.
DEFAULT_TRAINING: dict[str, Any] = {
    "optimizer": "muon",
    "muon_backbone": True,
    "feature_norm": True,
    "base_lr": 3e-3,
    "backbone_lr_factor": 0.04,
}

# The base of every paper recipe: SGD with step decay, without EMA, gradient clipping or jitter.
PAPER_TRAINING: dict[str, Any] = {
    "optimizer": "sgd",
    "backbone_lr_factor": 1.0,
    "schedule": "steps",
    "clip_norm": None,
    "ema": False,
    "augment.scale": (1.0, 1.0),
    "augment.color": 0.0,
    "ignore_crowd": False,
    "detector.max_detections": 100,
}

COCO_1X: dict[str, Any] = {
    **PAPER_TRAINING,
    "backbone": "resnet50",
    "image_size": "800x1344",
    "epochs": 12,
    "batch_size": 16,
    "base_lr": 0.01,
    "weight_decay": 1e-4,
    "warmup_steps": 500,
    "decay_at": (8 / 12, 11 / 12),
}
