"""Folders of images: their pixels, their labels, and what is said about the rest."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from smoothjax.datasets import image_folder
from smoothjax.datasets._folder import classes_with_litter
from tests.datasets.helpers import put

pytestmark = pytest.mark.filterwarnings("error")


def speckles(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def pixels(folder, **options):
    return np.rint(np.asarray(image_folder(folder, **options).inputs) * 255)


@pytest.mark.parametrize(
    "size, resized, left, top",
    [
        ((500, 375), (341, 256), 58, 16),  # 58.5 rounds down to an even number,
        ((375, 503), (256, 343), 16, 60),  # and 59.5 up.
        ((500, 333), (384, 256), 80, 16),
        ((100, 67), (382, 256), 79, 16),
        ((403, 300), (343, 256), 60, 16),  # 343.9 is cut off.
        ((256, 256), (256, 256), 16, 16),
    ],
)
def test_resize_and_crop_follow_torchvision(tmp_path, size, resized, left, top):
    put(tmp_path / "a/1.png", image := speckles(*size), compress_level=0)
    whole = np.asarray(image.resize(resized, Image.Resampling.BILINEAR), np.float32) / 255
    found = image_folder(tmp_path, resize=256, crop=224).inputs[0]
    np.testing.assert_array_equal(found, whole[top : top + 224, left : left + 224], strict=True)


def test_a_small_image_is_padded_more_on_the_right(tmp_path):
    put(tmp_path / "a/1.png", image := speckles(3, 9))
    expected = np.pad(np.asarray(image)[2:8], [(0, 0), (1, 2), (0, 0)])
    np.testing.assert_array_equal(pixels(tmp_path, crop=6)[0], expected)


def test_photos_are_turned_unless_torchvision_is_followed(tmp_path):
    (exif := Image.Exif())[0x0112] = 3
    put(tmp_path / "a/1.png", image := speckles(4, 4), exif=exif)
    stored = np.asarray(image)
    np.testing.assert_array_equal(pixels(tmp_path)[0], stored[::-1, ::-1])
    np.testing.assert_array_equal(pixels(tmp_path, crop=4)[0], stored)
    np.testing.assert_array_equal(pixels(tmp_path, crop=4, upright=True)[0], stored[::-1, ::-1])


def test_only_the_images_that_are_asked_for_are_read(tmp_path):
    for number in range(4):
        put(tmp_path / f"a/{number}.png", Image.new("L", (3, 2), 51 * number))
    (tmp_path / "a/1.png").write_text("damaged")
    inputs, labels = image_folder(tmp_path)
    assert inputs.shape == (4, 2, 3, 1) and labels.tolist() == [0] * 4
    assert inputs[-1].shape == (2, 3, 1) and inputs[:0].shape == (0, 2, 3, 1)
    np.testing.assert_allclose(inputs[[3, 0, 2]].mean((1, 2, 3)), [0.6, 0, 0.4], rtol=1e-6)
    assert image_folder(tmp_path, channels=3).inputs[2:].shape == (2, 2, 3, 3)
    with pytest.raises(ValueError, match=r"1\.png cannot be read"):
        inputs[:2]


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("stroke, under", [(0, 0), (255, 255), (255, 0)])
def test_a_stroke_on_nothing_stays_visible(tmp_path, mode, stroke, under):
    image = Image.fromarray(np.uint8([[[stroke, 255], [under, 0]]]))
    put(tmp_path / "a/1.png", image.convert(mode))
    with pytest.warns(UserWarning, match=r"1\.png has transparent pixels"):
        assert pixels(tmp_path)[0, 0, :, 0].tolist() == [stroke, 255 - stroke]
    assert pixels(tmp_path, background="#808080")[0, 0, :, 0].tolist() == [stroke, 128]


def put_stroke(path, level, odd_level):
    """A bar on a transparent ground, under which is the bar's own colour. One pixel differs."""
    image = np.full((16, 16, 4), level, np.uint8)
    image[..., 3] = 0
    image[4:8, :, 3] = 255
    image[5, 5, :3] = odd_level
    put(path, Image.fromarray(image))


@pytest.mark.parametrize(
    "strokes, ground",
    [
        ([(0, 0), (0, 1), (0, 255)], 255),
        ([(255, 254), (255, 0)], 0),
        ([(0, 1), (255, 255)], 128),  # Only grey shows both.
    ],
)
def test_one_ground_serves_the_whole_folder(tmp_path, strokes, ground):
    for number, stroke in enumerate(strokes):
        put_stroke(tmp_path / f"a/{number}.png", *stroke)
    with pytest.warns(UserWarning, match="every such image is laid on"):
        found = pixels(tmp_path)
    assert (found[:, 0] == ground).all()
    assert found[:, 4, 0, 0].tolist() == [level for level, _ in strokes]


def test_a_folder_that_no_ground_suits_is_refused(tmp_path):
    for level in (0, 128, 255):
        put_stroke(tmp_path / f"a/{level}.png", level, level)
    with pytest.raises(ValueError, match="`--background`"):
        image_folder(tmp_path)
    assert pixels(tmp_path, background="red")[0, 0, 0].tolist() == [255, 0, 0]


