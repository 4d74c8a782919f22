"""DICOM images, with the rescale, window and polarity that a viewer applies."""

import warnings
from typing import IO, Any, BinaryIO, cast

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import pixels

from fedproj.data.decoding.dicom_codecs import register_decoders
from fedproj.data.decoding.raster import (
    DecodedImage,
    Raster,
    UnreadableImageError,
    check_size,
    choose_channels,
    reduce_values,
)
from fedproj.data.options import Preprocessing

warnings.filterwarnings("ignore", module="pydicom")  # about non-conformant values, which it quotes
register_decoders()


def read_dicom(file: IO[bytes], preprocessing: Preprocessing) -> DecodedImage:
    """Decode a DICOM file. Its frames count as bands."""
    dataset = pydicom.dcmread(file, force=True, stop_before_pixels=True)
    if "Rows" not in dataset:
        raise UnreadableImageError("a DICOM file without an image")
    width, height, frame_count = dataset.Columns, dataset.Rows, int(dataset.get("NumberOfFrames") or 1)
    is_palette = dataset.PhotometricInterpretation == "PALETTE COLOR"
    sample_count = 3 if is_palette else dataset.SamplesPerPixel
    unit = "frames" if sample_count == 1 else f"bands in {frame_count} frames"
    channels = choose_channels(
        frame_count * sample_count, preprocessing.channels, is_color=frame_count == 1, unit=unit
    )
    check_size(width * height, frame_count * width * height * sample_count * dataset.BitsAllocated // 8)
    file.seek(0)
    if not dataset.file_meta.get("TransferSyntaxUID") or dataset.file_meta.TransferSyntaxUID.is_deflated:
        dataset = pydicom.dcmread(file, force=True)  # pydicom cannot stream these two kinds
        dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
        stored = pixels.pixel_array(dataset)
    else:
        stored = pixels.pixel_array(cast(BinaryIO, file))
    if is_palette:
        stored = pixels.apply_color_lut(stored, dataset)[..., :3]
    stored = stored.reshape(frame_count, height, width, sample_count).transpose(1, 2, 0, 3)
    has_window = sample_count == 1 and preprocessing.apply_dicom_window and _has_window(dataset)

    def read_rows(top: int, bottom: int) -> NDArray[Any]:
        values = stored[top:bottom].reshape(bottom - top, width, -1)
        if sample_count == 1:
            values = pixels.apply_modality_lut(values, dataset)
        return _apply_window(values, dataset) if has_window else values

    fixed_range = None
    if has_window:
        fixed_range = (0, 1)
    elif is_palette:
        fixed_range = (0, int(np.iinfo(stored.dtype).max))
    elif sample_count > 1 or (dataset.BitsAllocated <= 8 and not _has_rescale(dataset)):
        fixed_range = (0, 2**dataset.BitsStored - 1)
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    raster = Raster(reduce_values(read_rows, width, height), channels, fixed_range, is_inverted)
    return DecodedImage(raster, (width, height), str(dataset.get("PatientID") or "").strip())


def _has_rescale(dataset: pydicom.Dataset) -> bool:
    rescale = dataset.get("RescaleSlope", 1), dataset.get("RescaleIntercept", 0)
    return rescale != (1, 0) or bool(dataset.get("ModalityLUTSequence"))


def _has_window(dataset: pydicom.Dataset) -> bool:
    has_center = dataset.get("WindowCenter") is not None
    return bool(dataset.get("VOILUTSequence") or (has_center and dataset.get("WindowWidth")))


def _apply_window(values: NDArray[Any], dataset: pydicom.Dataset) -> NDArray[Any]:
    """Map rescaled values to [0, 1] by the first lookup table or window (DICOM PS3.3, C.11.2)."""
    if tables := dataset.get("VOILUTSequence"):
        return pixels.apply_voi(values.round().astype(np.int64), dataset) / (
            2 ** tables[0].LUTDescriptor[2] - 1
        )
    center, width = (float(np.ravel(dataset.get(name))[0]) for name in ("WindowCenter", "WindowWidth"))
    function = dataset.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - center) / width)) / 2
    if function == "LINEAR":
        center, width = center - 0.5, max(width - 1, 1e-6)
    return ((values - center) / width + 0.5).clip(0, 1)
