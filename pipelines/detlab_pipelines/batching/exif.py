"""Removing orientation metadata from encoded images, because TorchCodec has no option to ignore it.

`standardize_image` has already applied the orientation that the boxes refer to. TorchCodec also reads tags that it
ignores, such as a PNG's eXIf chunk after the pixel data, and would rotate those images away from their boxes.
"""

from collections.abc import Iterator

JPEG_START = b"\xff\xd8"
JPEG_APP1, JPEG_START_OF_SCAN, JPEG_FILL_BYTE = 0xE1, 0xDA, 0xFF
JPEG_MARKERS_WITHOUT_LENGTH = frozenset({0x01, *range(0xD0, 0xDA)})
PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_EXIF_CHUNK_TYPES = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")  # ImageMagick stores EXIF in text chunks


def strip_exif(content: bytes) -> bytes:
    """Return the JPEG or PNG `content` without the segments that can hold EXIF."""
    spans = _find_jpeg_spans(content) if content.startswith(JPEG_START) else _find_png_spans(content)
    parts, offset = [], 0
    for start, end in spans:
        parts.append(content[offset:start])
        offset = end
    return b"".join([*parts, content[offset:]])


def _find_jpeg_spans(content: bytes) -> Iterator[tuple[int, int]]:
    offset = len(JPEG_START)
    while offset + 4 <= len(content) and (marker := content[offset + 1]) != JPEG_START_OF_SCAN:
        if content[offset] != JPEG_FILL_BYTE or marker == JPEG_FILL_BYTE:
            offset += 1
        elif marker in JPEG_MARKERS_WITHOUT_LENGTH:
            offset += 2
        else:
            end = offset + 2 + max(2, int.from_bytes(content[offset + 2 : offset + 4]))
            if marker == JPEG_APP1:
                yield offset, end
            offset = end


def _find_png_spans(content: bytes) -> Iterator[tuple[int, int]]:
    offset = len(PNG_START)
    while content.startswith(PNG_START) and offset + 12 <= len(content):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])  # length, type and CRC are 4 bytes each
        if content[offset + 4 : offset + 8] in PNG_EXIF_CHUNK_TYPES:
            yield offset, end
        offset = end
