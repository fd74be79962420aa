"""The identity of an image: a hash of its source file, whatever its name, split or stored size."""

import xxhash

IMAGE_HASH_COLUMN = "image_hash"


def hash_image(content: bytes) -> int:
    """Return the unsigned 64-bit identity of the image file `content`."""
    return truncate_digest(xxhash.xxh3_128_hexdigest(content))


def truncate_digest(digest: str) -> int:
    """Return the identity of the file whose hexadecimal XXH3-128 digest is `digest`."""
    return int(digest[-16:], 16)
