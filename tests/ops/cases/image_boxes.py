import numpy as np
from scipy import ndimage

from tests.ops.harness import array, case, floats, ints

IMAGES = floats(2, 6, 5, 2)
CROPS = array([[0.11, 0.22, 0.83, 0.93], [0.9, 0.73, 0.13, 0.1], [-0.33, 0.3, 0.71, 1.4]])
OWNERS = array([1, 0, 1], np.int32)
OUTLINES = array(
    [
        [[0.1, 0.1, 0.9, 0.7], [0.3, 0.4, 1.5, 0.95], [-0.5, -0.1, 0.5, 0.45]],
        [[0.9, 0.1, 0.1, 0.7], [0.5, 0.4, 0.5, 0.4], [1.3, 1.3, 2.1, 2.1]],
    ]
)
BOXES, SCORES = floats(30, 4, low=0, high=1), floats(30)
# The second overlaps the first by exactly a half, the third has no area, and the last scores exactly 0.25.
TIED = array([[0, 0, 2, 2], [0, 0, 2, 1], [1, 1, 1, 1], [4, 4, 5, 5], [6, 6, 7, 7]], np.int32)
TIED_SCORES = array([1, 1, 2, np.nan, 0.25])


def crops(size, outside=0.0, order=1):
    def reference(images, boxes, owners):
        result = np.zeros((len(boxes), *size, images.shape[-1]))
        for box, i, j, channel in np.ndindex(result.shape):
            image, point = images[owners[box], :, :, channel].astype(float), []
            for axis, step in enumerate((i, j)):
                start, end = boxes[box, axis], boxes[box, axis + 2]
                share = step / (size[axis] - 1) if size[axis] > 1 else 0.5
                point.append([(start + share * (end - start)) * (image.shape[axis] - 1)])
            result[box, i, j, channel] = ndimage.map_coordinates(image, point, order=order, cval=outside)[0]
        return result

    return reference


def outlined(images, boxes, colors):
    result, (_, height, width, channels) = images.copy(), images.shape
    for image, number in np.ndindex(boxes.shape[:2]):
        top, left, bottom, right = (int(c) for c in boxes[image, number] * ([height - 1, width - 1] * 2))
        for y in range(max(top, 0), min(bottom + 1, height)):
            for x in range(max(left, 0), min(right + 1, width)):
                if y in (top, bottom) or x in (left, right):
                    result[image, y, x] = [*colors[number % len(colors)], 1][:channels]
    return result


def iou(a, b):
    shared, areas = 1, np.ones(2)
    for axis in (0, 1):
        (a1, a2), (b1, b2) = sorted(a[axis::2]), sorted(b[axis::2])
        shared *= max(min(a2, b2) - max(a1, b1), 0)
        areas *= a2 - a1, b2 - b1
    return shared and shared / (areas.sum() - shared)


def survivors(most, overlap=0.5, least=-np.inf, size=None):
    def reference(boxes, scores):
        kept = []
        for i in sorted(range(len(scores)), key=lambda i: -scores[i]):
            if len(kept) < most and scores[i] >= least and all(iou(boxes[i], boxes[j]) <= overlap for j in kept):
                kept.append(i)
        return np.array(kept if size is None else (kept + [-1] * size)[:size], np.int32)

    return reference


def exactly(*indices):
    return lambda *arrays: np.array(indices, np.int32)


CASES = [
    case("crop_and_resize", crops((3, 4), -5), IMAGES, CROPS, OWNERS, (3, 4), -5),
    case("crop_and_resize", crops((1, 3), order=0), IMAGES, CROPS, OWNERS, (1, 3), method="nearest"),
    case("crop_and_resize", crops((2, 2)), ints(2, 3, 4, 1), CROPS, OWNERS, (2, 2)).but(result_dtype="float32"),
    case("crop_and_resize", crops((2, 2)), IMAGES, CROPS[:0], OWNERS[:0], (2, 2)),
    case("draw_bounding_boxes", outlined, floats(2, 8, 7, 4), OUTLINES, floats(2, 3)).but(gradient=(0, 2)),
    case(
        "draw_bounding_boxes",
        lambda x, boxes: outlined(x, boxes, [[1, 1, 0], [0, 0, 1], [1, 0, 0]]),
        floats(2, 8, 7, 3),
        OUTLINES,
    ).but(gradient=(0,)),
    case("draw_bounding_boxes", lambda x, b: outlined(x, b, [[1]]), floats(2, 8, 7, 1), OUTLINES).but(gradient=(0,)),
    case("draw_bounding_boxes", lambda x, boxes: x, floats(1, 2, 2, 3), floats(1, 0, 4)),
    case("non_max_suppression", survivors(20, 0.2, -1), BOXES, SCORES, 20, 0.2, -1).but(batchable=False),
    case("non_max_suppression", survivors(3, size=5), BOXES, SCORES, 3, size=5),
    case("non_max_suppression", survivors(9, 0.1, size=4), BOXES, SCORES, 9, 0.1, size=4),
    case("non_max_suppression", exactly(2, 0, 1, 4), TIED, TIED_SCORES, 9, 0.5, 0.25).but(batchable=False),
    case("non_max_suppression", exactly(), BOXES[:0], SCORES[:0], 3).but(batchable=False),
    case("non_max_suppression_v3", exactly(2, 0, -1), TIED, TIED_SCORES, 9, 0.5, 0.25, size=3),
    case(
        "non_max_suppression_v3",
        lambda boxes, scores, *fed: survivors(8, 0.25, 0.5)(boxes, scores),
        BOXES,
        SCORES,
        array(8, np.int32),
        array(0.25),
        array(0.5),
    ).but(batchable=False),
]
