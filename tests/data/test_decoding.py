"""The pixels that each kind of file gives."""

import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from image_files import draw_picture
from PIL import Image, ImageOps
from pydicom import uid
from pydicom.encaps import encapsulate

from fedproj.data.decoding import decode_image, raster
from fedproj.data.decoding.raster import ChannelSelectionError, UnreadableImageError
from fedproj.data.options import VERSION_1_PREPROCESSING, Preprocessing

RAMP = np.array([[0, 1000], [2000, 3000]], np.uint16)
RAMP_LEVELS = [[0, 85], [170, 255]]


def encode(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file


def encode_tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file


def encode_dicom(values, photometric="MONOCHROME2", compress=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, 8 * values.itemsize)
    dataset.update(tags)
    if compress:
        dataset.file_meta.TransferSyntaxUID, encoder = compress
        dataset.PixelData = encapsulate([encoder(values)])
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file


def decode(file, size=2, **options):
    return decode_image(file, size, Preprocessing(**options))


def decode_grey(file, **options):
    pixels = decode(file, **options)
    assert (pixels == pixels[..., :1]).all()
    return pixels[..., 0].tolist()


@pytest.mark.parametrize(
    "file",
    [
        encode(Image.fromarray(RAMP)),
        encode_tiff(RAMP),
        encode_tiff(RAMP.astype(">u2"), compression="lzw"),
        encode_tiff(RAMP.astype(np.float32)),
        encode_tiff(RAMP.astype(np.int32)),
        encode_tiff(np.dstack([RAMP] * 3), photometric="rgb"),
        encode_tiff(np.stack([RAMP] * 3), photometric="rgb", planarconfig="separate"),
        encode_tiff(3000 - RAMP, photometric="miniswhite"),
        encode_tiff(RAMP[::-1, ::-1], extratags=[(274, "H", 1, 3, False)]),
        io.BytesIO(imagecodecs.png_encode(np.dstack([RAMP] * 3))),
        io.BytesIO(imagecodecs.png_encode(np.dstack([RAMP, np.full_like(RAMP, 65535)]))),
        encode_dicom(RAMP),
        encode_dicom(3000 - RAMP, "MONOCHROME1"),
        encode_dicom((RAMP // 2).astype(np.int16) - 500, RescaleSlope=2, RescaleIntercept=1000),
    ],
)
def test_high_bit_depth_files_follow_the_intensity_range(file):
    assert decode_grey(file, intensity_range=(0, 3000)) == RAMP_LEVELS


@pytest.mark.parametrize(
    "compress",
    [
        (
            uid.JPEGLosslessSV1,
            lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=16),
        ),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda values: imagecodecs.jpeg2k_encode(values, 0, codecformat="j2k")),
    ],
)
def test_compressed_dicom_equals_uncompressed(compress):
    values = np.kron(RAMP, np.ones((16, 16), np.uint16))
    expected, actual = (decode(encode_dicom(values, compress=each), 32) for each in (None, compress))
    assert expected.any()
    np.testing.assert_array_equal(actual, expected)


def test_dicom_window_applies_after_the_rescale_unless_a_range_is_set():
    file = encode_dicom(
        RAMP, RescaleSlope=1, RescaleIntercept=-1000, WindowCenter=[500.5, 0], WindowWidth=[3001 - 2000, 9]
    )
    assert decode_grey(file, intensity_range=(-1000, 2000)) == [[0, 0], [255, 255]]
    assert decode_grey(file, intensity_range=(-1000, 2000), apply_dicom_window=False) == RAMP_LEVELS


@pytest.mark.parametrize(
    ("file", "count"),
    [
        (
            encode_tiff(np.dstack([0 * RAMP] * 5 + [RAMP]), photometric="minisblack", planarconfig="contig"),
            "6 bands",
        ),
        (encode_tiff(np.stack([0 * RAMP] * 5 + [RAMP]), photometric="minisblack"), "6 pages"),
        (
            encode(
                Image.fromarray(0 * RAMP), "TIFF", save_all=True, append_images=[Image.fromarray(RAMP)] * 5
            ),
            "6 pages",
        ),
        (encode_dicom(np.stack([0 * RAMP] * 5 + [RAMP])), "6 frames"),
    ],
)
def test_several_bands_need_channels(file, count):
    for channels in ((), (6,)):
        with pytest.raises(ChannelSelectionError, match=f"it has {count}: set channels"):
            decode(file, channels=channels)
    assert decode_grey(file, channels=(5,), intensity_range=(0, 3000)) == RAMP_LEVELS
    assert decode(file, channels=(0, 0, 5), intensity_range=(0, 3000))[1, 1].tolist() == [0, 0, 255]


def test_a_thumbnail_page_is_not_a_band():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(RAMP)
        writer.write(RAMP[:1, :1], subfiletype=1)
    assert decode_grey(file, intensity_range=(0, 3000)) == RAMP_LEVELS


@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_without_a_range_an_image_is_scaled_by_its_bit_depth(top):
    values = np.array([[0, top // 3], [2 * top // 3, top]], np.uint16)
    for preprocessing in (Preprocessing(), VERSION_1_PREPROCESSING):
        assert (
            decode_image(encode(Image.fromarray(values), "TIFF"), 2, preprocessing)[..., 0].tolist()
            == RAMP_LEVELS
        )


def test_without_a_range_floats_above_one_keep_their_contrast():
    assert decode_grey(encode_tiff(RAMP * (1.01 / 3000))) == RAMP_LEVELS


def test_exif_rotation_is_applied_and_malformed_exif_is_ignored():
    image, exif = Image.fromarray(np.array([[10, 20], [30, 40]], np.uint8)), Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise
    assert decode_grey(encode(image, exif=exif)) == [[30, 10], [40, 20]]
    for malformed in (b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\x08\0\0\0\xff\xff"):
        assert decode_grey(encode(image, exif=malformed)) == [[10, 20], [30, 40]]


@pytest.mark.parametrize(
    ("image", "image_format", "color"),
    [
        (Image.new("CMYK", (9, 5), (0, 255, 255, 0)), "TIFF", [255, 0, 0]),
        (Image.new("RGB", (5, 9), (0, 0, 255)).convert("P"), "GIF", [0, 0, 255]),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "PNG", [255, 255, 255]),
        (Image.new("LA", (4, 4), (0, 51)), "PNG", [204, 204, 204]),
        (Image.new("LA", (4, 4), (255, 51)), "PNG", [51, 51, 51]),  # white would hide it
        (Image.new("1", (4, 4), 1), "BMP", [255, 255, 255]),
        (Image.new("F", (4, 4), 0.2), "TIFF", [51, 51, 51]),
    ],
)
def test_modes_give_what_a_viewer_shows(image, image_format, color):
    assert decode(encode(image, image_format), 3).reshape(-1, 3).tolist() == [color] * 9


def test_a_grey_profile_is_applied():
    white = struct.pack(">3i", 63190, 65536, 54061)
    header = struct.pack(">I4xI4s4s4s12x4s28x", 192, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp") + white
    tags = struct.pack(">I4sII4sII", 2, b"wtpt", 156, 20, b"kTRC", 176, 14)
    linear = header.ljust(128, b"\0") + tags + b"XYZ \0\0\0\0" + white + b"curv\0\0\0\0\0\0\0\x01\x01\0\0\0"
    file = encode(Image.new("L", (2, 2), 128), icc_profile=linear)
    assert decode(file)[0, 0].tolist() == pytest.approx([188] * 3, abs=1)  # sRGB's code for half the light
    assert decode_image(file, 2, VERSION_1_PREPROCESSING)[0, 0].tolist() == [128] * 3


def test_heic_gives_the_picture():
    pillow_heif.from_pillow(picture := draw_picture("phone")).save(file := io.BytesIO(), quality=95)
    assert np.abs(decode(file, 96).astype(int) - np.asarray(picture)).mean() < 3


def test_only_crop_loses_the_edge_of_a_wide_image():
    image = Image.new("L", (64, 16), 0)
    image.paste(255, (0, 0, 16, 16))
    assert decode(image, 16)[:, 1, 0].tolist() == [255] * 16
    assert decode(image, 16, resize="pad")[:, 1, 0].tolist() == [128] * 6 + [255] * 4 + [128] * 6
    assert not decode(image, 16, resize="crop").any()


def test_version_1_is_the_central_square_on_white():
    picture = draw_picture("wide").resize((90, 50))
    expected = ImageOps.fit(picture, (16, 16), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(decode_image(encode(picture), 16, VERSION_1_PREPROCESSING), expected)
    assert (decode_image(encode(Image.new("LA", (4, 4), (255, 51))), 2, VERSION_1_PREPROCESSING) == 255).all()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_reducing_a_large_image_in_strips_keeps_the_picture(mode, monkeypatch):
    picture = draw_picture("large").resize((402, 300))
    file = encode(picture.convert("L").convert(mode) if mode == "I;16" else picture.convert(mode))
    expected = decode(file, 16).astype(int)
    for name, value in {
        "_MAX_UNREDUCED_PIXELS": 50_000,
        "_REDUCED_PIXELS": 10_000,
        "_STRIP_PIXELS": 20_000,
    }.items():
        monkeypatch.setattr(raster, name, value)
    assert 0 < np.abs(decode(file, 16) - expected).max() <= 5


def test_unreadable_images_give_their_cause():
    uninterrupted = encode(draw_picture("cut")).getvalue()
    for content, cause in (
        (b"", "empty"),
        (uninterrupted[:-500], "truncated"),
        (encode_dicom(RAMP).getvalue()[:-3], ""),
    ):
        with pytest.raises(UnreadableImageError, match=cause or None):
            decode(io.BytesIO(content))
    with pytest.raises(UnreadableImageError, match="limit of 150,000,000 pixels"):
        decode(encode(Image.new("1", (13_000, 12_000))))
    with pytest.raises(UnreadableImageError, match="limit of 150,000,000 pixels"):
        decode(encode_dicom(RAMP, Rows=13_000, Columns=12_000))
