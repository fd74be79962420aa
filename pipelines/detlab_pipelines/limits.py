"""Input size limits. Larger input is rejected before it is loaded."""

MAX_PIXELS = 400_000_000
MAX_IMAGE_BYTES = 2 * 2**30
MAX_BOXES_PER_IMAGE = 20_000
MAX_JSON_BYTES = 8 * 2**30
MAX_TEXT_BYTES = 256 * 2**20  # an XML, YAML, label or list file
