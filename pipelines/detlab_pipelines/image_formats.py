"""The image file formats that detlab reads. Listing files needs them, and must not wait for Pillow's import."""

# By Pillow's format name, in the order in which they are tried. TGA has no signature, so it is last.
# Pillow's other plugins are icon and game formats, stubs without a decoder, or run Ghostscript.
SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    "AVIF": (".avif", ".avifs"),
    "JPEG2000": (".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    "DDS": (".dds",),
    "PSD": (".psd",),
    "QOI": (".qoi",),
    "SGI": (".sgi",),
    "SUN": (".ras",),
    "PCX": (".pcx",),
    "DIB": (".dib",),
    "TGA": (".tga",),
}
IMAGE_SUFFIXES = tuple(suffix for suffixes in SUFFIXES_BY_FORMAT.values() for suffix in suffixes)
# Images without a decoder. They are listed all the same, so that each is reported with that cause.
UNSUPPORTED_IMAGE_SUFFIXES = (".heic", ".heif", ".jxl", ".exr", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw")