def test_a_palette_can_be_transparent(tmp_path):
    put(tmp_path / "a/1.gif", Image.new("P", (1, 1)), transparency=0)
    assert pixels(tmp_path, background="red").ravel().tolist() == [255, 0, 0]


def test_skipped_files_are_named_and_litter_is_not(tmp_path):
    for name in ("a/1.jpg", "a/2.jfif", "a/deep/3.pgm", "b/1.JPEG", "b/@eaDir/1.jpg", "loose.png"):
        put(tmp_path / name)
    (tmp_path / "__pycache__").mkdir()
    for name in ("__pycache__/net.pyc", "README", "a/Thumbs.db", "a/._1.jpg", "b/2.xml"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match=r"skipped 'loose.png', 'b/2.xml'\. "):
        folder = image_folder(tmp_path)
    assert folder.labels.tolist() == [0, 0, 0, 1] and folder.classes == ("a", "b")
    (tmp_path / "b/3.heic").touch(), (tmp_path / "b/link").symlink_to(tmp_path / "a")
    with pytest.raises(ValueError, match=r"'b/3\.heic', 'b/link', whose images would be left out"):
        image_folder(tmp_path)


@pytest.mark.parametrize(
    "classes, labels",
    [(["cat", "bee", "ant"], [2, 0]), ({"ant": 7, "cat": np.int64(7), "dog": 0}, [7, 7])],
)
def test_given_classes_label_the_folders(tmp_path, classes, labels):
    put(tmp_path / "ant/1.png"), put(tmp_path / "cat/1.png"), (tmp_path / "logs").mkdir()
    assert image_folder(tmp_path, classes=classes).labels.tolist() == labels


@pytest.mark.parametrize(
    "options, message",
    [
        ({"classes": ["a", "c"]}, "has 'b'"),
        ({"classes": ["a", "b", "a"]}, "'a', which the classes have more than once"),
        ({"classes": {"a", "b"}}, "not a set"),
        ({"classes": []}, "is empty"),
        ({"classes": "ab"}, "not a str"),
        ({"classes": {0: "a", 1: "b"}}, "names to labels"),
        ({"classes": range(10**10)}, "at most 10,000,000"),
        ({"image_size": 22400}, "at most 4,096"),
        ({"resize": 0}, "`resize`"),
        ({"crop": 2, "image_size": 2}, "not both"),
        ({"channels": 4}, "1 or 3"),
        ({"background": "clear"}, "a colour"),
        ({"resize": 4}, r"b.1\.png has height and width \(4, 8\)"),
        ({"crop": 4}, "not 8-bit"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    put(tmp_path / "a/1.png"), put(tmp_path / "b/1.png", speckles(8, 4))
    put(tmp_path / "b/2.png", Image.new("I;16", (4, 4)))
    with pytest.raises((TypeError, ValueError), match=message):
        pixels(tmp_path, **options)


def test_a_stray_folder_keeps_the_label_that_release_0_1_0_gave_it(tmp_path):
    for name in ("__pycache__", "cat", "dog", "lost+found", ".git"):
        (tmp_path / name).mkdir()
    assert classes_with_litter(tmp_path, 2) is None
    assert classes_with_litter(tmp_path, 3) == ("__pycache__", "cat", "dog")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_once_or_not_at_all(tmp_path, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    for suffix in ("png", "tif"):
        put(tmp_path / f"a/1.{suffix}", image := speckles(3, 2), exif=exif)
    np.testing.assert_array_equal(*pixels(tmp_path))
    np.testing.assert_array_equal(pixels(tmp_path, upright=False), [image, image])


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_later_pages_are_not_dropped(tmp_path, suffix):
    put(
        tmp_path / f"a/1.{suffix}",
        speckles(4, 4),
        save_all=True,
        append_images=[Image.new("RGB", (4, 4))],
    )
    with pytest.raises(ValueError, match="2 pages or frames"):
        pixels(tmp_path)


def png_of_16_bits():
    header = struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + b"\x0f\xff" * 3), b"IEND"]
    sized = (
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(sized)


def tiff_of_16_bits():
    tags = {256: 1, 257: 1, 258: 16, 262: 2, 273: 8, 277: 3, 279: 6}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0\x0e\0\0\0" + b"\xff\x0f" * 3 + b"\7\0" + entries + bytes(4)


@pytest.mark.parametrize(
    "suffix, data",
    [("png", png_of_16_bits()), ("tif", tiff_of_16_bits()), ("ppm", b"P6 1 1 65535 " + bytes(6))],
    ids=["png", "tif", "ppm"],
)
def test_16_bit_colours_are_not_cut_to_8(tmp_path, suffix, data):
    (tmp_path / "a").mkdir()
    (tmp_path / f"a/1.{suffix}").write_bytes(data)
    with pytest.raises(ValueError, match="not 8-bit"):
        pixels(tmp_path)


def test_a_thin_image_is_not_scaled_without_limit(tmp_path):
    put(tmp_path / "a/1.png", Image.new("L", (5000, 1)))
    with pytest.raises(ValueError, match="256 by 1,280,000 pixels"):
        pixels(tmp_path, resize=256, crop=224)
