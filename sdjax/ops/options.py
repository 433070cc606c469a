"""The enums that ops take as attributes. Each also accepts its members' names as strings."""

from enum import auto

from sdjax.ir.enums import Choice


class LossReduce(Choice):
    """How a loss turns its weighted elements into a result. A mean over nothing is 0."""

    NONE = auto()
    SUM = auto()
    MEAN_BY_WEIGHT = auto()  # over the sum of the broadcast weights
    MEAN_BY_NONZERO_WEIGHT_COUNT = auto()  # without weights, the plain mean
