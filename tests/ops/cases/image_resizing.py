import math

import numpy as np

from tests.ops.harness import array, case, floats, ints

X = floats(2, 7, 4, 2)
ONE = floats(5, 9, 1)
BYTES = ints(1, 3, 6, 3, low=0, high=256, dtype=np.uint8)


def triangle(d):
    return max(1 - d, 0)


def keys(a):
    def weigh(d):
        return (a + 2) * d**3 - (a + 3) * d**2 + 1 if d < 1 else a * (d**3 - 5 * d**2 + 8 * d - 4) if d < 2 else 0

    return weigh


def mitchell(d):
    return (21 * d**3 - 36 * d**2 + 16) / 18 if d < 1 else (-7 * d**3 + 36 * d**2 - 60 * d + 32) / 18 if d < 2 else 0


def gaussian(d):
    return math.exp(-(d**2) / (2 * 0.5**2)) if d < 1.5 - 1e-9 else 0


def lanczos(a):
    return lambda d: (
        1 if d == 0 else a * math.sin(math.pi * d) * math.sin(math.pi * d / a) / (math.pi * d) ** 2 * (d < a)
    )


def scale_of(old, new, mode):
    return (old - 1) / (new - 1) if mode == "corners" and new > 1 else old / new


def separable(size, weights_of):
    """The resize in which `weights_of(i, old, new)` gives the (pixel, weight) pairs of output pixel i."""

    def matrix(old, new):
        rows = np.zeros((new, old))
        for i in range(new):
            for pixel, weight in weights_of(i, old, new):
                rows[i, min(max(pixel, 0), old - 1)] += weight
        return rows / rows.sum(1, keepdims=True)

    return lambda x, *_: np.einsum(
        "ih,jw,...hwc->...ijc", matrix(x.shape[-3], size[0]), matrix(x.shape[-2], size[1]), x
    )


def filtered(size, kernel, mode="half", antialias=False, tabled=False):
    def weights_of(i, old, new):
        scale = scale_of(old, new, mode)
        position = (i + 0.5) * scale - 0.5 if mode == "half" else i * scale
        position = round(position * 1024) / 1024 if tabled else position
        width = max(scale, 1) if antialias else 1
        return [(j, kernel(abs(j - position) / width)) for j in (range(old) if mode == "half" else range(-2, old + 3))]

    return separable(size, weights_of)


def area(size, mode="legacy"):
    def weights_of(i, old, new):
        scale = scale_of(old, new, mode)
        return [(j, max(min(j + 1, (i + 1) * scale) - max(j, i * scale), 0)) for j in range(2 * old)]

    return separable(size, weights_of)


def nearest(size, mode):
    def pixels(old, new):
        centres = np.arange(new, dtype=np.float32) + (0.5 if mode == "half" else 0)
        positions = (centres * np.float32(scale_of(old, new, mode))).astype(float)
        return np.minimum(np.floor(positions + (0.5 if mode == "corners" else 0)).astype(int), old - 1)

    return lambda x: x[..., pixels(x.shape[-3], size[0]), :, :][..., pixels(x.shape[-2], size[1]), :]


def resized(reference, x, size, **options):
    return case("image_resize", reference, x, size, **options)


CASES = [
    resized(filtered((3, 9), lanczos(3), antialias=True), X, (3, 9), antialias=True, method="lanczos3"),
    resized(filtered((3, 9), triangle), X, (3, 9)),
    resized(filtered((2, 4), triangle, antialias=True), ONE, (100, 4), preserve_aspect_ratio=True, antialias=True),
    resized(filtered((7, 4), keys(-0.5), tabled=True), ONE, (7, 4), method="bicubic"),
    resized(filtered((7, 4), keys(-0.5), antialias=True), ONE, (7, 4), antialias=True, method="ResizeBicubic"),
    resized(filtered((3, 6), gaussian, antialias=True), ONE, (3, 6), antialias=True, method="gaussian"),
    resized(filtered((8, 2), lanczos(5)), ONE, (8, 2), method="resize_lanczos5"),
    resized(filtered((5, 4), mitchell, antialias=True), ONE, (5, 4), antialias=True, method="mitchellcubic"),
    resized(area((2, 4)), BYTES, (2, 4), method="area").but(result_dtype=np.float32),
    resized(nearest((7, 4), "half"), BYTES, (7, 4), antialias=True, method="nearest"),
    resized(filtered((2, 3), triangle), floats(0, 4, 4, 1), (2, 3)),
    resized(filtered((2, 3), triangle), ONE, array([2, 3], np.int32)).but(batchable=False),
    case("resize_bilinear", filtered((3, 9), triangle, "legacy"), X, (3, 9)),
    case("resize_bilinear", filtered((1, 13), triangle, "corners"), ONE, (1, 13), align_corners=True),
    case("resize_bilinear", filtered((5, 4), triangle), BYTES, (5, 4), False, True).but(result_dtype=np.float32),
    case("resize_bicubic", filtered((3, 9), keys(-0.75), "legacy", tabled=True), X, (3, 9)),
    case("resize_bicubic", filtered((3, 7), keys(-0.75), "corners", tabled=True), floats(1, 3, 2), (3, 7), True),
    case("resize_bicubic", filtered((7, 4), keys(-0.5), tabled=True), ONE, (7, 4), half_pixel_centers=True),
    case("resize_area", area((3, 9)), X, (3, 9)),
    case("resize_area", area((7, 4), "corners"), ONE, (7, 4), align_corners=True),
    case("resize_nearest_neighbor", nearest((3, 9), "legacy"), X, (3, 9)),
    case("resize_nearest_neighbor", nearest((9, 4), "corners"), ONE, (9, 4), align_corners=True),
    # In these, an output pixel lies exactly on a border between input pixels.
    case("resize_nearest_neighbor", nearest((41, 2), "half"), ints(2, 5, 1), (41, 2), half_pixel_centers=True),
    case("resize_nearest_neighbor", nearest((1, 46), "legacy"), ints(1, 14, 1), (1, 46)),
]
