"""Candidate selection and non-maximum suppression (NMS)."""
