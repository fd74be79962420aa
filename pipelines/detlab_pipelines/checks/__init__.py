"""Dataset validation: selection of usable images and boxes, and findings for the rest."""
