"""A pydicom decoder plugin on imagecodecs. pydicom's own plugins for JPEG lossless and JPEG-LS need other packages."""

from functools import cache

import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

PLUGIN_NAME = "monai_ext"
END_OF_IMAGE = b"\xff\xd9"
TRANSFER_SYNTAXES = (
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
    uid.RLELossless,
)


@cache
def create_decoder(transfer_syntax: uid.UID) -> Decoder:
    """Create a decoder that uses this plugin, leaving pydicom's global decoders as they are."""
    if transfer_syntax not in TRANSFER_SYNTAXES:
        return get_decoder(transfer_syntax)
    decoder = Decoder(transfer_syntax)
    decoder.add_plugin(PLUGIN_NAME, (__name__, decode_frame.__name__))
    return decoder


def is_available(transfer_syntax: str) -> bool:
    """Return whether the plugin decodes `transfer_syntax`. pydicom requires this function of a plugin's module."""
    return transfer_syntax in TRANSFER_SYNTAXES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytearray:
    """Decode one frame to the container size that BitsAllocated declares. pydicom modifies the result in place."""
    import imagecodecs

    dtype, is_color = runner.pixel_dtype, runner.samples_per_pixel > 1
    if runner.transfer_syntax == uid.RLELossless:
        runner.set_option("planar_configuration", 1)
        return bytearray(imagecodecs.dicomrle_decode(encoded, dtype))
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(encoded)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(encoded)
    else:
        if END_OF_IMAGE not in encoded[len(encoded) // 2 :]:
            raise ValueError("JPEG data is truncated")  # libjpeg would fill the remainder with gray
        # Equal color spaces disable the conversion, which pydicom does according to PhotometricInterpretation.
        color_space = "RGB" if is_color else None
        pixels = imagecodecs.jpeg8_decode(encoded, colorspace=color_space, outcolorspace=color_space)
    is_planar = is_color and pixels.shape[:2] != (runner.rows, runner.columns)
    if (size := pixels.shape[is_planar:][:2]) != (runner.rows, runner.columns):
        raise ValueError(f"expected a frame of {runner.rows} x {runner.columns} pixels, got {size[0]} x {size[1]}")
    runner.set_option("planar_configuration", int(is_planar))
    return bytearray(np.ascontiguousarray(pixels, dtype))
