"""Reductions and losses."""

from sdjax.importers.samediff.entries import custom, legacy
from sdjax.importers.samediff.flat import Family

# A legacy reduction has its axes in a field of its own.
REDUCTIONS = (
    *legacy(
        Family.REDUCE_FLOAT,
        "reduce_mean=0 amean=1 reduce_norm1:norm1=2 reduce_norm2:norm2=3 reduce_normmax:normmax=4 "
        "reduce_sqnorm:squared_norm=7 entropy logentropy:log_entropy shannonentropy:shannon_entropy",
        "x axis",
    ),
    *legacy(Family.REDUCE_SAME, "reduce_sum=0 reduce_max=1 reduce_min=2 reduce_prod=3 asum=4 amax=5 amin=6", "x axis"),
    *legacy(Family.REDUCE_LONG, "countNonZero:count_non_zero=0 countZero:count_zero=1", "x axis"),
    *legacy(Family.REDUCE_BOOL, "any:reduce_any=0 all:reduce_all=1 hasnan:has_nan hasinf:has_inf", "x axis"),
    *legacy(Family.INDEX_REDUCE, "imax:argmax imin:argmin iamax iamin", "x axis"),
    *legacy(Family.SUMMARYSTATS, "var:variance=0 std:standard_deviation=1", "x axis"),
    *legacy(
        Family.REDUCE_3,
        "manhattan:manhattan_distance euclidean:euclidean_distance cosinesimilarity:cosine_similarity dot "
        "equals_with_eps:count_not_close cosinedistance:cosine_distance jaccarddistance:jaccard_distance "
        "hammingdistance:hamming_distance",
        "x y axis",
    ),
    *custom(
        "-reduce_sum -reduce_prod -reduce_mean -reduce_max -reduce_min -reduce_norm1:norm1 -reduce_norm2:norm2 "
        "-reduce_norm_max:normmax -reduce_sqnorm:squared_norm moments",
        "x axis",
        ints="*axis",
        floats="keepdims",
        bools="keepdims",
    ),
    *custom(
        "-reduce_variance:variance -reduce_stdev:standard_deviation",
        "x axis",
        ints="*axis",
        floats="keepdims bias_corrected=0",
        bools="keepdims bias_corrected",
    ),
    *custom("reduce_logsumexp:log_sum_exp", "x axis", ints="*axis", floats="keepdims"),
    *custom("argmax argmin -argamax:iamax -argamin:iamin", "x axis", ints="*axis", bools="keepdims"),
    *custom("standardize -ismax:is_max", "x axis", ints="*axis"),
    *custom("cumsum cumprod", "x axis", ints="exclusive reverse *axis"),
    *custom("zero_fraction is_non_decreasing is_strictly_increasing l2_loss"),
    *custom("clipbynorm:clip_by_norm -clipbyavgnorm:clip_by_avg_norm", ints="*axis", floats="clip_value"),
    *custom("-normalize_moments", "counts sums squares", floats="shift"),
    *custom("-evaluate_reduction_shape:reduction_shape", "shape axis", bools="keepdims"),
    *custom("segment_sum segment_prod segment_mean segment_max segment_min", "data segment_ids"),
    *custom(
        "unsorted_segment_sum unsorted_segment_prod unsorted_segment_mean unsorted_segment_sqrt_n "
        "unsorted_segment_max unsorted_segment_min",
        "data segment_ids num_segments",
        ints="num_segments",
    ),
    *custom("top_k", "x k", ints="k", bools="sorted"),
    *custom("-in_top_k", "predictions targets k", ints="k"),
    *custom("nth_element", "x n", ints="reverse"),
    *custom("histogram_fixed_width", "values value_range nbins", ints="nbins"),
    *custom("confusion_matrix", "labels predictions weights", ints="num_classes"),
)
_WEIGHTED = "predictions weights labels"
LOSSES = (
    *custom(
        "mean_sqerr_loss:mean_squared_error absolute_difference_loss:absolute_difference hinge_loss "
        "mean_pairwssqerr_loss:mean_pairwise_squared_error",
        _WEIGHTED,
        ints="loss_reduce",
    ),
    *custom("huber_loss", _WEIGHTED, ints="loss_reduce", floats="delta"),
    *custom("log_loss", _WEIGHTED, ints="loss_reduce", floats="epsilon"),
    *custom("cosine_distance_loss", _WEIGHTED, ints="loss_reduce axis"),
    *custom("log_poisson_loss:log_poisson", "log_predictions weights labels", ints="loss_reduce full"),
    *custom(
        "sigm_cross_entropy_loss:sigmoid_cross_entropy softmax_cross_entropy_loss:softmax_cross_entropy",
        "logits weights labels",
        ints="loss_reduce",
        floats="label_smoothing",
    ),
    *custom("softmax_cross_entropy_loss_with_logits:softmax_cross_entropy_with_logits", "logits labels", ints="axis"),
    *custom("sparse_softmax_cross_entropy_loss_with_logits:sparse_softmax_cross_entropy", "labels logits"),
    *custom("-weighted_cross_entropy_with_logits", "labels logits weights"),
    *custom("-ctc_loss", "labels logits label_lengths logit_lengths", ints="blank_index"),
)
