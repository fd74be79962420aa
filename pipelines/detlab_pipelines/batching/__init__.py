"""Conversion of encoded images to augmented, fixed-shape batches on the device."""
