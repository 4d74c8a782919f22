"""A pydicom decoding plug-in for lossless JPEG, 12-bit JPEG and JPEG-LS, backed by imagecodecs.

pydicom's own plug-ins for these need packages that are under the GPL or have no wheel for Python 3.15.
"""

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

_CODECS = {
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_decode,
    uid.JPEGLossless: imagecodecs.jpeg_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpeg_decode,
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEGLSNearLossless: imagecodecs.jpegls_decode,
    uid.JPEG2000: imagecodecs.jpeg2k_decode,
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_decode,
    uid.HTJ2K: imagecodecs.jpeg2k_decode,
    uid.HTJ2KLossless: imagecodecs.jpeg2k_decode,
    uid.HTJ2KLosslessRPCL: imagecodecs.jpeg2k_decode,
}


def register_decoders() -> None:
    """Add this module to pydicom's decoders."""
    for transfer_syntax in _CODECS:
        get_decoder(transfer_syntax).add_plugin("fedproj", (__name__, "decode_frame"))


def is_available(transfer_syntax: str) -> bool:
    """Answer pydicom's check of a plug-in."""
    return transfer_syntax in _CODECS


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytes:
    """Return one frame's samples, interleaved."""
    samples = _CODECS[runner.transfer_syntax](encoded)
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
        if samples.shape[-1] != runner.samples_per_pixel:  # JPEG-LS without interleaving
            samples = samples.transpose(1, 2, 0)
    return bytes(samples.tobytes())
