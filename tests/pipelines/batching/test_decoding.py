import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchcodec.decoders import decode_image, decode_jpeg

from detlab_pipelines.batching import decoding
from detlab_pipelines.batching.decoding import decode_images, decode_with_nvjpeg, probe_nvjpeg
from detlab_pipelines.images import standardize_image
from tests.pipelines.datasets import encode_image, generate_image

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
IMAGE = generate_image(np.random.default_rng(0), 48, 64)
GRAY_LEVELS = [10, 60, 110, 160]
JPEGS = [encode_image(Image.new("RGB", (64, 48), (color,) * 3)) for color in GRAY_LEVELS]


def build_exif(field_type):
    """Orientation 6, a rotation by 90 degrees. The standard field type is 3 (SHORT)."""
    return b"II*\0" + struct.pack("<IHHHIII", 8, 1, ExifTags.Base.Orientation, field_type, 1, 6, 0)


def append_png_chunk(chunk_type, payload):
    content, body = encode_image(IMAGE, "PNG"), chunk_type + payload
    return content[:-12] + struct.pack(">I", len(payload)) + body + struct.pack(">I", zlib.crc32(body)) + content[-12:]


def insert_jpeg_exif(exif, padding=b""):
    content, payload = encode_image(IMAGE), b"Exif\0\0" + exif
    return content[:2] + padding + b"\xff\xe1" + struct.pack(">H", len(payload) + 2) + payload + content[2:]


IGNORED_ORIENTATIONS = {
    "png chunk after the pixels": append_png_chunk(b"eXIf", build_exif(3)),
    "png text after the pixels": append_png_chunk(
        b"tEXt", b"Raw profile type exif\0\nexif\n26\n" + build_exif(3).hex().encode()
    ),
    "jpeg tag of type byte": insert_jpeg_exif(build_exif(1)),
    "jpeg tag after fill bytes": insert_jpeg_exif(build_exif(1), padding=b"\xff\xff\xff"),
}


@pytest.mark.parametrize("content", IGNORED_ORIENTATIONS.values(), ids=IGNORED_ORIENTATIONS)
def test_decode_images_ignored_orientation_does_not_rotate(content):
    assert standardize_image(content) == (content, 48, 64)
    assert decode_image(content).shape == (3, 64, 48)
    expected = np.asarray(Image.open(io.BytesIO(content)))
    np.testing.assert_array_equal(decode_images([content], CPU)[0].permute(1, 2, 0), expected)


def test_decode_images_animated_png_returns_first_frame():
    stored, *_ = standardize_image(encode_image(IMAGE, "PNG", save_all=True, append_images=[IMAGE.rotate(180)]))
    np.testing.assert_array_equal(decode_images([stored], CPU)[0].permute(1, 2, 0), np.asarray(IMAGE))


@pytest.fixture
def inject_nvjpeg_error(monkeypatch):
    """Return a function that fails batches with a file for which `is_rejected` holds, and records batch sizes."""

    def inject(is_rejected, message):
        def decode_or_raise(buffers, **options):
            batch_sizes.append(len(buffers))
            if any(is_rejected(buffer.numpy().tobytes()) for buffer in buffers):
                raise RuntimeError(message)
            return decode_jpeg(buffers, **options)

        batch_sizes = []
        monkeypatch.setattr(decoding, "decode_jpeg", decode_or_raise)
        return batch_sizes

    probe_nvjpeg.cache_clear()
    yield inject
    probe_nvjpeg.cache_clear()


def decode_gray_levels(messages):
    buffers = {index: torch.frombuffer(bytearray(content), dtype=torch.uint8) for index, content in enumerate(JPEGS)}
    return {index: image.unique().item() for index, image in decode_with_nvjpeg(buffers, CPU, messages.append).items()}


