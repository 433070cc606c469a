import colorsys

import numpy as np

from tests.ops.harness import array, case, floats

X = floats(2, 3, 4, 3, low=0.05, high=1)
FIRST = floats(3, 5, low=0.05, high=1)
EDGES = array([[0, 0, 0], [0.5, 0.5, 0.5], [1, 0, 0], [1, 1, 0], [0, 1, 1], [1, 0, 1], [0, 0, 255]])

LUMA = np.array([0.299, 0.587, 0.114])
YIQ = np.array([LUMA, [0.59590059, -0.27455667, -0.32134392], [0.2115, -0.52273617, 0.31119955]])
FROM_YIQ = np.array([[1, 0.95598634, 0.6208248], [1, -0.27201283, -0.64720424], [1, -1.10674021, 1.70423049]])
YUV = np.array([LUMA, 0.43601035 / 0.886 * ([0, 0, 1] - LUMA), 0.61497538 / 0.701 * ([1, 0, 0] - LUMA)])


def per_pixel(convert, axis=-1):
    return lambda x, *rest: np.apply_along_axis(lambda pixel: np.array(convert(*pixel, *rest), float), axis, x)


def turned(r, g, b, delta):
    h, s, v = colorsys.rgb_to_hsv(r, g, b)
    return colorsys.hsv_to_rgb((h + delta) % 1, s, v)


def saturated(r, g, b, factor):
    h, s, v = colorsys.rgb_to_hsv(r, g, b)
    return colorsys.hsv_to_rgb(h, min(max(s * factor, 0), 1), v)


def contrasted(x, factor):
    mean = x.mean((-3, -2), keepdims=True)
    return mean + factor * (x - mean)


def derived(op, matrix):
    """A case whose matrix is worked out here, while the op's has only eight digits."""
    return case(op, lambda x: x @ matrix.T, X.astype(np.float64)).but(tolerance=20)


CASES = [
    case("rgb_to_hsv", per_pixel(colorsys.rgb_to_hsv), X),
    case("rgb_to_hsv", per_pixel(colorsys.rgb_to_hsv, 0), FIRST, axis=0),
    case("rgb_to_hsv", per_pixel(colorsys.rgb_to_hsv), EDGES).but(gradient=False),
    case("rgb_to_hsv", lambda x: x, floats(0, 3)),
    case("hsv_to_rgb", per_pixel(colorsys.hsv_to_rgb), X),
    case("hsv_to_rgb", per_pixel(lambda h, s, v: colorsys.hsv_to_rgb(h % 1, s, v)), array([-0.3, 0.5, 200])),
    case("rgb_to_yiq", lambda x: x @ YIQ.T, X),
    case("rgb_to_yiq", lambda x: YIQ @ x, FIRST, -2),
    case("yiq_to_rgb", lambda x: x @ FROM_YIQ.T, X),
    derived("rgb_to_yuv", YUV),
    derived("yuv_to_rgb", np.linalg.inv(YUV)),
    case("rgb_to_grayscale", lambda x: x @ [[0.2989], [0.587], [0.114]], X),
    case("adjust_contrast", contrasted, X, array(1.75)),
    case("adjust_contrast", lambda x: contrasted(x, 0.5), floats(3, 2, 1), 0.5),
    case("adjust_hue", per_pixel(turned), X, array(0.3)),
    case("adjust_hue", lambda x: per_pixel(turned)(x, -0.75), EDGES, -0.75).but(gradient=False),
    case("adjust_saturation", per_pixel(saturated), X, array(1.5)),
    case("adjust_saturation", lambda x: per_pixel(saturated)(x, 0.5), EDGES, 0.5).but(gradient=False),
    case("adjust_saturation", lambda x: per_pixel(saturated, 0)(x, -1), FIRST, -1, axis=0),
]
