"""Evaluation of detections against the ground truth, in the pixel coordinates of the original images.

Shapes: N images, G ground-truth boxes, D detections, C classes, T IoU thresholds, R bootstrap resamples.
"""