def test_nvjpeg_valid_batch_decodes_in_one_call(inject_nvjpeg_error):
    batch_sizes, messages = inject_nvjpeg_error(lambda _: False, ""), []
    assert decode_gray_levels(messages) == dict(enumerate(GRAY_LEVELS))
    assert (batch_sizes, messages) == ([4], [])


def test_nvjpeg_rejected_file_falls_back_alone(inject_nvjpeg_error):
    inject_nvjpeg_error(JPEGS[2].__eq__, "Unknown chroma subsampling\nframe #0")
    messages = []
    assert decode_gray_levels(messages) == {0: 10, 1: 60, 3: 160}
    assert messages == ["JPEGs that nvJPEG rejects are decoded on the CPU, which is slower: Unknown chroma subsampling"]


def test_nvjpeg_unavailable_does_not_retry_files(inject_nvjpeg_error):
    batch_sizes, messages = inject_nvjpeg_error(lambda _: True, "status 6"), []
    assert decode_gray_levels(messages) == decode_gray_levels(messages) == {}
    assert batch_sizes == [4, 1, 4]
    assert set(messages) == {"nvJPEG is unavailable, so all JPEGs are decoded on the CPU, which is slower: status 6"}


@pytest.mark.gpu
def test_nvjpeg_standard_jpegs_need_no_fallback():
    contents = [encode_image(IMAGE), encode_image(IMAGE, progressive=True), encode_image(IMAGE.convert("L"))]
    contents += [encode_image(IMAGE, subsampling=0), IGNORED_ORIENTATIONS["jpeg tag of type byte"]]
    messages = []
    for gpu_image, cpu_image in zip(
        decode_images(contents, GPU, messages.append), decode_images(contents, CPU), strict=True
    ):
        assert (gpu_image.device, gpu_image.shape) == (GPU, (3, 48, 64))
        assert (gpu_image.cpu().float() - cpu_image).abs().mean() < 4  # the two upsample chroma differently
    assert (messages, probe_nvjpeg(GPU)) == ([], None)


@pytest.mark.gpu
def test_nvjpeg_unknown_subsampling_falls_back_alone():
    """Luma 3x1 is valid JPEG, and nvJPEG has no name for it. The scan has more blocks than this header needs."""
    content = bytearray(encode_image(Image.new("RGB", (256, 256), (128,) * 3)))
    header_offset = content.index(b"\xff\xc0")
    content[header_offset + 5 : header_offset + 9] = struct.pack(">HH", 48, 64)
    content[header_offset + 11] = 0x31
    messages = []
    images = decode_images([JPEGS[0], bytes(content), JPEGS[1]], GPU, messages.append)
    assert [image.device for image in images] == [GPU] * 3
    assert [images[index].float().mean().item() for index in (0, 2)] == pytest.approx(GRAY_LEVELS[:2], abs=1)
    assert images[1].cpu().equal(decode_images([bytes(content)], CPU)[0])
    assert [message.partition(",")[0] for message in messages] == ["JPEGs that nvJPEG rejects are decoded on the CPU"]


@pytest.mark.gpu
def test_decode_images_preserves_memory_of_queued_kernels():
    gpu = torch.device("cuda")
    white, black = ([encode_image(Image.new("RGB", (640, 480), color))] * 4 for color in ("white", "black"))
    for _ in range(10):
        images = decode_images(white, gpu)
        torch.cuda._sleep(10**8)
        minima = [image.min() for image in images]
        del images
        decode_images(black, gpu)
        assert torch.stack(minima).tolist() == [255] * 4


@pytest.mark.gpu
def test_decode_images_on_gpu_matches_cpu():
    image = generate_image(np.random.default_rng(0), 90, 120)
    contents = [
        encode_image(image),
        encode_image(image, progressive=True),
        encode_image(image.convert("L")),
        encode_image(image, "PNG"),
    ]
    for gpu_image, cpu_image in zip(
        decode_images(contents, torch.device("cuda")), decode_images(contents, CPU), strict=True
    ):
        assert (gpu_image.cpu().float() - cpu_image).abs().mean() < 2
