"""Decoding the bytes of an image file, on the host, with Pillow."""

import io
import struct
from typing import Any, Literal, cast

import numpy as np

from sdjax.ir.dtypes import DType, HostArray
from sdjax.ir.errors import ArgumentError, UnsupportedError
from sdjax.ir.types import TensorType
from sdjax.ops.geometry import need_rank
from sdjax.ops.problems import Problem, dtype_problem
from sdjax.ops.registry import op
from sdjax.ops.signature import Anything, Array, Text
from sdjax.ops.strings import utf8

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")  # some other Pillow decoders start subprocesses


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise Problem(UnsupportedError, "needs Pillow to decode images: pip install pillow") from None
    return Image


def _image_type(data: TensorType, pixels: str) -> TensorType:
    return TensorType(np.dtype(np.uint8), (None, None, 1 if pixels == "grayscale" else 3))


@op(host_only=True, infer=_image_type)
def decode_image_file(data: Anything, pixels: Literal["rgb", "bgr", "grayscale"] = "rgb") -> HostArray:
    """The uint8 image [height, width, channels] in a file's bytes. It is empty if they cannot be decoded."""
    pillow = _pillow()
    if data.dtype != np.uint8:
        raise dtype_problem(f"needs bytes as uint8, but {{}} is {data.dtype}", data)
    try:
        with pillow.open(io.BytesIO(data.tobytes()), formats=_FORMATS) as file:
            image = np.atleast_3d(np.array(file.convert("L" if pixels == "grayscale" else "RGB")))
    except pillow.DecompressionBombError as error:
        raise Problem(ArgumentError, f"will not decode an image above PIL.Image.MAX_IMAGE_PIXELS: {error}") from None
    except (OSError, SyntaxError, ValueError):
        return np.zeros((0, 0, 1 if pixels == "grayscale" else 3), np.uint8)
    return np.ascontiguousarray(image[..., ::-1]) if pixels == "bgr" else image


def _decoded_type(x: TensorType, channels: int, dtype: DType, frames: str, **_: Any) -> TensorType:
    shape = (None,) * (3 if frames == "all" else 2) + (channels or None,)
    return TensorType(dtype, None if frames == "by_format" else shape)


