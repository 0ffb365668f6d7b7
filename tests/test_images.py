"""Decoding: deep images, short JPEGs, frames and orientation."""

import hashlib
import os
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from detector.data import digests, images
from detector.data.digests import image_digests
from detector.data.images import array_rgb, measure_pixel_range, read_header, read_image, upright_rgb

PICTURE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
TWELVE_BITS = (PICTURE * (4095 / 255)).round().astype(np.uint16)


def write_png(path, values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def write_tiff(path, values, order="<", compressed=False, planar=False, orientation=1):
    """Pillow writes no 16-bit colour."""
    height, width, channels = values.shape
    planes = values.transpose(2, 0, 1) if planar else [values]
    strips = [plane.astype(f"{order}u{values.itemsize}").tobytes() for plane in planes]
    strips = [zlib.compress(strip) for strip in strips] if compressed else strips
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if compressed else 1],
        262: [1 if channels == 1 else 2],
        273: np.cumsum([8, *map(len, strips[:-1])]).tolist(),
        274: [orientation],
        277: [channels],
        279: list(map(len, strips)),
        284: [2 if planar else 1],
    }
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        entries += struct.pack(f"{order}HHII", tag, 4, len(numbers), numbers[0] if len(numbers) == 1 else 8 + len(body))
        body += struct.pack(f"{order}{len(numbers)}I", *numbers)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    Path(path).write_bytes(header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def saved(arrays, suffix="tif"):
    paths = [f"{index}.{suffix}" for index in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        Image.fromarray(array).save(path)
    return paths


DEEP_COLOUR = {
    "png": write_png,
    "png with alpha": lambda path, values: write_png(path, np.dstack([values, np.full(values.shape[:2], 65535)])),
    "tiff": write_tiff,
    "big-endian tiff": lambda *given: write_tiff(*given, order=">"),
    "compressed tiff": lambda *given: write_tiff(*given, compressed=True),
    "compressed big-endian tiff": lambda *given: write_tiff(*given, order=">", compressed=True),
    "planar tiff": lambda *given: write_tiff(*given, planar=True),
    "ppm": lambda path, values: Path(path).write_bytes(b"P6 60 40 65535\n" + values.astype(">u2").tobytes()),
    "plain ppm": lambda path, values: Path(path).write_text("P3 60 40 65535\n" + " ".join(map(str, values.ravel()))),
}


@pytest.mark.parametrize("kind", DEEP_COLOUR)
def test_twelve_bit_colour_reads_as_its_eight_bit_original(kind):
    DEEP_COLOUR[kind]("a.png", TWELVE_BITS)
    assert measure_pixel_range(["a.png"]) == (0, 4095)
    assert np.array_equal(read_image("a.png", pixel_range=(0, 4095)), PICTURE)
    assert np.array_equal(read_image("a.png"), PICTURE)
    with Image.open("a.png") as image:
        assert np.array_equal(upright_rgb(image), PICTURE)
        assert np.array_equal(upright_rgb(image, (0, 8190)), (TWELVE_BITS * (255 / 8190)).round())


def test_a_ppm_spans_its_declared_maximum():
    Path("a.ppm").write_bytes(b"P6 60 40 4095\n" + TWELVE_BITS.astype(">u2").tobytes())
    assert np.array_equal(read_image("a.ppm", pixel_range=measure_pixel_range(["a.ppm"])), PICTURE)
    os.truncate("a.ppm", 999)
    with pytest.raises(OSError, match="truncated"):
        read_image("a.ppm")


def test_deep_alpha_shows_white():
    write_png("a.png", np.array([[[819, 65535], [819, 0]]]))
    assert read_image("a.png", pixel_range=(0, 4095)).tolist() == [[[51] * 3, [255] * 3]]


def test_compressed_planes_are_refused_and_not_cut_to_their_high_bytes():
    write_tiff("a.tif", TWELVE_BITS, compressed=True, planar=True)
    with pytest.raises(ValueError, match="save it interleaved"):
        read_image("a.tif")


def test_arrays_read_as_their_files_do():
    assert np.array_equal(array_rgb(TWELVE_BITS), PICTURE)
    assert np.array_equal(array_rgb(TWELVE_BITS + 1000, (1000, 5095)), PICTURE)
    assert np.array_equal(array_rgb(PICTURE, (1000, 5095)), PICTURE)


@pytest.mark.parametrize(
    ("values", "kind", "pixel_range", "expected"),
    [
        ([0, 100, 255], np.uint16, None, [0, 100, 255]),
        ([0, 819, 4095], np.uint16, None, [0, 51, 255]),
        ([0, 819, 4096], np.uint16, None, [0, 13, 64]),
        ([-5, 819, 4095], np.int32, None, [0, 51, 255]),
        ([np.nan, 0.2, 0.6], np.float32, None, [0, 51, 153]),
        ([0, 2, 10], np.float32, None, [0, 51, 255]),
        ([0, 819, 65535], np.uint16, (0, 4095), [0, 51, 255]),
        ([-2000, -600, 1000], np.int32, (-1000, 1000), [0, 51, 255]),
        ([np.nan, -0.6, np.inf], np.float32, (-1, 1), [0, 51, 255]),
        ([0, 100, 255], np.uint8, (0, 4095), [0, 100, 255]),
    ],
)
def test_grey_is_scaled_by_the_range_or_else_by_its_own_peak(values, kind, pixel_range, expected):
    (path,) = saved([np.array([values], kind)])
    assert read_image(path, pixel_range=pixel_range)[0, :, 0].tolist() == expected


def test_hot_pixels_and_one_image_with_glare_change_nothing():
    stack = np.tile(np.linspace(100, 2000, 64).astype(np.uint16), (30, 64, 1))
    assert measure_pixel_range(saved(stack)) == (0, 2000)
    stack[:, ::20, 5::20] = stack[3, :20, :20] = 65535
    assert measure_pixel_range(saved(stack)) == (0, 2000)


def test_sparse_objects_on_a_dark_field_are_not_clipped():
    stack = np.random.default_rng(0).integers(90, 110, (10, 400, 400), np.uint16)
    stack[:2, 50:53, 50:53], stack[:, 9, 9] = 8000, 65535
    assert measure_pixel_range(saved(stack)) == (0, 8000)


def test_a_narrow_band_is_stretched_and_gaps_are_ignored():
    thermal = np.tile(np.linspace(290, 310, 64, dtype=np.float32).repeat(2), (64, 1))
    thermal[:9], thermal[9:20], thermal[30, 30] = np.nan, -3.4e38, 0
    assert measure_pixel_range(saved([thermal, np.full_like(thermal, np.nan)])) == (290, 310)


@pytest.mark.parametrize(("value", "expected"), [(0, (0, 1)), (500, (0, 500))])
def test_a_blank_image_has_a_range(value, expected):
    assert measure_pixel_range(saved([np.full((1, 1), value, np.uint16)])) == expected


def test_the_sample_is_bounded_and_the_same_wherever_the_folder_lies(monkeypatch):
    names = saved([np.full((4, 4), 20000 + index, np.uint16) for index in range(200)])
    Path("moved").mkdir()
    moved = [shutil.copy(name, "moved") for name in reversed(names)]
    decoded, decode = [], images.deep_values
    monkeypatch.setattr(images, "deep_values", lambda image: decoded.append(image) or decode(image))
    assert measure_pixel_range(names) == measure_pixel_range(moved)
    assert len(decoded) == 2 * 64


def test_eight_bit_images_are_not_decoded_and_hide_no_deep_one(monkeypatch):
    plain = saved([PICTURE] * 100, "jpg") + saved([PICTURE] * 100, "png")
    Path("broken.png").write_text("no image")
    write_png("deep.png", TWELVE_BITS)
    assert measure_pixel_range([*plain, "broken.png", "deep.png"]) == (0, 4095)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert measure_pixel_range(plain) is None


def test_images_need_no_torch():
    code = "import sys, detector.data.images; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"optimize": True}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_short_jpeg_is_used_and_a_damaged_one_is_not(mode, options, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NANOSECONDS", -(10**9))
    Image.fromarray(np.tile(PICTURE, (6, 5, 1))).convert(mode).save("whole.jpg", **options)
    data = Path("whole.jpg").read_bytes()
    Path("short.jpg").write_bytes(data[:-20])
    Path("torn.jpg").write_bytes(data[: len(data) // 2])
    assert np.array_equal(read_image("short.jpg")[:220], read_image("whole.jpg")[:220])
    with pytest.raises(OSError, match="truncated"):
        read_image("torn.jpg")
    for _ in ("decoded", "remembered"):
        found, problems = image_digests(["whole.jpg", "short.jpg", "torn.jpg"], tmp_path, 1)
        assert found == [hashlib.sha256(data).hexdigest()[:32], hashlib.sha256(data[:-20]).hexdigest()[:32], ""]
        assert [(problem.file, problem.fatal) for problem in problems] == [("short.jpg", False), ("torn.jpg", True)]
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "WEBP", "PNG"])
def test_several_frames_are_refused(kind):
    first, *rest = (Image.fromarray(PICTURE // divisor) for divisor in (1, 2, 3))
    first.save("a.png", kind, save_all=True, append_images=rest)
    for read in (read_header, read_image, lambda path: upright_rgb(Image.open(path))):
        with pytest.raises(ValueError, match="it has 3 frames; save each"):
            read("a.png")


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        ("MPO", [(60, 40)], {}),
        ("TIFF", [(30, 20), (15, 10)], {}),
        ("TIFF", [(8, 8)], {"compression": "tiff_lzw"}),
        ("TIFF", [(50, 20)], {"tiffinfo": {254: 1}}),
    ],
)
def test_previews_and_pyramid_levels_are_not_frames(kind, sizes, options):
    image = Image.fromarray(PICTURE)
    image.save("plain", kind, **options)
    image.save("a", kind, save_all=True, append_images=[image.resize(size) for size in sizes], **options)
    assert read_header("a") == (60, 40, 1)
    assert np.array_equal(read_image("a"), read_image("plain"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compressed", [False, True])
def test_a_tiff_is_turned_upright_once(orientation, compressed):
    for channels in (1, 3):
        original = Image.fromarray(PICTURE[..., :channels].squeeze()).convert("RGB")
        original.getexif()[274] = orientation
        upright = ImageOps.exif_transpose(original)
        for values in (PICTURE, TWELVE_BITS):
            write_tiff("a.tif", values[..., :channels], compressed=compressed, orientation=orientation)
            assert read_header("a.tif") == (*upright.size, orientation)
            assert np.array_equal(read_image("a.tif"), upright)
            with Image.open("a.tif") as image:
                assert np.array_equal(upright_rgb(image), upright)
                assert np.array_equal(upright_rgb(image), upright)


def test_a_digest_remembered_without_the_checks_hides_nothing(tmp_path):
    Image.fromarray(PICTURE).save("a.tif", save_all=True, append_images=[Image.fromarray(PICTURE)])
    stat = os.stat("a.tif")
    memory = {"a.tif": (f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}", "0" * 32)}
    (tmp_path / "digests").mkdir()
    (tmp_path / "digests" / hashlib.sha256(b"").hexdigest()[:32]).write_bytes(msgspec.msgpack.encode(memory))
    (problem,) = image_digests(["a.tif"], tmp_path, 1)[1]
    assert problem.fatal and "2 frames" in problem.message


def test_a_latin_1_name_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NANOSECONDS", -(10**9))
    path = os.fsdecode(b"\xe9t\xe9/caf\xe9.png")
    Path(path).parent.mkdir()
    Image.fromarray(PICTURE).save(path)
    expected = ([hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]], [])
    assert image_digests([path], tmp_path, 1) == expected
    monkeypatch.setattr(digests, "check_image", lambda _: pytest.fail("decoded again"))
    assert image_digests([path], tmp_path, 1) == expected