@op(host_only=True, infer=_decoded_type)
def decode_image(
    x: Text,
    channels: int,
    dtype: DType,
    frames: Literal["one", "first", "all", "by_format"],
    *,
    ratio: int = 1,
    fast: bool = True,
    smooth: bool = True,
) -> HostArray:
    """The image [height, width, channels] in a JPEG, PNG, GIF or BMP file, with the pixels that TensorFlow gives.

    With `channels=0` it has those of the file. Floats are in [0, 1]. `frames` refuses an animation, takes its first
    frame, or adds an axis of frames: always, or for a GIF. A JPEG is shrunk by `ratio`, and decoded with the `fast`
    integer DCT and `smooth` chroma.
    """
    need_rank(cast(Array, x), 0, 0)
    if channels not in (0, 1, 3, 4) or dtype.name not in ("uint8", "uint16", "float32"):
        raise Problem(ArgumentError, f"cannot decode into {channels} channels of {dtype}")
    pillow, data = _pillow(), utf8(x.item())
    try:
        with pillow.open(io.BytesIO(data), formats=("JPEG", "PNG", "GIF", "BMP")) as file:
            kind, most = "JPEG" if file.format == "MPO" else file.format, pillow.MAX_IMAGE_PIXELS
            count = file.n_frames if kind == "GIF" and frames != "first" else 1
            if most and count * file.width * file.height > most:
                raise pillow.DecompressionBombError(f"it has {count * file.width * file.height:,} pixels")
            if kind == "GIF":
                images = np.stack([_gif_frame(file, frame) for frame in range(count)])
            elif kind == "PNG":
                images = _png(file, channels, dtype != np.uint8, bits=data[24])[None]
            else:
                images = (_bmp(file, data, channels) if kind == "BMP" else _jpeg(file, channels, ratio, fast, smooth))[
                    None
                ]
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise Problem(ArgumentError, f"will not decode an image above PIL.Image.MAX_IMAGE_PIXELS: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error):
        raise Problem(ArgumentError, "needs a whole JPEG, PNG, GIF or BMP file") from None
    if channels not in (0, images.shape[-1]):
        raise Problem(ArgumentError, f"cannot decode this {kind} file into {channels} channels")
    if frames == "one" and count > 1:
        raise Problem(ArgumentError, f"needs a still image, but got {count} frames")
    if dtype == np.float32:
        images = images.astype(dtype) * np.float32(1 / np.iinfo(images.dtype).max)
    elif dtype != images.dtype:
        images = images.astype(dtype) << 8
    return images if frames == "all" or (frames == "by_format" and kind == "GIF") else images[0]


def _gif_frame(file: Any, frame: int) -> HostArray:
    file.seek(frame)
    pixels = np.array(file.convert("RGBA"))
    return pixels[..., :3] * (pixels[..., 3:] > 0)


def _png(file: Any, channels: int, wide: bool, bits: int) -> HostArray:
    """As libpng converts it. `wide` asks for 16 bits."""
    has_alpha = "A" in file.mode or (file.mode == "P" and "transparency" in file.info)
    is_grey = file.mode[0] in "1LI" or file.png.im_rawmode.startswith("LA")
    channels = channels or (1 if is_grey else 3) + has_alpha
    if file.mode.startswith("I"):
        grey = np.array(file).astype(np.uint16)
        pixels = np.stack([grey, grey, grey, np.full_like(grey, 0xFFFF)], -1)
        pixels = pixels if wide else (pixels >> 8).astype(np.uint8)
    elif bits == 16 and wide:
        raise Problem(UnsupportedError, "cannot keep all 16 bits of a PNG with colour or alpha, since Pillow reads 8")
    else:
        pixels = np.array(file.convert("RGBA"))
    if bits < 8 and "transparency" not in file.info:
        pixels[..., 3] = 2**bits - 1  # TensorFlow's alpha is opaque only at the file's own depth
    if channels == 1 and not is_grey:
        pixels = (pixels[..., :3] @ np.array([[9797], [19234], [3737]]) >> 15).astype(np.uint8)
    pixels = pixels[..., [0, 3]] if channels == 2 else pixels[..., :channels]
    return pixels.astype(np.uint16) * 257 if wide and pixels.dtype == np.uint8 else pixels


def _bmp(file: Any, data: bytes, channels: int) -> HostArray:
    """TensorFlow takes the bytes as they lie, with no palette and with the fourth as alpha, which Pillow drops."""
    start, height, bits = struct.unpack_from("<I8xi2xH", data, 10)
    if bits not in (8, 24, 32) or file.info["compression"] not in (0, 3):
        raise Problem(ArgumentError, "needs an uncompressed BMP file of 8, 24 or 32 bits")
    stride = (file.width * bits + 31) // 32 * 4
    rows = np.frombuffer(data, np.uint8, stride * file.height, start).reshape(file.height, stride)
    pixels = rows[:: -1 if height > 0 else 1, : file.width * bits // 8].reshape(file.height, file.width, -1)
    if bits == 8 and channels <= 1:
        return pixels.copy()
    alpha = pixels[..., 3:] if bits == 32 else np.full_like(pixels[..., :1], 255)
    colours = pixels.repeat(3, -1) if bits == 8 else pixels[..., 2::-1]
    return np.concatenate([colours, alpha], -1)[..., : max(channels or bits // 8, 3)]


def _jpeg(file: Any, channels: int, ratio: int, fast: bool, smooth: bool) -> HostArray:
    """Pillow has the fast DCT only together with repeated chroma, so that is smoothed here, as libjpeg does it."""
    mode = "L" if channels == 1 or (not channels and file.mode == "L") else "RGB"
    (_, *luma, _), *chroma = file.layer
    across, down = (ours // theirs for ours, theirs in zip(luma, chroma[0][1:3] if chroma else luma, strict=True))
    if ratio > 1 and across == down:  # the DCT of the chroma is scaled less, to make up for it
        across = down = 1
    by_hand = (
        fast and smooth and mode == file.mode == "RGB" and ratio < 8 and (across, down) in ((2, 2), (2, 1), (1, 2))
    )
    if min(file.size) < ratio:
        raise Problem(UnsupportedError, f"cannot shrink an image of {min(file.size)} pixels across by {ratio}")
    file.draft("YCbCr" if by_hand else mode, (file.width // ratio, file.height // ratio) if ratio > 1 else None)
    if ratio > 1 and file.decoderconfig[0] != ratio:
        raise Problem(UnsupportedError, f"cannot shrink so small an image by {ratio}")
    file.decoderconfig = (ratio, int(fast))
    if file.mode == "CMYK" and mode == "RGB":  # Pillow would round, and takes every file to be inverted, as Adobe's are
        inks = np.array(file).astype(np.int32)
        light = 255 - inks if "adobe" in file.info else inks
        return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
    if not by_hand:
        return np.atleast_3d(np.array(file.convert(mode)))
    pixels = np.array(file).astype(np.int32)
    blue, red = np.moveaxis(_smoothed(pixels[..., 1:], across, down) - 128, -1, 0)
    shifts = np.stack([91881 * red, -22554 * blue - 46802 * red, 116130 * blue], -1)
    return (pixels[..., :1] + ((shifts + 32768) >> 16)).clip(0, 255).astype(np.uint8)


def _smoothed(repeated: HostArray, across: int, down: int) -> HostArray:
    """Chroma interpolated 3 to 1 between its two nearest samples, with a rounding that alternates."""
    chroma, (height, width) = repeated[::down, ::across], repeated.shape[:2]
    if across == 2 and chroma.shape[1] <= 2:
        return repeated
    for axis, size in [(0, height)] * (down - 1) + [(1, width)] * (across - 1):
        near, odd = np.divmod(np.arange(size), 2)
        chroma = 3 * chroma.take(near, axis) + chroma.take(near + 2 * odd - 1, axis, mode="clip")
    bias = odd.reshape((-1, 1) if across == 2 else (-1, 1, 1))
    return (chroma + 8 - bias) >> 4 if across == down else (chroma + 1 + bias) >> 2
